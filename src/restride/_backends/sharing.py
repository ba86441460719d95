"""What a back end adds to the contract if other libraries use its devices too."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from restride._backends.contract import Backend, Fence, Program, Queue

BoundCommand: TypeAlias = Any  # a copy or a launch that lacks only its two addresses


class _ThisThread(threading.local):
    """Unlike a thread's number, its `token` does not pass to a later thread."""

    def __init__(self) -> None:
        self.token = object()


this_thread = _ThisThread()


class ForeignStream(NamedTuple):
    """Another library's stream."""

    handle: int
    owner: object = None  # keeps the handle valid
    ordinal: int | None = None  # of its device, if its library says
    thread: object = None  # the token of the only thread on which the handle means this stream
    is_lent: bool = False  # so it may be destroyed once it is not its library's current stream


class Location(NamedTuple):
    """Where the driver says that a pointer is."""

    ordinal: int
    context: int  # the only one that can use the memory, or 0


class OpenDevice(Protocol):
    """A device that some library has opened, with all the work on it, as the timer sees it."""

    name: str
    ordinal: int

    def synchronize(self) -> None: ...

    def restart(self) -> None:
        """Forgets the stamps, and makes the first."""

    def stamp(self, streams: Iterable[int] = ()) -> None:
        """Notes when the default stream, and each of these, gets this far."""

    def read(self) -> list[float]:
        """The seconds from the first stamp to each later one."""

    def evict(self) -> None:
        """Fills the device's cache with something else."""


class Monitor(Protocol):
    def open_devices(self) -> Sequence[OpenDevice]:
        """Those that are open already. It holds them until `close`."""

    def close(self) -> None: ...


class Sharing(Protocol):
    """A module that understands others' pointers and streams. It imports without the driver."""

    TITLE: str  # in messages
    DLPACK_TYPES: tuple[int, ...]  # of the memory that it takes; exports have the first

    def read_stream(self, stream: Any, operation: str) -> ForeignStream | None:
        """None unless `stream` is a library's object for one of this back end's streams."""

    def locate(self, address: int, operation: str) -> Location:
        """It opens no device. The back end's devices have been listed."""

    def new_monitor(self) -> Monitor: ...


class SharedBackend(Backend, Protocol):
    """One that `has_consumers`. Their streams go by handles, and its buffers are addresses."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` with this device current, and then leaves the thread as it was."""

    def check_location(self, location: Location, operation: str) -> None:
        """Raises ValueError unless this device can use memory that is there."""

    def identify(self, handle: int, operation: str) -> int | None:
        """A number that no other stream will ever have. None for another device's stream.

        It raises if no work can be queued on that stream now.
        """

    def on_stream(self, queue: Queue, work: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """`run`, if commands can go straight to the queue's stream now. Otherwise None.

        The methods that end in `_here` are for `work`, and leave the thread's state alone.
        """

    def bind_copy(self, dst_offset: int, src_offset: int, nbytes: int) -> BoundCommand: ...

    def bind_launch(self, program: Program, factors: tuple[int, ...]) -> BoundCommand:
        """`factors` are the last of `launch`'s offsets. The first two are 0."""

    def run_here(self, queue: Queue, command: BoundCommand, dst: int, src: int) -> bool:
        """Queues it with no fence. False if the driver refuses."""

    def issue_here(self, queue: Queue, command: BoundCommand, dst: int, src: int) -> Fence: ...

    def poll_here(self, fence: Fence) -> bool: ...

    def foreign_queue(self, handle: int, owner: object) -> Queue:
        """A queue on that stream, which keeps `owner` alive."""

    def handle_of(self, queue: Queue) -> int: ...

    def is_flushed(self, queue: Queue) -> bool:
        """Whether the driver has every command so far, so that others' work comes after them."""
