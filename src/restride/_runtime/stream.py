"""Streams, and waiting for whole devices."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from restride._backends.cpu import HOST
from restride._backends.registry import SHARING
from restride._backends.sharing import ForeignStream
from restride._runtime.device import CPU, Device, DeviceLike, as_device, context_of, usable_device
from restride._runtime.event import Event
from restride._runtime.external import queue_on
from restride._runtime.queue import CommandQueue, finish_all, raise_failure


class Stream:
    """Copies on one stream run in order. Those on different streams overlap where they can.

    Restride orders copies that touch the same memory, whichever streams they are on.
    """

    __slots__ = ("_device", "_queue")

    def __init__(self, device: DeviceLike) -> None:
        self._device = usable_device(device, "Stream")
        backend = HOST if self._device is CPU else context_of(self._device).backend
        self._queue = CommandQueue(backend, str(self._device))

    def record(self) -> Event:
        """An event that is done when all the work queued so far is."""
        return self._queue.record()

    def wait(self, event: Event) -> None:
        """Makes later work here start after `event`, from any device. The host does not wait."""
        if not isinstance(event, Event):
            raise TypeError(
                f"Stream.wait: expected a restride.Event, not {type(event).__name__}; "
                "pass what copyto or Stream.record returned"
            )
        self._queue.join(event)

    def synchronize(self) -> None:
        """Waits for the work queued so far, and raises a failure that no wait has raised yet."""
        self._queue.newest._finish()
        raise_failure([self._queue], "synchronize")

    def __repr__(self) -> str:
        return f"<restride.Stream on {self._device}>"

    def __reduce__(self) -> str:
        raise TypeError("pickle: a Stream belongs to its process; make a new one where it is used")


def synchronize(device: DeviceLike = None) -> None:
    """Waits for every stream of one device, or of all that are in use. It opens none."""
    place = None if device is None else str(as_device(device, "synchronize"))
    raise_failure(finish_all(place), "synchronize")


default_streams: dict[threading.Thread, Stream] = {}  # empty, and so free to check, as a rule


@contextmanager
def as_default(stream: Stream) -> Iterator[None]:
    """This thread's copies on the stream's device go to it, unless they name another."""
    default_streams[threading.current_thread()] = stream
    try:
        yield
    finally:
        del default_streams[threading.current_thread()]


def blocks_on_host(device: object, stream: object, non_blocking: object, borrow: object) -> bool:
    """Whether, given other libraries' host arrays, the call would be over when it returns."""
    is_host = device is None or device is CPU or (type(device) is str and device == "cpu")
    return is_host and stream is None and type(non_blocking) is bool and borrow is False


def queue_of(stream: object, devices: tuple[Device, ...], operation: str) -> CommandQueue:
    """The queue of a `stream=` argument, which must belong to one of `devices`."""
    if not isinstance(stream, Stream):
        return _foreign_queue(stream, devices, operation)
    if stream._device not in devices:
        raise _misplaced(stream._device, devices, operation)
    return stream._queue


def _foreign_queue(stream: object, devices: tuple[Device, ...], operation: str) -> CommandQueue:
    name, found = _read_foreign(stream, devices, operation)
    for device in devices:
        is_candidate = device._sharing is SHARING[name] and found.ordinal in (None, device._ordinal)
        if is_candidate and (queue := queue_on(context_of(device), found, operation)):
            return queue
    elsewhere = f"another {SHARING[name].TITLE} device"
    raise _misplaced(
        elsewhere if found.ordinal is None else f"{name}:{found.ordinal}", devices, operation
    )


def _read_foreign(
    stream: object, devices: tuple[Device, ...], operation: str
) -> tuple[str, ForeignStream]:
    """The name of the stream's back end, and the stream."""
    for name, sharing in SHARING.items():
        if isinstance(stream, ForeignStream):  # an adapter has read it, for one of the arrays
            if any(device._sharing is sharing for device in devices):
                return name, stream
        elif (found := sharing.read_stream(stream, operation)) is not None:
            return name, found
    others = "".join(f", a {sharing.TITLE} stream object" for sharing in SHARING.values())
    raise TypeError(
        f"{operation}: stream must be a restride.Stream{others} or None, not "
        f"{type(stream).__name__}; make one with Stream('{devices[0]}')"
    )


def _misplaced(place: object, devices: tuple[Device, ...], operation: str) -> ValueError:
    return ValueError(
        f"{operation}: the copy runs on {' and '.join(map(str, devices))} but the stream is on "
        f"{place}; pass a Stream('{devices[0]}'), or leave it out"
    )
