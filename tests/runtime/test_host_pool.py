import resource

import numpy as np
import pytest
from support.system import run_python

import restride as rs

MiB = 1 << 20


@pytest.mark.unsanitized
def test_a_loop_takes_no_page_faults():
    x = np.ones((4096, 4096), "float32")
    rs.convert(x, axes=(1, 0))
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(5):
        rs.convert(x, axes=(1, 0))
    # Fresh memory would take at least 32 each time, even in huge pages.
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 16


def test_the_pool_is_bounded_and_can_be_trimmed():
    run_python("""
    import numpy as np, restride as rs
    from restride._core import _native
    MiB, cpu = 1 << 20, rs.Device("cpu")
    _native.set_pool_limit(20 * MiB)
    results = [rs.convert(np.zeros(n * MiB, "uint8")) for n in (4, 6, 8, 10, 30)]
    assert cpu.memory_stats().allocated == 58 * MiB
    assert all(result.ctypes.data % (2 * MiB) == 0 for result in results)
    while results:
        del results[0]
    stats = cpu.memory_stats()
    assert stats.allocated == 0 and 18 * MiB <= stats.reserved <= 20 * MiB
    cpu.trim()
    assert cpu.memory_stats().reserved == 0
    """)


def test_live_results_never_share_a_block():
    rng = np.random.default_rng(0)
    live = {}
    for value in range(250):
        size = int(rng.choice([10, 70_000, 75_000, 300_000]))
        live[rng.integers(12)] = value, rs.convert(np.full(size, value, "uint8"))
        assert all((array == value).all() for value, array in live.values())


@pytest.mark.parametrize("before", [10, 100_000])
@pytest.mark.parametrize("after", [5, 1000, 3 * MiB])
def test_a_result_can_be_resized(before, after):
    result = rs.convert(np.arange(before), "int32")
    result.resize(after, refcheck=False)
    assert np.array_equal(result[:before], np.arange(min(before, after)))
    assert not result[before:].any()
    assert result.ctypes.data % 64 == 0


def test_numpy_s_own_arrays_stay_out_of_the_pool():
    rs.convert(np.ones(10))
    before = rs.Device("cpu").memory_stats().allocated
    array = np.ones(MiB)
    assert rs.Device("cpu").memory_stats().allocated < before + array.nbytes
