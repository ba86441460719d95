"""`__cuda_array_interface__`: versions 0 to 3 in, and 3 out. Reading it needs no driver."""

from typing import Any

from restride._backends.contract import BUFFER_ALIGNMENT
from restride._backends.cuda.handles import LEGACY_STREAM, stream_of
from restride._core._native import TensorBase
from restride._interop.protocols import array_interface
from restride._interop.protocols.dlpack import CUDA
from restride._interop.protocols.interface_fields import InterfaceFields
from restride._interop.request import Request
from restride._runtime import external
from restride._runtime.device import context_of, shared_backend
from restride._runtime.storage import UNKNOWN, UNKNOWN_DEVICE, ExternalStreams, Storage

_NEWEST_VERSION = 3


def read(x: object, fields: object, request: Request) -> TensorBase:
    checked = InterfaceFields(x, fields, f"{request}.__cuda_array_interface__")
    # A later version may add rules for synchronising, as version 3 did.
    checked.integer("version", checked.version, high=_NEWEST_VERSION + 1)
    address, is_readonly = checked.pointer(checked.required("data"))
    # A storage at 0 would pass for an empty array's, whose pointer is never checked.
    offset = address % BUFFER_ALIGNMENT if address >= BUFFER_ALIGNMENT else 0
    storage = Storage(address - offset, (x, fields), CUDA, UNKNOWN_DEVICE)
    if (stream := checked.fields.get("stream")) is not None:
        # 0 is forbidden: it could mean either default stream.
        handle = checked.integer("stream", stream, low=1, high=2**64)
        storage.external_streams = ExternalStreams((stream_of(handle),))
    return checked.tensor(storage, offset, is_readonly)


def describe(tensor: TensorBase) -> dict[str, Any]:
    """AttributeError, so that `hasattr` is false, where the interface would mislead."""
    operation, storage = "__cuda_array_interface__", tensor._storage
    if storage.exported_type != CUDA:
        raise AttributeError(
            f"{operation}: the tensor is on {storage.place}; move it with to('cuda:0')"
        )
    if not array_interface.can_name(tensor.dtype):
        raise AttributeError(f"{operation}: it has no name for {tensor.dtype}; use DLPack")
    if not tensor.nbytes:
        return array_interface.fields_of(tensor, 0) | {"stream": None}
    context = context_of(storage.open_device(operation))
    legacy = external.consumer_queue(storage, stream_of(LEGACY_STREAM), operation)
    storage.is_foreign = True  # there is no release
    external.share(storage, context.queue, UNKNOWN, operation)
    external.hand_over(storage, legacy)  # for consumers that never look at `stream`
    handle = shared_backend(context).handle_of(context.queue.native)
    return array_interface.fields_of(tensor, storage.address + tensor._offset) | {"stream": handle}
