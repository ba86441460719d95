"""Which arrays of a tree look at the same memory."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from restride._core._native import TensorBase
from restride._core.layout import Shape, order_of
from restride._core.views import is_dense, relaid

# A space, a start and an end. The space is 0 for addresses; memory without any has its own.
Span: TypeAlias = tuple[int, int, int]


class Tie(NamedTuple):
    """An array as a view of a dense one, in elements."""

    base: int  # its index
    offset: int
    steps: Shape


def span_of(tensor: TensorBase) -> Span:
    space, start = _first_element(tensor)
    back, forth = _reach(tensor.shape, tensor.strides)
    return space, start + back, start + forth + tensor.dtype.itemsize


@functools.lru_cache(1024)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How far the elements lie before and after the first."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


def _first_element(tensor: TensorBase) -> tuple[int, int]:
    storage = tensor._storage
    return 0 if storage.address else id(storage), storage.address + tensor._offset


def identity_of(tensor: TensorBase) -> Hashable:
    """Equal for two tensors that are the same elements in the same order."""
    if not tensor.nbytes:
        return id(tensor)
    return _first_element(tensor), tensor.shape, tensor.strides, tensor.dtype


def overlapping(spans: Sequence[Span]) -> Iterator[list[int]]:
    """The indices of each group of two or more spans that overlap, directly or through others."""
    group: list[int] = []
    reach = (0, 0)
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        space, start, end = spans[index]
        if (space, start) >= reach:
            if len(group) > 1:
                yield group
            group, reach = [index], (space, end)
        else:
            group.append(index)
            reach = max(reach, (space, end))
    if len(group) > 1:
        yield group


def find_ties(tensors: Sequence[TensorBase], groups: Sequence[Hashable]) -> dict[int, Tie]:
    """The tensors that lie within a dense one of their dtype and their group, by index."""
    indices = [index for index, tensor in enumerate(tensors) if tensor.nbytes]
    spans = [span_of(tensors[index]) for index in indices]
    ties = {}
    for group in overlapping(spans):
        # Each comes after all that could hold it.
        ranked = sorted(
            (spans[i][1], -spans[i][2], not _is_packed(tensors[indices[i]]), indices[i])
            for i in group
        )
        bases: dict[Hashable, tuple[int, int, int]] = {}  # by dtype, the one that reaches furthest
        for start, minus_end, is_loose, index in ranked:
            tensor, size = tensors[index], tensors[index].dtype.itemsize
            kind = tensor.dtype, start % size, groups[index]
            base, base_start, base_end = bases.get(kind, (0, 0, start))
            if -minus_end > base_end:
                if not is_loose:
                    bases[kind] = index, start, -minus_end
            elif all(
                length == 1 or (stride and stride % size == 0)
                for length, stride in zip(tensor.shape, tensor.strides, strict=True)
            ):
                offset = (_first_element(tensor)[1] - base_start) // size
                ties[index] = Tie(base, offset, tuple(step // size for step in tensor.strides))
    return ties


def tied_view(base: TensorBase, shape: Shape, tie: Tie) -> TensorBase:
    """`base` is a copy of the tie's base, in the same memory order."""
    size = base.dtype.itemsize
    return relaid(base, shape, tuple(step * size for step in tie.steps), tie.offset * size)


def _is_packed(tensor: TensorBase) -> bool:
    shape, strides = tensor.shape, tensor.strides
    return is_dense(shape, strides, tensor.dtype.itemsize, order_of(shape, strides))
