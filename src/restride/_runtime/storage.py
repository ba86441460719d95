"""A block of memory, shared by all the tensors that look at it."""

from collections.abc import Mapping

from restride._backends.contract import Buffer
from restride._core import _native
from restride._runtime import foreign
from restride._runtime.device import (
    CPU,
    Context,
    Device,
    context_of,
    device_named,
    first_open_gpu,
    usable_device,
)
from restride._runtime.foreign import UNKNOWN, ExternalStreams

# DLPack's device types.
HOST, CUDA, PINNED, OPENCL = 1, 2, 3, 4
_PINNED = (PINNED, 11)

UNKNOWN_DEVICE = -1


@_native.register_class
class Storage(_native.StorageBase):
    """`Storage(address, owner, device_type=HOST, device_id=0)`.

    `owner` keeps the memory alive. A tensor's first element is at `address` plus its offset.
    `origin` is None, or the PyTorch tensor that must hear of writes, with its storage.

    No pointer leaves without passing the gate, `settle`, which waits for `pending` unless that is
    None. Arrays, buffers and capsules pass it natively, and count in `exports` until they are
    released. `expose` is the way out for a pointer that has no release.

    Native code makes these without calling `__init__`, so the other fields have class defaults.
    """

    is_foreign = True  # others can reach the memory, and will not say when they stop
    is_frozen = False  # nobody will ever write to it
    external_streams: ExternalStreams | None = (
        None  # who else may have device work on it, queued or to come
    )
    nbytes: int | None = None  # known for Restride's own memory
    # For device memory, once Restride can work on it. Its own has a Block as the `owner`.
    opened_device: Device | None = None
    buffer: Buffer = None
    # Between tensors that were allocated together: from where one ends to where the next starts.
    padding: Mapping[int, int] = {}

    @property
    def is_reachable(self) -> bool:
        """Whether code outside Restride can touch the memory now."""
        return self.is_foreign or self.exports > 0

    @property
    def is_pinned(self) -> bool:
        return self.device_type in _PINNED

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
            self.device_id = foreign.locate(self.address)[0] if self.address else first_open_gpu()
        return self.device_id

    @property
    def device(self) -> Device:
        return CPU if self.is_host else self.opened_device or device_named(f"cuda:{self.ordinal}")

    @property
    def place(self) -> str:
        """The device's name, as far as it is known without a driver."""
        return "cuda" if self.device_id == UNKNOWN_DEVICE else str(self.device)

    def expose(self, writes: bool) -> int:
        """The address, for a reader that may keep it for the storage's whole life."""
        if self.device_type == OPENCL:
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
        elif self.external_streams is None:
            self.external_streams = UNKNOWN  # its producer
        self.external_streams = (
            external_streams
            if self.external_streams is None
            else self.external_streams.joined(external_streams)
        )

    def open_device(self, operation: str) -> Device:
        """Opens the device of another library's memory, once it is known to be usable there."""
        if self.opened_device is None:
            pointer = foreign.locate(self.address, operation) if self.address else None
            if pointer is not None and self.device_id == UNKNOWN_DEVICE:
                self.device_id = pointer[0]
            device = usable_device(self.device, operation)
            if pointer is not None:
                foreign.check_context(context_of(device), *pointer, operation)
            self.external_streams = self.external_streams or UNKNOWN
            self.buffer, self.opened_device = self.address, device
        return self.opened_device


def new_storage(context: Context, nbytes: int, operation: str, is_pinned: bool) -> Storage:
    """Memory on a device, or host memory that it pins."""
    block = (context.pinned if is_pinned else context.pool).take(nbytes, operation)
    if is_pinned:
        context.pinned.mark_shared(block)
        storage = Storage(block.memory.address, block, PINNED)
    else:
        storage = Storage(block.memory.address, block, context.backend.dlpack_type, context.ordinal)
        storage.opened_device, storage.buffer = context.device, block.memory.buffer
    storage.is_foreign, storage.nbytes = False, nbytes
    return storage
