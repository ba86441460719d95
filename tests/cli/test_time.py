import json
import re
import shlex
import sys
import warnings
import zipfile
from pathlib import Path

import pytest
from support.clock import hide_gpus, inject_clock
from support.system import run_python

import restride as rs
from restride._cli import main
from restride._cli.time import inputs, statements

QUICK = "--warmup 1 --iter 2"


@pytest.fixture
def clock(monkeypatch):
    """Statements reach it through TICK."""
    return inject_clock(monkeypatch)


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    hide_gpus(monkeypatch)


TICK = "-s 'from restride._timing.sampler import clock' -s 'tick = clock.advance'"


def test_one_statement(command, clock):
    status, out, err = command(f"time {TICK} 'tick(0.014)' --bytes 28_000_000")
    assert (status, err) == (0, "")
    assert out.splitlines()[1].split()[:3] == ["tick(0.014)", "14.0", "ms"]
    assert out.splitlines()[1].endswith("2.00")


def test_several_are_compared_with_the_first(command, clock):
    out = command(f"time {TICK} 'tick(.01)' 'tick(.02)' 'tick(.01)'").out
    assert "tick(.02) / tick(.01) = 2.000 (2.000 to 2.000): slower" in out
    assert "tick(.01) (3) / tick(.01) = 1.000 (1.000 to 1.000): cannot tell" in out


def test_flags_may_stand_between_statements(command, clock):
    out = command(f"time 'tick(1)' {TICK} 'tick(2)' --bytes 2.5e9 'tick(4)' --json").out
    timings = [(timing["name"], timing["nbytes"]) for timing in json.loads(out)["timings"]]
    assert timings == [(f"tick({n})", 2_500_000_000) for n in (1, 2, 4)]


@pytest.mark.posix
def test_what_c_and_child_processes_print_stays_out_of_the_json(capfd):
    statement = "os.system('echo child'); ctypes.CDLL(None).printf(b'C'); os.write(1, b'raw')"
    assert main(["time", "-s", "import ctypes, os", statement, "--json", *QUICK.split()]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["format"] == "restride-timing"
    assert [err.count(text) for text in ("child", "C", "raw")] == [4] * 3


def test_what_the_setup_defines_can_be_pickled(command):
    ours = sys.modules["__main__"]
    assert (
        command(f"time -s 'import pickle\nclass A: pass' 'pickle.dumps(A())' {QUICK}").status == 0
    )
    assert sys.modules["__main__"] is ours


def test_a_signal_is_not_blamed_on_the_statement(command):
    status, _, err = command("time -s 'import signal' 'signal.raise_signal(signal.SIGTERM)'")
    assert (status, err) == (143, "restride time: stopped by SIGTERM\n")


def test_json_is_alone_on_standard_output_and_loads(command, clock):
    status, out, err = command(f"time {TICK} 'print(1); tick(2)' --warmup 3 --iter 5 --json")
    assert (status, err) == (0, "1\n" * 9)
    Path("t.json").write_text(out)
    timing = rs.Timing.load("t.json")
    assert ([sample.wall for sample in timing.samples], timing.warmup) == ([2] * 5, 3)


@pytest.mark.parametrize(
    ("code", "returned"),
    [
        ("x + 1", 2),
        ("x + 1; x + 2", (2, 3)),
        ("x += 4", 5),
        ("y: int = x; del y", 1),
        ("d = {}; d['a'] = 7", ({"a": 7}, 7, {"a": 7})),
        ("rows[0] = 7", (7, [7])),
        ("rows[0][0] += 2", [[3]]),
        ("  for i in range(3):\n    if i: i * x\n    if i > 5: 9", (2, None)),
        ("def f():\n  7\n  return x\nf()", 1),
        ("import math; [x + i for i in range(2)]", [1, 2]),
        ("# nothing", None),
    ],
)
def test_a_statement_returns_all_that_it_computes(code, returned):
    (fn,) = statements.prepare([code], ["x = 1; rows = [[x]]"]).values()
    assert fn() == returned


def test_an_assigned_jax_array_is_waited_for(command):
    pytest.importorskip("jax")
    out = command(f"time -s 'import jax.numpy as jnp; x = jnp.ones(4)' 'y = x + x' {QUICK}").out
    assert "Waited for JAX arrays." in out


def test_a_statement_that_raises_shows_its_own_traceback(command):
    Path("my_timed_module.py").write_text("def f():\n    open('absent')\n")
    status, out, err = command("time -s 'import my_timed_module as m' pass 'y = 1\nm.f()'")
    del sys.modules["my_timed_module"]
    assert (status, out) == (1, "")
    assert err.splitlines()[:3] == [
        "Traceback (most recent call last):",
        '  File "<statement 2>", line 2, in statement',
        "    m.f()",
    ]
    assert err.count('  File "') == 2
    assert err.splitlines()[-2].startswith("FileNotFoundError")


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("-s 1/0 pass", '"<setup>", line 1'),
        ("'x +'", "SyntaxError"),
        ("'return 1'", "'return' outside function"),
        ("'raise SystemExit'", "SystemExit"),
        ("'raise KeyboardInterrupt'", "KeyboardInterrupt"),
        ("-s 'import asyncio' 'raise asyncio.CancelledError'", "CancelledError"),
        ("'if 1:' '  pass'", "put a block's lines in one"),
    ],
)
def test_other_failures_of_the_code(command, line, shown):
    status, out, err = command(f"time {line}")
    assert (status, out) == (1, "")
    assert shown in err
    assert ".py" not in err


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 1, "nothing to time"),
        ("pass --model m.pt", 1, "no statements"),
        ("pass --device cuda", 1, "--device is for models"),
        ("pass --iter 3 --max-time 1", 1, "when to stop"),
        ("pass --planned --warmup 1", 1, "3 or more"),
        ("-s 'async def f(): pass' 'f()'", 1, "coroutine"),
        ("pass --iter 0", 2, "1 or more"),
        ("pass --bytes 1.25e1", 2, "whole number"),
        ("pass --iter 2 pass --fast", 2, "--fast"),
        ("pass --max-time nan", 2, "seconds"),
    ],
)
def test_wrong_flags(command, line, status, cause):
    assert cause in command(f"time {line}").refusal(status)


# Models


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    import torch

    class Joiner(torch.nn.Module):
        def forward(self, xs: list[torch.Tensor]):
            return torch.cat(xs)

    folder = tmp_path_factory.mktemp("models")
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(net, torch.ones(1, 3, 8, 8)), folder / "script.pt")
        torch.jit.save(torch.jit.trace(net[1], torch.ones(8)), folder / "relu.pt")
        torch.jit.save(torch.jit.script(Joiner()), folder / "list.pt")
        torch.jit.save(torch.jit.script(torch.nn.Module()), folder / "headless.pt")
    torch.save(net.state_dict(), folder / "weights.pt")
    (folder / "text.pt").write_text("hello")
    (folder / "empty.pt").touch()
    (folder / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "cut.pt").write_bytes((folder / "script.pt").read_bytes()[:900])
    with zipfile.ZipFile(folder / "hollow.pt", "w") as archive:
        archive.writestr("m/constants.pkl", "")
    return folder


@pytest.fixture
def seen(monkeypatch):
    """Each call's inputs, with the model."""
    from restride._cli.time import model_file

    calls, load = [], model_file.load

    def spy(*arguments):
        model = load(*arguments)
        return model._replace(call=lambda x: calls.append((model.module, x)) or model.call(x))

    monkeypatch.setattr(model_file, "load", spy)
    return calls


def test_torchscript(command, models, seen):
    import torch

    flags = "--input-dims 2x3x8x8 --input-type float --memory-format channels_last --json"
    status, out, err = command(f"time --model {models}/script.pt {flags} {QUICK}")
    assert (status, err, len(seen)) == (0, "", 4)
    module, (x,) = seen[0]
    assert (x.shape, x.dtype, x.stride()) == ((2, 3, 8, 8), torch.float32, (192, 1, 24, 3))
    assert next(module.parameters()).stride() == (27, 1, 9, 3)
    assert json.loads(out)["model"]["inputs"] == [
        {"shape": [2, 3, 8, 8], "dtype": "float32", "memory_format": "channels_last"}
    ]
    assert torch.is_grad_enabled()


@pytest.mark.slow
def test_an_exported_model_knows_its_inputs(command, seen):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(5, 4)

        def forward(self, tokens, times, *, gain):
            return {"y": self.table(tokens) * gain * times}

    arguments = (torch.zeros(2, 6, dtype=torch.int64), 3), {"gain": torch.ones(4)}
    dynamic = {"tokens": {0: torch.export.Dim("batch")}, "times": None, "gain": None}
    torch.export.save(torch.export.export(Net(), *arguments, dynamic_shapes=dynamic), "net.pt2")
    Path("net.pt2").rename("net.bin")
    status, out, err = command(f"time --model net.bin {QUICK}")
    assert (status, err) == (0, "")
    assert out.splitlines()[0].endswith(": (2, 6) int64, (4,) float32")
    assert command(f"time --model net.bin --input-dims '9,6;4' {QUICK}").status == 0
    assert seen[-1][1][0].shape == (9, 6)
    refusal = command("time --model net.bin --input-dims 2,7 --input-dims 4").refusal()
    assert "exported with (2, 6) int64, (4,) float32" in refusal

    with zipfile.ZipFile("hollow.pt2", "w") as archive:
        archive.writestr("m/archive_format", "pt2")
    assert "cannot load" in command("time --model hollow.pt2").refusal()


def test_a_model_that_takes_a_list_gets_all_the_inputs_and_they_differ(command, models, seen):
    assert command(f"time --model {models}/list.pt --input-dims '4;4' {QUICK}").status == 0
    first, second = seen[0][1]
    assert first.tolist() != second.tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_an_exported_model_keeps_its_memory_format_unless_told(command, seen):
    import torch

    net = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = torch.ones(2, 3, 8, 8).to(memory_format=torch.channels_last)
    torch.export.save(torch.export.export(net, (x,)), "net.pt2")
    for flag, is_contiguous in [("", False), ("--memory-format contiguous", True)]:
        assert command(f"time --model net.pt2 {flag} {QUICK}").status == 0
        module, (x,) = seen[-1]
        assert x.is_contiguous() == module.weight.is_contiguous() == is_contiguous


@pytest.mark.slow
def test_transfers_are_timed_only_when_asked(models):
    line = shlex.split(f"time --model {models}/relu.pt --input-dims 8 --device lazy {QUICK}")
    out = run_python(f"""
        import torch._lazy.ts_backend
        from restride._cli import main

        torch._lazy.ts_backend.init()
        assert main({line}) == main({line} + ["--include-transfers"]) == 0
    """).stdout
    without, included = out.split("with transfers")
    assert "Waited for a download from lazy:0." in without
    assert "Nothing to wait for." in included


def test_a_planned_statement_is_replayed(command):
    line = "time -s 'import numpy as np' 'np.ones(10**5).sum()' --planned --max-time 0"
    status, out, _ = command(line)
    assert status == 0
    assert re.search(r"the plan served (\d+) of \1 allocations", out)
    assert "nothing to replay" in command(line.replace(".sum()", "")).out


@pytest.mark.slow
def test_a_planned_model_is_replayed(models):
    line = f"time --model {models}/script.pt --input-dims 1,3,256,256 --planned --iter 2 --json"
    out = run_python(f"from restride._cli import main; main({shlex.split(line)})").stdout
    (counts,) = json.loads(out)["planned"].values()
    assert counts["hits"] > 0 == counts["misses"]


def test_transfers_on_the_cpu_warn(command, models):
    line = f"time --model {models}/script.pt --input-dims 1,3,8,8 --include-transfers {QUICK}"
    status, _, err = command(line)
    assert status == 0
    assert "nothing to move" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.pt", "No such file"),
        (".", "Is a directory"),
        ("text.pt", "no PyTorch model"),
        ("empty.pt", "no PyTorch model"),
        ("pointer.pt", "git lfs pull"),
        ("cut.pt", "unfinished"),
        ("hollow.pt", "cannot load"),
        ("headless.pt", "no forward method"),
        ("list.pt", "takes 1 or more inputs"),
        ("weights.pt", "from torch.save"),
        ("script.pt", "takes 1 input but --input-dims describes 0"),
        ("script.pt --input-dims '1,3,8,8;2'", "describes 2"),
        ("script.pt --input-dims 1,4,8,8", "to have 3 channels"),
        ("script.pt --input-dims 1,3,8,8 --input-type half", "fails on (1, 3, 8, 8) float16"),
        ("script.pt --input-dims 1,3,8,8 --input-type real", "no PyTorch dtype"),
        ("script.pt --input-dims 1,3,8,8 --input-type 'float;int'", "2 values for 1 input"),
        ("script.pt --input-dims 3,8,8 --memory-format channels_last", "needs 4 axes"),
        ("script.pt --input-dims 3,8,8 --memory-format nchw", "choose from contiguous"),
        ("script.pt --input-dims 99999,3,99999,99999", "smaller --input-dims"),
        ("script.pt --device cuda:99", "cannot use the device"),
        ("script.pt --device gpu", "cannot use the device"),
        ("script.pt --device meta", "computes nothing"),
        *(
            (f"script.pt --input-dims={x}", "no shape")
            for x in ("", "1,,3", "-1,3", "0", "1.5", "N,3")
        ),
    ],
)
def test_bad_models_and_inputs_get_one_line(command, models, line, cause):
    assert cause in command(f"time --model {models}/{line}").refusal()


@pytest.mark.parametrize(
    "text", ["1,3,8", "1X3x8", "1 3 8", "[1, 3, 8]", " (1,3,8,) ;", "1\u00d73\u00d78"]
)
def test_ways_to_write_a_shape(text):
    assert inputs.parse_shapes([text, "()"]) == [(1, 3, 8), ()]


def test_one_memory_format_is_for_the_inputs_that_it_fits():
    formats = inputs.formats_for(["channels_last"], [(1, 3, 8, 8), (1, 5)])
    assert formats == ["channels_last", "contiguous"]


def save_onnx(path, length):
    from onnx import TensorProto, helper, save

    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [length]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


def test_models_are_compared_and_may_be_onnx(command, models):
    save_onnx("open.onnx", "n")
    line = (
        f"time -s 'import math' --model {models}/relu.pt --model open.onnx --input-dims 8 {QUICK}"
    )
    status, out, err = command(f"{line} --json")
    assert (status, err) == (0, "")
    assert [each["kind"] for each in json.loads(out)["models"].values()] == ["TorchScript", "ONNX"]
    assert "ONNX model on cpu: (8,) float32" in command(line).out
    assert "leaves lengths of x open" in command("time --model open.onnx").refusal()
    assert "cannot use the device" in command("time --model open.onnx --device mps").refusal()
    save_onnx("fixed.onnx", 4)
    assert command(f"time --model fixed.onnx --model fixed.onnx {QUICK}").status == 0
    refusal = command("time --model fixed.onnx --model open.onnx --input-dims 8").refusal()
    assert "fixed.onnx fails on (8,) float32" in refusal


@pytest.mark.slow
def test_an_export_of_a_transformers_model_in_a_new_process(tmp_path, monkeypatch):
    import torch
    from transformers import BertConfig, BertModel

    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9}
    model = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)).eval()
    torch.export.save(torch.export.export(model, (torch.ones(1, 4, dtype=int),)), "bert.pt2")
    line = shlex.split(f"time --model {Path('bert.pt2').resolve()} {QUICK}")
    out = run_python(f"from restride._cli import main; assert not main({line})").stdout
    assert "(1, 4) int64" in out
