"""A back end that is added as docs/architecture.md says works, and is not taken for another."""

from unittest import mock

import numpy as np
import pytest
from support.devices import distinct, filled, gates, opencl_devices, values
from support.oracle import assert_same_values, expected_cast

import restride as rs
from restride._backends import registry
from restride._cli import main

DATA = np.random.default_rng(0).normal(size=(5, 7, 3)).astype("f4") * 200


@pytest.fixture(params=["threads", "renamed"])
def name(request):
    """The second is OpenCL's class under another name."""
    module = "support.threads_backend"
    if request.param == "renamed":
        opencl_devices()
        module = "restride._backends.opencl"
    with mock.patch.dict(registry.BACKENDS):
        registry.register(request.param, module)
        yield request.param
        rs.synchronize()


@pytest.fixture
def device(name):
    return rs.Device(f"{name}:1")


def test_it_is_listed(device, capsys):
    assert device in rs.devices()
    main(["info"])
    assert f"\n{device} " in capsys.readouterr().out


def test_transfers_and_casts(name, device):
    there = rs.asarray(DATA, device=device)
    assert there.device is device
    assert np.array_equal(values(there.to(f"{name}:0")[1:]), DATA[1:])
    scale = np.array([0.5, 1, 2], "f4")
    cast = there[::-1].to(dtype="int8", scale=scale, shift=3, rounding="nearest")
    expected = expected_cast(DATA[::-1], np.dtype("int8"), False, "nearest", scale, np.float32(3))
    assert_same_values(values(cast), expected, name)
    batch = rs.stack([DATA, there], device=device, axes=(3, 0, 1, 2))
    assert np.array_equal(values(batch), np.stack([DATA, DATA]).transpose(3, 0, 1, 2))


def test_its_streams_are_ordered_with_each_other_and_with_other_devices(device):
    first, second, tensor = rs.Stream(device), rs.Stream(device), filled(device, 0)
    one, two = filled("cpu", 1), filled(device, 2)
    with gates() as gate:
        gate(first)
        rs.copyto(tensor, one, stream=first, non_blocking=True)
        twin = tensor.to(stream=second, non_blocking=True)
        elsewhere = twin.to(opencl_devices()[0], non_blocking=True)
        rs.copyto(tensor, two, non_blocking=True)
        assert (twin.is_ready, elsewhere.is_ready) == (False, False)
        assert (distinct(elsewhere), distinct(twin), distinct(tensor)) == ({1}, {1}, {2})


def test_its_memory_is_not_offered_as_cudas(device):
    tensor = filled(device, 1)
    assert tensor.__dlpack_device__() in ((4, 1), (12, 1))
    assert not hasattr(tensor, "__cuda_array_interface__")
    ways_out = tensor.numpy, tensor.torch, tensor.jax, tensor.cupy, tensor.__dlpack__
    for way_out in (*ways_out, lambda: tensor.data_ptr):
        with pytest.raises(BufferError, match=f"the tensor is on {device}"):
            way_out()
    with pytest.raises(ValueError, match=f"cannot be on {device}"):
        rs.prefetch([], device, kind="torch")
    cuda_stream = type("Stream", (), {"__cuda_stream__": (0, 1)})()
    with pytest.raises(ValueError, match=f"runs on {device} but the stream is on another CUDA"):
        tensor.to(stream=cuda_stream)


def test_the_timer_waits_for_it(device):
    tensor = filled(device, 1)
    timing = rs.timeit(lambda: tensor.to(non_blocking=True), rounds=3, warmup=0)
    assert f"Restride's streams on {device}" in timing.waited_for
