import copy
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.replay import N, counts, plan_of
from support.system import run_python
from torch import nn

from restride import memory
from restride.memory._replay import torch_hook


def test_training_gives_the_same_bits():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2)),
        *(nn.Flatten(2), nn.Linear(196, 32), nn.TransformerEncoderLayer(32, 4, 64, dropout=0)),
    )
    images = torch.randn(4, 3, 32, 32)

    def train(model, wrap):
        @wrap
        def step():
            model.zero_grad()
            loss = model(images)[..., 0].square().mean()
            loss.backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
            return loss.item()

        return [step() for _ in range(5)], step

    twin, threads = copy.deepcopy(model), torch.get_num_threads()
    torch.set_num_threads(1)  # the workers' own requests would count as misses
    try:
        expected, _ = train(twin, lambda step: step)
        losses, step = train(model, memory.planned)
    finally:
        torch.set_num_threads(threads)
    assert losses == expected
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert step.last_replay.hits > 30
    assert step.last_replay.misses == 0


def test_a_module_on_several_threads_gives_the_same_bits():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)), torch.randn(4, 8, 40, 40)
    step = memory.planned(model)
    with torch.no_grad():
        assert all(torch.equal(step(x), model(x)) for _ in range(4))
    assert step.last_replay.hits > 0


def test_onednn_frees_blocks_of_the_heap_and_of_the_arena():
    def step():
        older.clear()
        return torch.ones(64, 64).to_mkldnn().to_dense().sum()

    older = []
    plan = plan_of(step)
    older.append(torch.ones(64, 64).to_mkldnn())
    with plan.replay() as replay:
        assert step() == 64 * 64
    assert counts(replay) == (len(plan.offsets), 0, 0)


def test_tensors_in_the_arena_can_grow_be_shared_and_be_cloned_lazily():
    def step():
        grown = torch.full((N,), 1.0).resize_(2 * N)
        shared = torch.full((N,), 2.0).share_memory_()
        original = torch.full((N,), 3.0)
        clone = original._lazy_clone()
        original += 1
        return [float(x[:N].mean()) for x in (grown, shared, clone, original)]

    with plan_of(step).replay() as replay:
        assert step() == [1, 2, 3, 4]
    assert replay.hits >= 4


def test_the_profiler_still_sees_memory():
    def step():
        torch.empty(N), torch.empty(2 * N)

    def memory_events(scope):
        with torch.autograd.profiler.profile(profile_memory=True) as profile, scope:
            step()
        return [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]

    for scope in (plan_of(step).replay(), memory.record()):
        assert sorted(memory_events(scope)) == [-8 * N, -4 * N, 4 * N, 8 * N]


class TestCompiling:
    """With stand-ins for the compiler, and an empty cache."""

    @pytest.fixture(autouse=True)
    def _fresh_cache(self, monkeypatch, tmp_path):
        torch_hook.hook_torch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr(torch_hook, "_has_tried", False)
        self.cache = tmp_path / "restride"

    @pytest.fixture
    def compiles(self, monkeypatch, tmp_path):
        """Loading is real, but of a library that is not the hook, so nothing gets installed."""
        log, compiler = tmp_path / "log", tmp_path / "a compiler"
        library = np.random._common.__file__
        compiler.write_text(
            f'#!/bin/sh\necho >> "{log}"\nfor last; do :; done\ncp "{library}" "$last"\n'
        )
        compiler.chmod(0o755)
        log.touch()
        monkeypatch.setenv("CXX", str(compiler))
        load = torch_hook._load
        installer = SimpleNamespace(restride_install=lambda core: None)
        monkeypatch.setattr(torch_hook, "_load", lambda path: load(path) and installer)

        def install(version=torch.__version__):
            monkeypatch.setattr(torch, "__version__", version)
            torch_hook._install(torch)
            return len(log.read_text())

        return install

    def test_it_is_cached_by_version(self, compiles):
        assert [compiles(), compiles(), compiles("9.0"), compiles("9.0")] == [1, 1, 2, 2]
        assert len(list(self.cache.iterdir())) == 2

    def test_a_damaged_file_is_built_again(self, compiles):
        compiles()
        (library,) = self.cache.iterdir()
        content = library.read_bytes()
        library.unlink()  # it is mapped
        library.write_bytes(content[: len(content) // 2])
        assert [compiles(), compiles()] == [2, 2]

    @pytest.mark.posix
    @pytest.mark.parametrize("fault", ["is a file", "is open to all"])
    def test_an_unusable_cache_is_passed_over(self, compiles, fault):
        if fault == "is a file":
            self.cache.touch()
        else:
            self.cache.mkdir()
            self.cache.chmod(0o777)
        assert [compiles(), compiles()] == [1, 2]

    @pytest.mark.parametrize(
        ("compiler", "words"),
        [
            ("", "none was found; install g"),
            ("no-such-compiler", "CXX='no-such-compiler' was not found"),
            ("'", "was not found"),
            (shutil.which("false"), r"could not compile their hook \(exit status 1\)"),
        ],
    )
    def test_a_missing_or_failing_compiler_is_named_once(self, monkeypatch, compiler, words):
        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv("CXX", compiler)
        with pytest.warns(RuntimeWarning, match=f"PyTorch's .* unplanned.*{words}") as warnings:
            plan_of(list), plan_of(list)
        assert len(warnings) == 1
        assert not list(self.cache.iterdir())

    def test_nothing_is_compiled_until_pytorch_is_imported(self, monkeypatch):
        monkeypatch.delitem(sys.modules, "torch")
        plan_of(list)
        assert not self.cache.exists()


@pytest.mark.slow
def test_without_a_compiler_the_step_runs_and_with_one_it_is_planned(tmp_path):
    code = """
    import numpy as np, torch
    from restride import memory
    older = torch.ones(64, 64).to_mkldnn()
    step = memory.planned(lambda: torch.ones(9000).sum().item() + np.ones(9000).sum())
    assert [step() for _ in range(4)] == [18000] * 4
    del older
    print(step.last_replay.hits)
    """
    cache = {"XDG_CACHE_HOME": str(tmp_path), "CXX": ""}
    without = run_python(code, **cache, PATH="")
    assert without.stdout == "1\n"
    assert without.stderr.count("needs a C++ compiler") == 1
    for path in ({}, {"PATH": ""}):  # the second finds it in the cache
        result = run_python(code, **cache, **path)
        assert (result.stdout, result.stderr) == ("2\n", "")
