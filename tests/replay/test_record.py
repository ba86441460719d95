import threading

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from support.peers import Peer
from support.replay import N, chain

import restride as rs
from restride import memory
from restride.memory import _record

torch = Peer("torch")


def lifetimes(trace):
    return [(b.lower, b.upper, b.size) for b in trace.buffers]


def test_lifetimes_are_counted_in_requests():
    with memory.record() as trace:
        result = chain()
    assert (result == 4).all()
    assert lifetimes(trace) == [(0, 2, 8 * N), (1, 3, 8 * N), (2, 4, 8 * N), (3, 4, 8 * N)]
    assert memory.solve(trace).height == 2 * 8 * N


def test_all_three_sources_are_seen():
    x = np.ones(N)
    with memory.record() as trace:
        np.zeros(5000, "uint8")
        torch.empty(N)
        rs.convert(x, "float16")
        kept = rs.empty(N, "uint8")
    assert [b.size for b in trace.buffers] == [5056, 4 * N, 2 * N, kept.nbytes]
    assert trace._details["requests"] == {
        "source": ["numpy", "torch", "restride", "restride"],
        "bytes": [5000, 4 * N, 2 * N, N],
        "results": [3],
    }


def test_small_requests_older_arrays_and_other_threads_are_left_out():
    older = [np.ones(N), torch.ones(N)]
    with memory.record() as trace:
        np.empty(4095, "uint8"), torch.empty(4095, dtype=torch.uint8), torch.empty(0)
        older.clear()
        thread = threading.Thread(target=lambda: (torch.empty(N), rs.empty(N, "uint8")))
        thread.start()
        thread.join()
        np.empty(4096, "uint8")
    assert lifetimes(trace) == [(0, 1, 4096)]


def test_a_free_on_another_thread_is_seen():
    with memory.record() as trace:
        arrays = [np.empty(N)]
        thread = threading.Thread(target=arrays.clear)
        thread.start()
        thread.join()
        np.empty(N)
    assert [b.upper for b in trace.buffers] == [1, 2]


def test_the_innermost_block_takes_the_requests():
    with memory.record() as outer:
        first = np.empty(N)
        with memory.record() as inner:
            np.empty(2 * N)
            del first
        np.empty(3 * N)
    assert lifetimes(outer) == [(0, 1, 8 * N), (1, 2, 24 * N)]
    assert lifetimes(inner) == [(0, 1, 16 * N)]


def test_an_exception_leaves_the_trace_so_far_and_numpy_as_it_was():
    before = get_handler_name()
    with pytest.raises(KeyError), memory.record() as trace:  # noqa: PT012
        assert get_handler_name() != before
        np.empty(N)
        raise KeyError
    np.empty(N)
    assert len(trace.buffers) == 1
    assert get_handler_name() == before


def test_an_empty_block_can_be_planned_and_replayed():
    with memory.record() as trace:
        pass
    with memory.solve(trace).replay() as replay:
        np.empty(N)
    assert (len(trace.buffers), replay.hits, replay.misses) == (0, 0, 1)


def test_too_many_requests_are_refused(monkeypatch):
    monkeypatch.setattr(_record, "MAX_BUFFERS", 3)
    with pytest.raises(ValueError, match=r"made 4 requests.*record one step"), memory.record():
        chain()


def test_a_trace_cannot_be_used_before_its_block_ends(tmp_path):
    with memory.record() as trace:
        for use in (memory.solve, lambda t: t.buffers, lambda t: t.save(tmp_path / "a.json")):
            with pytest.raises(RuntimeError, match="still running; use the trace after it"):
                use(trace)
        assert repr(trace) == "<Trace: recording>"
    assert repr(trace) == "<Trace of 0 buffers>"
