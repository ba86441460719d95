"""Fills the slots of a stack, each straight from its array."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.casting import CastOptions
from restride._core.dtypes import DType
from restride._interop.ndarray import as_ndarray
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import CPU, Device, context_of
from restride._runtime.storage import PINNED, Storage
from restride._runtime.stream import default_stream, queue_of
from restride._transfer import bus
from restride._transfer.copy import allocate, copy, device_of, tabulated
from restride._transfer.factors import Factors
from restride._transfer.job import Job
from restride._transfer.many import Pair, copy_all
from restride._transfer.route import result_strides

_LINE_BYTES = 64


def collate(
    slots: "_native.Tensor", items: Sequence[ArrayOrTensor], job: Job, stream: object
) -> None:
    """Copies `items[i]` to `slots[i]`. They have one dtype, which the engine can cast."""
    operation, factors = job.operation, job.factors
    to, source = device_of(slots, operation), items[0].dtype
    origins = {device_of(item, operation) for item in items}
    is_at_hand = origins == {CPU} and not (job.non_blocking and any(map(_is_pending, items)))
    wire = source if source.itemsize < slots.dtype.itemsize else slots.dtype
    if is_at_hand and to is CPU and stream is None:
        factors = factors and tabulated(factors, CPU, job)
        _fill(_native.unguarded_ndarray(slots), items, job.options, factors)
    elif is_at_hand and to is not CPU and _size(slots[0], wire) <= bus.CHUNK_BYTES:
        _upload(slots, items, to, job, stream)
    elif len(origins) == 1 and not origins & {CPU, to} and _size(slots[0], wire) <= bus.CHUNK_BYTES:
        _gather_and_send(slots, items, origins.pop(), job, stream)
    else:
        if factors is not None and origins == {to}:
            queue = None if stream is None else queue_of(stream, (to,), operation)
            factors = tabulated(factors, to, job, stream, queue)
        pairs = [
            Pair(slots[i], item, factors and factors.part((i,))) for i, item in enumerate(items)
        ]
        copy_all(pairs, job._replace(factors=None), stream)


def _is_pending(item: ArrayOrTensor) -> bool:
    return isinstance(item, TensorBase) and not item._storage.is_written


def _size(tensor: TensorBase, dtype: DType) -> int:
    return tensor.nbytes // tensor.dtype.itemsize * dtype.itemsize


def _fill(
    slots: NDArray[Any], items: Sequence[ArrayOrTensor], options: CastOptions, table: Factors | None
) -> None:
    if len(slots) > 1 and slots.strides[0] < _LINE_BYTES <= slots.nbytes // len(slots):
        # The slots are interleaved, so each array would be a pass over the whole result.
        apart = _native.empty(slots.shape, slots.dtype, ())
        _fill(apart, items, options, table)
        _native.copy(slots, apart, False, False)
        return
    columns = [
        list(slots) if slots.ndim > 1 else [slots[i, ...] for i in range(len(slots))],
        [as_ndarray(item, "stack", writes=False) for item in items],
    ]
    if table is not None:
        table.written.wait()
        for each in table.arrays():
            columns.append([each[i if len(each) > 1 else 0, ...] for i in range(len(slots))])
    _native.copy_together(tuple(zip(*columns, strict=True)), *options)


def _split(slots: TensorBase, source: DType, job: Job, on_tie: bool) -> tuple[DType, Job, Job]:
    """The dtype on the bus, and the jobs before and after it."""
    plain = Job(job.operation, non_blocking=job.non_blocking, borrow=job.borrow)
    growth = slots.dtype.itemsize - source.itemsize
    casts_first = growth < 0 or (growth == 0 and on_tie)
    return (slots.dtype, job, plain) if casts_first else (source, plain, job)


def _upload(
    slots: "_native.Tensor", items: Sequence[ArrayOrTensor], to: Device, job: Job, stream: object
) -> None:
    """Some slots at a time into pinned staging, which is sent while the next are filled."""
    operation, context = job.operation, context_of(to)
    stream = stream or default_stream((to,))
    queue = context.queue if stream is None else queue_of(stream, (to,), operation)
    if job.factors is not None:
        is_narrowing = slots.dtype.itemsize < items[0].dtype.itemsize
        table = tabulated(job.factors, CPU if is_narrowing else to, job, stream, queue)
        job = job._replace(factors=table)
    dtype, before, after = _split(slots, items[0].dtype, job, job.factors is None)
    count = bus.CHUNK_BYTES // _size(slots[0], dtype)
    for start in range(0, len(items), count):
        where = slice(start, start + count)
        part = slots[where]
        block = bus.take_slot(context, queue, _size(part, dtype), operation)
        storage = Storage(block.memory.address, block, PINNED)
        storage.is_foreign = False
        strides = result_strides(part.shape, part.strides, dtype.itemsize, "K", operation)
        staged = _native.make_tensor(storage, dtype, part.shape, strides, 0, False)
        early, late = (each and each.part((where,)) for each in (before.factors, after.factors))
        _fill(_native.unguarded_ndarray(staged), items[where], before.options, early)
        copy(part, staged, after._replace(non_blocking=True, factors=late), stream)
        queue.submit(queue.backend.record, (), None, None, None, block.size)
    if not job.non_blocking:
        slots.wait()


def _gather_and_send(
    slots: "_native.Tensor",
    items: Sequence[ArrayOrTensor],
    origin: Device,
    job: Job,
    stream: object,
) -> None:
    """Stacks them on their own device, so that one array crosses the bus."""
    operation, to = job.operation, device_of(slots, job.operation)
    queue = stream and queue_of(stream, (origin,) if to is CPU else (to, origin), operation)
    dtype, before, after = _split(slots, items[0].dtype, job, True)
    strides = result_strides(slots.shape, slots.strides, dtype.itemsize, "K", operation)
    gathered = allocate(slots.shape, strides, dtype, origin, operation, False)
    is_there = getattr(queue, "place", None) == str(origin)
    collate(gathered, items, before._replace(non_blocking=True), stream if is_there else None)
    copy(slots, gathered, after, stream, is_new=True)
