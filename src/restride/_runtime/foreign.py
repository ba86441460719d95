"""Other libraries' CUDA streams and pointers."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from restride._backends.contract import DriverError, SharedBackend
from restride._runtime.device import Context, as_device, context_of, devices_of
from restride._runtime.queue import CommandQueue, refusal

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

_MOST_STREAMS = 8  # that one storage remembers
_MOST_QUEUES = 256  # that one device keeps; a second queue on one stream does no harm
_LOWEST_ADDRESS = 1 << 16  # that a process can map


class _ThisThread(threading.local):
    """Unlike a thread's number, its `token` does not pass to a later thread."""

    def __init__(self) -> None:
        self.token = object()


_this_thread = _ThisThread()


class ForeignStream(NamedTuple):
    handle: int
    owner: object  # keeps the handle valid
    ordinal: int | None  # if its library says
    thread: object  # whose per-thread stream it is, or None
    is_lent: bool = False  # so it may be destroyed once it is not its library's current stream

    @classmethod
    def of(cls, handle: int, owner: object = None, ordinal: int | None = None) -> "ForeignStream":
        thread = _this_thread.token if handle == PER_THREAD_STREAM else None
        return cls(handle or LEGACY_STREAM, owner, ordinal, thread)

    def as_lent(self) -> "ForeignStream":
        """For a handle that nothing here keeps valid. The default streams always are."""
        return self._replace(is_lent=self.handle > PER_THREAD_STREAM)


class ExternalStreams(NamedTuple):
    """The streams on which others may use a piece of device memory."""

    streams: tuple[ForeignStream, ...] = ()
    libraries: tuple[Callable[[int], ForeignStream], ...] = ()  # each gives its current stream
    is_unknown: bool = False  # or on any other

    @classmethod
    def of_library(cls, current: Callable[[int], ForeignStream], ordinal: int) -> "ExternalStreams":
        """The library's stream now, and whichever is current at each later use."""
        return cls((current(ordinal),), (current,))

    def joined(self, other: "ExternalStreams") -> "ExternalStreams":
        streams = {(each.handle, each.thread): each for each in self.streams + other.streams}
        libraries = tuple(dict.fromkeys(self.libraries + other.libraries))
        if len(streams) > _MOST_STREAMS:
            return ExternalStreams((), libraries, True)
        return ExternalStreams(
            tuple(streams.values()), libraries, self.is_unknown or other.is_unknown
        )

    def now(self, ordinal: int) -> "ExternalStreams":
        """As streams that this thread can name. A stale handle would crash the driver."""
        in_use = tuple(current(ordinal) for current in self.libraries)
        found, live = self.joined(ExternalStreams(in_use)), [each.handle for each in in_use]
        here = [
            each
            for each in found.streams
            if each.thread in (None, _this_thread.token)
            and (not each.is_lent or each.handle in live)
        ]
        return ExternalStreams(tuple(here), (), found.is_unknown or len(here) < len(found.streams))


UNKNOWN = ExternalStreams(is_unknown=True)


def read_stream(stream: Any, operation: str) -> ForeignStream | None:
    """None unless it is a PyTorch or CuPy stream, or has `__cuda_stream__`."""
    if isinstance(stream, ForeignStream):
        return stream
    if isinstance(stream, type):
        return None
    libraries = {str(kind.__module__).partition(".")[0] for kind in type(stream).__mro__}
    # The default streams have the same handles on every device, so only these tell them apart.
    if "torch" in libraries and hasattr(stream, "cuda_stream"):
        return ForeignStream.of(stream.cuda_stream, stream, stream.device.index)
    # `torch.Stream`, which `torch.accelerator` gives. Its handle is read last, as others' raise.
    is_generic = "torch" in libraries and hasattr(type(stream), "native_handle")
    if is_generic and stream.device.type == "cuda":
        return ForeignStream.of(stream.native_handle, stream, stream.device.index)
    if "cupy" in libraries and hasattr(stream, "ptr") and hasattr(stream, "device_id"):
        ordinal = stream.device_id if stream.device_id >= 0 else None
        return ForeignStream.of(stream.ptr, stream, ordinal)
    described = getattr(stream, "__cuda_stream__", None)
    if described is None:
        return None
    match described() if callable(described) else described:  # early on, it was a property
        case (0, int(handle)) if 0 <= handle < 2**64 and not isinstance(handle, bool):
            return ForeignStream.of(handle, stream)
        case found:
            raise TypeError(
                f"{operation}: stream.__cuda_stream__() must give (0, handle), not {found!r:.80}; "
                "report this to the library that made it"
            )


def backend_of(holder: Context | CommandQueue) -> SharedBackend:
    return cast(SharedBackend, holder.backend)


def call_on(ordinal: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls another library with a GPU current, and then leaves the thread as it was."""
    context = context_of(as_device(f"cuda:{ordinal}", "convert"))
    return backend_of(context).run(function, *arguments)


def queue_on(context: Context, stream: ForeignStream, operation: str) -> CommandQueue | None:
    """The queue that works on `stream`. None if that is not a stream of this device."""
    backend, place = backend_of(context), context.queue.place
    if PER_THREAD_STREAM < stream.handle < _LOWEST_ADDRESS:  # the driver would read from it
        raise ValueError(
            f"{operation}: {stream.handle} is not the handle of a CUDA stream, which is 1, 2 or an "
            "address; pass a PyTorch stream's `cuda_stream`, or a CuPy stream's `ptr`"
        )
    try:
        if backend.is_capturing(stream.handle):
            raise RuntimeError(
                f"{operation}: the stream is capturing a CUDA graph, and Restride's copies cannot "
                "be replayed; make this call before or after the capture"
            )
        identity = backend.identify(stream.handle)
    except DriverError as error:
        if error.is_permanent:
            raise refusal(operation, place, error) from error
        raise ValueError(
            f"{operation}: the driver of {place} does not know the stream {stream.handle:#x} "
            f"({error}); check that it has not been destroyed"
        ) from error
    if identity is None:
        return None
    if stream.handle == backend.handle_of(context.queue.native):
        return context.queue
    if (queue := context.foreign_queues.get(identity)) is None:
        if len(context.foreign_queues) >= _MOST_QUEUES:
            context.foreign_queues.clear()
        queue = CommandQueue(backend, place, backend.foreign_queue(stream.handle, stream.owner))
        context.foreign_queues[identity] = queue
    return queue


def locate(address: int, operation: str = "device") -> tuple[int, int]:
    """The GPU that holds a pointer, and the context that it is private to, or 0. It opens none."""
    if isinstance(missing := devices_of("cuda"), str):
        raise RuntimeError(f"{operation}: the array at {address:#x} is on a GPU, but {missing}")
    from restride._backends.cuda import driver

    try:
        pointer = driver.look_up(address)
    except DriverError as error:
        raise RuntimeError(
            f"{operation}: the CUDA driver cannot say where {address:#x} is ({error}); check "
            "`nvidia-smi`, and start worker processes with the 'spawn' method"
        ) from error
    if pointer is None:
        raise ValueError(
            f"{operation}: the CUDA driver does not know the `data` pointer {address:#x}; "
            "check that the array is alive, and was made in this process"
        )
    return pointer


def check_context(context: Context, ordinal: int, private_to: int, operation: str) -> None:
    """A kernel that touched another context's memory would end the process's use of CUDA."""
    if private_to in (0, int(backend_of(context).context)):
        return
    if ordinal != context.ordinal:
        raise ValueError(
            f"{operation}: the array says that it is on {context.device}, but its pointer is on "
            f"cuda:{ordinal}; report this to the library that made it"
        )
    raise ValueError(
        f"{operation}: the array belongs to a CUDA context other than the primary one of "
        f"{context.device}; make it under the primary context (in PyCUDA, import "
        "pycuda.autoprimaryctx)"
    )
