"""Small arrays cross the bus together, as the parts of one flat array: a bundle."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from restride._copy.allocation import allocate, allocate_result
from restride._copy.description import Call, NewCopy
from restride._core._native import TensorBase
from restride._core.cast import Cast
from restride._core.dtypes import DType, is_engine_dtype, is_plain
from restride._core.layout import Shape, dense_strides
from restride._core.views import is_dense, relaid
from restride._runtime.device import Device

SMALL_BYTES = 64 << 10  # beyond, a transfer of its own costs little more than the bytes do
_MOST_BYTES = 4 << 20  # in a bundle, all of which any one of its arrays may keep alive
_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


class Crossing(NamedTuple):
    """What the arrays of a bundle have in common."""

    to: Device
    origin: Device
    target: DType  # both are bytes if nothing is cast, so that dtypes can mix
    source: DType
    cast: Hashable = None  # its options, and where its one scale and one shift are


class Bundle(NamedTuple):
    crossing: Crossing
    starts: dict[int, int]  # by each array's index, its place in the flat array's elements
    length: int


def crossing_of(
    to: Device, origin: Device, target: DType, src: TensorBase, cast: Cast
) -> Crossing | None:
    """None if the copy of `src` to an array of its shape must travel alone."""
    source, nbytes = src.dtype, src.nbytes
    if to is origin or not nbytes:
        return None
    if min(nbytes, nbytes // source.itemsize * target.itemsize) >= SMALL_BYTES:
        return None
    if target == source and not cast.factors and not cast.options.saturate:
        return _as_bytes(to, origin, target)
    if cast.is_uniform and is_engine_dtype(target) and is_engine_dtype(source):
        places = [(factor._storage, factor._offset) for factor in cast.factors]
        return Crossing(to, origin, target, source, (cast.options, *places))
    return None


@functools.lru_cache(256)
def _as_bytes(to: Device, origin: Device, dtype: DType) -> Crossing | None:
    return Crossing(to, origin, _BYTE, _BYTE) if is_plain(dtype) else None


def plan_bundles(candidates: Iterable[tuple[Crossing | None, int]]) -> list[Bundle]:
    """Groups of two or more, from each array's crossing and its bytes at the source."""
    filling: dict[Crossing, tuple[dict[int, int], int]] = {}  # a bundle's starts and length
    full = []
    for index, (crossing, nbytes) in enumerate(candidates):
        if crossing is None:
            continue
        step, count = _ALIGNMENT // crossing.target.itemsize, nbytes // crossing.source.itemsize
        starts, length = filling.get(crossing) or ({}, 0)
        start = -(-length // step) * step
        if starts and (start + count) * crossing.target.itemsize > _MOST_BYTES:
            full.append(Bundle(crossing, starts, length))
            starts, start = {}, 0
        starts[index] = start
        filling[crossing] = starts, start + count
    full += [Bundle(crossing, *rest) for crossing, rest in filling.items()]
    return [bundle for bundle in full if len(bundle.starts) > 1]


def allocate_together(
    bundle: Bundle, wanted: Sequence[NewCopy], call: Call
) -> Iterator[tuple[int, TensorBase]]:
    """Its results with their indices, in one allocation where the bundle can land as it is."""
    to, origin, unit, *_ = bundle.crossing
    flat, end = allocate_result((bundle.length,), unit, (), to, origin, call), 0
    flat._storage.padding = padding = {}
    for index, start in bundle.starts.items():
        src, dtype, order, _ = wanted[index]
        result = _place_in(flat, start, src.shape, dtype, order)
        padding[end], end = result._offset, result._offset + result.nbytes
        yield index, result


def flat_side(
    bundle: Bundle, tensors: Sequence[TensorBase], orders: Sequence[Shape], writes: bool, call: Call
) -> tuple[TensorBase, list[tuple[TensorBase, TensorBase]]]:
    """The flat array on one side, and the pieces of `tensors` with their places in it.

    There are no pieces if the tensors already are that array.
    """
    to, origin, target, source, _ = bundle.crossing
    device, unit = (to, target) if writes else (origin, source)
    starts = list(bundle.starts.values())
    runs: list[list[int]] = []  # the first and the last of neighbours that lie as they would in it
    was_dense = False
    for i, tensor in enumerate(tensors):
        dense = _is_dense(tensor.shape, tensor.strides, tensor.dtype.itemsize, orders[i])
        distance = (starts[i] - starts[i - 1]) * unit.itemsize
        if was_dense and dense and _follows(tensor, tensors[i - 1], distance, writes):
            runs[-1][1] = i
        else:
            runs.append([i, i])
        was_dense = dense
    if len(runs) == 1:
        return relaid(tensors[0], (bundle.length,), None, 0, unit), []

    flat, pieces = allocate((bundle.length,), unit, (), device, call.operation), []
    for first, last in runs:
        piece, order = tensors[first], orders[first]
        if last != first:
            length = starts[last] - starts[first] + tensors[last].nbytes // unit.itemsize
            piece, order = relaid(piece, (length,), None, 0, unit), (0,)
        pieces.append((piece, _place_in(flat, starts[first], piece.shape, piece.dtype, order)))
    return flat, pieces


_is_dense = functools.lru_cache(1024)(is_dense)


def _place_in(flat: TensorBase, start: int, shape: Shape, dtype: DType, order: Shape) -> TensorBase:
    strides = dense_strides(shape, dtype.itemsize, order)
    return relaid(flat, shape, strides, start * flat.dtype.itemsize, dtype)


def _follows(tensor: TensorBase, previous: TensorBase, distance: int, writes: bool) -> bool:
    storage, end = tensor._storage, previous._offset + previous.nbytes
    if storage is not previous._storage or tensor._offset - previous._offset != distance:
        return False
    # Any other gap may hold another array's elements.
    return not writes or tensor._offset in (end, storage.padding.get(end))
