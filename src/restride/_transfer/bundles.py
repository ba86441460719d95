"""Small arrays cross the bus together, as the parts of one flat array."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType, is_engine_dtype, is_plain
from restride._core.layout import Shape
from restride._runtime.device import CPU, Device
from restride._runtime.event import Event
from restride._transfer import direct
from restride._transfer.copy import allocate, copy, warn_of_blocking
from restride._transfer.job import Job
from restride._transfer.route import result_strides

SMALL_BYTES = 64 << 10  # beyond, a transfer of its own costs little more than the bytes do
_MOST_BYTES = 4 << 20  # in a bundle, all of which any one of its arrays may keep alive
_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)

Streams: TypeAlias = Callable[[Device, Device], object]  # for a copy to one device from another


class Kinship(NamedTuple):
    """What the arrays of a bundle have in common."""

    to: Device
    origin: Device
    target: DType  # both are bytes if nothing is cast, so that dtypes can mix
    source: DType
    factors: Hashable = None  # where its one scale and one shift are


class Bundle(NamedTuple):
    kinship: Kinship
    starts: dict[int, int]  # by each array's index, its place in the flat array's elements
    length: int


def kinship_of(
    to: Device, origin: Device, dtype: DType, src: TensorBase, job: Job
) -> Kinship | None:
    """None if the copy of `src` to an array of its shape must travel alone."""
    if to is origin:
        return None
    source, nbytes = src.dtype, src.nbytes
    narrower = min(nbytes, nbytes // source.itemsize * dtype.itemsize)
    if not 0 < narrower < SMALL_BYTES:
        return None
    if job.factors is None and dtype == source and not job.options.saturate:
        return _as_bytes(to, origin, dtype)
    is_uniform = job.factors is None or job.factors.is_uniform
    if is_uniform and is_engine_dtype(dtype) and is_engine_dtype(source):
        both = job.factors and (job.factors.scale, job.factors.shift)
        places = both and tuple((id(factor._storage), factor._offset) for factor in both)
        return Kinship(to, origin, dtype, source, places)
    return None


@functools.lru_cache(256)
def _as_bytes(to: Device, origin: Device, dtype: DType) -> Kinship | None:
    return Kinship(to, origin, _BYTE, _BYTE) if is_plain(dtype) else None


def bundled(candidates: Iterable[tuple[int, Kinship, int]]) -> Iterator[Bundle]:
    """Groups of two or more, from each array's index, kinship and bytes at the source."""
    filling: dict[Kinship, tuple[dict[int, int], int]] = {}  # a bundle's starts and length
    full = []
    for index, kinship, nbytes in candidates:
        step, count = _ALIGNMENT // kinship.target.itemsize, nbytes // kinship.source.itemsize
        starts, length = filling.get(kinship) or ({}, 0)
        start = -(-length // step) * step
        if starts and (start + count) * kinship.target.itemsize > _MOST_BYTES:
            full.append(Bundle(kinship, starts, length))
            starts, start = {}, 0
        starts[index] = start
        filling[kinship] = starts, start + count
    full += [Bundle(kinship, *rest) for kinship, rest in filling.items()]
    return (bundle for bundle in full if len(bundle.starts) > 1)


def allocate_together(
    bundle: Bundle, layouts: list[tuple[DType, Shape, Shape]], operation: str, pins: bool
) -> list["_native.Tensor"]:
    """Dense tensors in one allocation, where the bundle can land as it is."""
    to, origin, unit, *_ = bundle.kinship
    flat = allocate((bundle.length,), None, unit, origin if pins else to, operation, pins)
    parts = [
        _native.make_tensor(flat._storage, *layout, start * unit.itemsize, False)
        for layout, start in zip(layouts, bundle.starts.values(), strict=True)
    ]
    ends = [part._offset + part.nbytes for part in parts]
    flat._storage.padding = dict(zip(ends, [part._offset for part in parts[1:]], strict=False))
    return parts


def send(
    bundle: Bundle, pairs: list[tuple[TensorBase, TensorBase]], job: Job, streams: Streams
) -> Callable[[], list[Event]]:
    """Queues the one transfer, and returns what finishes the copy, which may have to wait."""
    to, origin, target, source, _ = bundle.kinship
    plain = Job(job.operation, non_blocking=True, borrow=job.borrow)
    starts = list(bundle.starts.values())
    strides = [
        result_strides(dst.shape, dst.strides, 1, "K", job.operation) for dst, _ in pairs
    ]  # in elements
    dsts, srcs = map(list, zip(*pairs, strict=True))

    packed, packing = _flat_side(bundle, srcs, starts, strides, source, origin, job, writes=False)
    # Whatever is ready goes first, at once: the flat array then has nothing queued to wait for.
    ready: list[tuple[TensorBase, TensorBase]] = []
    late: list[tuple[TensorBase, TensorBase]] = []
    for theirs, part in packing:
        (ready if origin is CPU and theirs._storage.is_written else late).append((part, theirs))
    direct.copy_all(ready, Job(job.operation))
    for part, theirs in late:
        copy(part, theirs, plain, streams(origin, origin))

    landed, unpacking = _flat_side(bundle, dsts, starts, strides, target, to, job, writes=True)
    factors = job.factors and job.factors.flattened()
    crossing = job._replace(casting="unsafe", factors=factors)
    if unpacking:
        crossing = crossing._replace(non_blocking=True)
    event = copy(landed, packed, crossing, streams(to, origin))

    def finish() -> list[Event]:
        events, at_once, stream = [event], [], streams(to, to)
        for theirs, part in unpacking:
            is_exposed = to is CPU and not job.borrow and theirs._storage.is_reachable
            if is_exposed and job.non_blocking:
                warn_of_blocking(job.operation)
            is_at_once = is_exposed or (to is CPU and not job.non_blocking)
            if not is_at_once:
                events.append(copy(theirs, part, plain, stream))
            elif stream is None and not theirs._storage.has_failed:
                at_once.append((theirs, part))
            else:
                copy(theirs, part, Job(job.operation), stream)
        direct.copy_all(at_once, Job(job.operation))
        return events

    return finish


def _flat_side(
    bundle: Bundle,
    tensors: list[TensorBase],
    starts: list[int],
    steps: list[Shape],
    unit: DType,
    device: Device,
    job: Job,
    *,
    writes: bool,
) -> tuple[TensorBase, list[tuple[TensorBase, TensorBase]]]:
    """The flat array on one side, and the pieces of `tensors` with their places in it.

    There are no pieces if the tensors already are that array.
    """
    runs: list[list[int]] = []  # neighbours that lie as they would in the flat array
    was_dense = False
    for i, tensor in enumerate(tensors):
        is_dense = _lies_as(tensor.shape, tensor.strides, tensor.dtype.itemsize, steps[i])
        distance = (starts[i] - starts[i - 1]) * unit.itemsize
        if was_dense and is_dense and _follows(tensor, tensors[i - 1], distance, writes):
            runs[-1].append(i)
        else:
            runs.append([i])
        was_dense = is_dense
    if len(runs) == 1:
        return _flat(tensors[0], unit, 0, bundle.length), []

    flat = allocate((bundle.length,), None, unit, device, job.operation, False)
    pieces: list[tuple[TensorBase, TensorBase]] = []
    for first, last in ((run[0], run[-1]) for run in runs):
        tensor = tensors[first]
        if first == last:
            strides = tuple(step * tensor.dtype.itemsize for step in steps[first])
            place = tensor.dtype, tensor.shape, strides, starts[first] * unit.itemsize
            pieces.append((tensor, _native.make_tensor(flat._storage, *place, False)))
        else:
            length = starts[last] - starts[first] + tensors[last].nbytes // unit.itemsize
            pieces.append(
                (_flat(tensor, unit, 0, length), _flat(flat, unit, starts[first], length))
            )
    return flat, pieces


@functools.lru_cache(1024)
def _lies_as(shape: Shape, strides: Shape, itemsize: int, steps: Shape) -> bool:
    axes = zip(shape, strides, steps, strict=True)
    return all(length == 1 or stride == step * itemsize for length, stride, step in axes)


def _follows(tensor: TensorBase, previous: TensorBase, distance: int, writes: bool) -> bool:
    storage, end = tensor._storage, previous._offset + previous.nbytes
    if storage is not previous._storage or tensor._offset - previous._offset != distance:
        return False
    # Any other gap may hold another array's elements.
    return not writes or tensor._offset in (end, storage.padding.get(end))


def _flat(tensor: TensorBase, unit: DType, start: int, length: int) -> TensorBase:
    offset = tensor._offset + start * unit.itemsize
    return _native.make_tensor(tensor._storage, unit, (length,), None, offset, tensor.readonly)
