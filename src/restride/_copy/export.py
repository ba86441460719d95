"""Hands a tensor to a consumer: shared where that is safe, and otherwise copied."""

from typing import Any

import numpy as np

from restride._copy.allocation import layout_of
from restride._copy.description import Call
from restride._copy.single import new_copy
from restride._core._native import TensorBase
from restride._core.cast import Cast
from restride._core.errors import CopyNeededError
from restride._core.views import is_dense
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import NUMPY, framework_named, framework_of
from restride._interop.ndarray import check_on_host
from restride._interop.protocols import dlpack
from restride._interop.readers import is_on_gpu
from restride._runtime.device import CPU
from restride._runtime.external import consumer_queue
from restride._runtime.external import hand_over as hand_over_on
from restride._runtime.storage import UNKNOWN


def export(
    tensor: TensorBase, kind: str | None, copy: bool | None, operation: str, beside: Any = None
) -> Any:
    """The tensor as an array of a checked `kind`. `beside` is the array that it answers, if any."""
    check_copy(copy, operation)
    framework, storage = framework_named(kind), tensor._storage
    if (lender := storage.lender) is not None and lender[0] is framework and not copy:
        streams = storage.external_streams = framework.streams_on(storage.ordinal)
        if lender[2] == layout_of(tensor):
            hand_over_on(storage, consumer_queue(storage, streams.streams[0], operation))
            return lender[1]
    framework.check_device(tensor, operation)
    dtype = tensor.dtype if framework.has_byte_orders else dlpack.in_native_order(tensor.dtype)
    framework.check_dtype(dtype, operation)
    if not _must_copy(copy, framework.find_obstacle(tensor), framework.is_risky(tensor), operation):
        return framework.wrap(tensor, operation, beside)
    order = "C" if framework.needs_c_order else "K"
    if tensor._storage.is_host:
        made = new_copy(tensor, None, Cast(dtype), order, Call(operation))
        return framework.wrap_new(made._storage.owner, operation, beside)
    queued = Call(operation, framework.current_stream(tensor._storage.ordinal), non_blocking=True)
    return framework.wrap(new_copy(tensor, None, Cast(dtype), order, queued), operation, beside)


def hand_over(result: TensorBase, framework: Framework, operation: str) -> Any:
    """A new tensor as the framework's array. Nobody else has it, so sharing it is no risk."""
    in_order = not framework.needs_c_order or is_dense(
        result.shape, result.strides, result.dtype.itemsize, tuple(range(result.ndim))
    )
    can_share = in_order and framework.find_obstacle(result) is None
    return export(result, framework.kind, False if can_share else None, operation)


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
        cast = Cast(dlpack.in_native_order(tensor.dtype))
        call = Call(operation, consumer, non_blocking=not is_for_host)
        tensor = new_copy(tensor, CPU if is_for_host else None, cast, "K", call)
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
