"""On the test driver, work runs only when it is waited for, so each stream is a gate."""

import functools
import sys
from types import SimpleNamespace

import pytest
from support import cuda
from support.clock import assert_waited
from support.devices import filled, queue_of

import restride as rs
from restride._backends.cuda.monitor import CudaMonitor
from restride._runtime.device import context_of
from restride._timing import stopwatch

pytestmark = pytest.mark.cuda
timeit = functools.partial(rs.timeit, warmup=0, rounds=3, batch=1)


@pytest.fixture(params=[0, -1], ids=["first", "last"])
def gpu(request):
    return cuda.cuda_devices()[request.param]


def call_on(gpu, function, *arguments):
    status, *values = context_of(gpu).backend.call(function, *arguments)
    assert not status
    return values[-1] if values else None


@pytest.fixture
def side_stream(gpu):
    """Another library's, which neither Restride nor the default stream knows of."""
    cu = cuda.cu()
    stream = call_on(gpu, cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    yield stream
    call_on(gpu, cu.cuStreamDestroy, stream)


@pytest.fixture
def stall(gpu, later):
    """Holds a stream inside the driver until the host writes a word."""
    cu, word = cuda.cu(), rs.empty(1, "uint32", pinned_for=gpu)
    value = word.numpy()
    value[0] = 0

    def stall(stream):
        wanted = int(value[0]) + 1
        call_on(gpu, cu.cuStreamWaitValue32, stream, word.data_ptr, wanted, 0)
        later(lambda: value.fill(wanted))

    return stall


@pytest.fixture
def alone(gpu, monkeypatch):
    """The test driver would run another GPU's events late, when they are waited for."""
    every = CudaMonitor.open_devices
    monkeypatch.setattr(
        CudaMonitor,
        "open_devices",
        lambda self: [found for found in every(self) if found.name == str(gpu)],
    )


def assert_waited_for_gpu(timing, gpu):
    assert str(gpu) in timing.waited_for
    assert_waited(timing, *timing.waited_for)


@pytest.mark.parametrize("is_side_stream", [False, True])
def test_restrides_streams(gpu, stall, is_side_stream):
    stream = rs.Stream(gpu) if is_side_stream else None
    src, dst = filled(gpu, 7), filled(gpu, 0)

    def copy():
        stall(queue_of(stream or gpu).native.stream)
        rs.copyto(dst, src, stream=stream, non_blocking=True)

    assert_waited_for_gpu(timing := timeit(copy), gpu)
    assert f"Restride's streams on {gpu}" in timing.waited_for


def test_another_librarys_side_stream(gpu, stall, side_stream):
    assert_waited_for_gpu(timeit(lambda: stall(side_stream)), gpu)


def test_a_stream_without_events_gives_no_device_time(stall, side_stream, alone):
    assert timeit(lambda: stall(side_stream)).device is None


@pytest.mark.parametrize("owner", ["default", "restride", "cupy", "torch"])
def test_device_time(gpu, stall, side_stream, alone, monkeypatch, owner):
    monkeypatch.setattr(stopwatch, "_SLACK_SECONDS", 60)  # a slow machine may stamp late
    own = rs.Stream(gpu)
    stream = {"default": 1, "restride": own._queue.native.stream}.get(owner, side_stream)

    def current(ordinal):
        handle = int(side_stream) if f"cuda:{ordinal}" == str(gpu) else 0
        return SimpleNamespace(ptr=handle, cuda_stream=handle, stream_id=3)

    if owner == "cupy":
        cupy = SimpleNamespace(
            cuda=SimpleNamespace(get_current_stream=current, Stream=SimpleNamespace)
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)
    if owner == "torch":
        import torch

        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", current)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", bool, raising=False)

    def work():
        stall(stream)
        if owner == "restride":
            own.record()

    assert timeit(work).device >= 0.019  # the gate's delay


@pytest.mark.parametrize("is_open_before", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_other_device_gains_a_context(is_open_before):
    """The work is another library's alone, and may open its device in the first call."""
    cuda.run_on_test_driver(f"""
        import functools
        from cuda.bindings import driver as cu
        from cuda_driver import control
        import restride as rs
        from restride._timing import sampler

        timeit = functools.partial(rs.timeit, warmup=1, rounds=2, batch=1, cold=True)
        assert timeit(int).waited_for == ()
        cu.cuInit(0)
        assert timeit(int).waited_for == ()
        assert control.devices_with_context() == []

        @functools.cache
        def open_second():
            context = cu.cuDevicePrimaryCtxRetain(1)[1]
            cu.cuCtxPushCurrent(context)
            made = cu.cuStreamCreate(1)[1], cu.cuMemAlloc(4)[1]
            cu.cuCtxPopCurrent()
            return context, *made

        def fill():
            context, stream, memory = open_second()
            cu.cuCtxPushCurrent(context)
            cu.cuMemsetD32Async(memory, 7, 1, stream)
            fills.append(cu.cuEventCreate(0)[1])
            cu.cuEventRecord(fills[-1], stream)
            cu.cuCtxPopCurrent()

        fills = []
        control.configure(polls=10**9)
        sampler.clock = lambda: sum(not cu.cuEventQuery(event)[0] for event in fills)
        if {is_open_before}:
            open_second()
        timing = timeit(fill)
        assert (timing.first, timing.wall, timing.waited_for) == (1, 1, ("cuda:1",))
        assert timing.enqueue < 1
        assert control.devices_with_context() == [1]
        assert not int(cu.cuCtxGetCurrent()[1])
        assert control.count("cuMemAlloc") == 2  # one to fill the cache with
        assert (control.count("device_allocations"), control.count("events")) == (1, len(fills))
        cu.cuDevicePrimaryCtxRelease(1)
        assert not cu.cuDevicePrimaryCtxGetState(1)[2]
    """)


@pytest.mark.slow
def test_a_failed_kernel_is_raised():
    cuda.run_on_test_driver("""
        from cuda_driver import control
        import restride as rs

        rs.empty(1, "f4", device="cuda:0")
        try:
            rs.timeit(control.poison)
        except RuntimeError as error:
            assert "CUDA_ERROR_ILLEGAL_ADDRESS" in str(error), error
        else:
            raise SystemExit("no error")
    """)
