import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda_driver import control
from cuda_driver.calls import LEGACY, PER_THREAD, Gpu, ok, status


def in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def is_open(device):
    return bool(ok(cu.cuDevicePrimaryCtxGetState(device))[1])


def test_devices_are_described_without_a_context():
    ok(cu.cuInit(0))
    count = ok(cu.cuDeviceGetCount())
    assert ok(cu.cuDeviceGetName(100, ok(cu.cuDeviceGet(count - 1)))).strip(b"\0 ")
    assert ok(cu.cuDeviceTotalMem(0)) > 0
    assert ok(cu.cuDeviceCanAccessPeer(0, 0)) == 0
    assert status(cu.cuDeviceGet(count)) == status(cu.cuDeviceGet(-1)) == "INVALID_DEVICE"
    assert not is_open(0)


def test_retaining_opens_a_context_but_does_not_make_it_current():
    gpu = Gpu(0)
    assert is_open(0)
    assert int(ok(cu.cuCtxGetCurrent())) == 0
    assert int(ok(cu.cuDevicePrimaryCtxRetain(0))) == int(gpu.context)
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert is_open(0)
    gpu.close()
    assert not is_open(0)


def test_another_thread_has_no_context(gpu):
    pageable = np.zeros(4096, "uint8")
    calls = [
        (cu.cuMemAlloc, 16),
        (cu.cuMemAllocManaged, 16, 1),
        (cu.cuMemHostAlloc, 16, 1),
        (cu.cuMemHostRegister, pageable.ctypes.data, pageable.nbytes, 1),
        (cu.cuMemGetInfo,),
        (cu.cuStreamCreate, 1),
        (cu.cuEventCreate, 0),
        (cu.cuCtxGetDevice,),
        (cu.cuCtxSynchronize,),
        (cu.cuCtxPopCurrent,),
        (cu.cuStreamSynchronize, LEGACY),
        (cu.cuStreamQuery, PER_THREAD),
    ]
    assert [status(in_new_thread(*call)) for call in calls] == ["INVALID_CONTEXT"] * len(calls)


def test_freeing_needs_a_context(gpu):
    assert status(in_new_thread(cu.cuMemFree, gpu.words())) == "INVALID_CONTEXT"
    assert status(in_new_thread(cu.cuMemFreeHost, gpu.pinned().ctypes.data)) == "INVALID_CONTEXT"


def test_waiting_needs_no_context(gpu):
    stream, event = gpu.stream(), gpu.event()
    ok(cu.cuEventRecord(event, stream))
    assert status(in_new_thread(cu.cuEventSynchronize, event)) == "SUCCESS"
    assert status(in_new_thread(cu.cuStreamSynchronize, stream)) == "SUCCESS"


def test_push_stacks_and_set_replaces(gpu, other):
    ok(cu.cuCtxPushCurrent(other.context))
    assert int(ok(cu.cuCtxGetDevice())) == 1
    assert int(ok(cu.cuStreamGetCtx(LEGACY))) == int(other.context)
    ok(cu.cuCtxPushCurrent(other.context))
    ok(cu.cuCtxSetCurrent(gpu.context))
    popped = [int(ok(cu.cuCtxPopCurrent())) for _ in range(2)]
    assert popped == [int(gpu.context), int(other.context)]
    assert int(ok(cu.cuCtxGetDevice())) == 0


def test_a_released_context_is_unusable():
    gpu = Gpu(0)
    with gpu.current():
        ok(cu.cuDevicePrimaryCtxRelease(0))
        assert status(cu.cuMemAlloc(16)) == "CONTEXT_IS_DESTROYED"


def test_a_created_context_is_not_the_primary_one(gpu):
    newer_form = () if hasattr(cu, "cuCtxCreate_v4") else (None,)
    context = ok(cu.cuCtxCreate(*newer_form, 0, 0))
    assert int(ok(cu.cuCtxGetCurrent())) == int(context) != int(gpu.context)
    stream = ok(cu.cuStreamCreate(1))
    assert status(cu.cuEventRecord(gpu.event(), stream)) == "INVALID_HANDLE"
    ok(cu.cuCtxDestroy(context))
    assert int(ok(cu.cuCtxGetCurrent())) == int(gpu.context)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_cuda(gpu):
    child = os.fork()
    if child == 0:
        os._exit(int(cu.cuMemAlloc(16)[0]) % 256)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    assert gpu.read(gpu.words(value=3)) == [3] * 4


def result_of_host_function(stream, function):
    results = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: results.append(function()))
    ok(cu.cuLaunchHostFunc(stream, cu.CUhostFn(ctypes.cast(callback, ctypes.c_void_p).value), 0))
    ok(cu.cuStreamSynchronize(stream))
    return results.pop()


def test_a_host_function_runs_in_order(gpu):
    stream, words = gpu.stream(), gpu.pinned()
    ok(cu.cuMemcpyDtoHAsync(words.ctypes.data, gpu.words(value=7), 16, stream))
    assert result_of_host_function(stream, words.tolist) == [7] * 4


@pytest.mark.test_driver_only  # a real driver may deadlock instead
def test_a_host_function_may_not_call_cuda(gpu):
    event = gpu.event()
    result = result_of_host_function(gpu.stream(), lambda: cu.cuEventDestroy(event))
    assert status(result) == "NOT_PERMITTED"


def test_error_names_match_the_codes():
    names = {code: cu.cuGetErrorName(code) for code in cu.CUresult}
    known = {code: name.decode() for code, (result, name) in names.items() if result == 0}
    assert len(known) > 30
    assert known == {code: code.name for code in known}
    assert ok(cu.cuGetErrorString(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)) == b"out of memory"


@pytest.mark.test_driver_only
def test_the_last_release_destroys_what_the_context_owns():
    if control.setting("devices") < 2:
        pytest.skip("needs two GPUs")
    gpu = Gpu(1)
    stream, event = gpu.stream(), gpu.event()
    gpu.words(), gpu.pinned()
    kinds = ["streams", "events", "device_allocations", "pinned_allocations"]
    assert [control.count(kind, 1) for kind in kinds] == [1] * 4
    assert [control.count(kind, 0) for kind in kinds] == [0] * 4
    gpu.close()
    assert [control.count(kind) for kind in kinds] == [0] * 4
    assert status(cu.cuStreamQuery(stream)) == status(cu.cuEventQuery(event)) == "INVALID_HANDLE"
