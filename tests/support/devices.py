"""Devices to test on, and gates that make a race certain instead of likely."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

import restride as rs
from restride._backends.cpu import HOST
from restride._runtime import locking
from restride._runtime.device import HOST_QUEUE, context_of, devices_of
from support import cuda


def opencl_devices():
    """Two of them. Without a driver the test skips, which conftest.py forbids in CI."""
    found = devices_of("opencl")
    if isinstance(found, str):
        pytest.importorskip("pyopencl")
        pytest.skip(found)
    if len(found) < 2:
        pytest.skip("two OpenCL devices are needed: install Debian's pocl-opencl-icd")
    return found[:2]


def queue_of(where):
    """The queue of a stream, or a device's default one."""
    if isinstance(where, rs.Stream):
        return where._queue
    return HOST_QUEUE if str(where) == "cpu" else context_of(where).queue


class Gate:
    """Stalls a stream until `open`, or until the library has been waiting for a while.

    So work behind a gate has not run when an unprotected access happens, and a protected access,
    which waits, still gets its answer. No outcome depends on a clock.
    """

    closed = []  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, where, *, yields_to_waits=True):
        queue = queue_of(where)
        self._release = queue.backend.hold(queue.native)
        queue.record()  # so that the queue knows it is busy, as after a slow copy
        self.yields_to_waits = yields_to_waits
        Gate.closed.append(self)

    @property
    def is_closed(self):
        return self in Gate.closed

    def open(self):
        with Gate._lock:
            if self.is_closed:
                Gate.closed.remove(self)
                self._release()


class _Naps:
    """Stands in for `time` where events wait. A nap means that a wait has really begun."""

    def __init__(self, time):
        self.perf_counter, self._sleep = time.perf_counter, time.sleep

    def sleep(self, seconds):
        for gate in list(Gate.closed):
            if gate.yields_to_waits:
                gate.open()
        self._sleep(seconds)


@contextmanager
def gates():
    """The scope in which gates work. None outlives it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(locking, "time", _Naps(locking.time))
        try:
            yield Gate
        finally:
            for gate in list(Gate.closed):
                gate.open()


def drain(stream):
    """Lets everything run that the driver would run now, without passing any gate.

    A command that waits for a gate keeps this from finishing, so it gives up in the end. That
    can hide a missing protection on a very slow machine, but never fails a sound one.
    """
    done, pause = queue_of(stream).record(), threading.Event()
    for _ in range(30):
        if done.is_done:
            return
        pause.wait(0.001)


def fail_next(stream):
    """Makes the next copy on `stream` fail after it has been queued. Call the result to fire."""
    queue = queue_of(stream)
    if queue.place.startswith("cuda"):
        # A command that fails on a GPU ends CUDA for the process. This one is refused late instead.
        backend, release = queue.backend, queue.backend.hold(queue.native)

        def enqueue(queue, command, arguments):
            del backend.enqueue
            return backend.enqueue(queue, lambda stream: (cuda.cu().CUresult(1),), ())

        backend.enqueue = enqueue
        return release
    if queue.backend is not HOST:
        import pyopencl as cl

        trap = cl.UserEvent(queue.backend.context)
        queue.backend._keep(cl.enqueue_barrier(queue.native, [trap]))
        return lambda: trap.set_status(-5)

    def fail():
        raise MemoryError("injected")

    def call(queue, function, *arguments):
        del HOST.call
        return HOST.call(queue, fail)

    release = HOST.hold(queue.native)
    HOST.call = call
    return release


def filled(device, value, shape=256, dtype="int32"):
    """A tensor that nothing else can reach."""
    return rs.view(np.full(shape, value, dtype)).to(device)


def values(tensor):
    return tensor.to("cpu").numpy()


def distinct(tensor):
    return set(values(tensor).ravel().tolist())
