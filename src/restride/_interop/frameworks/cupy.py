"""CuPy arrays."""

import sys
from typing import Any

from restride._backends.cuda.handles import stream_of
from restride._backends.sharing import ForeignStream
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._interop.frameworks.adapter import Framework
from restride._interop.protocols import cuda_array_interface, dlpack
from restride._interop.request import Request
from restride._runtime.device import Device, context_of, shared_backend


class CuPy(Framework):
    kind, title = "cupy", "CuPy"
    class_names = ("cupy.ndarray",)
    device_types = (dlpack.CUDA,)

    def read(self, x: Any, request: Request) -> TensorBase:
        # Not by DLPack, where CuPy would use the streams of the current device, and so open it.
        fields = getattr(x, "__cuda_array_interface__", None)
        if fields is None:  # a build for ROCm
            return dlpack.read(x, request)
        tensor = cuda_array_interface.read(x, {**fields, "stream": None}, request)
        storage = tensor._storage
        storage.device_id = x.device.id
        storage.external_streams = self.streams_on(storage.device_id)
        return tensor

    def check_device(self, tensor: TensorBase, operation: str) -> None:
        if not self.can_hold(tensor._storage.exported_type):
            raise BufferError(
                f"{operation}: the tensor is on {tensor._storage.place}, and CuPy's arrays are on "
                "a CUDA device; move it with to('cuda:0')"
            )

    def check_dtype(self, dtype: DType, operation: str) -> None:
        try:
            import cupy
        except ImportError as error:
            raise ImportError(
                f"{operation}: CuPy cannot be imported ({error}); "
                "install cupy-cuda12x or cupy-cuda13x"
            ) from error

        if dtype.name == "bfloat16":
            is_known = int(cupy.__version__.partition(".")[0]) >= 14
        else:
            is_known = dtype.isbuiltin != 2 and dlpack.can_name(dtype)
        if not (is_known and dtype.isnative):
            cure = "cast to another dtype" if dtype.isnative else "use the machine's byte order"
            raise TypeError(f"{operation}: CuPy has no dtype {dtype}; {cure}, or keep the Tensor")

    def find_obstacle(self, tensor: TensorBase) -> str | None:
        """Unlike the others, CuPy takes negative strides."""
        itemsize = tensor.dtype.itemsize
        if not tensor.dtype.isnative:
            return "has the other byte order"
        steps = [stride for n, stride in zip(tensor.shape, tensor.strides, strict=True) if n > 1]
        if not dlpack.is_aligned(tensor, itemsize) or any(step % itemsize for step in steps):
            return "is not aligned"
        return None

    def wrap(self, tensor: TensorBase, operation: str, beside: Any = None) -> Any:
        # Given the capsule itself, CuPy does not switch devices.
        return sys.modules["cupy"].from_dlpack(self.capsule_of(tensor, operation))

    def current_stream(self, ordinal: int) -> ForeignStream:
        cuda = sys.modules["cupy"].cuda
        stream = cuda.get_current_stream(ordinal)
        is_external = not isinstance(stream, cuda.Stream)
        return stream_of(stream.ptr, stream, is_lent=is_external)

    def has_started(self) -> bool:
        return sys.modules.get("cupy") is not None

    def can_allocate(self, device: Device) -> bool:
        return device._exported_type == dlpack.CUDA

    def allocate(self, shape: Shape, strides: Shape, dtype: DType, device: Device) -> Any:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        lengths = tuple(shape[axis] for axis in order)
        # Not `with cupy.cuda.Device`, which opens the previous device when it goes back to it.
        dense = shared_backend(context_of(device)).run(sys.modules["cupy"].empty, lengths, dtype)
        return dense.transpose(tuple(order.index(axis) for axis in range(len(shape))))
