"""Performs the steps of one plan, on the queues that `run` has chosen."""

import functools
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from restride._backends.contract import (
    BUFFER_ALIGNMENT,
    BY_VALUE,
    Backend,
    DriverError,
    Placement,
    Program,
)
from restride._backends.cpu import HOST
from restride._copy import allocation, host
from restride._copy.description import Copy
from restride._copy.plan import Plan, Step
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST, CastOptions
from restride._core.dtypes import DType
from restride._core.factors import working_dtype
from restride._core.layout import Shape
from restride._core.views import relaid
from restride._runtime.device import Device
from restride._runtime.event import DONE, Event
from restride._runtime.queue import CommandQueue, refusal

_BYTE = np.dtype(np.uint8)


class Execution(NamedTuple):
    """Each side has a device and a queue. The host's side of a transfer has those of the other."""

    plan: Plan
    operation: str
    devices: tuple[Device, Device]  # dst's, then src's
    queues: tuple[CommandQueue, CommandQueue]
    is_host_queued: bool  # or else the caller's thread performs the host's steps
    lends: bool  # the driver gets host memory that others can reach, only until the call returns

    def perform(self, copy: Copy) -> Event:
        """Returns the event of the last step."""
        plan, payload, (dst, src, cast, is_new) = self.plan, self.plan.payload, copy
        if plan.src_strides is not None:
            src = relaid(src, payload.shape, plan.src_strides)
        steps, event = iter(plan.steps), DONE
        for step in steps:
            last = next(steps) if step.dst == "staging" else step
            target = dst if last.dst == "dst" else self._scratch(last.dst == "src scratch")
            part = Copy(target, src, cast if step.casts or last.casts else NO_CAST, is_new)
            event = self._step(step, part) if last is step else self._staged(step, last, part)
            src = target
        return event

    def _scratch(self, is_at_source: bool) -> TensorBase:
        shape, strides, dtype, order, _ = self.plan.payload
        dense = allocation.allocate(shape, dtype, order, self.devices[is_at_source], self.operation)
        return relaid(dense, shape, strides)

    def _staged(self, fill: Step, drain: Step, whole: Copy) -> Event:
        """A few slots of staging, which the chunks take in turn. Each orders its own accesses."""
        payload, queue, operation = self.plan.payload, self.queues[0], self.operation
        size = min(payload.nbytes, max(allocation.CHUNK_BYTES, payload.dtype.itemsize))
        chunks = [whole] if size == payload.nbytes else map(whole.part, payload.chunks(size))
        # The caller unpacks one chunk while the next ones arrive.
        lag = allocation.SLOTS - 1 if drain.name == "unpack" and not self.is_host_queued else 0
        slots: list[Any] = []
        filled: deque[Copy] = deque()
        for index, (dst, src, cast, is_new) in enumerate(chunks):
            if index < allocation.SLOTS:
                slots.append(allocation.allocate_staging(size, self.devices[0], queue, operation))
            slot = slots[index % allocation.SLOTS]
            staged = _native.make_tensor(slot, payload.dtype, src.shape, payload.strides, 0, False)
            self._step(fill, Copy(staged, src, cast if fill.casts else NO_CAST, True))
            filled.append(Copy(dst, staged, cast if drain.casts else NO_CAST, is_new))
            if len(filled) > lag:
                event = self._step(drain, filled.popleft())
        while filled:
            event = self._step(drain, filled.popleft())
        if event is not DONE:
            if drain.name == "unpack":  # the stream answers for its helper's work too
                event = queue.submit(queue.backend.record, (), whole.dst._storage, None)
            queue.count_staging(event, size * len(slots))
        return event

    def _step(self, step: Step, copy: Copy) -> Event:
        (dst, src, cast, _), name = copy, step.name
        target, source = dst._storage, src._storage
        queue: Any = self.queues[name == "fetch" or step.dst == "src scratch"]
        backend, after = queue.backend, table_written(cast.factors) if cast.factors else DONE
        arguments: tuple[Any, ...]
        if name == "launch":
            command, arguments = backend.launch, launch_arguments(queue, copy)
        elif name == "move":
            origin = None if self.queues[1] is queue else self.queues[1].backend
            places = target.buffer, dst._offset, source.buffer, src._offset
            command, arguments = backend.copy, (*places, src.nbytes, origin)
        elif name == "send":
            command, arguments = backend.upload, (target.buffer, dst._offset, _bytes_of(src))
        elif name == "fetch":
            command, arguments = backend.download, (_bytes_of(dst), source.buffer, src._offset)
        elif self.is_host_queued:
            queue, command, arguments = queue.helper, HOST.call, (host.move, copy)
        else:
            after.wait()
            source.settle(False)
            target.settle(True)
            host.move(copy)
            return DONE
        if self.lends and name != "launch":
            return _submit_and_outlast(queue, command, arguments, copy)
        event: Event = queue.submit(command, arguments, target, source, cast, after)
        return event


def table_written(factors: tuple[TensorBase, ...]) -> Event:
    """The end of the copies that fill a table."""
    pending = factors[0]._storage.pending
    return DONE if pending is None else pending.write


def _bytes_of(dense: TensorBase) -> Any:
    return _native.unguarded_ndarray(relaid(dense, (dense.nbytes,), None, 0, _BYTE))


def _submit_and_outlast(queue: CommandQueue, command: Any, arguments: Any, copy: Copy) -> Event:
    """For a command on the caller's own memory, which must not go on after Ctrl-C.

    The wait for its turn can be interrupted. The command itself, like a memcpy, cannot.
    """
    target, source = copy.dst._storage, copy.src._storage
    queue.newest._finish()
    source.settle(False)
    target.settle(True)
    try:
        event = queue.submit(command, arguments, target, source)
        _outlast(queue, event)
    except BaseException:
        _outlast(queue, queue.join())
        raise
    return event


def _outlast(queue: CommandQueue, event: Event) -> None:
    if (fence := event._fence) is not None:
        queue.backend.wait(fence)


def launch_arguments(queue: Any, copy: Copy) -> tuple[Any, ...]:
    dst, src, (_, options, factors, *_), _ = copy
    is_by_value = bool(factors) and factors[0]._storage.is_host
    operands = (dst, src) if is_by_value else (dst, src, *factors)
    placements = [(x.dtype, x.strides, x._offset % BUFFER_ALIGNMENT) for x in operands]
    offsets = [x._offset - x._offset % BUFFER_ALIGNMENT for x in operands]
    if is_by_value:
        work = working_dtype(src.dtype, dst.dtype, "copy")
        placements += [(work, (), BY_VALUE)] * 2
        offsets += [_bits_of(factor, work) for factor in factors]
    program = _prepare(queue.backend, queue.place, dst.shape, options, *placements)
    return program, tuple([x._storage.buffer for x in operands[:3]]), tuple(offsets)


def _bits_of(number: TensorBase, dtype: DType) -> int:
    value = np.empty(number.shape, dtype)
    _native.copy(value, _native.unguarded_ndarray(number), False, False)
    return int.from_bytes(value.tobytes(), "little", signed=True)


@functools.lru_cache(1024)
def _prepare(
    backend: Backend, place: str, shape: Shape, options: CastOptions, *placements: Any
) -> Program:
    dst, src, *factors = map(Placement._make, placements)
    try:
        return backend.prepare(shape, dst, src, options, *factors)
    except DriverError as error:
        if error.is_permanent:
            raise refusal("copy", place, error) from error
        raise RuntimeError(
            f"copy: {place} cannot copy {src.dtype} to {dst.dtype} ({error}); "
            "convert the array on the host"
        ) from error
