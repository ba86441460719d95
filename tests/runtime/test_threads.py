import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import tuned
from support.system import run_python

import restride as rs

PRELUDE = """
    import os, numpy as np, restride as rs
    def tasks():
        return len(os.listdir("/proc/self/task"))
    x = np.arange(1 << 22, dtype="float32").reshape(2048, -1)
    def check():
        assert np.array_equal(rs.convert(x, "float64", axes=(1, 0)), x.T)
"""


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError)])
def test_bad_thread_counts(n, error):
    with pytest.raises(error, match="set_num_threads: n must be"):
        rs.set_num_threads(n)


@pytest.mark.linux
def test_workers_start_on_demand_and_again_after_fork():
    run_python(
        PRELUDE
        + """
    assert rs.get_num_threads() == 3
    before = tasks()
    rs.convert(x[:8], "float64")
    assert tasks() == before
    check()
    assert tasks() == before + 2
    child = os.fork()
    if child == 0:
        check()
        os._exit(0 if tasks() == 3 else 1)
    assert os.waitpid(child, 0)[1] == 0
    check()
    """,
        RESTRIDE_NUM_THREADS="3",
    )


@pytest.mark.linux
def test_the_default_follows_affinity():
    run_python(
        PRELUDE
        + f"""
    os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
    before = tasks()
    check()
    assert (rs.get_num_threads(), tasks()) == (1, before)
    """
    )


@pytest.mark.linux
@pytest.mark.unsanitized  # a child can inherit the lock of AddressSanitizer's own malloc
def test_fork_and_exit_while_other_threads_copy():
    run_python(
        PRELUDE
        + """
    import threading
    def copy_for_ever():
        while True:
            rs.convert(x, "float16", axes=(1, 0))
    for _ in range(2):
        threading.Thread(target=copy_for_ever, daemon=True).start()
    for _ in range(5):
        child = os.fork()
        if child == 0:
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """,
        RESTRIDE_NUM_THREADS="2",
    )


def test_concurrent_callers():
    def copy(seed):
        x = np.random.default_rng(seed).integers(1000, size=(300 + seed, 500), dtype="int32")
        return all(np.array_equal(rs.convert(x, "f4", axes=(1, 0)), x.T) for _ in range(20))

    with tuned(threads=3, thread_share=1), ThreadPoolExecutor(6) as callers:
        assert all(callers.map(copy, range(12)))


def test_python_runs_while_a_copy_does():
    # Only a thread that holds the GIL during a copy can see that copy half done.
    dst = np.zeros(32 << 20, "uint8")
    is_seen = threading.Event()

    def fill():
        value, deadline = 0, time.monotonic() + 60  # on a busy machine it takes many tries
        while not is_seen.is_set() and time.monotonic() < deadline:
            value ^= 1
            rs.copyto(dst, np.array(value, "uint8"))

    view = memoryview(dst)
    with tuned(threads=1):
        filler = threading.Thread(target=fill)
        filler.start()
        while filler.is_alive() and not is_seen.is_set():
            if len(set(view[:: len(view) - 1].tolist())) == 2:
                is_seen.set()
        filler.join()
    assert is_seen.is_set()
