"""Whatever the flags, a program gives the result that it would give if every call blocked.

A gate holds the queue, so the wrong order is certain unless something prevents it.
"""

import weakref

import numpy as np
import pytest
from support.devices import distinct, drain, filled, queue_of, values

import restride as rs
from restride._copy import allocation, run

pytestmark = pytest.mark.usefixtures("chunking")


@pytest.fixture(params=["whole", "chunked"])
def chunking(request, monkeypatch):
    if request.param == "chunked":
        monkeypatch.setattr(allocation, "CHUNK_BYTES", 256)  # the tests' arrays fill the slots once
        monkeypatch.setattr(run, "_NOT_WORTH_A_THREAD", 0)


@pytest.mark.parametrize("where", ["pageable", "strided", "pinned"])
def test_a_download_read_at_once(device, gate, where):
    source = filled(device, 1)
    host = rs.empty(512, "int32", pinned_for=device if where == "pinned" else None)
    rs.copyto(host, -1)
    part = host[::2] if where == "strided" else host[:256]
    stalled = gate(device)
    event = rs.copyto(part, source, non_blocking=True)
    assert (stalled.is_closed, event.is_done, host.is_ready) == (True, False, False)
    assert set(part.numpy().tolist()) == {1}
    assert (event.is_done, host.is_ready) == (True, True)


@pytest.mark.parametrize("owner", ["foreign", "exported", "pinned and exported"])
def test_an_upload_whose_source_then_changes(device, gate, owner):
    pinned_for = device if "pinned" in owner else None
    array = rs.empty(256, "i4", pinned_for=pinned_for).numpy()
    if owner == "foreign":
        array = array.copy()
    array[...] = 1
    stalled = gate(device)
    tensor = rs.view(array).to(device, non_blocking=True)
    assert stalled.is_closed  # it still overlaps
    rs.copyto(array, np.array(-1, "i4"))  # the native path, which looks at no storage
    assert distinct(tensor) == {1}


def test_an_upload_to_an_idle_stream_whose_source_then_changes(device):
    array = np.ones(1 << 21 if allocation.CHUNK_BYTES > 256 else 256, "i4")
    tensor = rs.view(array).to(device, non_blocking=True)
    array[::-1] = -1
    assert (values(tensor) == 1).all()


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_a_host_write_waits_for_queued_reads(device, gate, pinned, step):
    host = rs.empty(256, "i4", pinned_for=device if pinned else None)
    rs.copyto(host, 1)
    stalled = gate(device)
    tensor = host[::step].to(device, non_blocking=True)
    assert stalled.is_closed
    host.numpy()[...] = -1
    assert distinct(tensor) == {1}


def test_an_export_during_the_call_still_counts(device, gate, monkeypatch):
    host = rs.empty(256, "i4", pinned_for=device)
    rs.copyto(host, 1)
    target, queue, exported = filled(device, 0), queue_of(device), []
    submit = type(queue).submit

    def export_first(*arguments, **options):  # as another thread might
        exported.append(exported[0] if exported else host.numpy())
        return submit(*arguments, **options)

    gate(device)
    monkeypatch.setattr(type(queue), "submit", export_first)
    rs.copyto(target, host, non_blocking=True)
    exported[0][...] = -1
    assert distinct(target) == {1}


@pytest.mark.parametrize("pinned", [False, True])
def test_an_export_during_a_download_still_counts(device, gate, monkeypatch, pinned):
    host = rs.empty(256, "i4", pinned_for=device if pinned else None)
    rs.copyto(host, -1)
    source, queue, exported = filled(device, 1), queue_of(device), []
    submit = type(queue).submit

    def export_first(*arguments, **options):  # as another thread might
        exported.append(exported[0] if exported else host.numpy())
        return submit(*arguments, **options)

    gate(device)
    monkeypatch.setattr(type(queue), "submit", export_first)
    rs.copyto(host, source, non_blocking=True)
    assert set(exported[0].tolist()) == {1}


@pytest.mark.parametrize("call", ["stack", "tree", "to"])
def test_every_blocking_call_is_over_when_it_returns(accelerator, gate, call):
    rows = [np.ones(8, "i4")[::-1]] * 3
    stalled = gate(accelerator)
    result = {
        "stack": lambda: rs.stack(rows, device=accelerator),
        "tree": lambda: rs.to([row.copy() for row in rows], accelerator)[0],
        "to": lambda: rs.view(rows[0]).to(accelerator),
    }[call]()
    assert (stalled.is_closed, result.is_ready) == (False, True)


def test_a_blocking_copy_on_the_host_follows_its_stream(gate):
    stream, source = rs.Stream("cpu"), filled("cpu", 1)
    for dst, src in ((np.zeros(256, "i4"), source), ([np.zeros(256, "i4")], [source])):
        stalled = gate(stream)
        rs.copyto(dst, src, stream=stream)
        assert not stalled.is_closed


def test_a_blocking_write_on_the_host_waits_for_queued_reads(device, gate):
    host = filled("cpu", 1)
    gate(device)
    result = host.to(device, non_blocking=True)
    rs.copyto(host, 2)
    assert distinct(result) == {1}


def test_the_sources_stream_answers_for_a_copy_between_devices(accelerators, gate):
    here, there = accelerators
    stream, source = rs.Stream(here), filled(here, 1)
    gate(there)
    result = source.to(there, stream=stream, non_blocking=True)
    stream.synchronize()
    assert result.is_ready


@pytest.mark.parametrize("where", ["pinned", "device"])
def test_a_dropped_source_is_not_reused_early(device, gate, where):
    def make(value):
        place = {"pinned_for": device} if where == "pinned" else {"device": device}
        tensor = rs.empty(1 << 14 if str(device) == "cpu" else 256, "i4", **place)
        rs.copyto(tensor, np.full(tensor.shape, value, "i4"))
        return tensor

    stream = rs.Stream(device)
    device.trim()
    source = make(1)
    stalled = gate(stream, yields_to_waits=False)
    result = source.to(device, stream=stream, non_blocking=True)
    del source
    others = [make(9) for _ in range(3)]
    stalled.open()
    assert (distinct(result), distinct(others[0])) == ({1}, {9})


def test_staging_is_not_reused_early(accelerator, gate):
    stalled = gate(accelerator)
    arrays = [np.full(256, value, "i4") for value in range(20)]
    tensors = [rs.view(array).to(accelerator, non_blocking=True) for array in arrays]
    assert stalled.is_closed
    assert [distinct(tensor) for tensor in tensors] == [{value} for value in range(20)]


@pytest.mark.parametrize("borrow", [False, True])
def test_a_slot_is_refilled_only_once_it_has_been_sent(accelerator, gate, borrow):
    data = np.arange(1024, dtype="i4")[::-1]
    gate(accelerator)
    tensor = rs.view(data).to(accelerator, non_blocking=True, borrow=borrow)
    drain(accelerator)
    assert (values(tensor) == data).all()


@pytest.mark.parametrize("crosses", [False, True])
def test_a_read_follows_a_write_on_another_stream(pair, gate, crosses):
    writer, reader = rs.Stream(pair[0]), rs.Stream(pair[crosses])
    shared, ones, result = filled(pair[0], 0), filled(pair[0], 1), filled(pair[crosses], -1)
    stalled = gate(writer)
    rs.copyto(shared, ones, stream=writer, non_blocking=True)
    rs.copyto(result, shared, stream=reader, non_blocking=True)
    drain(reader)
    assert stalled.is_closed
    assert distinct(result) == {1}


@pytest.mark.parametrize("crosses", [False, True])
def test_a_write_follows_a_read_on_another_stream(pair, gate, crosses):
    reader, writer = rs.Stream(pair[0]), rs.Stream(pair[0])
    shared, twos, result = filled(pair[0], 1), filled(pair[0], 2), filled(pair[crosses], -1)
    stalled = gate(reader)
    rs.copyto(result, shared, stream=reader, non_blocking=True)
    rs.copyto(shared, twos, stream=writer, non_blocking=True)
    drain(writer)
    assert stalled.is_closed
    assert (distinct(result), distinct(shared)) == ({1}, {2})


def test_a_write_follows_a_write_on_another_stream(device, gate):
    first, second = rs.Stream(device), rs.Stream(device)
    shared, ones, twos = (filled(device, value) for value in range(3))
    stalled = gate(first)
    rs.copyto(shared, ones, stream=first, non_blocking=True)
    rs.copyto(shared, twos, stream=second, non_blocking=True)
    drain(second)
    stalled.open()
    rs.synchronize(device)
    assert distinct(shared) == {2}


def test_host_memory_orders_two_devices(pair, gate):
    host, ones, result = (
        rs.empty(256, "i4", pinned_for=pair[0]),
        filled(pair[0], 1),
        filled(pair[1], 0),
    )
    rs.copyto(host, -1)
    stream = rs.Stream(pair[1])
    stalled = gate(pair[0])
    rs.copyto(host, ones, non_blocking=True)
    rs.copyto(result, host, stream=stream, non_blocking=True)
    drain(stream)
    assert stalled.is_closed
    assert distinct(result) == {1}


def test_a_blocking_copy_is_over_when_it_returns(device, gate):
    tensor, stream = filled(device, 0), rs.Stream(device)
    stalled = gate(stream)
    rs.copyto(tensor, filled("cpu", 1), stream=stream, non_blocking=True)
    event = rs.copyto(tensor, np.full(256, 2, "i8"), stream=stream)
    assert (stalled.is_closed, event.is_done, tensor.is_ready) == (False, True, True)
    assert distinct(tensor) == {2}


def test_a_download_into_reachable_memory_blocks_and_warns_once(accelerator, gate, monkeypatch):
    monkeypatch.setattr(run, "_has_warned_of_blocking", False)
    source = filled(accelerator, 1)
    arrays = [np.zeros(256, "i4"), rs.empty(256, "i4", pinned_for=accelerator).numpy()]

    def download(array):
        array[...] = 0
        gate(accelerator)
        rs.copyto(array, source, non_blocking=True)
        return set(array.tolist())

    with pytest.warns(RuntimeWarning, match="borrow=True") as caught:
        assert list(map(download, arrays)) == [{1}, {1}]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("step", [1, -1])
def test_borrowed_memory_is_neither_waited_for_nor_let_go(device, gate, step):
    source, result = np.arange(4096, dtype="i4"), np.zeros(4096, "i4")
    alive = weakref.ref(source)
    stalled = gate(device)
    tensor = rs.view(source[::step]).to(device, non_blocking=True, borrow=True)
    event = rs.copyto(result[::step], tensor, non_blocking=True, borrow=True)
    del source, tensor
    assert (stalled.is_closed, result.any()) == (True, False)
    event.wait()
    assert (result == np.arange(4096)).all()
    assert alive() is None


def test_a_stalled_stream_holds_up_no_other(device, gate):
    stream, source = rs.Stream(device), filled(device, 1)
    stalled = gate(stream, yields_to_waits=False)
    late = source.to("cpu", "i8", stream=stream, non_blocking=True)
    assert set(source.to("cpu", "i8", non_blocking=True).numpy().tolist()) == {1}
    assert not late.is_ready
    stalled.open()
    assert distinct(late) == {1}


@pytest.mark.parametrize("waiter", ["same", "other", "cpu"])
def test_a_stream_waits_for_an_event(pair, gate, waiter):
    first = rs.Stream(pair[0])
    second = rs.Stream({"same": pair[0], "other": pair[1], "cpu": "cpu"}[waiter])
    stalled = gate(first)
    second.wait(first.record())
    after = second.record()
    drain(second)
    assert (stalled.is_closed, after.is_done) == (True, False)
    second.synchronize()
    assert (stalled.is_closed, after.is_done) == (False, True)


def test_synchronize_covers_work_on_the_host_too(device, gate):
    stream, result = rs.Stream(device), np.zeros(256, "i8")
    source = filled(device, 1)
    for synchronize in (stream.synchronize, lambda: rs.synchronize(device), rs.synchronize):
        result[...] = 0
        gate(stream)
        event = rs.copyto(result, source, stream=stream, non_blocking=True, borrow=True)
        synchronize()
        assert (result.all(), event.is_done) == (True, True)


def test_a_stream_is_busy_until_its_helper_has_unpacked(accelerator):
    stream, source = rs.Stream(accelerator), filled(accelerator, 1, 64)
    helper, result = queue_of(stream).helper, filled("cpu", 0, 64, "i8")
    release = helper.backend.hold(helper.native)
    rs.copyto(result, source, stream=stream, non_blocking=True)
    after = stream.record()
    drain(stream)
    is_early = after.is_done
    release()
    assert (is_early, distinct(result)) == (False, {1})
