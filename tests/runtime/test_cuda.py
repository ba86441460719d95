"""Which contexts are touched, and what happens when the driver is missing, full or broken."""

import itertools
import json

import numpy as np
import pytest
from cuda_driver import control
from support import cuda
from support.cuda import cuda_devices, run_on_cuda, run_on_test_driver
from support.devices import distinct, filled, values
from support.oracle import assert_same_values, expected_cast

import restride as rs
from restride._core.dtypes import as_dtype
from restride._runtime import pool

pytestmark = pytest.mark.cuda

EVERY_ROUTE = """
    import asyncio, gc, threading, numpy as np, restride as rs
    from support.gpu_library import Array, Import, Stream, current_context, has_context, on

    device = rs.devices()[-1]
    ordinal = int(str(device).partition(":")[2])

    async def finish(tensor):
        await tensor

    def work():
        before, data = current_context(), np.ones((1100, 1024), "f4")

        def done(*_):
            assert current_context() == before

        stream, pinned = rs.Stream(device), rs.empty(data.shape, "f4", pinned_for=device)
        for queue in ({}, {"non_blocking": True}, {"non_blocking": True, "stream": stream}):
            for source in (data, pinned, rs.view(data).to()):
                tensor = rs.view(source).to(device, **queue)
                done(tensor[:9, :9].transpose().to(**queue), tensor.to("cpu", **queue).numpy())
            done(rs.copyto(data, tensor, borrow=True, **queue).wait())
            done(rs.copyto(pinned, tensor, **queue), tensor.to("cpu", "f8", **queue).wait())
        done(stream.wait(stream.record()), asyncio.run(finish(tensor)), tensor[0, 0].item())
        for way in (Array.interface, Array.dlpack):
            done(rs.view(way(Array(1, ordinal))).to("cpu", stream=Stream(ordinal)))
        nothing = Array(1, ordinal).interface(shape=(0, 3), data=(0, False))
        done(rs.convert(nothing, "f4"), rs.view(nothing).to(), rs.view(nothing).__dlpack__())
        done(Import(tensor.__dlpack__()).release(), tensor.__cuda_array_interface__)
        del tensor, pinned, stream, queue, source
        done(gc.collect(), device.memory_stats(), device.trim(), rs.synchronize())
        finished.append(True)

    finished = []
    work()
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    print([has_context(i) for i in range(ordinal + 1)])
    with on(0):
        work()
    print(len(finished))
"""


@pytest.fixture
def test_driver():
    if cuda.is_real:
        pytest.skip("it needs the test driver's failures")
    yield cuda_devices()
    control.recover()


def test_nothing_opens_a_context_before_a_device_is_used():
    code = """
        import sys, restride as rs
        rs.synchronize(), rs.asarray([1]).to("cpu", non_blocking=True).wait()
        assert "cuda.bindings" not in sys.modules  # 12.9 imports `cuda` itself at start-up

        from restride._cli import main
        from support.gpu_library import has_context
        gpus = [device for device in rs.devices() if "cuda" in str(device)]
        for device in gpus:
            rs.synchronize(device), device.memory_stats(), device.trim()
        rs.synchronize(), main(["info"])
        print({has_context(i) for i in range(len(gpus))})
    """
    *info, opened = run_on_cuda(code).stdout.splitlines()
    assert opened == "{False}"
    assert any(line.startswith("cuda:0") and ", sm_" in line for line in info)


@pytest.mark.slow
def test_every_route_touches_its_own_device_and_leaves_the_thread_as_it_was():
    others = len(cuda_devices()) - 1
    assert run_on_cuda(EVERY_ROUTE).stdout.splitlines() == [str([False] * others + [True]), "3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "environment", "cure"),
    [
        ("sys.modules['cuda'] = None", {}, "pip install 'cuda-bindings"),
        ("", {"LD_LIBRARY_PATH": "", "LD_PRELOAD": ""}, "install it, version 525"),
        ("", {"TEST_CUDA_DRIVER_VERSION": "11080"}, "has CUDA 11.8.*update the driver"),
        ("", {"TEST_CUDA_DEVICES": "0"}, "CUDA_VISIBLE_DEVICES"),
        ("", {"TEST_CUDA_INIT_ERROR": "803"}, "reboot"),
    ],
    ids=["extra", "driver", "old driver", "gpu", "half an upgrade"],
)
def test_what_is_missing_is_named_with_its_cure(test_driver, prelude, environment, cure):
    if "LD_PRELOAD" in environment:  # also on a machine that has a driver
        prelude = "from cuda.bindings import driver; driver.cuDriverGetVersion = lambda: open('')"
    code = f"""
        import sys, types
        {prelude}
        import pytest, restride as rs
        from restride._cli import main

        assert not [device for device in rs.devices() if "cuda" in str(device)]
        with pytest.raises(ValueError, match={cure!r}):
            rs.empty(1, "u1", device="cuda:0")
        fields = dict(shape=(2,), typestr="<f4", data=(4096, False), version=2)
        with pytest.raises(RuntimeError, match={cure!r}):
            rs.view(types.SimpleNamespace(__cuda_array_interface__=fields)).to("cpu")
        assert (main(["info"]), main(["bench", "--device", "cuda:0"])) == (0, 1)
    """
    assert "cuda             missing: " in run_on_test_driver(code, **environment).stdout


@pytest.mark.parametrize("name", ["cuda", "cuda:99", "cuda:-1", "cuda:00", "CUDA:0"])
def test_a_bad_ordinal_lists_the_good_ones(name):
    cuda_devices()
    with pytest.raises(ValueError, match=r"no device .*choose from .*'cuda:0'"):
        rs.Device(name)


@pytest.mark.parametrize("has_access", [True, False])
def test_peers_copy_directly_or_through_the_host(test_driver, monkeypatch, has_access):
    here, there = test_driver
    tensor, backend = filled(here, 3), rs.Stream(there)._queue.backend
    monkeypatch.setattr(backend, "_peers", {})
    before = [control.count(name) for name in ("bytes_between_devices", "bytes_downloaded")]
    with control.configured(peer_access=has_access):
        result = tensor.to(there, non_blocking=True).wait()
    after = [control.count(name) for name in ("bytes_between_devices", "bytes_downloaded")]
    assert np.subtract(after, before).tolist() == ([1024, 0] if has_access else [0, 1024])
    assert distinct(result) == {3}


def test_a_driver_without_context_events_waits_instead(test_driver, monkeypatch):
    from support.gpu_library import Array

    backend = rs.Stream(test_driver[0])._queue.backend
    monkeypatch.setattr(backend, "_has_context_events", False)
    before = control.count("cuCtxRecordEvent")
    assert distinct(rs.view(Array(7).capsule())) == {7}
    assert control.count("cuCtxRecordEvent") == before


@pytest.mark.parametrize("error", [801, 36], ids=["not supported", "needs a newer driver"])
def test_a_driver_that_refuses_context_events_waits_instead(test_driver, monkeypatch, error):
    from support.gpu_library import Array

    monkeypatch.setattr(rs.Stream(test_driver[0])._queue.backend, "_has_context_events", True)
    control.fail_call("cuCtxRecordEvent", error, times=None)
    assert distinct(rs.view(Array(7).capsule())) == {7}


@pytest.mark.parametrize("function", ["cuMemcpyAsync", "cuMemAlloc"])
def test_an_error_that_is_newer_than_the_bindings(test_driver, function):
    tensor = filled(test_driver[0], 1, 1 << 20)
    test_driver[0].trim()
    control.fail_call(function, 987)
    with pytest.raises(RuntimeError, match=r"refused a command \(.*987"):
        tensor.to()
    assert distinct(tensor) == {1}


def test_a_reset_gpu_is_named(test_driver):
    tensor = filled(test_driver[0], 1)
    control.fail_call("cuMemcpyAsync", 709)
    with pytest.raises(RuntimeError, match=r"GPU was reset.*leave that call out\)$"):
        tensor.to()


def test_a_steady_loop_makes_nothing_new(test_driver, monkeypatch):
    monkeypatch.setattr(pool, "_REUSE_PATIENCE", 0)  # as if the thread were suspended throughout

    def step():
        tensor = rs.view(np.ones((8, 8), "i4")).to("cuda:0", stream=rs.Stream("cuda:0"))
        tensor.transpose().to("cpu", non_blocking=True).numpy()

    names = ("cuMemAlloc", "cuMemHostAlloc", "cuEventCreate", "cuModuleLoadData", "bytes_pageable")
    for _ in range(5):
        step()
    before = [control.count(name) for name in (*names, "streams")]
    for _ in range(50):
        step()
    assert [control.count(name) for name in (*names, "streams")] == before


@pytest.mark.parametrize(
    ("call", "place"), [("cuMemAlloc", "device"), ("cuMemHostAlloc", "pinned_for")]
)
def test_running_out_of_memory(test_driver, call, place):
    device = test_driver[1]
    device.trim()
    control.fail_call(call)  # once: the pool trims and tries again
    kept = rs.empty(3 << 20, "u1", **{place: device})
    control.fail_call(call, times=None)
    with pytest.raises(MemoryError, match=r"3,145,728 bytes .*cuda:1.*drop some tensors"):
        rs.empty(3 << 20, "u1", **{place: device})
    del kept
    assert rs.empty(3 << 20, "u1", **{place: device}).nbytes == 3 << 20


def test_a_sticky_error_says_to_restart_and_spares_the_host(test_driver):
    code = """
        import json, restride as rs
        from cuda_driver import control
        from support.devices import filled

        tensor, shared = filled("cuda:0", 1), filled("cuda:0", 1)
        shared.data_ptr
        control.fail_command(control.ILLEGAL_ADDRESS)
        late = tensor.to("cpu", non_blocking=True)
        errors = []
        for use in (
            late.numpy,
            tensor.to,
            lambda: tensor.to(dtype="f4"),
            lambda: rs.Stream("cuda:0"),
            lambda: rs.empty(1 << 22, "u1", device="cuda:0"),
            tensor.__dlpack__,
        ):
            try:
                use()
            except RuntimeError as error:
                errors.append(str(error))
        del tensor, shared, late
        rs.Device("cuda:0").memory_stats(), rs.Device("cuda:0").trim()
        assert rs.asarray([4]).to(non_blocking=True).item() == 4
        print(json.dumps(errors))
    """
    errors = json.loads(run_on_test_driver(code).stdout)
    assert ["ILLEGAL_ADDRESS" in e and "restart the process" in e for e in errors] == [True] * 6
    assert not [error for error in errors if "again" in error or "retry" in error]


@pytest.mark.slow
def test_fork_and_exit_with_work_pending(tmp_path):
    code = f"""
        import os, sys, threading, numpy as np, restride as rs
        from support.devices import filled

        tensor = filled("cuda:0", 3)
        if os.fork() == 0:
            for use in (tensor.to, lambda: rs.Stream("cuda:0"), tensor.__dlpack__):
                try:
                    use()
                except RuntimeError as error:
                    print("'spawn'" in str(error))
            sys.exit()
        print(os.wait()[1])

        def work():
            while True:
                filled("cpu", 1, 1 << 17).to("cuda:0", non_blocking=True).to("cpu")
                running.set()

        running = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        running.wait()
        out = np.memmap({str(tmp_path / "out")!r}, "i8", "w+", shape=256)
        rs.copyto(out, tensor, non_blocking=True, borrow=True)
    """
    assert run_on_cuda(code).stdout.split() == ["True", "True", "True", "0"]
    assert np.fromfile(tmp_path / "out", "i8").tolist() == [3] * 256


_CASTS = [("float32", "bfloat16"), ("uint8", "float16"), ("float64", "int16")]
_DTYPES = """bool int8 uint16 int32 uint64 float16 bfloat16 float32 float64 float8_e4m3fn
    float8_e5m2""".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize(
    ("have", "want"),
    list(itertools.product(_DTYPES, _DTYPES)) if cuda.is_real else _CASTS,
)
def test_every_kernel_gives_the_hosts_bits(have, want):
    have, want = as_dtype(have, ""), as_dtype(want, "")
    raw = np.frombuffer(np.random.default_rng(0).bytes(3 * 70 * 132 * have.itemsize), "u1")
    data = (raw % 2 if have.kind == "b" else raw).view(have).reshape(3, 70, 132)
    tensor = rs.view(data).to(cuda_devices()[0])
    # Wide accesses, single elements, and tiles of three shapes.
    for layout in (
        lambda x: x,
        lambda x: x[::-1, 1:, ::3],
        lambda x: x.transpose((0, 2, 1)),
        lambda x: x.transpose((1, 2, 0)),
        lambda x: x.reshape((70, 132, 3)).transpose((2, 0, 1)),
    ):
        found = values(layout(tensor).to(dtype=want))
        assert_same_values(found.ravel(), expected_cast(layout(data).ravel(), want))
