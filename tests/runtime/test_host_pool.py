import numpy as np
import pytest
from support.system import run_python

import restride as rs

MiB = 1 << 20


@pytest.mark.linux
@pytest.mark.unsanitized
def test_a_loop_takes_no_page_faults():
    import resource

    x = np.ones((4096, 4096), "float32")
    rs.convert(x, axes=(1, 0))
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(5):
        rs.convert(x, axes=(1, 0))
    # Fresh memory would take at least 32 each time, even in huge pages.
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 16


def test_the_pool_is_bounded_and_can_be_trimmed():
    run_python("""
    import sys, numpy as np, restride as rs
    from restride._core import _native
    MiB, cpu = 1 << 20, rs.Device("cpu")
    _native.set_pool_limit(20 * MiB)
    results = [rs.convert(np.zeros(n * MiB, "uint8")) for n in (4, 6, 8, 10, 30)]
    assert cpu.memory_stats().allocated == 58 * MiB
    page = 2 * MiB if sys.platform == "linux" else 4096  # only Linux has huge ones
    assert all(result.ctypes.data % page == 0 for result in results)
    while results:
        del results[0]
    stats = cpu.memory_stats()
    assert stats.allocated == 0 and 18 * MiB <= stats.reserved <= 20 * MiB
    cpu.trim()
    assert cpu.memory_stats().reserved == 0
    """)


@pytest.mark.linux
def test_middling_results_lie_end_to_end_and_outlive_their_neighbours():
    run_python("""
    import numpy as np, restride as rs
    size, cpu = 1_200_128, rs.Device("cpu")
    results = [rs.convert(np.full(size, i, "uint8")) for i in range(80)]
    gaps = np.diff([result.ctypes.data for result in results])
    assert np.mean((size <= gaps) & (gaps < size + 65536)) > 0.9  # so they share huge pages
    del results[::2]
    cpu.trim()
    others = [rs.convert(np.full(size, 255, "uint8")) for _ in range(40)]
    assert [(r.min(), r.max()) for r in results] == [(i, i) for i in range(1, 80, 2)]
    del results, others
    cpu.trim()
    assert cpu.memory_stats().reserved == 0
    """)


@pytest.mark.linux
def test_memory_that_is_hardly_written_stays_unused():
    run_python("""
    import numpy as np, restride as rs
    def resident():
        return int(open("/proc/self/statm").read().split()[1])
    vast = rs.empty(1 << 30, "uint8").numpy()
    before = resident()
    rs.copyto(vast[: 1 << 20], np.ones(1, "uint8"))
    assert resident() - before < 4096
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


def test_a_collection_may_allocate_in_the_middle_of_an_allocation():
    """As a finaliser or a signal handler can. Python's debug allocator spoils what is freed."""
    code = """
        import gc
        import numpy as np
        from restride._core import _native

        def empty(dtype=np.dtype("u1")):
            _native.empty((9,), dtype, ())

        empty()
        gc.callbacks.append(lambda phase, _: phase == "start" and empty())
        gc.set_threshold(100)
        for count in range(100):  # so that each new object in turn starts a collection
            gc.collect(0)
            kept = [set() for _ in range(count)]
            empty()
            del kept
        was_enabled = gc.isenabled()
        gc.disable()
        empty()
        print(was_enabled, gc.isenabled())
    """
    for _ in range(6):  # only about every other process would crash
        assert run_python(code, PYTHONMALLOC="debug").stdout.split() == ["True", "False"]
