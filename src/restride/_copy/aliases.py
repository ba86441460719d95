"""Which arrays of a tree look at the same memory."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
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

    def view_of(self, base: TensorBase, shape: Shape) -> TensorBase:
        """`base` is a copy of the tie's base, in the same memory order."""
        size = base.dtype.itemsize
        return relaid(base, shape, tuple(step * size for step in self.steps), self.offset * size)


def span_of(tensor: TensorBase) -> Span:
    storage, (back, forth) = tensor._storage, reach_of(tensor)
    space, start = 0 if storage.address else id(storage), storage.address + tensor._offset
    return space, start + back, start + forth


def reach_of(tensor: TensorBase) -> tuple[int, int]:
    """Where its bytes start and end, counted from its first element."""
    back, forth = _reach(tensor.shape, tensor.strides)
    return back, forth + tensor.dtype.itemsize


@functools.lru_cache(1024)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How far the elements lie before and after the first."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


def identity_of(tensor: TensorBase) -> Hashable:
    """Equal for two tensors that are the same elements in the same order."""
    if not tensor.nbytes:
        return id(tensor)
    return *span_of(tensor)[:2], tensor.dtype, *tensor.shape, *tensor.strides


def overlapping(tensors: Iterable[TensorBase]) -> Iterator[list[int]]:
    """The indices of each group of two or more whose spans overlap, directly or through others."""
    group: list[int] = []
    reach = (0, 0)
    spans = sorted((*span_of(x), index) for index, x in enumerate(tensors) if x.nbytes)
    for space, start, end, index in spans:
        if (space, start) >= reach:
            if len(group) > 1:
                yield group
            group = []
        group.append(index)
        reach = max(reach, (space, end))
    if len(group) > 1:
        yield group


def find_ties(tensors: Sequence[TensorBase], groups: Sequence[Hashable]) -> dict[int, Tie]:
    """The tensors that lie within a dense one of their dtype and their group, by index."""
    ties = {}
    for indices in overlapping(tensors):
        bases: dict[Hashable, tuple[int, int, int]] = {}  # by dtype, the one that reaches furthest
        for start, minus_end, is_loose, index in sorted(_rank(tensors[i], i) for i in indices):
            tensor, size = tensors[index], tensors[index].dtype.itemsize
            kind = tensor.dtype, start % size, groups[index]
            base, base_start, base_end = bases.get(kind, (0, 0, start))
            axes = zip(tensor.shape, tensor.strides, strict=True)
            if -minus_end > base_end:
                if not is_loose:
                    bases[kind] = index, start, -minus_end
            elif all(length == 1 or (stride and stride % size == 0) for length, stride in axes):
                offset = (tensor._storage.address + tensor._offset - base_start) // size
                ties[index] = Tie(base, offset, tuple(step // size for step in tensor.strides))
    return ties


def _rank(tensor: TensorBase, index: int) -> tuple[int, int, bool, int]:
    """Each sorts after all that could hold it."""
    (_, start, end), layout = span_of(tensor), (tensor.shape, tensor.strides)
    return start, -end, not is_dense(*layout, tensor.dtype.itemsize, order_of(*layout)), index
