"""CuPy arrays."""

import sys
from typing import Any

from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._interop import cuda_array_interface, dlpack
from restride._interop.request import Request
from restride._runtime.foreign import ExternalStreams, ForeignStream, call_on


def read(x: Any, request: Request) -> TensorBase:
    # Not by DLPack, where CuPy would use the streams of the current device, and so open it.
    fields = getattr(x, "__cuda_array_interface__", None)
    if fields is None:  # a build for ROCm
        return dlpack.read(x, request)
    tensor = cuda_array_interface.read(x, {**fields, "stream": None}, request)
    storage = tensor._storage
    storage.device_id = x.device.id
    storage.external_streams = external_streams(storage.device_id)
    return tensor


def current_stream(ordinal: int) -> ForeignStream:
    cuda = sys.modules["cupy"].cuda
    stream = cuda.get_current_stream(ordinal)
    found = ForeignStream.of(stream.ptr, stream)
    return found if isinstance(stream, cuda.Stream) else found.as_lent()  # an ExternalStream


def external_streams(ordinal: int) -> ExternalStreams:
    return ExternalStreams.of_library(current_stream, ordinal)


def check_dtype(dtype: DType, operation: str) -> None:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"{operation}: CuPy cannot be imported ({error}); install cupy-cuda12x or cupy-cuda13x"
        ) from error

    if dtype.name == "bfloat16":
        is_known = int(cupy.__version__.partition(".")[0]) >= 14
    else:
        is_known = dtype.isbuiltin != 2 and dlpack.can_name(dtype)
    if not (is_known and dtype.isnative):
        cure = "cast to another dtype" if dtype.isnative else "use the machine's byte order"
        raise TypeError(f"{operation}: CuPy has no dtype {dtype}; {cure}, or keep the Tensor")


def find_obstacle(tensor: TensorBase) -> str | None:
    """Unlike the others, CuPy takes negative strides."""
    itemsize = tensor.dtype.itemsize
    if not tensor.dtype.isnative:
        return "has the other byte order"
    steps = [stride for n, stride in zip(tensor.shape, tensor.strides, strict=True) if n > 1]
    if not dlpack.is_aligned(tensor, itemsize) or any(step % itemsize for step in steps):
        return "is not aligned"
    return None


def empty_beside(x: Any, shape: Shape, strides: Shape, dtype: DType) -> Any:
    """From CuPy's allocator, for its current stream."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    lengths = tuple(shape[axis] for axis in order)
    # Not `with x.device`, which opens the previous device when it goes back to it.
    dense = call_on(x.device.id, sys.modules["cupy"].empty, lengths, dtype)
    return dense.transpose(tuple(order.index(axis) for axis in range(len(shape))))


def from_capsule(capsule: object) -> Any:
    """Given the capsule itself, CuPy does not switch devices."""
    return sys.modules["cupy"].from_dlpack(capsule)
