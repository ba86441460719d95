"""Repeated calls on PyTorch's tensors on a GPU, which run on its current stream."""

import gc
import weakref

import numpy as np
import pytest
from cuda_driver import control
from support import cuda, stand_ins
from support.cuda import cuda_devices
from support.gpu_library import Stream, current_context, on

import restride as rs
from restride._runtime.device import context_of

pytestmark = pytest.mark.cuda


@pytest.fixture
def library(monkeypatch):
    if cuda.is_real:
        pytest.skip("it counts the test driver's calls")
    cuda_devices()
    yield stand_ins.NativePyTorch(monkeypatch)
    control.recover()
    rs.synchronize()


def warmed(call):
    for _ in range(4):
        call()
    rs.synchronize()
    return call


def copy(dst, src):
    return rs.copyto(dst, src, non_blocking=True)


def distinct(library, array):
    return set(library.read_later(array)())


@pytest.mark.parametrize("is_keeping_up", [False, True])
@pytest.mark.parametrize("name", ["convert", "scale", "copyto", "strided", "upload"])
def test_a_warm_call_makes_at_most_ten_driver_calls(library, name, is_keeping_up):
    dst, src = library.full(0, 1), library.full(7, 1)
    square = library.wrap(dst.data_ptr(), (16, 16), (64, 4), 1)
    columns = library.wrap(src.data_ptr(), (16, 16), (4, 64), 1)
    on_host = library._torch.full((256,), 7, dtype=dst.dtype)
    call = {
        "convert": lambda: rs.convert(src),
        "scale": lambda: rs.convert(src, scale=2, shift=-7),
        "copyto": lambda: copy(dst, src) and dst,
        "strided": lambda: copy(square, columns) and dst,
        "upload": lambda: copy(dst, on_host) and dst,
    }[name]
    library.allocate_ahead(dst, 40)
    with library.using(library.new_stream(1)):
        library.current(1).follow(Stream(1, 1))
        (
            [call() for _ in range(12)],
            rs.synchronize(),
        )  # so that there are events and staging to spare
        library.fill(dst, 0)
        before, counts = current_context(), []
        for _ in range(6):
            start = control.count("calls")
            result = call()
            counts.append(control.count("calls") - start)
            if is_keeping_up:
                control.run_pending()
        assert (distinct(library, result), current_context()) == ({7}, before)
    assert max(counts) <= 10


def test_it_is_ordered_with_pytorchs_work_and_counts_as_a_write(library):
    dst, src = library.full(0, 0), library.full(1, 0)
    warmed(lambda: (copy(dst, src), rs.convert(src)))
    with library.using(library.new_stream(0)), on(1):
        library.fill(src, 2)
        version, result, event = dst._version, rs.convert(src), copy(dst, src)
        library.fill(src, 3)
        assert (event.is_done, dst._version) == (False, version + 1)
        assert (distinct(library, dst), distinct(library, result)) == ({2}, {2})
        assert event.is_done


@pytest.mark.parametrize("general", ["neither", "first", "second"])
def test_copies_stay_in_order_when_the_current_stream_changes(library, general):
    first, second, third = (library.full(value, 0) for value in (0, 0, 0))
    warmed(lambda: copy(second, first))
    with library.using(library.new_stream(0)):
        library.fill(first, 1)
        rs.copyto(
            second, first, non_blocking=True, casting="no" if general == "first" else "same_kind"
        )
    with library.using(library.new_stream(0)):
        rs.copyto(
            third, second, non_blocking=True, casting="no" if general == "second" else "same_kind"
        )
        assert distinct(library, third) == {1}


def test_copies_stay_in_order_when_a_stream_is_held_for_a_moment(library, monkeypatch):
    backend, declines = context_of(rs.Device("cuda:0")).backend, []
    on_stream = backend.on_stream
    monkeypatch.setattr(
        backend, "on_stream", lambda *x: declines.pop() if declines else on_stream(*x)
    )
    first, second, third = (library.full(0, 0) for _ in range(3))
    warmed(lambda: copy(second, first))
    with library.using(library.new_stream(0)):
        library.fill(first, 1)
        copy(second, first)
    with library.using(library.new_stream(0)):
        declines.append(None)  # as for a backlog, which another thread then drains
        copy(third, second)
        assert (declines, distinct(library, third)) == ([], {1})


def test_synchronize_covers_a_convert(library):
    src = library.full(1, 0)
    warmed(lambda: rs.convert(src))()
    assert control.count("pending", 0)
    rs.synchronize("cuda:0")
    assert not control.count("pending", 0)


def test_synchronize_reports_a_convert_that_has_failed(library):
    src = library.full(1, 0)
    warmed(lambda: rs.convert(src))()
    control.poison()
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        rs.synchronize()


def test_a_copy_keeps_its_arrays_until_it_is_done(library):
    dst, src = library.full(0, 0), library.full(1, 0)
    warmed(lambda: copy(dst, src))  # noqa: F821
    event, memory = copy(dst, src), weakref.ref(src.untyped_storage())
    del src
    gc.collect(0)
    assert memory() is not None
    event.wait()
    assert memory() is None


@pytest.mark.parametrize("shift", [-4, 4, 252])
def test_overlapping_tensors(library, shift):
    whole = rs.asarray(np.arange(1024, dtype="i4"), device="cuda:0")
    start = whole.data_ptr + 1024

    def part(first):
        return library.wrap(start + 4 * first, (256,), (4,), 0)

    warmed(lambda: copy(library.full(0, 0), library.full(0, 0)))
    copy(part(shift), part(0))
    assert library.read_later(part(shift))() == list(range(256, 512))


def test_a_capture_is_refused_and_stays_valid(library):
    dst, src, stream = library.full(0, 0), library.full(1, 0), library.new_stream(0)
    with library.using(stream):
        calls = [warmed(lambda: copy(dst, src)), warmed(lambda: rs.convert(src))]
        library.allocate_ahead(dst, 3)
        rs.convert(src)
        with stream.capturing():
            rs.synchronize()
            for call in calls:
                with pytest.raises(RuntimeError, match="capturing a CUDA graph"):
                    call()


def test_a_refusal_is_explained(library):
    dst, src = library.full(0, 0), library.full(1, 0)
    for call in warmed(lambda: copy(dst, src)), warmed(lambda: rs.convert(src)):
        control.fail_call("cuMemcpyAsync", 987, times=None)
        with pytest.raises(RuntimeError, match=r"cuda:0 refused a command \(.*987"):
            call()
        control.fail_call("cuMemcpyAsync", times=0)
        call()
    assert distinct(library, dst) == {1}


def test_an_external_stream_may_be_destroyed_afterwards(library):
    dst, src, stream = library.full(0, 0), library.full(1, 0), Stream(0)
    warmed(lambda: (copy(dst, src), rs.convert(src)))
    with library.using(library.external(stream)):
        copy(dst, src), rs.convert(src)
    stream.destroy()
    rs.synchronize()
    assert distinct(library, dst) == {1}
