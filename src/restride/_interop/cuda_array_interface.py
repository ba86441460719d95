"""`__cuda_array_interface__`: versions 0 to 3 in, and 3 out. Reading it needs no driver."""

from typing import Any

from restride._backends.contract import BUFFER_ALIGNMENT
from restride._core._native import TensorBase
from restride._interop import array_interface
from restride._interop.description import Description
from restride._interop.request import Request
from restride._runtime.foreign import ExternalStreams, ForeignStream
from restride._runtime.storage import CUDA, OPENCL, UNKNOWN_DEVICE, Storage

_NEWEST_VERSION = 3


def read(x: object, fields: object, request: Request) -> TensorBase:
    description = Description(x, fields, f"{request}.__cuda_array_interface__")
    # A later version may add rules for synchronising, as version 3 did.
    description.integer("version", description.version, high=_NEWEST_VERSION + 1)
    address, is_readonly = description.pointer(description.required("data"))
    # A storage at 0 would pass for an empty array's, whose pointer is never checked.
    offset = address % BUFFER_ALIGNMENT if address >= BUFFER_ALIGNMENT else 0
    storage = Storage(address - offset, (x, fields), CUDA, UNKNOWN_DEVICE)
    if (stream := description.fields.get("stream")) is not None:
        # 0 is forbidden: it could mean either default stream.
        handle = description.integer("stream", stream, low=1, high=2**64)
        storage.external_streams = ExternalStreams((ForeignStream.of(handle),))
    return description.tensor(storage, offset, is_readonly)


def check_offer(tensor: TensorBase) -> None:
    """AttributeError, so that `hasattr` is false, where the interface would mislead."""
    storage = tensor._storage
    if storage.is_host or storage.device_type == OPENCL:
        raise AttributeError(
            f"__cuda_array_interface__: the tensor is on {storage.place}; move it with to('cuda:0')"
        )
    if not array_interface.can_name(tensor.dtype):
        raise AttributeError(
            f"__cuda_array_interface__: it has no name for {tensor.dtype}; use DLPack"
        )


def describe(tensor: TensorBase, stream: int | None) -> dict[str, Any]:
    address = tensor._storage.address + tensor._offset if tensor.nbytes else 0
    return array_interface.fields_of(tensor, address) | {"stream": stream}
