"""The parts of a blocking call that the host's engine copies itself, as one piece of work.

Those are copies within the host, and to and from a CPU device, whose memory can be mapped. Such a
driver's transfer is a memcpy on one thread, where the engine streams, casts and uses them all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from restride._backends.contract import CpuBackend, Region
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.casting import drops_imaginary_part
from restride._core.dtypes import is_engine_dtype
from restride._interop.ndarray import as_ndarray
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import CPU, Device, context_of
from restride._runtime.event import Event
from restride._transfer.aliases import span_of
from restride._transfer.job import Job

LEAST_MAPPED_BYTES = 4 << 20  # in all; for fewer, the waits to map and unmap cost too much
_ROUND_BYTES = 512 << 20  # Ctrl-C is heard between two rounds


def is_possible(dst: ArrayOrTensor, src: ArrayOrTensor, to: Device, origin: Device) -> bool:
    """For a checked copy without factors, whose two sides do not overlap."""
    if to is not CPU and origin is not CPU:
        return False
    if to is not origin and not context_of(origin if to is CPU else to).backend.is_cpu:
        return False
    if isinstance(dst, TensorBase) and dst._storage.has_failed:
        return False
    target, source = dst.dtype, src.dtype
    is_plain = is_engine_dtype(target) and is_engine_dtype(source)
    if target != source and drops_imaginary_part(source, target):
        return False  # that warns
    return is_plain and dst.shape == src.shape and dst.nbytes > 0


def copy_all(pairs: Sequence[tuple[ArrayOrTensor, ArrayOrTensor]], job: Job) -> list[Event]:
    """No dst overlaps another array.

    The events hand memory back to its device, on the default stream. The caller waits for them.
    """
    events: list[Event] = []
    start = size = 0
    for end, (dst, _) in enumerate(pairs, 1):
        size += dst.nbytes
        if size >= _ROUND_BYTES or end == len(pairs):
            _copy_round(pairs[start:end], job, events)
            start, size = end, 0
    return events


def _copy_round(
    pairs: Sequence[tuple[ArrayOrTensor, ArrayOrTensor]], job: Job, events: list[Event]
) -> None:
    arrays: dict[int, NDArray[Any]] = {}  # each dst at an even place, and its src at the next
    by_device: defaultdict[Device, dict[int, TensorBase]] = defaultdict(dict)
    for place, found in enumerate(chain.from_iterable(pairs)):
        if isinstance(found, TensorBase) and (home := found._storage.opened_device) is not None:
            by_device[home][place] = found
        else:
            arrays[place] = as_ndarray(found, job.operation, writes=place % 2 == 0)
    with ExitStack() as mappings:
        for device, tensors in by_device.items():
            arrays |= mappings.enter_context(_mapped(device, tensors, events))
        parts = tuple((arrays[place], arrays[place + 1]) for place in range(0, len(arrays), 2))
        _native.copy_together(parts, *job.options)


@contextmanager
def _mapped(
    device: Device, tensors: dict[int, TensorBase], events: list[Event]
) -> Iterator[dict[int, NDArray[Any]]]:
    """Their elements, once the work queued on them is over. Those at even places are written."""
    context = context_of(device)
    queue, backend = context.queue, cast(CpuBackend, context.backend)
    regions = []
    for place, tensor in tensors.items():
        storage, is_written = tensor._storage, place % 2 == 0
        if storage.pending is not None:
            storage.pending.wait(is_written)
        _, start, end = span_of(tensor)
        regions.append(Region(storage.buffer, start, end - start, is_written))
    mapped: list[NDArray[Any]] = []
    try:
        queue.submit(backend.map, (regions, mapped), None, None, tensors).wait()
        yield {
            place: np.ndarray(x.shape, x.dtype, raw, x._offset - region.offset, x.strides)
            for (place, x), region, raw in zip(tensors.items(), regions, mapped, strict=True)
        }
    finally:
        if mapped:
            events.append(queue.submit(backend.unmap, (mapped,), None, None, tensors))
