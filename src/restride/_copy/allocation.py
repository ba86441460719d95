"""New memory for a copy: results, scratch, staging and tables of factors."""

import math

from restride._copy.description import Call, Copy, as_operand, device_of
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import Cast
from restride._core.dtypes import DType
from restride._core.layout import Shape, dense_strides
from restride._core.views import relaid
from restride._interop.frameworks.adapter import Framework
from restride._interop.ndarray import not_plain_error
from restride._interop.request import Request
from restride._runtime import external
from restride._runtime.device import CPU, Device, context_of
from restride._runtime.queue import CommandQueue
from restride._runtime.storage import Storage, new_storage

CHUNK_BYTES = 4 << 20  # of staging, for one step
SLOTS = 4  # chunks of one transfer that can be under way
QUEUE_BYTES = 64 << 20  # of staging, for all the transfers in flight on one stream


def allocate(
    shape: Shape, dtype: DType, order: Shape, device: Device, operation: str, pins: bool = False
) -> TensorBase:
    """A dense tensor on `device`, or in host memory that it `pins`. No `order` means C order."""
    if device is CPU:
        tensor = as_operand(_native.empty(shape, dtype, order))
        tensor._storage.is_foreign, tensor._storage.nbytes = False, tensor.nbytes
        return tensor
    check_plain_bytes(dtype, operation)
    storage = new_storage(context_of(device), math.prod(shape) * dtype.itemsize, operation, pins)
    if pins:
        context_of(device).pinned.mark_shared(storage.owner)
    strides = dense_strides(shape, dtype.itemsize, order) if order else None
    return _native.make_tensor(storage, dtype, shape, strides, 0, False)


def allocate_result(
    shape: Shape,
    dtype: DType,
    order: Shape,
    to: Device,
    origin: Device,
    call: Call,
    kind: Framework | None = None,
) -> TensorBase:
    """A non-blocking download lands in pinned memory. `kind` is what it will be exported as."""
    # On a stream of its own, a copy should not wait for the work that a framework has queued.
    if kind is not None and call.stream is None and to is not CPU and kind.can_allocate(to):
        lent = _allocate_with(kind, shape, dtype, order, to, call.operation)
        if lent is not None:
            return lent
    pins = to is CPU and origin is not CPU and call.non_blocking
    return allocate(shape, dtype, order, origin if pins else to, call.operation, pins)


def _allocate_with(
    framework: Framework, shape: Shape, dtype: DType, order: Shape, device: Device, operation: str
) -> TensorBase | None:
    """From a framework's own cache, so that it can use the memory again. Nobody else has it yet."""
    if 0 in shape:
        return None
    strides = dense_strides(shape, dtype.itemsize, order or tuple(range(len(shape))))
    try:
        framework.check_dtype(dtype, operation)
        array = framework.allocate(shape, strides, dtype, device)
        tensor = relaid(
            as_operand(framework.read(array, Request(operation, "the result"))), shape, strides
        )
    except (TypeError, RuntimeError, MemoryError):
        return None  # the pool may have room, and the export words any other error
    storage = tensor._storage
    storage.open_device(operation)
    # The framework reuses a block at once, trusting the order of its stream.
    external.adopt(storage, operation)
    storage.lender = framework, array, layout_of(tensor)
    return tensor


def layout_of(tensor: TensorBase) -> tuple[object, ...]:
    return tensor.shape, tensor.strides, tensor.dtype, tensor._offset


def check_plain_bytes(dtype: DType, operation: str) -> None:
    if dtype.hasobject or not dtype.itemsize:
        raise not_plain_error(f"{operation}: the result", dtype)


def allocate_staging(nbytes: int, device: Device, queue: CommandQueue, operation: str) -> Storage:
    """Pinned memory that no other library sees. This waits while `queue` holds its share."""
    while queue.staged and queue.staged + nbytes > QUEUE_BYTES:
        queue.oldest._finish()
    return new_storage(context_of(device), nbytes, operation, True)


def allocate_table(
    cast: Cast, dtype: DType, device: Device, operation: str
) -> tuple[Cast, list[Copy]]:
    """The cast with its factors in one private array on `device`, and the copies that fill it."""
    scale, shift = cast.factors
    count, size = math.prod(scale.shape), dtype.itemsize

    def parts_of(table: TensorBase) -> tuple[TensorBase, ...]:
        return tuple(
            relaid(table, factor.shape, _table_strides(factor.shape, size), start)
            for factor, start in ((scale, 0), (shift, count * size))
        )

    # Two that are on the host cross the bus as one.
    first = CPU if device_of(scale, operation) is device_of(shift, operation) is CPU else device
    table = allocate((count + math.prod(shift.shape),), dtype, (), first, operation)
    copies = [Copy(*pair, is_new=True) for pair in zip(parts_of(table), cast.factors, strict=True)]
    # One that is at hand goes first, or it would have to wait for the other.
    copies.sort(key=lambda copy: not (copy.src._storage.is_host and copy.src._storage.is_written))
    if first is not device:
        table, on_host = allocate(table.shape, dtype, (), device, operation), table
        copies.append(Copy(table, on_host, is_new=True))
    return cast._replace(factors=parts_of(table), is_table=True), copies


def _table_strides(shape: Shape, itemsize: int) -> Shape:
    dense = dense_strides(shape, itemsize, tuple(range(len(shape))))
    return tuple(step * (n > 1) for n, step in zip(shape, dense, strict=True))
