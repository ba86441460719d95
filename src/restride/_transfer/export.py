"""Hands a tensor to a consumer: shared where that is safe, and otherwise copied."""

from typing import Any

import numpy as np

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.casting import CastOptions
from restride._core.dtypes import DType
from restride._core.errors import CopyNeededError
from restride._interop.frameworks.registry import NUMPY, framework_named, framework_of
from restride._interop.ndarray import as_tensor, check_on_host
from restride._interop.protocols import dlpack
from restride._interop.readers import is_on_gpu
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import CPU
from restride._runtime.external import consumer_queue
from restride._runtime.storage import UNKNOWN
from restride._transfer.copy import new_copy
from restride._transfer.host import dense_copy
from restride._transfer.job import Job


def export(
    tensor: TensorBase, kind: str | None, copy: bool | None, operation: str, beside: Any = None
) -> Any:
    """The tensor as an array of a checked `kind`. `beside` is the array that it answers, if any."""
    check_copy(copy, operation)
    framework = framework_named(kind)
    framework.check_device(tensor, operation)
    dtype = tensor.dtype if framework.has_byte_orders else dlpack.in_native_order(tensor.dtype)
    framework.check_dtype(dtype, operation)
    if not _must_copy(copy, framework.find_obstacle(tensor), framework.is_risky(tensor), operation):
        return framework.wrap(tensor, operation, beside)
    storage = tensor._storage
    stream = None if storage.is_host else framework.current_stream(storage.ordinal)
    made = _dense_copy(tensor, dtype, "C" if framework.needs_c_order else "K", stream, operation)
    if isinstance(made, TensorBase):
        return framework.wrap(made, operation, beside)
    return framework.wrap_new(made, operation, beside)


def export_like(tensor: TensorBase, x: object, copy: bool | None, operation: str) -> Any:
    """The tensor as x's kind. For another library's array on a GPU, that is the tensor itself."""
    framework = framework_of(x)
    if framework is NUMPY and not tensor._storage.is_host and is_on_gpu(x):
        return tensor
    return export(tensor, framework.kind, copy, operation, x)


def to_dlpack(
    tensor: TensorBase, stream: object, max_version: object, dl_device: object, copy: bool | None
) -> object:
    operation, storage = "__dlpack__", tensor._storage
    check_copy(copy, operation)
    is_for_host = dlpack.goes_to_host(tensor, dl_device)
    if not is_for_host and storage.exported_type is None:
        check_on_host(tensor, f"{operation}: the tensor")
    consumer = dlpack.consumer_stream(stream, is_for_host)
    is_versioned = dlpack.is_versioned(max_version)
    if not dlpack.can_name(tensor.dtype):
        raise BufferError(
            f"__dlpack__: DLPack has no dtype {tensor.dtype}; cast it with to(), or call numpy()"
        )
    obstacle = dlpack.find_obstacle(tensor)
    if tensor.readonly and not is_versioned:
        obstacle = "is read-only, which a legacy capsule cannot say"
    if is_for_host and not storage.is_host:
        obstacle = f"is on {storage.place}, not the CPU"
    # The consumer may be PyTorch, which ignores the read-only flag and assumes alignment.
    is_risky = tensor.readonly or not dlpack.is_aligned(tensor, tensor.dtype.itemsize)
    if is_copy := _must_copy(copy, obstacle, is_risky, operation):
        if consumer is not None:
            consumer_queue(storage, consumer, operation)  # refuses a bad stream first
        dtype = dlpack.in_native_order(tensor.dtype)
        made = _dense_copy(tensor, dtype, "K", consumer, operation, to_host=is_for_host)
        tensor = as_tensor(made, operation)
        if consumer is None:
            tensor._storage.settle(True)  # the consumer cannot know that there is a copy to await
    if is_for_host:
        return dlpack.capsule_of(tensor, is_versioned=is_versioned, is_copy=is_copy)
    # The handle need not outlive this call, and the consumer may move on to other streams.
    return dlpack.device_capsule(
        tensor, consumer, UNKNOWN, operation, is_versioned=is_versioned, is_copy=is_copy
    )


def check_copy(copy: object, operation: str) -> None:
    if copy is not None and not isinstance(copy, bool | np.bool_):
        raise TypeError(f"{operation}: copy must be True, False or None, not {copy!r}")


def _must_copy(copy: bool | None, obstacle: str | None, is_risky: bool, operation: str) -> bool:
    """An obstacle rules sharing out. A risk is the caller's to take, with `copy=False`."""
    if copy is None:
        return obstacle is not None or is_risky
    if obstacle and not copy:
        raise CopyNeededError(
            f"{operation}: the tensor {obstacle}, so it cannot be shared; leave copy=False out"
        )
    return bool(copy)


def _dense_copy(
    tensor: TensorBase,
    dtype: DType,
    order: str,
    stream: object,
    operation: str,
    *,
    to_host: bool = False,
) -> ArrayOrTensor:
    """A NumPy array for host memory. A copy that stays on its device is only queued."""
    if tensor._storage.is_host:
        return dense_copy(_native.to_ndarray(tensor, False), dtype, order, CastOptions(), operation)
    job = Job(operation, non_blocking=not to_host)
    return new_copy(tensor, CPU if to_host else None, dtype, order, job, stream)
