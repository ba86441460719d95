"""Calls that come again are prepared. They must do all that the general way does."""

import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from support.devices import distinct, drain, fail_next, filled, values
from support.interrupts import at_point, interrupt_at

import restride as rs
from restride._copy import run, warm
from restride._core import _native
from restride._runtime import locking
from restride._runtime.stream import as_default


@pytest.fixture
def general(monkeypatch):
    """Collects the copies that the executor gets."""
    copies, issue = [], run._issue
    monkeypatch.setattr(run, "_issue", lambda *call: copies.append(call) or issue(*call))
    return copies


def warmed(call):
    call(), call(), rs.synchronize()
    return call


def _copy(device, **options):
    """`copyto` between any two of `filled`'s tensors is warm afterwards."""
    dst, src = filled(device, 0), filled(device, 0)
    warmed(lambda: rs.copyto(dst, src, non_blocking=True, **options))
    return lambda dst, src, stream=None: rs.copyto(
        dst, src, stream=stream, non_blocking=True, **options
    )


DATA = np.arange(-40, 88, dtype="i4").reshape(8, 16)
LAYOUTS = [
    lambda x, i: x[i : i + 4, 3:7],
    lambda x, i: x[::-1, ::-1][:4, i : i + 4],
    lambda x, i: x.reshape((-1,))[i : i + 16].reshape((4, 4)),
    lambda x, i: x.reshape((-1,))[4 * i : 4 * i + 16].reshape((4, 4)),
    lambda x, i: x.transpose()[i : i + 4, :4],
    lambda x, i: x[i, :4],
]


@pytest.mark.parametrize("route", ["within", "upload", "download"])
def test_a_repeated_copy_has_the_hosts_values_at_any_offset(accelerator, general, route):
    skipped = 0
    for into, out_of in itertools.product(LAYOUTS[:5], LAYOUTS):
        expected, found, src = np.zeros_like(DATA), np.zeros_like(DATA), DATA
        found = found if route == "download" else rs.view(found).to(accelerator)
        src = src if route == "upload" else rs.view(src).to(accelerator)
        for i in [0, 0, 0, 4, 1, 1, 1, 2, 4]:
            np.copyto(into(expected, i), out_of(DATA, 4 - i))
            general.clear()
            rs.copyto(into(found, i), out_of(src, 4 - i), non_blocking=route != "download")
            skipped += not general
        assert values(rs.view(found)).tolist() == expected.tolist()
    assert skipped > 20


def test_options_that_python_finds_equal_are_told_apart(accelerator, general):
    data = np.array([[-0.0, 2.5], [1e30, -3.5]], "f4")
    tensor = rs.view(data).to(accelerator)
    for options in [
        *({"shift": shift} for shift in (0.0, -0.0, 0, True, np.float32(2))),
        *({"axes": axes} for axes in ((0, 1), (1, 0), [1, 0])),
        *({"order": order} for order in ("C", "F", (1, 0))),
    ]:
        expected = rs.convert(data, **options)
        convert = warmed(lambda options=options: rs.convert(tensor, **options))
        general.clear()
        found = convert()
        assert (general, found.strides) == ([], expected.strides), options
        assert values(found).tobytes() == expected.tobytes(), options
    with pytest.raises(TypeError, match="saturate must be True or False"):
        rs.convert(tensor, shift=0.0, saturate=0)


def test_factors_that_can_change_are_read_each_time(accelerator):
    tensor, scale, listed = filled(accelerator, 1, dtype="f4"), np.array(1, "f4"), [1.0]
    for value in range(5):
        scale[...] = listed[0] = value
        assert distinct(rs.convert(tensor, scale=scale)) == {value}
        assert distinct(rs.convert(tensor, scale=listed)) == {value}


def test_repeated_transfers_cast_and_finish_with_the_callers_array(accelerator, gate, general):
    array, stream = np.zeros((4, 8)), rs.Stream(accelerator)
    view = rs.view(array.T)
    upload = warmed(lambda: view.to(accelerator, "u1", stream=stream, non_blocking=True))
    stalled, results = gate(stream), []
    general.clear()
    for value in range(4):
        array[...] = value + 0.75
        results.append(upload())
    assert (general, stalled.is_closed) == ([], True)
    assert [set(each.to("cpu", "f4").numpy().flat) for each in results] == [{0}, {1}, {2}, {3}]


def test_what_is_refused_or_warned_of_stays_so(accelerator):
    tensor, array = filled(accelerator, 1), np.zeros(256, "i4")
    warmed(lambda: rs.copyto(array, tensor))
    with pytest.raises(ValueError, match="the stream is on cpu"):
        _copy(accelerator)(filled(accelerator, 0), tensor, rs.Stream("cpu"))
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        rs.copyto(array, tensor)
    for _ in range(4):
        with pytest.warns(np.exceptions.ComplexWarning):
            rs.copyto(tensor, np.ones(256, "c8"), casting="unsafe")


def test_a_repeated_copy_may_overlap(accelerator):
    copy, tensor = _copy(accelerator), rs.asarray(np.arange(260, dtype="i4"), device=accelerator)
    copy(tensor[4:], tensor[:256])
    assert values(tensor)[4:].tolist() == list(range(256))


def test_others_follow_its_write_and_its_read(accelerator, gate, general):
    copy, first, second = _copy(accelerator), rs.Stream(accelerator), rs.Stream(accelerator)
    dst, src, later = (filled(accelerator, value) for value in (0, 1, 2))
    gate(first)
    general.clear()
    copy(dst, src, first)
    assert not general
    twin = dst.to(stream=rs.Stream(accelerator), non_blocking=True)
    copy(src, later, second)
    drain(second)
    assert (distinct(twin), distinct(dst), distinct(src)) == ({1}, {1}, {2})


@pytest.mark.parametrize("touches", ["src", "dst"])
def test_it_follows_a_write_on_another_stream(accelerator, gate, touches):
    copy, first, second = _copy(accelerator), rs.Stream(accelerator), rs.Stream(accelerator)
    dst, src, earlier = (filled(accelerator, value) for value in (0, 1, 2))
    gate(first)
    copy(src if touches == "src" else dst, earlier, first)
    copy(dst, src, second)
    drain(second)
    first.synchronize()
    assert distinct(dst) == {2 if touches == "src" else 1}


def test_it_waits_for_work_on_a_host_tensor(accelerator, gate):
    host, tensor, stream = filled("cpu", 0), filled(accelerator, 0), rs.Stream("cpu")
    upload = warmed(lambda: rs.copyto(tensor, host, non_blocking=True))
    gate(stream)
    rs.copyto(host, filled("cpu", 1), stream=stream, non_blocking=True)
    upload()
    assert distinct(tensor) == {1}


def test_it_keeps_its_memory_only_until_it_is_done(accelerator, gate):
    copy, dst, src = _copy(accelerator), filled(accelerator, 0), filled(accelerator, 1)
    stalled, storage = gate(accelerator), weakref.ref(src._storage)
    event = copy(dst, src)
    del src
    assert storage() is not None
    stalled.open()
    event._queue.backend.wait(event._fence)
    copy(dst, filled(accelerator, 2))
    assert storage() is None


def test_it_goes_to_the_threads_default_stream(accelerator, gate):
    copy, stream = _copy(accelerator), rs.Stream(accelerator)
    dst, src = filled(accelerator, 0), filled(accelerator, 1)
    gate(stream)
    with as_default(stream):
        assert copy(dst, src)._queue is stream._queue


def test_it_inherits_a_failure(accelerator):
    copy, stream = _copy(accelerator), rs.Stream(accelerator)
    first, second, third, sound = (filled(accelerator, 1) for _ in range(4))
    fire = fail_next(stream)
    copy(first, sound, stream), copy(second, first, stream)
    fire()
    drain(stream)
    copy(third, second, stream)
    for tensor in (first, second, third):
        with pytest.raises(RuntimeError, match="failed"):
            tensor.wait()
    copy(third, sound, stream)
    assert distinct(third) == {1}


def test_it_waits_for_its_turn(accelerator):
    copy, dst, src = _copy(accelerator), filled(accelerator, 0), filled(accelerator, 1)
    with pytest.raises(RuntimeError, match="signal handler"):
        locking.in_turn((), (src,), "copyto", copy, dst, src)


@pytest.mark.parametrize("is_upload", [False, True])
def test_interrupted_it_never_lands_after_a_later_copy(accelerator, gate, is_upload):
    first, second = rs.Stream(accelerator), rs.Stream(accelerator)
    target, twos = filled(accelerator, 0), filled(accelerator, 2)
    ones = np.ones(256, "i4") if is_upload else filled(accelerator, 1)
    copy = warmed(lambda: rs.copyto(target, ones, stream=first, non_blocking=True))
    for point in itertools.count():
        stalled = gate(first)
        was_interrupted = interrupt_at(point, copy)
        assert (locking._holder, locking._turns, gc.isenabled()) == (None, {}, True)
        rs.copyto(target, twos, stream=second, non_blocking=True)
        stalled.open()
        first.record().wait()
        assert distinct(target) == {2}, point
        if not was_interrupted:
            break
    assert point > 8


def test_a_handler_inside_it_is_served_or_refused(accelerator):
    copy, outcomes = _copy(accelerator), set()
    ours, theirs, ones, twos = (filled(accelerator, value) for value in (0, 0, 1, 2))

    def handler():
        try:
            outcomes.add(copy(theirs, twos).wait())
        except RuntimeError as error:
            outcomes.add("signal handler" in str(error))

    for point in itertools.count():
        if not at_point(point, handler, lambda: copy(ours, ones)):
            break
    assert (outcomes, distinct(ours), distinct(theirs)) == ({None, True}, {1}, {2})


def test_threads_that_share_tensors_see_whole_copies(accelerator):
    copy, shared = _copy(accelerator), filled(accelerator, 0)
    seen, interval = [], sys.getswitchinterval()

    def work(value):
        own, result = filled(accelerator, value), filled(accelerator, 0)
        stream = rs.Stream(accelerator) if value == 1 else None
        for _ in range(40):
            copy(shared, own, stream), copy(result, shared, stream)
            seen.append(distinct(result))

    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2, 3)]
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert len(seen) == 120
    assert all(each in ({1}, {2}, {3}) for each in seen)


def test_prepared_calls_are_few_and_hold_no_array(accelerator, monkeypatch):
    monkeypatch.setattr(warm, "_MOST_CALLS", 8)
    before = accelerator.memory_stats()
    for length in range(1, 20):
        warmed(lambda length=length: filled(accelerator, 1, length).to())
    after = accelerator.memory_stats()
    assert 0 < len(_native.warm_calls) <= 8
    assert after.allocated <= before.allocated
    assert after.pinned_allocated <= before.pinned_allocated
