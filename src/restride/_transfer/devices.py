"""The four routes that involve a device: up, down, within one and between two.

Each queues its work and returns the event. Only reachable host memory makes it wait.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from restride._backends.contract import BUFFER_ALIGNMENT, Buffer, DriverError, Placement, Program
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.casting import CastOptions
from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._runtime.device import Context
from restride._runtime.event import Event
from restride._runtime.queue import CommandQueue, Tracked, refusal
from restride._transfer import bus
from restride._transfer.aliases import span_of
from restride._transfer.bus import HostSide, Port
from restride._transfer.job import Job
from restride._transfer.route import Cast, Route, Wire, split_cast

_Place: TypeAlias = tuple[DType, Shape, int]  # a `Placement`, but quicker to make

_BYTE = np.dtype(np.uint8)
_NOT_WORTH_A_THREAD = 256 << 10  # bytes that the caller packs faster than it could delegate


def upload(
    dst: TensorBase, src: TensorBase, route: Route, job: Job, context: Context, queue: CommandQueue
) -> Event:
    storage, wire, backend = src._storage, route.wire, context.backend
    is_reachable = storage.is_reachable
    may_change = is_reachable and not job.borrow
    waits = is_reachable and not job.non_blocking
    if may_change and backend.is_cpu and wire.nbytes > bus.CHUNK_BYTES and not waits:
        # An idle CPU device takes it in the time that the host would need to pack it.
        waits = queue.newest.is_done and dst._storage.is_ready and storage.is_ready
    is_direct = waits or not may_change
    is_pinned = storage.is_pinned or (
        is_direct and route.wire_as_src is not None and _is_pinned_by_others(src, wire, context)
    )
    if is_direct and is_pinned and route.wire_as_src:
        wire = route.wire_as_src  # the device permutes, and the host does nothing
    is_direct = is_direct and wire.is_src and (backend.is_cpu or is_pinned)
    before, after = split_cast(wire, job)
    port = _port(dst, context, queue) if wire.is_dst else _scratch(wire, context, queue, job)

    if is_direct:
        arguments = (port.buffer, port.offset, _bytes_of(src, wire))
        submit = _submit_and_outlast if waits else CommandQueue.submit
        event = submit(queue, backend.upload, arguments, port.memory, storage)
    elif (
        job.non_blocking
        and not may_change
        and (
            wire.nbytes > _NOT_WORTH_A_THREAD or not storage.is_written or not before.ready.is_done
        )
    ):
        array = _native.unguarded_ndarray(_compact(src, route))
        event = bus.upload(port, HostSide(array, before, storage), wire, job.operation)
    else:
        array = _native.to_ndarray(src if route.is_src_compact else _compact(src, route), False)
        if wire.nbytes <= bus.CHUNK_BYTES and before.table is None:
            event = upload_at_once(context, queue, port[2:], array, wire, job, before.options)
        else:
            event = bus.upload(port, HostSide(array, before, None), wire, job.operation)
    return event if wire.is_dst else _scatter(dst, port, wire, after)


def upload_at_once(
    context: Context,
    queue: CommandQueue,
    port: tuple[Tracked, Buffer, int],
    array: NDArray[Any],
    wire: Wire,
    job: Job,
    options: CastOptions,
) -> Event:
    """One chunk, packed by the caller."""
    memory, buffer, offset = port
    slot = bus.take_slot(context, queue, wire.nbytes, job.operation)
    staging: Any = slot.memory.array
    _native.copy(np.ndarray(wire.shape, wire.dtype, staging, 0, wire.strides), array, *options)
    arguments = (buffer, offset, staging[: wire.nbytes])
    return queue.submit(context.backend.upload, arguments, memory, None, slot, slot.size)


def download(
    dst: TensorBase, src: TensorBase, route: Route, job: Job, context: Context, queue: CommandQueue
) -> Event:
    """The caller has made the job blocking if others can reach `dst` and it is not borrowed."""
    storage, wire, backend = dst._storage, route.wire, context.backend
    before, after = split_cast(wire, job)
    port = _gather(src, route, before, context, queue, job)
    if wire.is_dst and (
        backend.is_cpu or storage.is_pinned or _is_pinned_by_others(dst, wire, context)
    ):
        arguments = (_bytes_of(dst, wire), port.buffer, port.offset)
        submit = (
            _submit_and_outlast
            if storage.is_reachable and not job.non_blocking
            else CommandQueue.submit
        )
        return submit(queue, backend.download, arguments, storage, port.memory)
    if job.non_blocking:
        side = HostSide(_native.unguarded_ndarray(dst), after, storage)
    else:
        side = HostSide(_native.to_ndarray(dst, True), after, None)
    return bus.download(side, port, wire, job.operation)


def within(
    dst: TensorBase, src: TensorBase, route: Route, job: Job, context: Context, queue: CommandQueue
) -> Event:
    wire, target, source = route.wire, dst._storage, src._storage
    # Two storages can be over the same memory only if it has been outside Restride.
    if (target is source or (target.external_streams and source.external_streams)) and _may_overlap(
        dst, src
    ):
        before, after = split_cast(wire, job)
        port = _scratch(wire, context, queue, job)
        _gather_into(port, src, route, before)
        return _scatter(dst, port, wire, after)
    to, origin = target.buffer, source.buffer
    if wire.is_src and wire.is_dst:
        arguments = (to, dst._offset, origin, src._offset, wire.nbytes)
        return queue.submit(context.backend.copy, arguments, target, source)
    ports = _port(dst, context, queue), _port(src, context, queue)
    layouts = (dst.dtype, dst.strides), (src.dtype, route.src_strides)
    return _launch(route.shape, *ports, *layouts, Cast(job.options, job.factors))


def between(
    dst: TensorBase,
    src: TensorBase,
    route: Route,
    job: Job,
    target: tuple[Context, CommandQueue],
    source: tuple[Context, CommandQueue],
) -> Event:
    wire = route.wire
    before, after = split_cast(wire, job)
    landing = _port(dst, *target) if wire.is_dst else _scratch(wire, *target, job)
    event = bus.relay(landing, _gather(src, route, before, *source, job), wire, job.operation)
    return event if wire.is_dst else _scatter(dst, landing, wire, after)


def _submit_and_outlast(
    queue: CommandQueue,
    command: Callable[..., Any],
    arguments: tuple[Any, ...],
    dst: Tracked,
    src: Tracked,
) -> Event:
    """For a command on the caller's own memory, which must not go on after Ctrl-C.

    The wait for its turn can be interrupted. The command itself, like a memcpy, cannot.
    """
    queue.newest._finish()
    for memory, writes in ((dst, True), (src, False)):
        if memory.pending is not None:
            memory.pending.wait(writes)
    event = queue.submit(command, arguments, dst, src)
    if (fence := event._fence) is not None:
        queue.backend.wait(fence)
    return event


def _port(tensor: TensorBase, context: Context, queue: CommandQueue) -> Port:
    storage = tensor._storage
    return Port(context, queue, storage, storage.buffer, tensor._offset)


def _scratch(wire: Wire, context: Context, queue: CommandQueue, job: Job) -> Port:
    block = context.pool.take(wire.nbytes, job.operation)
    return Port(context, queue, block, block.memory.buffer, 0)


def _gather(
    src: TensorBase, route: Route, cast: Cast, context: Context, queue: CommandQueue, job: Job
) -> Port:
    """The wire array on the source's device."""
    if route.wire.is_src:
        return _port(src, context, queue)
    port = _scratch(route.wire, context, queue, job)
    _gather_into(port, src, route, cast)
    return port


def _gather_into(port: Port, src: TensorBase, route: Route, cast: Cast) -> None:
    wire, origin = route.wire, _port(src, port.context, port.queue)
    layouts = (wire.dtype, wire.strides), (src.dtype, route.src_strides)
    _launch(wire.shape, port, origin, *layouts, cast)


def _scatter(dst: TensorBase, port: Port, wire: Wire, cast: Cast) -> Event:
    layouts = (dst.dtype, dst.strides), (wire.dtype, wire.strides)
    return _launch(dst.shape, _port(dst, port.context, port.queue), port, *layouts, cast)


def _launch(
    shape: Shape,
    dst: Port,
    src: Port,
    dst_layout: tuple[DType, Shape],
    src_layout: tuple[DType, Shape],
    cast: Cast,
) -> Event:
    """On dst's queue."""
    places = [(*dst_layout, dst.offset), (*src_layout, src.offset)]
    buffers, (options, table) = [dst.buffer, src.buffer], cast
    if table is not None:
        places += [(each.dtype, each.strides, each._offset) for each in (table.scale, table.shift)]
        buffers.append(table.scale._storage.buffer)
    offsets = tuple([offset - offset % BUFFER_ALIGNMENT for _, _, offset in places])
    places = [(dtype, strides, offset % BUFFER_ALIGNMENT) for dtype, strides, offset in places]
    program = _prepare(dst.context, shape, places[0], places[1], options, *places[2:])
    launch, arguments = dst.context.backend.launch, (program, tuple(buffers), offsets)
    return dst.queue.submit(launch, arguments, dst.memory, src.memory, table, after=cast.ready)


@functools.lru_cache(1024)
def _prepare(
    context: Context,
    shape: Shape,
    to: _Place,
    origin: _Place,
    options: CastOptions,
    *factors: _Place,
) -> Program:
    dst, src = Placement(*to), Placement(*origin)
    try:
        return context.backend.prepare(shape, dst, src, options, *map(Placement._make, factors))
    except DriverError as error:
        if error.is_permanent:
            raise refusal("copy", str(context.device), error) from error
        raise RuntimeError(
            f"copy: {context.device} cannot copy {src.dtype} to {dst.dtype} ({error}); "
            "convert the array on the host"
        ) from error


def _is_pinned_by_others(tensor: TensorBase, wire: Wire, context: Context) -> bool:
    """For a dense tensor. PyTorch exports its pinned memory as plain host memory."""
    storage = tensor._storage
    return (
        wire.nbytes > _NOT_WORTH_A_THREAD
        and storage.nbytes is None
        and context.backend.is_page_locked(storage.address + tensor._offset, wire.nbytes)
    )


def _compact(src: TensorBase, route: Route) -> TensorBase:
    """The source without its repeats, with as many axes as the destination."""
    return _native.make_tensor(
        src._storage, src.dtype, route.wire.shape, route.src_strides, src._offset, True
    )


def _bytes_of(tensor: TensorBase, wire: Wire) -> NDArray[Any]:
    return _native.unguarded_ndarray(
        _native.make_tensor(
            tensor._storage, _BYTE, (wire.nbytes,), None, tensor._offset, tensor.readonly
        )
    )


def _may_overlap(a: TensorBase, b: TensorBase) -> bool:
    (_, a_start, a_end), (_, b_start, b_end) = span_of(a), span_of(b)
    return a_start < b_end and b_start < a_end
