"""Hands a tensor to a consumer: shared where that is safe, and otherwise copied."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.casting import CastOptions
from restride._core.errors import CopyNeededError
from restride._interop import cuda_array_interface, cupy, dlpack, jax, pytorch
from restride._interop.ndarray import adopt as adopt
from restride._interop.ndarray import check_on_host
from restride._runtime import external, foreign
from restride._runtime.device import CPU, context_of
from restride._runtime.foreign import LEGACY_STREAM, UNKNOWN, ExternalStreams, ForeignStream
from restride._runtime.queue import CommandQueue
from restride._runtime.storage import OPENCL
from restride._transfer.copy import new_copy
from restride._transfer.host import dense_copy
from restride._transfer.job import Job


def to_numpy(tensor: TensorBase, copy: bool | None, operation: str) -> NDArray[Any]:
    check_copy(copy, operation)
    check_on_host(tensor, f"{operation}: the tensor")
    if copy:
        return dense_copy(_native.to_ndarray(tensor, False), None, "K", CastOptions(), operation)
    return _native.to_ndarray(tensor, True)


def to_torch(tensor: TensorBase, copy: bool | None, operation: str) -> Any:
    _check(tensor, copy, operation)
    pytorch.check_dtype(dlpack.in_native_order(tensor.dtype), operation)
    obstacle = dlpack.find_obstacle(tensor)
    if not dlpack.is_aligned(tensor, tensor.dtype.itemsize):
        obstacle = "is not aligned"
    # PyTorch has no read-only tensors.
    must_copy = _must_copy(copy, obstacle, operation, is_risky=tensor.readonly)
    if tensor._storage.is_host:
        return pytorch.wrap(_copy_of(tensor, "K", operation) if must_copy else tensor)
    pytorch.check_has_cuda(operation)
    return _to_library(pytorch, tensor, must_copy, operation)


def to_cupy(tensor: TensorBase, copy: bool | None, operation: str) -> Any:
    check_copy(copy, operation)
    if tensor._storage.is_host or tensor._storage.device_type == OPENCL:
        raise BufferError(
            f"{operation}: the tensor is on {tensor._storage.place}, and CuPy's arrays are on a "
            "CUDA device; move it with to('cuda:0')"
        )
    cupy.check_dtype(dlpack.in_native_order(tensor.dtype), operation)
    # CuPy has no read-only arrays.
    must_copy = _must_copy(copy, cupy.find_obstacle(tensor), operation, is_risky=tensor.readonly)
    return _to_library(cupy, tensor, must_copy, operation)


def _to_library(library: Any, tensor: TensorBase, must_copy: bool, operation: str) -> Any:
    """For one with a current stream."""
    external_streams = library.external_streams(tensor._storage.ordinal)
    queue = _consumer_queue(tensor, external_streams.streams[0], operation)
    if must_copy:
        tensor = _copy_of(tensor, "K", operation, external_streams.streams[0])
    capsule = dlpack.capsule_of(tensor)
    _share(tensor, queue, external_streams, operation)
    return library.from_capsule(capsule)


def to_jax(tensor: TensorBase, copy: bool | None, operation: str, beside: Any = None) -> Any:
    _check(tensor, copy, operation)
    jax.check_dtype(dlpack.in_native_order(tensor.dtype), operation)
    # JAX assumes that its memory never changes. Read-only is not enough: others may write.
    is_risky = not tensor._storage.is_frozen
    if _must_copy(copy, jax.find_obstacle(tensor), operation, is_risky=is_risky):
        tensor = _copy_of(tensor, "C", operation)
    if tensor._storage.is_host:
        return jax.wrap(tensor, beside)

    def export(stream: object) -> object:
        handle = dlpack.consumer_stream(stream, False)
        queue = _consumer_queue(tensor, ForeignStream.of(handle), operation)
        capsule = dlpack.capsule_of(tensor)
        _share(tensor, queue, UNKNOWN, operation)
        if stream is None:  # then JAX waits for nothing
            queue.record().wait()
        return capsule

    return jax.wrap_on_gpu(tensor, export, operation)


def to_dlpack(
    tensor: TensorBase, stream: object, max_version: object, dl_device: object, copy: bool | None
) -> object:
    operation = "__dlpack__"
    check_copy(copy, operation)
    if not (is_for_host := dlpack.goes_to_host(tensor, dl_device)):
        _check(tensor, copy, operation)
    handle = dlpack.consumer_stream(stream, is_for_host)
    is_versioned = dlpack.is_versioned(max_version)
    if not dlpack.can_name(tensor.dtype):
        raise BufferError(
            f"__dlpack__: DLPack has no dtype {tensor.dtype}; cast it with to(), or call numpy()"
        )
    obstacle = dlpack.find_obstacle(tensor)
    if tensor.readonly and not is_versioned:
        obstacle = "is read-only, which a legacy capsule cannot say"
    if must_move := is_for_host and not tensor._storage.is_host:
        obstacle = f"is on {tensor._storage.place}, not the CPU"
    # The consumer may be PyTorch, which ignores the read-only flag and assumes alignment.
    is_risky = tensor.readonly or not dlpack.is_aligned(tensor, tensor.dtype.itemsize)
    must_copy = _must_copy(copy, obstacle, operation, is_risky=is_risky)
    queue = consumer = None
    if handle != dlpack.NO_STREAM:
        consumer = ForeignStream.of(handle)
        queue = _consumer_queue(tensor, consumer, operation)
    elif not is_for_host:
        tensor._storage.open_device(operation)
    if must_move:
        dtype = dlpack.in_native_order(tensor.dtype)
        tensor = new_copy(tensor, CPU, dtype, "K", Job(operation), None)
    elif must_copy:
        tensor = _copy_of(tensor, "K", operation, consumer)
        if consumer is None:
            tensor._storage.settle(True)  # the consumer cannot know that there is a copy to await
    capsule = dlpack.capsule_of(tensor, is_versioned=is_versioned, is_copy=must_copy)
    if not is_for_host:
        # The handle need not outlive this call, and the consumer may move on to other streams.
        _share(tensor, queue, UNKNOWN, operation)
    return capsule


def to_cuda_array_interface(tensor: TensorBase) -> dict[str, Any]:
    operation, storage = "__cuda_array_interface__", tensor._storage
    cuda_array_interface.check_offer(tensor)
    if not tensor.nbytes:
        return cuda_array_interface.describe(tensor, None)
    context = context_of(storage.open_device(operation))
    legacy = _consumer_queue(tensor, ForeignStream.of(LEGACY_STREAM), operation)
    storage.is_foreign = True  # there is no release
    _share(tensor, context.queue, UNKNOWN, operation)
    external.hand_over(storage, legacy)  # for consumers that never look at `stream`
    handle = foreign.backend_of(context).handle_of(context.queue.native)
    return cuda_array_interface.describe(tensor, handle)


def _consumer_queue(tensor: TensorBase, stream: ForeignStream, operation: str) -> CommandQueue:
    if (queue := external.queue_for(tensor._storage, stream, operation)) is None:
        raise ValueError(
            f"{operation}: the tensor is on {tensor._storage.place} but the stream "
            f"{stream.handle:#x} is on another device; pass a stream of the tensor's device"
        )
    return queue


def _share(
    tensor: TensorBase,
    queue: CommandQueue | None,
    external_streams: ExternalStreams,
    operation: str,
) -> None:
    """Makes device memory, which already counts as exported, safe on the consumer's stream."""
    storage = tensor._storage
    if queue is not None:
        external.follow_others((storage,), [queue], operation)
    storage.share_with(external_streams)
    if queue is not None:
        external.hand_over(storage, queue)


def check_copy(copy: object, operation: str) -> None:
    if copy is not None and not isinstance(copy, bool | np.bool_):
        raise TypeError(f"{operation}: copy must be True, False or None, not {copy!r}")


def _check(tensor: TensorBase, copy: object, operation: str) -> None:
    check_copy(copy, operation)
    if tensor._storage.device_type == OPENCL:
        check_on_host(tensor, f"{operation}: the tensor")


def _must_copy(copy: bool | None, obstacle: str | None, operation: str, *, is_risky: bool) -> bool:
    """An obstacle rules sharing out. A risk is the caller's to take, with `copy=False`."""
    if copy is None:
        return obstacle is not None or is_risky
    if obstacle and not copy:
        raise CopyNeededError(
            f"{operation}: the tensor {obstacle}, so it cannot be shared; leave copy=False out"
        )
    return bool(copy)


def _copy_of(tensor: TensorBase, order: str, operation: str, stream: object = None) -> TensorBase:
    dtype = dlpack.in_native_order(tensor.dtype)
    if not tensor._storage.is_host:
        return new_copy(tensor, None, dtype, order, Job(operation, non_blocking=True), stream)
    source = _native.to_ndarray(tensor, False)
    return adopt(dense_copy(source, dtype, order, CastOptions(), operation), operation)
