"""Ctrl-C, signal handlers and the collector, at every point of a call where Python allows them."""

import gc
import itertools
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from support.devices import distinct, filled, opencl_devices, values
from support.interrupts import at_point, interrupt_at
from support.system import run_python

import restride as rs
from restride._backends.cpu import HOST
from restride._files.background import Background
from restride._runtime import locking

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
REFUSAL = "signal handler or a finaliser .* set a flag there"


def sources(device):
    ones = np.ones((8, 8), "i4")
    return {
        "foreign": ones,
        "private": rs.view(ones).to(dtype="u1"),
        "on the device": rs.view(ones).to(device).transpose(),
    }


@pytest.mark.parametrize("source", ["foreign", "private", "on the device"])
def test_an_interrupted_copy_never_lands_after_a_later_one(device, gate, source):
    first, second, ones = rs.Stream(device), rs.Stream(device), sources(device)[source]
    target, twos = filled(device, 0, (8, 8)), filled(device, 2, (8, 8))
    for point in itertools.count():
        stalled = gate(first)
        was_interrupted = interrupt_at(
            point, lambda: rs.copyto(target, ones, stream=first, non_blocking=True)
        )
        rs.copyto(target, twos, stream=second, non_blocking=True)
        time.sleep(2e-4)  # time for it to overtake, if nothing holds it back
        stalled.open()
        first.record().wait()
        assert distinct(target) == {2}, point
        if not was_interrupted:
            break
    assert point > 20


@pytest.mark.parametrize("pinned", [False, True])
def test_an_interrupted_download_writes_nothing_afterwards(accelerator, pinned):
    size, stream = 1 << 16, rs.Stream(accelerator)
    array = rs.empty(size, "i4", pinned_for=accelerator if pinned else None).numpy()
    ones = filled(accelerator, 1, size)
    for point in itertools.count():
        was_interrupted = interrupt_at(point, lambda: rs.copyto(array, ones, stream=stream))
        array[::-512] = 2
        stream.record().wait()
        assert (array[::-512] == 2).all(), point
        if not was_interrupted:
            break
    assert point > 20


def test_a_handler_that_copies_gets_its_values_or_a_refusal(device):
    data = np.arange(64, dtype="i4").reshape(8, 8)
    ours, theirs = rs.view(data).to(device), rs.view(-data).to(device)
    stream, outcomes = rs.Stream(device), []

    def transposed(tensor):
        return values(tensor.to(axes=(1, 0), stream=stream, non_blocking=True))

    def handler():
        try:
            outcomes.append((transposed(theirs) == -data.T).all())
        except RuntimeError as error:
            outcomes.append(str(error))

    def main():
        assert (transposed(ours) == data.T).all()

    for point in itertools.count():
        if not at_point(point, handler, main):
            break
    refusals = [outcome for outcome in outcomes if isinstance(outcome, str)]
    assert all(outcomes)
    assert 0 < len(refusals) < len(outcomes)
    assert all("signal handler" in refusal for refusal in refusals)


def test_a_handler_is_refused_the_tensor_that_is_being_written(device):
    tensor = filled(device, 1)
    with pytest.raises(RuntimeError, match=f"^to: a {REFUSAL}"):
        locking.in_turn((), (tensor,), "copyto", tensor.to)
    assert distinct(locking.in_turn((tensor,), (), "copyto", tensor.to)) == {1}


def test_the_finaliser_of_an_array_may_copy(device, gate):
    class Owner(bytearray):
        def __del__(self):
            copied.append(distinct(filled(device, 5).to(non_blocking=True)))

    copied, stalled = [], gate(device)
    result = rs.view(Owner(256)).to(device, non_blocking=True, borrow=True)
    stalled.open()
    result.wait()
    rs.synchronize()
    assert copied == [{5}]


def test_a_finaliser_that_the_collector_runs_may_copy(device):
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            copied.append(distinct(theirs.to(non_blocking=True)))

    copied, ours, theirs, thresholds = [], filled(device, 1), filled(device, 5), gc.get_threshold()
    try:
        for count in range(1, 40):  # so that it runs at ever later points of the call
            gc.collect(0)
            gc.set_threshold(count, 10**6)
            Cycle()
            ours.to(non_blocking=True)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect(1)
    assert (copied, gc.isenabled()) == ([{5}] * 39, True)


def test_restride_has_no_finaliser_in_python(device):
    """Python runs signal handlers inside one, and then discards what they raise."""
    stream = rs.Stream(device)
    tensor = filled(device, 1).to(stream=stream, non_blocking=True).wait()
    held, calls = [stream, tensor, stream.record(), rs.empty(9, "u1", pinned_for=device)], []
    del stream, tensor
    rs.synchronize()
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    held.clear()
    sys.setprofile(None)
    assert calls == []


@pytest.mark.parametrize("is_older", [False, True])
def test_the_collector_does_not_wait_for_a_prefetch_thread(is_older):
    entered, released = threading.Event(), threading.Event()

    def load():
        entered.set()
        released.wait()
        yield np.ones(1)

    batches = rs.prefetch(load(), "cpu")
    if is_older:  # than its cycle, so that it ends by its count during the collection
        gc.collect(1)
    cycle = [batches]
    cycle.append(cycle)
    (thread,) = (each for each in threading.enumerate() if each.name == "restride-prefetch")
    join, thread.join = thread.join, lambda *_: pytest.fail("the finaliser waited")
    entered.wait()
    del cycle, batches
    gc.collect(0 if is_older else 2)
    released.set()
    join(10)
    assert not thread.is_alive()


def test_freeing_a_thread_runs_no_callback_that_could_swallow_an_interrupt():
    threads = []

    def note_thread(batch=None):
        threads.append(threading.current_thread())
        return batch

    HOST.wait(HOST.call(HOST.new_queue(), note_thread))
    list(rs.prefetch([np.ones(1)], "cpu", transform=note_thread))
    writing = Background(note_thread)
    writing.start()
    writing.wait()
    assert len(set(threads) - {threading.main_thread()}) == 3
    assert not [ref for each in threads for ref in weakref.getweakrefs(each) if ref.__callback__]


@pytest.mark.posix
def test_a_child_has_the_values_of_copies_that_were_over_at_the_fork():
    code = """
        import os, threading, numpy as np, restride as rs
        from restride._runtime import locking

        done, busy = rs.asarray([4] * 9).to().to(non_blocking=True), rs.empty(9, "i8")
        queue = done._storage.pending.write._queue
        queue.backend.wait(queue.last_fence)  # it is over, but nobody has looked
        entered, released = threading.Event(), threading.Event()
        work = (), (busy,), "copyto", lambda: (entered.set(), released.wait())
        threading.Thread(target=locking.in_turn, args=work).start()
        entered.wait()
        if os.fork() == 0:
            print(done.numpy().sum())
            try:
                busy.numpy()
            except RuntimeError as error:
                print("forked" in str(error))
            rs.copyto(busy, done)
            print(busy.numpy().sum(), flush=True)
            os._exit(0)
        os.wait(), released.set()
    """
    assert run_python(code).stdout.split() == ["36", "True", "36"]


@pytest.mark.posix
def test_exit_does_not_wait_for_the_turn_of_a_daemon_thread():
    opencl_devices()
    code = """
        import atexit, signal, threading, numpy as np

        atexit.register(lambda: print(tensor.to("cpu").numpy().sum()))
        import restride as rs
        from restride._runtime import locking

        signal.alarm(60)
        tensor, entered = rs.asarray([3, 4], device="opencl:0"), threading.Event()
        work = (), (tensor,), "copyto", lambda: (entered.set(), threading.Event().wait())
        threading.Thread(target=locking.in_turn, args=work, daemon=True).start()
        entered.wait()
    """
    assert run_python(code).stdout.split() == ["7"]
