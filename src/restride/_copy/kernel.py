"""Runs a kernel that reads several arrays and writes one, all on one device, as a copy is run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from restride._backends.contract import BUFFER_ALIGNMENT, Backend, DriverError, Placement, Program
from restride._copy.description import Call, device_of
from restride._copy.run import queue_on, run
from restride._core._native import TensorBase
from restride._runtime import external
from restride._runtime.event import DONE, Event
from restride._runtime.queue import keep_failed, refusal


class Kernel(NamedTuple):
    """`dst` has at least one element, and overlaps none of `srcs`."""

    plan: Callable[..., Any]  # as `prepare_kernels` takes it, after the placements; hashable
    arguments: tuple[Any, ...]  # for `plan`, before the placements
    dst: TensorBase
    srcs: tuple[TensorBase, ...]


def run_kernel(kernel: Kernel, call: Call) -> Event:
    """For a call that has been through `with_queue`."""
    return run(_issue, kernel, (kernel.dst,), kernel.srcs, call)


def _issue(kernel: Kernel, call: Call) -> Event:
    (plan, arguments, dst, srcs), operation = kernel, call.operation
    queue: Any = queue_on(device_of(dst, operation), call)
    operands, target = (dst, *srcs), dst._storage
    placements = [Placement(x.dtype, x.strides, x._offset % BUFFER_ALIGNMENT) for x in operands]
    program = _prepare(queue.backend, queue.place, operation, plan, *arguments, *placements)
    buffers = tuple([x._storage.buffer for x in operands])
    offsets = tuple([x._offset - x._offset % BUFFER_ALIGNMENT for x in operands])
    first, *others = sources = list(dict.fromkeys([x._storage for x in srcs]))
    shared = [storage for storage in (target, *sources) if storage.external_streams]
    if shared:
        external.follow_others(shared, [queue], operation)
    # As after a copy, memory that is overwritten whole is no longer spoiled by an earlier failure.
    pending, failed = target.pending, None
    is_whole = target.nbytes in (None, dst.nbytes) and target not in sources
    try:
        if is_whole and pending is not None and pending.has_failed:
            failed, pending.write = pending.write, DONE
        command = queue.backend.launch, (program, buffers, offsets)
        event: Event = queue.submit(*command, target, first, None, DONE, *others)
    except BaseException:
        if pending is not None and failed is not None:
            keep_failed(pending, failed)
        raise
    if call.non_blocking:
        for storage in shared:
            external.hold_others_back(storage, operation)
        if queue.is_foreign:
            external.flush(queue)
    return event


@functools.lru_cache(1024)
def _prepare(backend: Backend, place: str, operation: str, plan: Any, *arguments: Any) -> Program:
    try:
        return backend.prepare_kernels(functools.partial(plan, *arguments))
    except DriverError as error:
        raise refusal(operation, place, error) from error
