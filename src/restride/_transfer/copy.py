"""Any copy but the plainest: chooses the route and the stream, and decides whether to wait."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._backends.cpu import HOST
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.errors import warn_caller
from restride._core.layout import Shape, memory_order
from restride._core.scaling import Scaling
from restride._interop.ndarray import adopt, as_ndarray, as_tensor
from restride._interop.request import ArrayOrTensor
from restride._runtime import external
from restride._runtime.device import CPU, HOST_QUEUE, Device, context_of
from restride._runtime.event import DONE, Event
from restride._runtime.queue import CommandQueue
from restride._runtime.storage import Storage, new_storage
from restride._runtime.stream import Stream, default_stream, default_streams, queue_of
from restride._transfer import bus, devices
from restride._transfer.factors import Factors, casts_first
from restride._transfer.host import check_destination, copy_into, dense_copy, warn_of_imaginary_part
from restride._transfer.job import Job
from restride._transfer.route import Route, dense_strides, plan_route, result_strides

_has_warned_of_blocking = False


def allocate(
    shape: Shape, strides: Shape | None, dtype: DType, device: Device, operation: str, pins: bool
) -> "_native.Tensor":
    """A dense tensor on `device`, or in host memory that it `pins`. No strides mean C order."""
    if dtype.hasobject or not dtype.itemsize:
        # This explains why not, unless NumPy gives "U" a length.
        dtype = as_tensor(np.empty(0, dtype), f"{operation}: the result").dtype
    if device is CPU:
        order = () if strides is None else _order_of(shape, strides)
        return adopt(_native.empty(shape, dtype, order), operation)
    context = device._context or context_of(device)
    storage = new_storage(context, math.prod(shape) * dtype.itemsize, operation, pins)
    return _native.make_tensor(storage, dtype, shape, strides, 0, False)


@functools.lru_cache(1024)
def _order_of(shape: Shape, strides: Shape) -> Shape:
    return memory_order("K", shape, strides, "")


def new_copy(
    src: ArrayOrTensor,
    device: Device | None,
    dtype: DType | None,
    order: Any,
    job: Job,
    stream: object,
) -> "_native.Tensor":
    """A new dense tensor with src's values. With no `device`, it is beside src."""
    operation = job.operation
    origin, external_streams = CPU, None
    if isinstance(src, TensorBase) and not (storage := src._storage).is_host:
        if device is not None and stream is None and is_nowhere(storage):
            src = np.empty(src.shape, src.dtype)
        else:
            origin, external_streams = (
                storage.opened_device or storage.open_device(operation),
                storage.external_streams,
            )
    device = device or origin
    if origin is CPU and device is CPU and stream is None and not job.non_blocking:
        return adopt(_dense_on_host(src, dtype, order, job), operation)
    if stream is not None:
        queue_of(stream, devices_at_work(device, origin), operation)  # before anything is opened
    if external_streams:
        external.queues_of(storage, operation)  # an allocation could spoil a graph capture
    if dtype is None:
        dtype = src.dtype
    elif dtype != src.dtype and not (is_engine_dtype(src.dtype) and is_engine_dtype(dtype)):
        # Only NumPy knows the result's dtype: "U" and "datetime64" leave part of it open.
        if origin is not CPU:
            _check_has_host_side(device, src.dtype, dtype, operation)
            src = new_copy(src, CPU, None, "K", Job(operation), stream)
        cast = adopt(_dense_on_host(src, dtype, order, job), operation)
        return cast if device is CPU else new_copy(cast, device, None, "K", job, stream)
    shape, strides = src.shape, None
    if not isinstance(order, str):
        order = memory_order(order, shape, src.strides, operation)
    if order != "C":
        strides = result_strides(shape, src.strides, dtype.itemsize, order, operation)
    pins = device is CPU and origin is not CPU and job.non_blocking
    result = allocate(shape, strides, dtype, origin if pins else device, operation, pins)
    copy(result, src, job, stream, is_new=True)
    return result


def copy(
    dst: ArrayOrTensor, src: ArrayOrTensor, job: Job, stream: object, *, is_new: bool = False
) -> Event:
    """`copyto`, between arrays that have been read. A new `dst` has no bytes worth keeping."""
    operation = job.operation
    if default_streams and stream is None:
        stream = default_stream(
            devices_at_work(device_of(dst, operation), device_of(src, operation))
        )
    if job.non_blocking and (queued := _upload_if_plain(dst, src, job, stream)) is not None:
        return queued
    target = dst if isinstance(dst, TensorBase) else _native.from_ndarray(dst)
    source = src if isinstance(src, TensorBase) else _native.from_ndarray(src)
    pending = None if target is None else target._storage.pending
    if pending is not None and pending.has_failed and _replaces_all(target, source, job):
        with pending.mending():
            return copy(dst, src, job, stream, is_new=is_new)
    if target is None or source is None:
        return _copy_with_numpy(dst, src, job, stream)
    written, read = target._storage, source._storage
    to = written.opened_device or (CPU if written.is_host else device_of(dst, operation))
    origin = read.opened_device or (CPU if read.is_host else device_of(src, operation))
    queue = None if stream is None else queue_of(stream, devices_at_work(to, origin), operation)
    if to is CPU and origin is CPU and not job.non_blocking and pending is None:
        return _copy_now(dst, src, job, queue)
    route = _checked_route(target, source, job)
    if to is CPU and origin is CPU:
        return _copy_on_host(dst, src, target, source, route, job, queue)
    if route.needs_numpy and (target.dtype != source.dtype or (to is CPU and not is_new)):
        return _copy_with_numpy(dst, src, job, stream)
    if route.drops_imaginary_part:
        warn_of_imaginary_part(target.dtype, operation)
    if not route.wire.nbytes:
        return DONE

    if written.external_streams or read.external_streams:
        at_work = [_queue_on(device, queue) for device in devices_at_work(to, origin)]
        external.follow_others((written, read), at_work, operation)
    if job.factors is not None:
        side = origin if route.wire.is_cast else to
        job = job._replace(factors=tabulated(job.factors, side, job, stream, queue))
    if origin is CPU:
        context = to._context or context_of(to)
        was_private = not (read.is_foreign or read.exports or job.borrow)
        event = devices.upload(target, source, route, job, context, queue or context.queue)
        if was_private and read.is_reachable:
            read.settle(True)  # another thread exported it meanwhile
    elif to is CPU:
        if job.non_blocking and not job.borrow and written.is_reachable:
            warn_of_blocking(operation)
            job = job._replace(non_blocking=False)
        context = origin._context or context_of(origin)
        event = devices.download(target, source, route, job, context, queue or context.queue)
        if not job.borrow and written.is_reachable:
            event.wait()  # another thread may have exported it meanwhile
    elif to is origin:
        context = to._context or context_of(to)
        event = devices.within(target, source, route, job, context, queue or context.queue)
    else:
        ends = [(context_of(device), _queue_on(device, queue)) for device in (to, origin)]
        event = devices.between(target, source, route, job, *ends)
        if queue is ends[1][1]:
            event = ends[1][1].join(event)
    if not job.non_blocking:
        event.wait()
        return event
    if (written.external_streams or read.external_streams) and not job.borrow:
        external.hold_others_back(written, operation)
        external.hold_others_back(read, operation)
    if queue is not None and queue.is_foreign:
        external.flush(queue)
    return event


def _checked_route(dst: TensorBase, src: TensorBase, job: Job) -> Route:
    if dst.readonly:
        raise ValueError(f"{job.operation}: dst is read-only; copy into a writable array")
    layouts = dst.shape, dst.strides, dst.dtype, src.shape, src.strides, src.dtype
    if job.factors is None:
        return plan_route(*layouts, job)
    return plan_route(*layouts, job._replace(factors=None), casts_first(dst, src, job.factors))


def vetted(dst: ArrayOrTensor, src: ArrayOrTensor, job: Job) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Raises whatever `copy` would, and writes nothing.

    The two come back as tensors where they can. A cast by NumPy may fail halfway, so it is done.
    """
    operation = job.operation
    to, origin = device_of(dst, operation), device_of(src, operation)
    target = dst if isinstance(dst, TensorBase) else _native.from_ndarray(dst)
    source = src if isinstance(src, TensorBase) else _native.from_ndarray(src)
    if target is not None and source is not None:
        route = _checked_route(target, source, job)
        if route.drops_imaginary_part:
            warn_of_imaginary_part(target.dtype, operation)  # now, since it may be an error
            real = np.empty(0, source.dtype).real.dtype
            layout = source.shape, source.strides, source._offset
            source = _native.make_tensor(source._storage, real, *layout, True)
        if not route.needs_numpy or dst.dtype == src.dtype:
            return target, source
    elif not isinstance(dst, TensorBase):
        check_destination(dst, src.shape, operation)
    else:
        _checked_route(
            dst,
            _native.make_tensor(dst._storage, dst.dtype, src.shape, (0,) * src.ndim, 0, True),
            job,
        )
    if origin is not CPU:
        _check_has_host_side(to, src.dtype, dst.dtype, operation)
    cast = np.zeros(src.shape, dst.dtype)
    copy(cast, src, job._replace(non_blocking=False), None)
    return dst, cast


def tabulated(
    factors: Factors,
    device: Device,
    job: Job,
    stream: object = None,
    queue: CommandQueue | None = None,
) -> Factors:
    """The factors as a table on `device`. Once this returns, the originals may change.

    `stream`, whose queue is `queue`, takes the copies that run on its device.
    """
    operation, both = job.operation, (factors.scale, factors.shift)
    origins = [device_of(factor, operation) for factor in both]
    if factors.is_table and origins[0] is device:
        return factors

    def move(dst: TensorBase, src: TensorBase, to: Device, origin: Device) -> None:
        is_at_hand = to is origin is CPU and src._storage.is_written and dst._storage.is_ready
        step = Job(operation, non_blocking=not is_at_hand, borrow=job.borrow and origin is not CPU)
        is_there = queue is not None and queue.place in map(str, devices_at_work(to, origin))
        copy(dst, src, step, stream if is_there and not is_at_hand else None, is_new=True)

    def parts(table: TensorBase) -> list[TensorBase]:
        return [
            _native.make_tensor(table._storage, dtype, factor.shape, strides, start, False)
            for factor, strides, start in zip(both, steps, (0, counts[0] * size), strict=True)
        ]

    dtype, size = factors.dtype, factors.dtype.itemsize
    counts = [math.prod(factor.shape) for factor in both]
    steps = [
        tuple(
            step * (n > 1)
            for n, step in zip(
                shape, dense_strides(shape, size, tuple(range(len(shape)))), strict=True
            )
        )
        for shape in (factors.scale.shape, factors.shift.shape)
    ]
    # Two that are on the host cross the bus as one.
    first = CPU if origins == [CPU, CPU] else device
    table = allocate((sum(counts),), None, dtype, first, operation, False)
    moves = zip(parts(table), both, origins, strict=True)
    # One that is at hand goes first, or it would have to wait for the other.
    for part, factor, origin in sorted(
        moves, key=lambda m: m[2] is not CPU or not m[1]._storage.is_written
    ):
        move(part, factor, first, origin)
    if first is not device:
        table, on_host = allocate(table.shape, None, dtype, device, operation, False), table
        move(table, on_host, device, CPU)
    scale, shift = parts(table)
    return Factors(scale, shift, dtype, is_table=True)


def host_scaling(job: Job) -> Scaling | None:
    """The job's factors for the host's engine, here and now."""
    if job.factors is None:
        return None
    table = tabulated(job.factors, CPU, job)
    table.written.wait()
    return table.arrays()


def _queue_on(device: Device, chosen: CommandQueue | None) -> CommandQueue:
    context = context_of(device)
    return chosen if chosen and chosen.backend is context.backend else context.queue


def _replaces_all(target: TensorBase | None, source: TensorBase | None, job: Job) -> bool:
    inputs = [source] if job.factors is None else [source, job.factors.scale, job.factors.shift]
    if target is None or any(x is not None and x._storage is target._storage for x in inputs):
        return False
    # Foreign memory has no known end, and its owner can read it regardless.
    return target._storage.nbytes in (None, target.nbytes)


def _upload_if_plain(
    dst: ArrayOrTensor, src: ArrayOrTensor, job: Job, stream: object
) -> Event | None:
    """The commonest small call, in few steps: one chunk of foreign memory, packed and sent."""
    if not isinstance(dst, TensorBase) or job.borrow or job.factors is not None:
        return None
    storage = dst._storage
    device, pending = storage.opened_device, storage.pending
    if device is None or dst.readonly or (pending is not None and pending.has_failed):
        return None
    if storage.external_streams or not (stream is None or type(stream) is Stream):
        return None
    if isinstance(src, TensorBase):
        if not (src._storage.is_foreign and src._storage.is_host):
            return None
        src = _native.to_ndarray(src, False)
    route = plan_route(dst.shape, dst.strides, dst.dtype, src.shape, src.strides, src.dtype, job)
    wire = route.wire
    if not (route.needs_only_packing and 0 < wire.nbytes <= bus.CHUNK_BYTES):
        return None
    context = device._context or context_of(device)
    queue = context.queue if stream is None else queue_of(stream, (device,), job.operation)
    port = (storage, storage.buffer, dst._offset)
    event = devices.upload_at_once(context, queue, port, src, wire, job, job.options)
    if storage.external_streams:  # another thread exported it meanwhile
        external.hold_others_back(storage, job.operation)
    return event


def _copy_on_host(
    dst: ArrayOrTensor,
    src: ArrayOrTensor,
    target: TensorBase,
    source: TensorBase,
    route: Route,
    job: Job,
    queue: CommandQueue | None,
) -> Event:
    written, read = target._storage, source._storage
    is_exposed = not job.borrow and (written.is_reachable or read.is_reachable)
    # NumPy's casts raise, and complex ones warn, and the caller should be there to hear it.
    if is_exposed or not job.non_blocking or route.needs_numpy or route.drops_imaginary_part:
        return _copy_now(dst, src, job, queue)
    arrays = _native.unguarded_ndarray(target), _native.unguarded_ndarray(source)
    table = job.factors and tabulated(job.factors, CPU, job)
    call = (_copy_arrays, *arrays, job._replace(factors=None), table and table.arrays())
    after = table.written if table else DONE
    event = (queue or HOST_QUEUE).submit(HOST.call, call, written, read, after=after)
    if not job.borrow and (written.is_reachable or read.is_reachable):
        event.wait()  # another thread exported one meanwhile
    return event


def _copy_now(
    dst: ArrayOrTensor, src: ArrayOrTensor, job: Job, queue: CommandQueue | None
) -> Event:
    if queue is not None:
        queue.newest._finish()
    scaling = None if job.factors is None else host_scaling(job)
    target = as_ndarray(dst, f"{job.operation}: dst", writes=True)
    _copy_arrays(target, as_ndarray(src, f"{job.operation}: src", writes=False), job, scaling)
    return DONE


def _copy_arrays(dst: NDArray[Any], src: NDArray[Any], job: Job, scaling: Scaling | None) -> None:
    rounding = "nearest" if job.options.round_to_nearest else "trunc"
    if scaling or not _native.copy_if_plain(dst, src, job.casting, job.options.saturate, rounding):
        copy_into(dst, src, job.casting, job.options, job.operation, scaling)


def _copy_with_numpy(dst: ArrayOrTensor, src: ArrayOrTensor, job: Job, stream: object) -> Event:
    """For dtypes that only NumPy can handle. It works on the host, and the bus carries bytes."""
    operation = job.operation
    to, origin = device_of(dst, operation), device_of(src, operation)
    queue = None if stream is None else queue_of(stream, devices_at_work(to, origin), operation)
    if origin is not CPU:
        _check_has_host_side(to, src.dtype, dst.dtype, operation)
        src = new_copy(src, CPU, None, "K", Job(operation), stream)
    if to is CPU:
        return _copy_now(dst, src, job, queue)
    cast = np.zeros(src.shape, dst.dtype)
    _copy_now(cast, src, job, None)
    return copy(dst, adopt(cast, operation), Job(operation, non_blocking=job.non_blocking), stream)


def _dense_on_host(src: ArrayOrTensor, dtype: DType | None, order: Any, job: Job) -> NDArray[Any]:
    array = as_ndarray(src, f"{job.operation}: the tensor", writes=False)
    return dense_copy(array, dtype, order, job.options, job.operation, host_scaling(job))


def _check_has_host_side(to: Device, source: DType, target: DType, operation: str) -> None:
    if to is not CPU:
        raise TypeError(
            f"{operation}: the cast from {source} to {target} is NumPy's, which cannot run on "
            f"{to}; move the tensor to the CPU first"
        )


def device_of(found: ArrayOrTensor, operation: str) -> Device:
    if not isinstance(found, TensorBase) or found._storage.is_host:
        return CPU
    return found._storage.opened_device or found._storage.open_device(operation)


def is_nowhere(storage: Storage) -> bool:
    """An empty foreign array, which may not even say which GPU it is on."""
    return not storage.address and storage.nbytes is None


def devices_at_work(to: Device, origin: Device) -> tuple[Device, ...]:
    if to is origin or origin is CPU:
        return (to,)
    return (origin,) if to is CPU else (to, origin)


def warn_of_blocking(operation: str) -> None:
    global _has_warned_of_blocking
    if not _has_warned_of_blocking:
        _has_warned_of_blocking = True
        warn_caller(
            f"{operation}: other code can reach dst, so this download blocks despite "
            "non_blocking=True; pass borrow=True and leave dst alone until the event is done, "
            "or download with Tensor.to",
            RuntimeWarning,
        )
