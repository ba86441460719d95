"""What a back end provides. Ordering, staging and pools are written once, above it.

A back end's methods touch its own device alone, from any thread. Those that take a queue return at
once, and are called by one thread at a time. Their caller keeps every buffer, array and fence
alive until the fence is done. A command that the driver refuses raises `DriverError`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from restride._core.cast import CastOptions
from restride._core.dtypes import DType
from restride._core.layout import Shape

# The driver's own objects, which only their back end looks into.
Buffer: TypeAlias = Any
Queue: TypeAlias = Any  # runs its commands in order
Fence: TypeAlias = Any  # marks the end of one command
Program: TypeAlias = Any

Bytes: TypeAlias = NDArray[Any]  # dense host memory

# Bytes. Every buffer starts at a multiple of this, and no kernel needs more.
BUFFER_ALIGNMENT = 16
# As the offset of both factors' placements: they are single numbers, and lie in no buffer.
BY_VALUE = -1


class UnavailableError(RuntimeError):
    """A back end has no devices. The message gives the cause, then what to install."""


class DriverError(RuntimeError):
    """The driver refused a command, or the command failed."""

    def __init__(self, message: str, *, is_permanent: bool = False) -> None:
        super().__init__(message)
        self.is_permanent = is_permanent  # so trying again is no cure


class Memory(NamedTuple):
    buffer: Buffer
    address: int = 0  # of pinned memory, and of device memory if that has addresses
    array: Bytes | None = None  # pinned memory, as the host sees it


class Region(NamedTuple):
    buffer: Buffer
    offset: int
    nbytes: int
    is_written: bool


class Placement(NamedTuple):
    """How an array's elements lie in memory, in bytes."""

    dtype: DType
    strides: Shape
    offset: int  # of element 0, modulo BUFFER_ALIGNMENT; `launch` is given the rest


class Queues(Protocol):
    """The part that the host has too."""

    def new_queue(self) -> Queue: ...

    def record(self, queue: Queue) -> Fence:
        """A command that does nothing."""

    def hold(self, queue: Queue) -> Callable[[], None]:
        """Stalls the queue until some thread calls the result, perhaps more than once."""

    def follow(self, queue: Queue, fence: Fence, owner: "Queues") -> bool:
        """Stalls the queue until `owner`'s fence is done. False if the driver cannot do that."""

    def poll(self, fence: Fence) -> bool:
        """Whether the command is done. Raises `DriverError` if it failed."""

    def wait(self, fence: Fence) -> None:
        """Blocks, without the GIL, until the command is done or has failed. It never raises."""


class Backend(Queues, Protocol):
    """One open device with memory of its own. A class that inherits this gets the defaults."""

    capacity: int  # bytes
    dlpack_type: int = 12  # DLPack's number for its memory, never the host's; 12 is "another"
    is_cpu: bool = False  # then it is a `CpuBackend`, and reads pageable memory as well as pinned
    has_consumers: bool = False  # other libraries can queue work on its memory: see `sharing.py`
    runs_kernels: bool = False  # it has `prepare_kernels`; or else the host dequantises

    def allocate(self, nbytes: int, is_pinned: bool) -> Memory:
        """Device memory, or pinned host memory, aligned to 64 bytes. Raises MemoryError."""

    def free(self, memory: Memory) -> None:
        """No queued command uses it."""

    def record_consumers(self) -> Fence | None:
        """A fence after all that other libraries have queued here, or None if that is over."""
        return None

    def is_page_locked(self, address: int, nbytes: int) -> bool:
        """Whether another library has pinned all of this host memory for the driver."""
        return False

    def upload(self, queue: Queue, dst: Buffer, offset: int, src: Bytes) -> Fence: ...

    def download(self, queue: Queue, dst: Bytes, src: Buffer, offset: int) -> Fence: ...

    def can_read(self, other: "Backend") -> bool:
        """Whether `copy` takes a source on `other`. If not, the bytes go through the host."""
        return other is self

    def copy(
        self,
        queue: Queue,
        dst: Buffer,
        dst_offset: int,
        src: Buffer,
        src_offset: int,
        nbytes: int,
        origin: "Backend | None" = None,
    ) -> Fence:
        """`origin` holds `src`, if this device does not."""

    def prepare(
        self,
        shape: Shape,
        dst: Placement,
        src: Placement,
        options: CastOptions,
        *factors: Placement,
    ) -> Program:
        """A strided copy and cast of at least one element. It may have to build kernels.

        `factors` are none, or scale and shift, in one table or BY_VALUE. The program serves arrays
        at any offset with the same remainder, so that it can be cached.
        """

    def prepare_kernels(self, plan: Callable[..., Any]) -> Program:
        """The `kernels.Launch` values that `plan(is_cpu=, most_threads=)` gives, for `launch`."""
        raise NotImplementedError

    def launch(
        self, queue: Queue, program: Program, buffers: tuple[Buffer, ...], offsets: tuple[int, ...]
    ) -> Fence:
        """The buffers are dst, src and, if the program has one, the table of factors.

        Each of the program's placements has an offset to add, a multiple of BUFFER_ALIGNMENT.
        A factor that is BY_VALUE has its bits there instead, as a signed integer.
        """


class CpuBackend(Backend, Protocol):
    """One that `is_cpu`. The host can work on its memory in place."""

    def map(self, queue: Queue, regions: list[Region], mapped: list[Bytes]) -> Fence:
        """Appends each to `mapped`. They are the host's from the fence until `unmap`."""

    def unmap(self, queue: Queue, mapped: list[Bytes]) -> Fence: ...


class ClockedBackend(Backend, Protocol):
    """One whose clock the timer can read. A shared device has a `Monitor` instead."""

    def new_clock_queue(self) -> Queue:
        """A queue for `stamp` alone, so that the others need not note times."""

    def stamp(self, queue: Queue, after: list[Fence]) -> Fence:
        """A command that notes the time once this device's fences `after` are done."""

    def seconds_between(self, first: Fence, last: Fence) -> float:
        """Waits for two stamps. Negative if the driver has not noted their times."""


class Listing(NamedTuple):
    """A device that has been found, but not opened."""

    description: str
    open: Callable[[], Backend]
