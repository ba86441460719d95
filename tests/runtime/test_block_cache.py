"""The policy that the host's pool and the devices' share."""

import time

import numpy as np
import pytest
from support.system import run_python

from restride._core import _native

PLENTY = 1 << 50


class Pool:
    """The cache over memory that is only a number."""

    def __init__(self, *period):
        self.cache, self.returned, self.allocations = _native.BlockCache(*period), [], 0

    def take(self, size, capacity=PLENTY):
        loan = _native.Loan(None, self.returned)
        self.cache.put_back(self.returned)
        if not self.cache.take(size, capacity, loan):
            self.cache.take_outgrown(size)
            self.cache.add(size, size, loan)
            self.allocations += 1
        while self.cache.take_surplus(capacity) is not None:
            pass
        return loan

    @property
    def reserved(self):
        return self.cache.stats()[1]


def test_a_larger_block_serves_a_smaller_request():
    pool = Pool()
    pool.take(1600)
    for size in np.random.default_rng(0).integers(400, 1600, 200):
        loan = pool.take(int(size))
        assert pool.cache.stats() == (size, 1600)
        del loan
    assert pool.allocations == 1


def test_it_fits_tightly_when_memory_is_scarce():
    pool = Pool()
    pool.take(1600)
    assert [pool.take(size, 3000).value[1] for size in (1500, 800)] == [1600, 800]


def test_results_that_stay_waste_little():
    pool, kept = Pool(), []
    for _ in range(500):
        pool.take(1600)
        kept.append(pool.take(400))
    assert pool.reserved <= 1.2 * 500 * 400


def test_growing_requests_leave_no_trail():
    pool = Pool()
    for size in range(1000, 100_000, 1000):
        pool.take(size)
        assert pool.reserved <= size + 1000


def test_a_loop_settles_whatever_its_sizes():
    rng = np.random.default_rng(0)
    for _ in range(50):
        pool, live = Pool(), {}
        step = [(int(rng.integers(5)), int(10 ** rng.uniform(2, 5))) for _ in range(30)]
        for turn in range(12):
            pool.allocations *= turn < 10
            for slot, size in step:
                live[slot] = pool.take(size)
            live.clear()
        assert pool.allocations == 0


def test_idle_memory_goes_once_its_use_is_no_longer_recent():
    pool = Pool(0.001)
    resident = pool.take(10**9)
    pool.take(10**6)
    for _ in range(3):
        time.sleep(0.002)
        pool.take(100)
    assert pool.reserved == resident.value[1] + 100


def test_a_slow_loop_keeps_its_blocks():
    pool = Pool(0.001)
    for _ in range(5):
        time.sleep(0.003)
        pool.take(10**6)
    assert pool.allocations == 1


@pytest.mark.parametrize("wrap", ["", "rs.memory.planned"])
def test_ever_longer_results_hold_little_host_memory(wrap):
    run_python(f"""
        import numpy as np, restride as rs
        step, most = {wrap}(lambda x: rs.convert(x, "f4")), 0
        for length in range(40_000, 4_000_000, 40_000):
            result = step(np.zeros(length, "u1"))
            most = max(most, rs.Device("cpu").memory_stats().reserved)
            size = result.nbytes
            del result
        assert most < 1.5 * size, most
    """)
