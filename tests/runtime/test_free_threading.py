"""Races that only a Python without the GIL can have. With the GIL, these check the same results."""

import gc
import itertools
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import tuned
from support.system import run_python

import restride as rs
from restride._backends.backlog import Backlogs
from restride._core import _native
from restride._runtime import locking
from restride._runtime.event import DONE, Event
from restride._runtime.pending import Pending

pytestmark = pytest.mark.slow

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
SECONDS = 0.7 if IS_FREE_THREADED else 0.05


def race(*works):
    """Calls each over and over, on a thread of its own, until time is up or one of them raises."""
    start, is_over = threading.Barrier(len(works)), threading.Event()

    def repeat(work):
        start.wait()
        deadline = time.monotonic() + SECONDS
        try:
            while not is_over.is_set() and time.monotonic() < deadline:
                for _ in range(20):
                    work()
        finally:
            is_over.set()

    with ThreadPoolExecutor(len(works)) as pool:
        list(pool.map(repeat, works))
    gc.collect()  # an object that another thread made may be waiting for that thread to free it


def test_no_module_turns_the_gil_on():
    code = f"""
        import sys, numpy as np, restride as rs, restride._cli, restride._core._solver
        rs.to({{"x": rs.view(np.ones(3))}}, "cpu", dtype="bfloat16")
        assert getattr(sys, "_is_gil_enabled", lambda: True)() == {not IS_FREE_THREADED}
    """
    run_python(code)
    assert getattr(sys, "_is_gil_enabled", lambda: True)() == (not IS_FREE_THREADED)


def test_first_calls_on_many_threads_at_once():
    code = """
        import gc, threading, numpy as np, restride as rs
        from concurrent.futures import ThreadPoolExecutor
        x = np.arange(6.0).reshape(2, 3)
        calls = [
            lambda: rs.convert(x, "bf16", order="F", rounding="nearest"),
            lambda: rs.convert(rs.view(x)).numpy(),
            lambda: rs.stack(x, kind="numpy"),
            lambda: rs.to({"x": x}, "cpu", non_blocking=True)["x"].numpy(),
            lambda: rs.rearrange(x, "a b -> a b"),
            lambda: rs.memory.planned(rs.convert)(x),
            lambda: gc.collect() * 0 + x,
        ] * 2
        start = threading.Barrier(len(calls))
        with ThreadPoolExecutor(len(calls)) as pool:
            for result in pool.map(lambda call: (start.wait(), call())[1], calls):
                assert np.array_equal(result, x)
    """
    run_python(code)


def test_exports_lose_no_count():
    tensor = rs.empty(4, "float32")
    kept = tensor.numpy()
    race(tensor.numpy, tensor.numpy, tensor.__dlpack__, lambda: memoryview(tensor))
    assert tensor._storage.exports == 1
    del kept
    assert tensor._storage.exports == 0


def test_one_thread_alone_consumes_a_capsule():
    tensor = rs.empty(4, "float32")
    offered = [tensor.__dlpack__()]

    def consume():
        try:
            _native.from_capsule(offered[0], "x", False)
        except BufferError:
            return
        offered[0] = tensor.__dlpack__()

    race(consume, consume, consume)
    offered.clear()
    gc.collect()
    assert tensor._storage.exports == 0


def test_the_fields_of_a_storage_and_a_loan_change_under_readers():
    tensor, loan = rs.empty(4, "float32"), _native.Loan([1], None)

    def write():
        tensor._storage.pending, tensor._storage.origin, loan.value = Pending(), [1], [1]

    def read():
        tensor._storage.settle(True)
        assert tensor._storage.origin == loan.value == [1]

    write()
    race(write, write, read, read)


def refill(items, *contents):
    """A call that gives a list new items, and new memory for them."""

    def change():
        items.clear()
        items.extend(make() for make in contents)

    return change


def test_a_list_of_axes_changes_during_the_call():
    x, axes = np.arange(6.0).reshape(2, 3), []

    def convert():
        result = _native.convert_if_plain(x, None, axes, axes, None, None, False, "trunc")
        assert result is None or result.tolist() == x.T.tolist()

    race(refill(axes, lambda: np.long(1), lambda: np.long(0)), convert, convert)


def test_a_list_of_factors_changes_during_the_call():
    x, factors = np.ones(40), []

    def convert():
        result = _native.convert_if_plain(x, None, None, "C", factors, None, False, "trunc")
        assert result is None or result.sum() == 80

    race(refill(factors, *[lambda: np.float64(2)] * 40), convert, convert)


@pytest.mark.parametrize("branch", [dict, list])
def test_a_tree_changes_during_the_call(branch):
    def new_tree(value):
        leaves = [np.full(3, value) for _ in range(4)]
        return dict(enumerate(leaves)) if branch is dict else leaves

    tree = new_tree(7.0)

    def change():
        for key in range(4):
            tree[key] = np.full(3, 7.0)

    def read():
        dst = new_tree(0.0)
        rs.copyto(dst, tree)
        results = [dst, rs.to(tree, kind="numpy")]
        if branch is list:
            results.append(rs.stack(tree, kind="numpy"))
        assert all(result[key].tolist() == [7] * 3 for result in results for key in range(4))

    race(change, change, read, read)


def test_a_pool_lends_each_block_to_one_thread_and_loses_none():
    cache, returned = _native.BlockCache(), []

    def borrow():
        loan = _native.Loan(None, returned)
        cache.put_back(returned)
        if not cache.take(512, 1 << 30, loan):
            cache.add([], 512, loan)
        users = loan.value[0]
        users.append(None)
        assert len(users) == 1
        users.pop()

    race(*[borrow] * 4)
    cache.put_back(returned)
    assert cache.stats()[0] == 0


def test_work_is_not_done_while_a_write_replaces_a_read():
    class Stalled:
        def reap(self, event):
            return False

    unfinished = Event()
    unfinished._queue = Stalled()
    latest = [Pending()]
    latest[0].write = unfinished

    def submit():
        pending = Pending()
        pending.write, pending.reads = DONE, {"queue": unfinished}
        latest[0] = pending
        for _ in range(5):
            pass
        pending.write, pending.reads = unfinished, {}  # as `CommandQueue.submit` does

    def look():
        assert not latest[0].is_done

    race(submit, look, look)


def test_threads_take_turns_to_drain_backlogs():
    backlogs = Backlogs()
    race(*[backlogs.drain] * 4)
    assert not backlogs._turn


def test_the_collector_runs_while_a_thread_asks_whether_it_does():
    def collect():
        for phase in (
            "start",
            "stop",
        ):  # the real one would mostly keep the others stopped
            for callback in callbacks:
                callback(phase, {})

    callbacks = [c for c in gc.callbacks if getattr(c, "__self__", None) is locking._phases]
    assert callbacks
    race(collect, locking.is_inside_a_call, locking.is_inside_a_call)
    assert not locking.is_inside_a_call()


def test_calls_on_one_tensor_never_interleave():
    shared = rs.convert(rs.view(np.zeros(2000, "int32")))
    values = itertools.count()

    def write():
        rs.copyto(shared, next(values))

    def read():
        seen = rs.convert(shared).numpy()
        assert (seen == seen[0]).all()

    race(write, write, read, read)


def test_settings_change_during_copies():
    x = np.arange(1 << 16, dtype="int32").reshape(256, -1)
    counts = itertools.cycle((1, 2, 3))

    def convert():
        assert np.array_equal(rs.convert(x, "float32", axes=(1, 0)), x.T)

    with tuned(threads=1, thread_share=1):
        race(lambda: rs.set_num_threads(next(counts)), convert, convert)


def test_a_planned_step_on_many_threads():
    @rs.memory.planned
    def step(x):
        return (x * 2 + 1) * 2

    def run(value):
        x = np.full(5000, value)
        return lambda: np.testing.assert_array_equal(step(x)[::999], 4 * value + 2)

    race(*map(run, range(4)))
