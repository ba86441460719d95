"""The engine keeps its last 64 plans, for all threads and for forked children."""

import itertools

import numpy as np
import pytest
from support.engines import tuned
from support.system import run_python

import restride as rs

# Threads make more kinds of copy than the cache holds. Each is long enough to release the GIL.
BUSY_THREADS = """
    import itertools, os, random, signal, threading
    import numpy as np, restride as rs
    from restride._core import _native

    _native.set_tuning(_native.tuning() | {"small_copy": 0, "cached_copy": 0})
    cube = np.random.default_rng(0).integers(2**16, size=(24, 32, 40), dtype="uint16")
    views = [
        cube[:length].transpose(axes)
        for length in range(8, 25)
        for axes in itertools.permutations(range(3))
    ]

    def copies_are_right(seed, count):
        chosen = random.Random(seed).choices(views, k=count)
        return all([np.array_equal(rs.convert(view), view) for view in chosen])

    def keep_copying(seed):
        while len(verdicts) < 40 or not is_over.is_set():
            verdicts.append(copies_are_right(seed + 4 * len(verdicts), 50))

    verdicts, is_over = [], threading.Event()
    threads = [threading.Thread(target=keep_copying, args=[i], daemon=True) for i in range(4)]
    for thread in threads:
        thread.start()
"""
FINISH = """
    is_over.set()
    for thread in threads:
        thread.join()
    assert len(verdicts) >= 40 and all(verdicts)
"""


def test_threads_share_and_evict_plans():
    run_python(BUSY_THREADS + FINISH)


@pytest.mark.posix
@pytest.mark.unsanitized  # a child can inherit the lock of AddressSanitizer's own malloc
def test_a_child_forked_among_busy_threads_can_copy():
    forks = """
    for seed in range(20):
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not copies_are_right(seed, 30))
        assert os.wait()[1] == 0
    """
    run_python(BUSY_THREADS + forks + FINISH)


def test_copies_that_differ_only_in_alignment_or_cast_are_each_right():
    values = np.random.default_rng(0).integers(100, size=96 * 128 + 16)
    cases = itertools.product(["i4", "f4"], ["i4", "f4", ">f4"], [0, 1, 8], [0, 3, 4])
    with tuned(small_copy=0, cached_copy=0, streamed_copy=0):
        for source, target, src_start, dst_start in cases:
            src = values.astype(source)[src_start:][: 96 * 128].reshape(96, 128).T
            found, wanted = np.zeros((2, values.size), target)
            rs.copyto(found[dst_start:][: src.size].reshape(src.shape), src, casting="unsafe")
            wanted[dst_start:][: src.size] = src.ravel()
            assert np.array_equal(found, wanted), (source, target, src_start, dst_start)
