"""Streams, and waiting for whole devices."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from restride._backends.cpu import HOST
from restride._backends.registry import SHARING
from restride._backends.sharing import ForeignStream
from restride._runtime.device import (
    CPU,
    Device,
    DeviceLike,
    as_device,
    context_of,
    open_contexts,
    usable_device,
)
from restride._runtime.event import Event
from restride._runtime.external import fence_the_unfenced, queue_on
from restride._runtime.queue import CommandQueue, finish_all, raise_failure


class Stream:
    """A queue of copies on one device. They run in order, and overlap with those of other streams.

    Restride orders copies that touch the same memory, whichever streams they are on.

    Parameters
    ----------
    device
        The device that runs its copies. The streams of "cpu" are threads.

    Raises
    ------
    ValueError
        If there is no such device.

    Examples
    --------
    >>> stream = rs.Stream("cpu")
    >>> rs.asarray([1, 2]).to(dtype="float32", stream=stream, non_blocking=True).numpy()
    array([1., 2.], dtype=float32)
    """

    __slots__ = ("_device", "_queue")

    def __init__(self, device: DeviceLike) -> None:
        self._device = usable_device(device, "Stream")
        backend = HOST if self._device is CPU else context_of(self._device).backend
        self._queue = CommandQueue(backend, str(self._device))

    def record(self) -> Event:
        """Marks the end of the work that has been queued so far.

        Returns
        -------
        Event
            It is done when all of that work is.

        Examples
        --------
        >>> rs.Stream("cpu").record().wait()
        """
        return self._queue.record()

    def wait(self, event: Event) -> None:
        """Makes this stream's later work start after an event. The caller does not wait.

        Parameters
        ----------
        event
            What `copyto` or `Stream.record` returned, on any device.

        Raises
        ------
        TypeError
            If it is not Restride's `Event`.

        Examples
        --------
        >>> first, second = rs.Stream("cpu"), rs.Stream("cpu")
        >>> second.wait(first.record())
        """
        if not isinstance(event, Event):
            raise TypeError(
                f"Stream.wait: expected a restride.Event, not {type(event).__name__}; "
                "pass what copyto or Stream.record returned"
            )
        self._queue.join(event)

    def synchronize(self) -> None:
        """Blocks until the work that has been queued so far is over.

        Raises
        ------
        RuntimeError
            If some of it has failed, and no other wait has raised that yet.

        Examples
        --------
        >>> stream = rs.Stream("cpu")
        >>> tensor = rs.empty(9, "uint8").to(stream=stream, non_blocking=True)
        >>> stream.synchronize()
        >>> tensor.is_ready
        True
        """
        self._queue.newest._finish()
        raise_failure([self._queue], "synchronize")

    def __repr__(self) -> str:
        return f"<restride.Stream on {self._device}>"

    def __reduce__(self) -> str:
        raise TypeError("pickle: a Stream belongs to its process; make a new one where it is used")


def synchronize(device: DeviceLike = None) -> None:
    """Blocks until all the copies that Restride has queued are over. It opens no device.

    Parameters
    ----------
    device
        The device to wait for. By default it waits for all that are in use.

    Raises
    ------
    RuntimeError
        If a copy has failed, and no other wait has raised that yet.
    ValueError
        If there is no such device.

    Examples
    --------
    >>> tensor = rs.empty(9, "uint8").to(non_blocking=True)
    >>> rs.synchronize()
    >>> tensor.is_ready
    True
    """
    place = None if device is None else str(as_device(device, "synchronize"))
    for context in open_contexts():
        if place in (None, context.queue.place):
            fence_the_unfenced(context)
    raise_failure(finish_all(place), "synchronize")


default_streams: dict[threading.Thread, Stream] = {}  # empty, and so free to check, as a rule


def default_queue() -> CommandQueue | None:
    return getattr(default_streams.get(threading.current_thread()), "_queue", None)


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
