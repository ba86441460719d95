"""Exchange on a GPU, with a library of our own whose work is always late."""

import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import capsules
from support.cuda import cuda_devices
from support.devices import distinct, drain, filled, gates, values
from support.gpu_library import Array, Import, Stream, ok, on, pinned

import restride as rs
from restride._runtime.device import context_of

pytestmark = pytest.mark.cuda

PRODUCERS = {
    "interface": Array.interface,
    "interface without a stream": lambda array: array.interface(stream=None),
    "interface 2": lambda array: array.interface(version=2, stream=None),
    "dlpack": Array.dlpack,
    "capsule": Array.capsule,
    "exchange api": Array.exchanged,
}
WITH_KNOWN_STREAMS = ["interface", "exchange api"]


@pytest.fixture
def device():
    return cuda_devices()[-1]


@pytest.fixture
def ordinal(device):
    return context_of(device).ordinal


@pytest.fixture
def other():
    if len(cuda_devices()) < 2:
        pytest.skip("two GPUs are needed")
    return cuda_devices()[0]


@pytest.fixture(autouse=True)
def gate():
    with gates() as gate:
        yield gate
    rs.synchronize()


def address_of(tensor):
    """Without counting as an export."""
    return tensor._storage.address + tensor._offset


# In


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_pending_fill_is_read_on_the_pointers_device(device, ordinal, producer):
    array = Array(7, ordinal)
    tensor = rs.view(PRODUCERS[producer](array))
    assert (tensor.device, distinct(tensor)) == (device, {7})
    array.fill(8)  # after the view, too
    assert tensor[3].item() == 8


@pytest.mark.parametrize("producer", PRODUCERS)
def test_the_producer_may_write_at_once_after_our_read(ordinal, producer):
    array = Array(1, ordinal)
    result = rs.view(PRODUCERS[producer](array)).to(non_blocking=True)
    array.fill(2)
    array.stream.synchronize()
    assert distinct(result) == {1}


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("origin", ["host", "device"])
def test_our_write_falls_between_the_producers_reads(device, ordinal, producer, origin):
    array, twos = Array(1, ordinal), filled(device, 2) if origin == "device" else np.int32(2)
    before = array.read_later()
    rs.copyto(PRODUCERS[producer](array), twos, non_blocking=True)
    after = array.read_later()
    assert (set(after()), set(before())) == ({2}, {1})


@pytest.mark.parametrize("producer", PRODUCERS)
def test_only_an_unknown_stream_makes_the_call_block(device, ordinal, producer, monkeypatch):
    waits, tensor = [], rs.view(PRODUCERS[producer](Array(1, ordinal)))
    finish = rs.Event._finish
    monkeypatch.setattr(rs.Event, "_finish", lambda event: waits.append(event) or finish(event))
    tensor.to(non_blocking=True, borrow=True)
    assert not waits
    tensor.to(non_blocking=True)
    assert bool(waits) == (producer not in WITH_KNOWN_STREAMS)


@pytest.mark.parametrize("handle", [1, 2])
def test_default_streams_are_those_of_the_arrays_device(ordinal, handle):
    array = Array(7, ordinal, stream=Stream(ordinal, handle))
    tensor = rs.view(array.interface())
    assert distinct(tensor) == {7}
    array.fill(8)
    with ThreadPoolExecutor(1) as thread:  # whose per-thread stream is another
        assert thread.submit(distinct, tensor).result() == {8}


def test_a_per_thread_stream_is_not_taken_for_that_of_a_later_thread(ordinal):
    def in_new_thread(function, *arguments):  # which usually gets the last one's number
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    def produce(value):
        return rs.view(Array(value, ordinal, stream=Stream(ordinal, 2)).interface())

    for value in range(5):
        assert in_new_thread(distinct, in_new_thread(produce, value)) == {value}


def test_a_producer_may_destroy_a_stream_that_is_no_longer_current(ordinal):
    array = Array(7, ordinal)
    tensor, earlier = rs.view(array.exchanged()), array.stream
    array.stream = Stream(ordinal)
    earlier.destroy()
    assert distinct(tensor) == {7}


@pytest.mark.parametrize("producer", ["interface", "dlpack"])
def test_managed_memory(device, ordinal, producer):
    tensor = rs.view(PRODUCERS[producer](Array(7, ordinal, is_managed=True)))
    rs.copyto(tensor[::2], 1)
    assert (tensor.device, tensor.__dlpack_device__()) == (device, (2, ordinal))
    assert values(tensor).tolist() == [1, 7] * 128


def test_pinned_memory_in_both_protocols(device, ordinal):
    host = pinned(1024, ordinal)
    host[...] = 5
    capsule = capsules.Handmade(shape=(256,), code=0, data=host.ctypes.data, device_type=3).capsule
    tensor = rs.view(capsule)
    assert (tensor.is_pinned, tensor.numpy()[0], distinct(tensor.to(device))) == (True, 5, {5})
    mapped = Array(0, ordinal).interface(data=(host.ctypes.data, False))
    assert distinct(rs.view(mapped)[::2]) == {5}


def test_memory_that_another_library_pinned_skips_staging(device, ordinal):
    host = pinned(1 << 20, ordinal)
    host[...] = 3
    device.trim()
    before = device.memory_stats().pinned_reserved
    tensor = rs.view(host).to(device)
    host[...] = 0
    rs.copyto(host, tensor)
    assert (set(host.tolist()), device.memory_stats().pinned_reserved) == ({3}, before)


@pytest.mark.parametrize("skip", [4, 8, 16])
def test_a_foreign_pointer_needs_no_alignment(device, ordinal, skip):
    array, data = Array(0, ordinal), np.arange(128, dtype="i4")
    whole = rs.view(array.interface())
    described = array.interface(data=(array.address + skip, False), shape=(128,))
    fields = {"data": array.address + skip, "device_type": 2, "device_id": ordinal}
    capsule = capsules.Handmade(shape=(128,), code=0, **fields).capsule
    rs.copyto(described, data)
    for part in map(rs.view, (described, capsule)):
        assert part.data_ptr == array.address + skip
        assert (values(rs.convert(part, "f4")) == data).all()
    assert (values(whole)[skip // 4 :][:128] == data).all()


def test_two_views_of_one_array_may_overlap(ordinal):
    array = Array(0, ordinal)
    rs.copyto(array.interface(), np.arange(256, dtype="i4"))
    shifted = array.interface(data=(array.address + 64, False), shape=(240,))
    rs.copyto(shifted, array.interface(shape=(240,)), non_blocking=True)
    assert array.read_later()() == [*range(16), *range(240)]


def test_other_calls_take_foreign_arrays(device, ordinal):
    described = Array(7, ordinal).interface()
    converted = rs.convert(described, "f4")
    assert (type(converted), converted.device, distinct(converted)) == (rs.Tensor, device, {7})
    assert converted.like(described) is converted
    assert rs.asarray(described, device="cpu").numpy()[0] == 7
    assert distinct(pickle.loads(pickle.dumps(rs.view(described)))) == {7}


def test_an_empty_foreign_array(device, ordinal):
    tensor = rs.view(Array(0, ordinal).interface(shape=(0, 3), data=(0, False)))
    assert values(tensor).shape == (0, 3)
    assert tensor.__cuda_array_interface__["data"] == (0, False)
    assert capsules.look_into(kept := tensor.__dlpack__(stream=1)).data is None, kept


@pytest.mark.parametrize("producer", ["interface", "dlpack"])
def test_a_peer_copy_is_ordered_with_both_libraries(ordinal, other, producer):
    source, target = Array(7, ordinal), Array(0, 0)
    rs.copyto(target.interface(), PRODUCERS[producer](source), non_blocking=True)
    source.fill(9)
    source.stream.synchronize()
    assert set(target.read_later()()) == {7}


def test_pointers_that_cannot_be_used(device, ordinal):
    array, host = Array(0, ordinal), np.zeros(256, "i4")
    array.address = host.ctypes.data
    for described in (array.interface(), array.dlpack()):
        with pytest.raises(ValueError, match=r"does not know the `data` pointer.*is alive"):
            rs.view(described).to("cpu")
    with on(ordinal) as driver:
        parameters = [None] * (driver.CUDA_VERSION >= 13000)
        private = ok(driver.cuCtxCreate(*parameters, 0, ordinal))
        array.address = int(ok(driver.cuMemAlloc(1024)))
        ok(driver.cuCtxPopCurrent())
    with pytest.raises(ValueError, match="other than the primary one"):
        rs.view(array.interface()).to("cpu")
    ok(driver.cuCtxDestroy(private))


def test_a_pointer_near_zero_is_not_taken_for_an_empty_arrays(ordinal):
    array = Array(0, ordinal)
    array.address = 8
    for described in (array.interface(), array.capsule()):
        with pytest.raises(ValueError, match="does not know the `data` pointer 0x8"):
            rs.view(described).to("cpu")


def test_a_capsule_that_names_the_wrong_gpu(ordinal, other):
    array = Array(0, ordinal)
    array.ordinal = 0
    with pytest.raises(ValueError, match=f"is on cuda:0, but its pointer is on cuda:{ordinal}"):
        rs.view(array.capsule()).to()


# Out


def late_sevens(device):
    tensor = filled(device, 0)
    rs.copyto(tensor, np.int32(7), stream=rs.Stream(device), non_blocking=True)
    return tensor


@pytest.mark.parametrize("handle", [None, 1, 2, "own"])
@pytest.mark.parametrize("copy", [None, True])
def test_dlpack_makes_the_data_safe_on_the_consumers_stream(device, ordinal, handle, copy):
    stream = Stream(ordinal, None if handle == "own" else handle or 1)
    tensor = late_sevens(device)
    capsule = tensor.__dlpack__(stream=handle and stream.handle, max_version=(1, 3), copy=copy)
    held = Import(capsule)
    assert (held.struct.device_type, held.struct.device_id) == tensor.__dlpack_device__()
    assert (held.address == address_of(tensor), held.struct.flags) == (not copy, 2 * bool(copy))
    assert stream.distinct(held.address) == {7}
    held.release()


def test_dlpack_waits_for_a_write_that_the_driver_has_not_seen(device, ordinal, gate):
    tensor, stream = filled(device, 0), Stream(ordinal)
    stalled = gate(device)
    rs.copyto(tensor, np.int32(7), non_blocking=True)
    tensor.__dlpack__(stream=-1)
    assert stalled.is_closed
    assert stream.distinct(Import(tensor.__dlpack__(stream=stream.handle)).address) == {7}


@pytest.mark.parametrize("is_released", [False, True])
def test_an_exported_tensor_is_ordered_both_ways(device, ordinal, is_released):
    tensor, stream = filled(device, 1), Stream(ordinal)
    held = Import(tensor.__dlpack__(stream=stream.handle))
    stream.fill(held.address, 2)
    seen = stream.read_later(held.address)
    if is_released:
        held.release()
    copied = tensor.to(stream=rs.Stream(device), non_blocking=True)
    rs.copyto(tensor, np.full(256, 3, "i4"), non_blocking=True)
    if not is_released:
        assert stream.distinct(held.address) == {3}
    assert (distinct(tensor), distinct(copied), set(seen())) == ({3}, {2}, {2})


def test_every_stream_follows_the_last_work_of_a_consumer_that_has_let_go(device, ordinal):
    (tensor, first, second), stream = (filled(device, 1) for _ in range(3)), Stream(ordinal)
    held = Import(tensor.__dlpack__(stream=stream.handle))
    stream.fill(held.address, 2)
    held.release()
    rs.copyto(first, tensor, stream=rs.Stream(device), non_blocking=True)
    rs.copyto(second, tensor, stream=rs.Stream(device))
    assert (distinct(second), distinct(first)) == ({2}, {2})


def test_a_released_tensor_no_longer_blocks(device, ordinal, gate):
    tensor = filled(device, 1)
    Import(tensor.__dlpack__(stream=1)).release()
    stalled = gate(device)
    rs.copyto(tensor, np.int32(2), non_blocking=True)
    assert stalled.is_closed
    assert distinct(tensor) == {2}


@pytest.mark.parametrize("way", ["dlpack", "interface", "data_ptr", "pinned"])
def test_memory_is_not_reused_under_a_consumers_queued_read(device, ordinal, way):
    def make(value):
        place = {"pinned_for" if way == "pinned" else "device": device}
        tensor = rs.empty(256, "i4", **place)
        rs.copyto(tensor, np.full(256, value, "i4"))
        return tensor

    device.trim()
    tensor, stream = make(1), Stream(ordinal)
    if way == "dlpack":
        held = Import(tensor.__dlpack__(stream=stream.handle))
        seen = stream.read_later(held.address)
        held.release()
    elif way == "interface":
        seen = stream.read_later(tensor.__cuda_array_interface__["data"][0])
    else:
        seen = stream.read_later(tensor.data_ptr)
    del tensor
    others = [make(9) for _ in range(4)]
    assert (set(seen()), distinct(others[0])) == ({1}, {9})


@pytest.mark.parametrize("heeds_stream", [True, False])
def test_the_interface_that_we_offer(device, ordinal, heeds_stream):
    tensor = late_sevens(device).reshape((16, 16))
    fields = tensor.__cuda_array_interface__
    stream = Stream(ordinal, fields["stream"] if heeds_stream else 1)
    assert stream.distinct(fields["data"][0]) == {7}
    assert fields.pop("stream") > 2
    assert fields == {
        "version": 3,
        "shape": (16, 16),
        "strides": None,
        "typestr": "<i4",
        "descr": [("", "<i4")],
        "data": (address_of(tensor), False),
    }
    fields = tensor[::-1, 1].__cuda_array_interface__
    again = rs.view(types.SimpleNamespace(__cuda_array_interface__=fields))
    assert (again.strides, again.device, distinct(again)) == ((-64,), device, {7})


def test_where_no_interface_is_offered(device):
    for tensor in (rs.empty(1, "u1", pinned_for=device), rs.empty(1, "bfloat16", device=device)):
        assert not hasattr(tensor, "__cuda_array_interface__")


def test_a_foreign_array_is_passed_on_with_its_pending_work(ordinal):
    stream = Stream(ordinal)
    capsule = rs.view(Array(7, ordinal).interface()).__dlpack__(stream=stream.handle)
    assert stream.distinct(Import(capsule).address) == {7}


def test_dlpack_copies_what_consumers_cannot_take(device, ordinal):
    tensor = rs.asarray(np.arange(256, dtype="i4"), device=device)[::-1]
    stream = Stream(ordinal)
    held = Import(tensor.__dlpack__(stream=stream.handle))
    assert stream.read_later(held.address)() == list(range(255, -1, -1))
    assert np.from_dlpack(tensor, device="cpu")[0] == 255
    for options, error, message in [
        ({"copy": False}, BufferError, "negative strides"),
        ({"copy": False, "dl_device": (1, 0)}, BufferError, "not the CPU"),
        ({"dl_device": (2, 99)}, BufferError, "move it from there"),
        ({"dl_device": (1, 0), "stream": 1}, ValueError, "host memory has no streams"),
        ({"stream": 0}, ValueError, "pass 1 for"),
        ({"stream": -2}, ValueError, "pass 1 for"),
        ({"stream": "1"}, TypeError, "an integer or None"),
    ]:
        with pytest.raises(error, match=message):
            tensor.__dlpack__(**options)


# stream=


@pytest.mark.parametrize("handle", [None, 1, 2])
def test_a_copy_takes_its_turn_on_a_foreign_stream(device, ordinal, handle):
    stream, tensor = Stream(ordinal, handle), filled(device, 1, 1 << 17)
    address = address_of(tensor)
    before = stream.read_later(address)
    rs.copyto(tensor, filled("cpu", 2, 1 << 17), stream=stream, non_blocking=True)  # via a worker
    assert (stream.distinct(address), set(before())) == ({2}, {1})
    stream.fill(address, 3, 1 << 17)
    assert distinct(tensor.to("cpu", stream=stream, non_blocking=True)) == {3}


def test_a_foreign_stream_follows_our_other_streams(device, ordinal, gate):
    own, tensor, ones = rs.Stream(device), filled(device, 0), filled(device, 1)
    gate(own)
    rs.copyto(tensor, ones, stream=own, non_blocking=True)
    drain(device)
    stream = Stream(ordinal)
    result = tensor.to(stream=stream, non_blocking=True)
    assert stream.distinct(address_of(result)) == {1}


def test_streams_that_are_refused(device, ordinal, other):
    tensor = filled(device, 1)
    with pytest.raises(ValueError, match=f"runs on {device} but the stream is on another"):
        tensor.to(stream=Stream(0))
    with pytest.raises(ValueError, match="stream of the tensor's device"):
        tensor.__dlpack__(stream=Stream(0).handle)
    with pytest.raises(ValueError, match="runs on cpu"):
        rs.copyto(np.ones(1), np.ones(1), stream=Stream(ordinal))
    for answer in ((1, 5), (0, -1), 5, (0, "5")):
        with pytest.raises(TypeError, match=r"must give \(0, handle\)"):
            tensor.to(stream=types.SimpleNamespace(__cuda_stream__=lambda a=answer: a))
    assert distinct(tensor.to(other, stream=Stream(ordinal), non_blocking=True)) == {1}


@pytest.mark.parametrize("number", [3, 35, 65535])
def test_a_streams_number_is_not_taken_for_its_handle(device, ordinal, number):
    tensor = filled(device, 1)
    for call in (
        lambda: tensor.__dlpack__(stream=number),
        lambda: tensor.to(stream=types.SimpleNamespace(__cuda_stream__=lambda: (0, number))),
        lambda: rs.view(Array(1, ordinal).interface(stream=number)).to(),
    ):
        with pytest.raises(ValueError, match=f"{number} is not the handle.*`cuda_stream`"):
            call()


def test_a_capturing_stream_is_refused_and_its_capture_survives(device, ordinal):
    array, tensor = Array(1, ordinal), filled(device, 2)
    stream = array.stream
    rs.empty(256, "i4", device=device).data_ptr  # noqa: B018  (its reuse would need a fence)
    with stream.capturing():
        for call in (
            lambda: tensor.to(stream=stream),
            lambda: rs.copyto(tensor, 0, stream=stream, non_blocking=True),
            lambda: rs.view(array.interface()).to(),
            lambda: rs.copyto(array.interface(), tensor),
            lambda: tensor.__dlpack__(stream=stream.handle),
        ):
            with pytest.raises(RuntimeError, match=r"capturing a CUDA graph.*after the capture"):
                call()
    assert (distinct(tensor), set(array.read_later()())) == ({2}, {1})


def test_work_on_other_streams_leaves_a_capture_alone(device, ordinal):
    device.trim()
    with Stream(ordinal).capturing():
        assert filled(device, 2).to(dtype="f4")[0].item() == 2
