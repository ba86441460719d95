"""A block of memory, shared by all the tensors that look at it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from restride._backends.contract import Buffer
from restride._backends.registry import OWNER_OF_TYPE, SHARING
from restride._backends.sharing import ForeignStream, Location, this_thread
from restride._core import _native
from restride._core.locks import RLock
from restride._runtime.device import (
    CPU,
    HOST_TYPE,
    Context,
    Device,
    context_of,
    device_named,
    devices_of,
    first_open_ordinal,
    shared_backend,
    usable_device,
)

PINNED = 3  # DLPack's number for the pinned memory of any of our devices
_PINNED_TYPES = (PINNED, 11)

UNKNOWN_DEVICE = -1
_MOST_STREAMS = 8  # that one storage remembers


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
            if each.thread in (None, this_thread.token)
            and (not each.is_lent or each.handle in live)
        ]
        return ExternalStreams(tuple(here), (), found.is_unknown or len(here) < len(found.streams))


UNKNOWN = ExternalStreams(is_unknown=True)
_changing_streams = RLock()


@_native.register_class
class Storage(_native.StorageBase):
    """`Storage(address, owner, device_type=HOST_TYPE, device_id=0)`.

    `owner` keeps the memory alive. A tensor's first element is at `address` plus its offset.
    `origin` is None, or a pair: the framework's array that must hear of writes, and its memory.

    No pointer leaves without passing the gate, `settle`, which waits for `pending` unless that is
    None. Arrays, buffers and capsules pass it natively, and count in `exports` until they are
    released. `expose` is the way out for a pointer that has no release.

    Native code makes these without calling `__init__`, so the other fields have class defaults.
    """

    is_foreign = True  # others can reach the memory, and will not say when they stop
    is_frozen = False  # nobody will ever write to it
    # Where others may have device work on it, queued or to come.
    external_streams: ExternalStreams | None = None
    nbytes: int | None = None  # known for Restride's own memory
    # For device memory, once Restride can work on it. Its own has a Block as the `owner`.
    opened_device: Device | None = None
    buffer: Buffer = None
    # If a framework allocated it for a result: that, its array, and the array's layout.
    lender: tuple[object, object, object] | None = None
    # Between tensors that were allocated together: from where one ends to where the next starts.
    padding: Mapping[int, int] = {}

    @property
    def is_reachable(self) -> bool:
        """Whether code outside Restride can touch the memory now."""
        return self.is_foreign or self.exports > 0

    @property
    def is_pinned(self) -> bool:
        return self.device_type in _PINNED_TYPES

    @property
    def is_ready(self) -> bool:
        pending = self.pending
        return pending is None or pending.is_done

    @property
    def is_written(self) -> bool:
        return self.pending is None or self.pending.write.is_done

    @property
    def has_failed(self) -> bool:
        """Whether the last write is known to have failed."""
        return self.is_ready and self.pending is not None and self.pending.has_failed

    @property
    def ordinal(self) -> int:
        """The device's number. The first call may ask the driver."""
        if self.device_id == UNKNOWN_DEVICE:
            # An empty array has no pointer to ask about, and no memory on any GPU. It joins one
            # that is in use, so that a copy beside it opens no other.
            self.device_id = (
                self._locate("device").ordinal
                if self.address
                else first_open_ordinal(self._backend_name)
            )
        return self.device_id

    @property
    def device(self) -> Device:
        if self.is_host:
            return CPU
        return self.opened_device or device_named(f"{self._backend_name}:{self.ordinal}")

    @property
    def exported_type(self) -> int | None:
        """What DLPack calls this memory in an export. None if no other library can use it."""
        if self.is_host:
            return HOST_TYPE
        if self.opened_device is not None:
            return self.opened_device._exported_type
        return SHARING[self._backend_name].DLPACK_TYPES[0]

    @property
    def _backend_name(self) -> str:
        """For another library's device memory."""
        return OWNER_OF_TYPE[self.device_type]

    def _locate(self, operation: str) -> Location:
        if isinstance(missing := devices_of(self._backend_name), str):
            raise RuntimeError(
                f"{operation}: the array at {self.address:#x} is on a GPU, but {missing}"
            )
        return SHARING[self._backend_name].locate(self.address, operation)

    @property
    def place(self) -> str:
        """The device's name, as far as it is known without a driver."""
        return self._backend_name if self.device_id == UNKNOWN_DEVICE else str(self.device)

    def expose(self, writes: bool) -> int:
        """The address, for a reader that may keep it for the storage's whole life."""
        if self.exported_type is None:
            raise BufferError(
                f"data_ptr: the tensor is on {self.device}, whose memory has no address; "
                "move it with to('cpu')"
            )
        self.is_foreign = True
        if not self.is_host:
            self.share_with(UNKNOWN)
        self.settle(writes)
        return self.address

    def share_with(self, external_streams: ExternalStreams) -> None:
        """Notes that other libraries get to see this device memory."""
        if self.nbytes is not None:
            context_of(self.device).pool.mark_shared(self.owner)
        with _changing_streams:
            if self.nbytes is None and self.external_streams is None:
                self.external_streams = UNKNOWN  # its producer
            known = self.external_streams
            self.external_streams = known.joined(external_streams) if known else external_streams

    def forget_streams(self, finished: ExternalStreams | None) -> None:
        """Their work has been ordered. But another thread may have shared the memory since."""
        with _changing_streams:
            if self.external_streams is finished and not self.is_reachable:
                self.external_streams = None

    def open_device(self, operation: str) -> Device:
        """Opens the device of another library's memory, once it is known to be usable there."""
        if self.opened_device is None:
            location = self._locate(operation) if self.address else None
            if location is not None and self.device_id == UNKNOWN_DEVICE:
                self.device_id = location.ordinal
            device = usable_device(self.device, operation)
            if location is not None:
                shared_backend(context_of(device)).check_location(location, operation)
            with _changing_streams:
                self.external_streams = self.external_streams or UNKNOWN
            self.buffer, self.opened_device = self.address, device
        return self.opened_device


def new_storage(context: Context, nbytes: int, operation: str, is_pinned: bool) -> Storage:
    """Memory on a device, or host memory that it pins."""
    block = (context.pinned if is_pinned else context.pool).take(nbytes, operation)
    buffer, address, _ = block.value[0]
    if is_pinned:
        storage = Storage(address, block, PINNED)
    else:
        storage = Storage(address, block, context.backend.dlpack_type, context.ordinal)
        storage.opened_device, storage.buffer = context.device, buffer
    storage.is_foreign, storage.nbytes = False, nbytes
    return storage
