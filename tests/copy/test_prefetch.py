"""`prefetch`: order, bounds, errors, its stream, and what an early end leaves behind."""

import contextlib
import gc
import itertools
import random
import threading
import time
import types
import weakref

import numpy as np
import pytest
from support.devices import distinct, queue_of, values
from support.system import run_python

import restride as rs
from restride._api import prefetch
from restride._runtime.queue import CommandQueue


class Loader:
    """Counts upwards, in one buffer that it reuses."""

    def __init__(self, count=None, size=64):
        self.count, self.size, self.loaded = count, size, 0
        self._progress = threading.Semaphore(0)

    def __iter__(self):
        buffer = np.empty(self.size, "i4")
        for i in itertools.islice(itertools.count(), self.count):
            buffer[...] = self.loaded = i + 1
            self._progress.release()
            yield {"x": buffer, "y": [buffer[:1] * 2], "name": f"batch {i + 1}"}
            buffer[...] = -1

    def loads_more(self, count, seconds=10):
        return all(self._progress.acquire(timeout=seconds) for _ in range(count))


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "restride-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert threads() == []


@pytest.mark.parametrize("size", [64, 1 << 17])
def test_order_is_kept_although_the_loader_reuses_its_buffer(device, size):
    batches = list(rs.prefetch(Loader(12, size), device, depth=3))
    assert [distinct(batch["x"]) for batch in batches] == [{i} for i in range(1, 13)]
    assert (batches[4]["y"][0].item(), batches[4]["name"]) == (10, "batch 5")
    assert batches[0]["x"].device == device


@pytest.mark.parametrize("depth", [1, 3])
def test_it_loads_depth_batches_ahead_and_no_more(device, depth):
    loader = Loader()
    batches = rs.prefetch(loader, device, depth=depth)
    for count in (depth, 1, 1):
        assert loader.loads_more(count)
        assert not loader.loads_more(1, seconds=0.02)
        next(batches)


@pytest.mark.parametrize("culprit", ["loader", "transform", "upload"])
def test_an_exception_arrives_in_its_batchs_place(device, culprit):
    def load():
        yield from (np.array(i) for i in range(3))
        if culprit == "loader":
            raise TypeError("masked")
        yield np.ma.ones(1) if culprit == "upload" else np.array(3)

    def transform(batch):
        if batch.item() == 3:
            raise TypeError("masked")
        return batch

    batches = rs.prefetch(load(), device, depth=5, transform=transform)
    assert [next(batches).item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(TypeError, match="masked"):
        next(batches)
    assert list(batches) == []


def test_a_transform_cannot_end_the_batches_silently():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(rs.prefetch([np.ones(1)], "cpu", transform=lambda batch: next(iter(()))))


@pytest.mark.parametrize("end", ["break", "raise", "close", "never started"])
def test_an_early_end_leaves_nothing_behind(device, end):
    gc.collect()  # without the GIL, what earlier tests dropped may be freed late
    rs.synchronize()
    before, loader = device.memory_stats(), Loader(size=1 << 15)
    source = iter(loader)
    alive, batches = weakref.ref(source), rs.prefetch(source, device)
    del source
    assert loader.loads_more(2)
    if end == "close":
        next(batches)
        batches.close()
    elif end == "raise":
        with pytest.raises(KeyError):
            batches.throw(KeyError())
    elif end == "break":
        next(batches)
    del batches
    assert (threads(), alive()) == ([], None)
    assert device.memory_stats()[::2] == before[::2]


def test_a_loader_that_hangs_does_not_hang_a_break(monkeypatch):
    monkeypatch.setattr(prefetch, "_PATIENCE", 0.01)
    entered, released = threading.Event(), threading.Event()

    def load():
        yield np.ones(1)
        entered.set()
        released.wait()
        yield np.ones(1)

    for _ in rs.prefetch(load(), "cpu"):
        entered.wait()
        break
    (thread,) = threads()
    released.set()
    thread.join()


def test_the_transform_defaults_to_the_uploads_stream(device, monkeypatch):
    used, submit = set(), CommandQueue.submit

    def watched(queue, *arguments, **options):
        if threading.current_thread().name == "restride-prefetch":
            used.add(queue)
        return submit(queue, *arguments, **options)

    def transform(batch):
        planes = batch.to(None, "f4", scale=0.5, non_blocking=True)
        return {"x": rs.convert(planes), "both": rs.stack([planes] * 2, non_blocking=True)}

    monkeypatch.setattr(CommandQueue, "submit", watched)
    (batch,) = rs.prefetch([np.full(8, 6, "u1")], device, transform=transform)
    assert (distinct(batch["x"]), distinct(batch["both"])) == ({3}, {3})
    assert len(used) == 1
    assert queue_of(device) not in used


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
def test_batches_come_as_kind(device, kind):
    module = pytest.importorskip(kind)
    wanted = getattr(module, {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}[kind])
    weight = np.arange(4, dtype="f4")
    loader = [{"a": weight, "b": weight, "n": 1}]
    (batch,) = rs.prefetch(loader, device, transform=lambda tree: rs.to(tree, "cpu"), kind=kind)
    assert (isinstance(batch["a"], wanted), batch["a"] is batch["b"]) == (True, True)
    assert (batch["a"].tolist(), batch["n"]) == ([0, 1, 2, 3], 1)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pytorch_data_loader(device, workers):
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.arange(40.0).reshape(10, 4), torch.arange(10))
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=workers)
    for ours, theirs in zip(rs.prefetch(loader, device), loader, strict=True):
        assert [values(each).tolist() for each in ours] == [each.tolist() for each in theirs]


def test_bad_arguments_are_refused_at_the_call(device):
    for batches, options, error, message in [
        (3, {}, TypeError, "batches must be iterable, not int"),
        ([], {"depth": 0}, ValueError, "depth must be 1 or more"),
        ([], {"depth": 1.5}, TypeError, "depth must be an integer"),
        ([], {"transform": 3}, TypeError, "transform must be a function"),
        ([], {"kind": "pytorch"}, ValueError, "kind must be one of None, 'numpy', 'torch'"),
        (
            [],
            {"kind": "cupy" if str(device) == "cpu" else "numpy"},
            ValueError,
            "a .* cannot be on",
        ),
    ]:
        with pytest.raises(error, match=f"^prefetch: {message}"):
            rs.prefetch(batches, device, **options)


@pytest.mark.posix
@pytest.mark.slow
def test_exit_and_fork_in_the_middle():
    run_python("""
        import itertools, os, warnings, numpy as np, restride as rs
        warnings.simplefilter("ignore", DeprecationWarning)
        batches = rs.prefetch(itertools.repeat(np.ones(1 << 18)), "cpu")
        next(batches)
        if not os.fork():
            try:
                for _ in range(4):
                    next(batches)
            except RuntimeError as error:
                os._exit("forked" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("library", ["torch", "numpy", "random"])
def test_a_loader_that_shares_a_generator_with_the_loop_draws_in_turn(library):
    module = pytest.importorskip(library)
    source = getattr(module, "random", None) if library == "numpy" else module
    seed = getattr(source, "manual_seed", None) or source.seed

    def draw():
        return float(module.rand(()) if library == "torch" else source.random())

    def run(wrap):
        seed(0)
        return [(batch.item(), draw()) for batch in wrap(np.array(draw()) for _ in range(30))]

    with pytest.warns(RuntimeWarning, match="global random generator.*workers"):
        assert run(lambda loader: rs.prefetch(loader, "cpu")) == run(iter)


@pytest.mark.filterwarnings("error")
def test_loaders_that_shuffle_draw_their_seeds_as_they_would_without_it():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.arange(30), batch_size=5, shuffle=True)

    def run(wrap):
        torch.manual_seed(0)
        pairs = zip(wrap(loader), wrap(loader), strict=True)
        time.sleep(0.02)
        return torch.rand(1).item(), [(one.tolist(), other.tolist()) for one, other in pairs]

    assert run(lambda batches: rs.prefetch(batches, "cpu", kind="torch")) == run(iter)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("loads_that_draw", "loop_draws"), [(1, True), (9, False)])
def test_draws_that_cannot_meet_leave_it_loading_ahead(loads_that_draw, loop_draws):
    loader = Loader()

    def load():
        for i, batch in enumerate(loader):
            yield batch | {"noise": i < loads_that_draw and random.random()}

    batches = rs.prefetch(load(), "cpu", depth=3)
    for _ in range(2):
        next(batches)
        assert not loop_draws or random.random() < 1
    assert loader.loads_more(5)
    batches.close()


def loading_threads(monkeypatch, slow_from=None, block=contextlib.nullcontext):
    """Whether each of 40 batches was loaded by the consumer."""
    clock = types.SimpleNamespace(monotonic=time.monotonic, now=0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(prefetch, "time", clock)

    def load(consumer=threading.current_thread()):  # noqa: B008
        with_block = block()
        for i in range(40):
            clock.now += slow_from is not None and i >= slow_from
            batch = np.array(i), threading.current_thread() is consumer
            if isinstance(with_block, contextlib.nullcontext):
                yield batch
            else:
                with with_block:
                    yield batch

    batches = list(rs.prefetch(load(), "cpu"))
    assert [number.item() for number, _ in batches] == list(range(40))
    return [is_inline for _, is_inline in batches]


def test_quick_loads_for_the_cpu_move_to_the_consumer_and_slow_ones_back(monkeypatch):
    inline = loading_threads(monkeypatch, slow_from=20)
    assert (any(inline[:8]), all(inline[12:20]), any(inline[22:])) == (False, True, False)


def test_a_loader_inside_a_with_block_stays_on_its_thread(monkeypatch):
    assert not any(loading_threads(monkeypatch, block=threading.RLock))
    assert not any(loading_threads(monkeypatch, block=contextlib.suppress))  # written in Python
