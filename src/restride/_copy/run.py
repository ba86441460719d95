"""The executor. It alone knows streams, pending work, and who else can reach the memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from restride._copy import allocation
from restride._copy.aliases import span_of
from restride._copy.description import Call, Copy, device_of
from restride._copy.plan import HostMemory, Plan, Route, plan_copy
from restride._copy.steps import Execution, table_written
from restride._core._native import TensorBase, unguarded_ndarray
from restride._core.cast import Cast
from restride._core.dtypes import DType
from restride._core.errors import warn_caller
from restride._core.factors import working_dtype
from restride._core.overlap import may_overlap
from restride._runtime import external
from restride._runtime.device import CPU, HOST_QUEUE, Device, context_of
from restride._runtime.event import DONE, Event
from restride._runtime.locking import in_turn
from restride._runtime.queue import CommandQueue, keep_failed
from restride._runtime.stream import default_queue, default_streams, queue_of

_NOT_WORTH_A_THREAD = 256 << 10  # bytes that the caller packs faster than it could delegate

_has_warned_of_blocking = False


def with_queue(call: Call, ends: Iterable[tuple[Device, Device]], arrays: Iterable[Any]) -> Call:
    """Checks the call's stream, before anything is opened or allocated, and puts its queue there.

    `ends` are the devices of each copy's dst and src. The stream serves the copies on its device.
    """
    stream = call.stream
    if stream is None and default_streams:
        stream = default_queue()
    elif stream is not None and type(stream) is not CommandQueue:
        at_work = {d: None for end in ends for d in [d for d in end if d is not CPU] or [CPU]}
        stream = queue_of(stream, tuple(at_work), call.operation) if at_work else None
    external.check_no_capture(arrays, call.operation)
    return call if stream is call.stream else Call(call.operation, stream, *call[2:])


def queue_on(device: Device, call: Call) -> CommandQueue:
    queue: CommandQueue | None = call.stream
    if queue is not None and queue.place == str(device):
        return queue
    return HOST_QUEUE if device is CPU else context_of(device).queue


def run(
    issue_all: Callable[..., Event],
    work: Any,
    dsts: Sequence[TensorBase],
    srcs: Sequence[TensorBase],
    call: Call,
) -> Event:
    """`issue_all(work, call)` as one step among threads. A blocking call then waits for it."""
    event = in_turn(srcs, dsts, call.operation, issue_all, work, call)
    if not call.non_blocking:
        event.wait()
    return event


def issue(copy: Copy, call: Call) -> Event:
    """Queues one copy, within `run`. Host memory that others can reach is finished with."""
    pending = copy.dst._storage.pending
    if pending is None or not pending.has_failed or not _replaces_all(copy):
        return _issue(copy, call) if copy.dst.nbytes else DONE
    failed = pending.write
    try:
        pending.write = DONE
        return _issue(copy, call)
    except BaseException:
        keep_failed(pending, failed)
        raise


def _replaces_all(copy: Copy) -> bool:
    target = copy.dst._storage
    if not copy.dst.nbytes or any(x._storage is target for x in (copy.src, *copy.cast.factors)):
        return False
    # Foreign memory has no known end, and its owner can read it regardless.
    return target.nbytes in (None, copy.dst.nbytes)


def _issue(copy: Copy, call: Call) -> Event:
    (dst, src, cast, _), operation = copy, call.operation
    target, source = dst._storage, src._storage
    to, origin = device_of(dst, operation), device_of(src, operation)
    devices = (origin if to is CPU else to), (to if origin is CPU else origin)
    queue = queue_on(devices[0], call)
    queues = queue, queue if devices[0] is devices[1] else queue_on(devices[1], call)
    is_deferred = may_defer(copy, call)
    if call.non_blocking and not is_deferred and to is CPU and origin is not CPU:
        warn_of_blocking(operation)
    plan = plan_of(copy, call, to, origin)

    if target.external_streams or source.external_streams:
        external.follow_others((target, source), list(dict.fromkeys(queues)), operation)
    if cast.factors:
        cast = tabulated(cast, src.dtype, dst.dtype, origin if plan.casts_first else to, call)
        copy = copy._replace(cast=cast)
    if queue is call.stream and to is origin is CPU and not is_deferred:
        queue.newest._finish()
    is_host_queued = is_deferred and (to is CPU or not _is_quick(copy, plan.payload.nbytes))
    lends = not is_deferred and plan.uses_host_memory and is_exposed(copy)
    event = Execution(plan, operation, devices, queues, is_host_queued, lends).perform(copy)

    if queues[1] is call.stream and queues[1] is not queue:
        event = queues[1].join(event)
    if is_deferred and not may_defer(copy, call):  # another thread exported one meanwhile
        event.wait()
    if call.non_blocking:
        if (target.external_streams or source.external_streams) and not call.borrow:
            external.hold_others_back(target, operation)
            external.hold_others_back(source, operation)
        if call.stream is not None and call.stream.is_foreign:
            external.flush(call.stream)
    return event


def plan_of(copy: Copy, call: Call, to: Device, origin: Device) -> Plan:
    """Asks the devices for their traits, and the planner for the steps. It queues nothing."""
    dst, src, cast, is_new = copy
    host_memory: HostMemory = "staged"
    if to is origin:
        route: Route = "host" if to is CPU else "within"
    elif to is CPU or origin is CPU:
        route = "download" if to is CPU else "upload"
        host_memory = _host_memory(copy, call, queue_on(origin if to is CPU else to, call))
    else:
        route = "peer" if context_of(to).backend.can_read(context_of(origin).backend) else "relay"
    layouts = (dst.shape, dst.strides, dst.dtype), (src.shape, src.strides, src.dtype)
    shapes = tuple(factor.shape for factor in cast.factors) if cast.factors else ()
    overlaps = to is origin and not is_new and _overlaps(dst, src)
    # A cached StringDType would keep its array's text alive.
    planner = plan_copy.__wrapped__ if dst.dtype.hasobject else plan_copy
    return planner(*layouts, route, host_memory, cast.options.saturate, shapes, overlaps)


def may_defer(copy: Copy, call: Call) -> bool:
    """Whether the copy's host memory may still be in use when the call returns."""
    is_allowed = call.non_blocking and (call.borrow or not is_exposed(copy))
    return is_allowed and not copy.dst.dtype.hasobject


def is_exposed(copy: Copy) -> bool:
    """Whether it touches host memory that others can reach."""
    target, source = copy.dst._storage, copy.src._storage
    return (source.is_host and source.is_reachable) or (target.is_host and target.is_reachable)


def _is_quick(copy: Copy, nbytes: int) -> bool:
    factors = copy.cast.factors
    is_at_hand = copy.src._storage.is_written and (not factors or table_written(factors).is_done)
    return nbytes <= _NOT_WORTH_A_THREAD and is_at_hand


def _host_memory(copy: Copy, call: Call, queue: Any) -> HostMemory:
    """Whether the device may use the host's side of a transfer itself."""
    array = copy.src if copy.src._storage.is_host else copy.dst
    storage, backend = array._storage, queue.backend
    # An upload that must not wait needs a private copy. But an idle CPU device takes a large array
    # in the time that the host would need to make one.
    if call.non_blocking and array is copy.src and not call.borrow and storage.is_reachable:
        is_large = backend.is_cpu and array.nbytes > allocation.CHUNK_BYTES
        is_idle = is_large and queue.newest.is_done and copy.dst._storage.is_ready
        return "readable" if is_idle and storage.is_ready else "staged"
    if storage.is_pinned:
        return "pinned"
    # PyTorch exports its pinned memory as plain host memory.
    if array.nbytes > _NOT_WORTH_A_THREAD and storage.nbytes is None:
        _, start, end = span_of(array)
        if backend.is_page_locked(start, end - start):
            return "pinned"
    return "readable" if backend.is_cpu else "staged"


def _overlaps(dst: TensorBase, src: TensorBase) -> bool:
    target, source = dst._storage, src._storage
    # Two storages can be over the same memory only if it has been outside Restride.
    if target is not source and not (target.is_reachable and source.is_reachable):
        return False
    if target.is_host:
        return may_overlap(unguarded_ndarray(dst), unguarded_ndarray(src))
    (_, dst_start, dst_end), (_, src_start, src_end) = span_of(dst), span_of(src)
    return dst_start < src_end and src_start < dst_end


def tabulated(cast: Cast, source: DType, target: DType, device: Device, call: Call) -> Cast:
    """The cast with its factors as a table on `device`. The originals may then change.

    Two numbers that the host has at hand stay there, and become arguments of a device's kernel.
    """
    operation = call.operation
    if not cast.factors or (cast.is_table and device_of(cast.factors[0], operation) is device):
        return cast
    if device is not CPU and cast.is_uniform and all(map(_is_at_hand, cast.factors)):
        return cast
    dtype = working_dtype(source, target, operation)
    cast, copies = allocation.allocate_table(cast, dtype, device, operation)
    for copy in copies:
        table, factor = copy.dst._storage, copy.src._storage
        if table.is_host and factor.is_host and factor.is_written and table.is_ready:
            issue(copy, Call(operation))
        else:
            issue(copy, Call(operation, call.stream, True, call.borrow and not factor.is_host))
    return cast


def _is_at_hand(factor: TensorBase) -> bool:
    storage = factor._storage
    is_settled = storage.pending is None or (storage.is_ready and not storage.has_failed)
    return storage.is_host and is_settled and not storage.external_streams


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
