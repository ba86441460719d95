"""Fills the slots of a stack, each straight from its array."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from restride._copy import allocation, host
from restride._copy.batch import issue_all, joined
from restride._copy.description import Call, Copy, as_operand, device_of
from restride._copy.plan import casts_first
from restride._copy.run import issue, queue_on, run, tabulated
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST, Cast
from restride._core.layout import dense_strides, order_of
from restride._core.views import part_of
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import CPU, Device
from restride._runtime.event import DONE, Event

_LINE_BYTES = 64


def collate(slots: TensorBase, items: Sequence[ArrayOrTensor], cast: Cast, call: Call) -> None:
    """Copies `items[i]` to the new `slots[i]`. They have one dtype, and the cast is checked."""
    srcs = [*(item for item in items if isinstance(item, TensorBase)), *cast.factors]
    run(lambda items, call: _issue(slots, items, cast, call), items, (), srcs, call)


def _issue(slots: TensorBase, items: Sequence[ArrayOrTensor], cast: Cast, call: Call) -> Event:
    to, source, target = device_of(slots, call.operation), items[0].dtype, slots.dtype
    origins = {device_of(item, call.operation) for item in items}
    origin = origins.pop() if len(origins) == 1 else None
    if origin is CPU and call.non_blocking and not all(map(_is_written, items)):
        origin = None  # they go one by one, each when it is ready
    if origin is to:
        cast = tabulated(cast, source, target, to, call)
        if to is CPU and queue_on(CPU, call) is not call.stream:
            _fill(_native.unguarded_ndarray(slots), items, cast)
            return DONE
    elif origin is not None:
        crossing = slots.nbytes // target.itemsize * min(source.itemsize, target.itemsize)
        if count := allocation.CHUNK_BYTES * len(items) // crossing:
            return _send(slots, items, origin, count if origin is CPU else len(items), cast, call)
    copies = [
        Copy(part_of(slots, i), as_operand(item), cast.part((i,)), True)
        for i, item in enumerate(items)
    ]
    return issue_all(copies, call)


def _is_written(item: ArrayOrTensor) -> bool:
    return not isinstance(item, TensorBase) or item._storage.is_written


def _send(
    slots: TensorBase,
    items: Sequence[ArrayOrTensor],
    origin: Device,
    count: int,
    cast: Cast,
    call: Call,
) -> Event:
    """Stacks `count` at a time where they are, and sends those while the next are stacked."""
    to, source, operation = device_of(slots, call.operation), items[0].dtype, call.operation
    is_first = casts_first(source, slots.dtype, bool(cast.factors), to is CPU)
    cast = tabulated(cast, source, slots.dtype, origin if is_first else to, call)
    dtype, before, after = (slots.dtype, cast, NO_CAST) if is_first else (source, NO_CAST, cast)
    order, queue, events = order_of(slots.shape, slots.strides), queue_on(to, call), []
    for start in range(0, len(items), count):
        where = slice(start, start + count)
        part = part_of(slots, where)
        if origin is CPU:
            nbytes = part.nbytes // part.dtype.itemsize * dtype.itemsize
            staging = allocation.allocate_staging(nbytes, to, queue, operation)
            strides = dense_strides(part.shape, dtype.itemsize, order)
            stacked = _native.make_tensor(staging, dtype, part.shape, strides, 0, False)
            _fill(_native.unguarded_ndarray(stacked), items[where], before.part((where,)))
        else:
            stacked = allocation.allocate(part.shape, dtype, order, origin, operation)
            _issue(stacked, items[where], before.part((where,)), call)
        events.append(issue(Copy(part, stacked, after.part((where,)), True), call))
        if origin is CPU:
            queue.count_staging(events[-1], nbytes)
    return joined(events, call)


def _fill(slots: NDArray[Any], items: Sequence[ArrayOrTensor], cast: Cast) -> None:
    """On the host, where any factors are a table."""
    if len(slots) > 1 and slots.strides[0] < _LINE_BYTES <= slots.nbytes // len(slots):
        # The slots are interleaved, so each array would be a pass over the whole result.
        apart = _native.empty(slots.shape, slots.dtype, ())
        _fill(apart, items, cast)
        _native.copy(slots, apart, False, False)
        return
    arrays = (host.settled(x, False) if isinstance(x, TensorBase) else x for x in items)
    tables = [_rows_of(host.settled(factor, False)) for factor in cast.factors]
    tables = [itertools.cycle(rows) for rows in tables]
    host.move_together(zip(_rows_of(slots), arrays, *tables, strict=False), cast.options)


def _rows_of(array: NDArray[Any]) -> Iterable[NDArray[Any]]:
    return array if array.ndim > 1 else (array[i, ...] for i in range(len(array)))
