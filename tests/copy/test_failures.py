"""A command that fails, or that the driver refuses, gives a clear error and harms nothing else."""

import asyncio

import numpy as np
import pytest
from support.devices import distinct, fail_next, filled, queue_of

import restride as rs
from restride._backends import kernels
from restride._backends.contract import DriverError
from restride._copy import steps
from restride._runtime.device import context_of

FAILED = "a copy that was queued on .* failed .*; copy the data again"


def spoiled(device, stream):
    """A tensor whose last write fails once the second result is called, and that write's event."""
    tensor, ones = filled(device, 0), filled(device, 1)
    fire = fail_next(stream)
    event = rs.copyto(tensor, ones, stream=stream, non_blocking=True)
    return tensor, fire, event


def test_a_failure_surfaces_at_every_wait_that_depends_on_it(pair):
    stream = rs.Stream(pair[0])
    tensor, fire, event = spoiled(pair[0], stream)
    queued_before = tensor.to(pair[1], non_blocking=True).to("cpu", "i8", non_blocking=True)
    fire()

    async def awaited():
        await tensor

    for wait in (
        event.wait,
        tensor.wait,
        tensor[0].item,
        queued_before.numpy,
        lambda: tensor.to(stream=rs.Stream(pair[0]), non_blocking=True).wait(),
        lambda: asyncio.run(awaited()),
    ):
        with pytest.raises(RuntimeError, match=FAILED):
            wait()
    assert (event.is_done, repr(event)) == (True, "<restride.Event: failed>")
    assert repr(tensor).endswith("failed>")
    assert distinct(filled(pair[0], 5).to(stream=stream)) == {5}
    with pytest.raises(RuntimeError, match=FAILED):  # part of it is still undefined
        rs.copyto(tensor[:5], 3)
    rs.copyto(tensor, 3)
    assert distinct(tensor) == {3}


@pytest.mark.parametrize("wait", ["stream", "device", "all", "record"])
def test_a_failure_that_nobody_waited_for_is_raised_once(device, wait):
    stream = rs.Stream(device)
    fire = spoiled(device, stream)[1]
    fire()
    synchronize = {
        "stream": stream.synchronize,
        "device": lambda: rs.synchronize(device),
        "all": rs.synchronize,
        "record": lambda: stream.record().wait(),
    }[wait]
    with pytest.raises(RuntimeError, match=FAILED):
        synchronize()
    synchronize()


def test_a_failed_read_leaves_its_source_usable(device):
    stream, source = rs.Stream(device), filled(device, 1)
    fire = fail_next(stream)
    result = source.to(stream=stream, non_blocking=True)
    fire()
    with pytest.raises(RuntimeError, match=FAILED):
        result.wait()
    assert distinct(source) == {1}
    rs.copyto(source, 2)
    assert distinct(source) == {2}


def test_a_refused_command(accelerator):
    tensor, queue = filled(accelerator, 1), queue_of(accelerator)
    past_the_end = (tensor._storage.owner.memory.buffer, 0, np.zeros(1 << 24, "u1"))
    with pytest.raises(
        RuntimeError, match=f"driver of {accelerator} refused .*INVALID_VALUE"
    ) as caught:
        queue.submit(queue.backend.upload, past_the_end, tensor._storage, None)
    assert isinstance(caught.value.__cause__, DriverError)
    assert distinct(tensor) == {1}


@pytest.mark.slow
def test_a_kernel_that_does_not_build(accelerator, monkeypatch):
    tensor, backend = filled(accelerator, 1, dtype="f4"), context_of(accelerator).backend
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "source", lambda program, **arithmetic: "not OpenCL")
        patch.setattr(backend, "_programs", {})
        patch.setattr(backend, "_kernels", {})
        steps._prepare.cache_clear()
        with pytest.raises(RuntimeError, match=r"(?s)cannot copy float32 to uint8.*on the host"):
            tensor[3:].to(dtype="u1")
    assert distinct(tensor[3:].to(dtype="u1")) == {1}


def test_a_stream_waits_only_for_events(device):
    with pytest.raises(TypeError, match=r"Stream\.wait: expected a restride\.Event, not Stream"):
        rs.Stream(device).wait(rs.Stream(device))


def test_an_overwrite_that_the_driver_refuses_mends_nothing(accelerator, monkeypatch):
    def refuse(*arguments):
        raise DriverError("no")

    tensor, fire, event = spoiled(accelerator, rs.Stream(accelerator))
    fire()
    with pytest.raises(RuntimeError, match=FAILED):
        event.wait()
    with monkeypatch.context() as patch:
        patch.setattr(context_of(accelerator).backend, "upload", refuse)
        with pytest.raises(RuntimeError, match="refused"):
            rs.copyto(tensor, np.zeros(256, "i4"))
    with pytest.raises(RuntimeError, match=FAILED):
        tensor.wait()


def test_only_an_overwrite_that_happens_mends_a_tensor(device):
    tensor, fire, event = spoiled(device, rs.Stream(device))
    fire()
    with pytest.raises(RuntimeError, match=FAILED):
        event.wait()
    with pytest.raises(ValueError, match="invalid literal"):
        rs.copyto(tensor, np.array("x"), casting="unsafe")
    with pytest.raises(RuntimeError, match=FAILED):
        distinct(tensor)
    rs.copyto(tensor, np.array(4, object), casting="unsafe")
    assert distinct(tensor) == {4}
