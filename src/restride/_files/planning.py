"""Chooses the blocks of one copy, within a limit on memory. No I/O."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from restride._core.layout import Shape
from restride._files.blocks import Side, choose_extents, piece_extents
from restride._files.stores.memory import InMemory
from restride._files.stores.store import Store

# A shorter run of a file costs as much as one of this length.
_PAGE_BYTES = 2**12
_SMALL_BYTES = 2**22
# What is being read may take this fraction of the memory. The rest is for the block that it fills.
_PARTS_IN_MEMORY = 16


class Plan(NamedTuple):
    extents: Shape  # of a block
    writes_behind: bool  # there is room to write one block while the next is read
    parts: Shape | None = None  # a block is read in parts, cut at multiples of these lengths


class Planner:
    """For `src.transpose(axes)` into `dst`. Shapes are in the axes of `dst`."""

    def __init__(self, dst: Store, src: Store, axes: Sequence[int] | None, max_memory: int) -> None:
        self._dst, self._src, self._shape = dst, src, dst.shape
        unmoved = range(len(dst.shape))
        self.read, self.written = src.side(axes or unmoved), dst.side(unmoved)
        self._is_chunked = bool(src.chunks or dst.chunks)
        in_memory = isinstance(dst, InMemory)
        self._may_overlap = (
            dst.is_thread_safe and (src.is_thread_safe or dst.is_self_contained) and not in_memory
        )
        self._part: float = math.inf  # the elements that are read at once
        if self._is_chunked and not (in_memory or src.is_sequential or isinstance(src, InMemory)):
            self._part = max(max_memory // _PARTS_IN_MEMORY // (src.dtype.itemsize or 1), 1)
        self._max_memory = max(max_memory, self.least_memory)

    @property
    def least_memory(self) -> int:
        """For one chunk of each side. Plans take that much even if the limit is lower."""
        return self._memory(self.written.smallest_block(self._shape), 1) * self._is_chunked

    def best(self, known: dict[object, Shape]) -> Plan:
        """`known` remembers shapes between calls: a model has many tensors, and few shapes."""
        shape, may_overlap = self._shape, self._may_overlap
        if not self._is_chunked:
            if self._memory(shape, 2) <= min(self._max_memory, _SMALL_BYTES):
                return Plan(shape, may_overlap)
            key = shape, self.read, self.written, may_overlap
            if key not in known:
                known[key] = self._choose(1 + may_overlap)
            return Plan(known[key], may_overlap)
        alone = self._plan(self._choose(1), False)
        if may_overlap and self._fits(self.written.smallest_block(shape), 2):
            paired = self._plan(self._choose(2), True)
            if self.traffic(paired) <= self.traffic(alone):
                return paired
        return alone

    def slabs(self, side: Side, elements: int) -> Plan:
        """Blocks of whole chunks of one side, in its longest runs, with up to so many elements."""
        smallest = side.smallest_block(self._shape)
        writes_behind = self._may_overlap and self._fits(smallest, 2)
        while True:
            extents = _in_order(side.order, self._shape, smallest, elements)
            if extents == smallest or self._fits(extents, 1 + writes_behind):
                return self._plan(extents, writes_behind)
            elements = math.prod(extents) * 7 // 8

    def traffic(self, plan: Plan) -> float:
        """The bytes that a plan reads and writes, with all that it has to take more than once."""
        reads = _passes(self._src, self.read, self._shape, plan.extents)
        if self._src.is_sequential and not self._reads_in_order(plan.extents):
            reads *= math.prod(-(-n // m) for n, m in zip(self._shape, plan.extents, strict=True))
        writes = _passes(self._dst, self.written, self._shape, plan.extents)
        return reads * self._src.nbytes + writes * self._dst.nbytes

    def _reads_in_order(self, extents: Shape) -> bool:
        """Whether each block is one run of the source, which starts where the last one ended."""
        order = [axis for axis in self.read.order if self._shape[axis] > 1]
        cut = [axis for axis in order if extents[axis] < self._shape[axis]]
        return order[: len(cut)] == cut == sorted(cut) and all(extents[a] == 1 for a in cut[:-1])

    def _choose(self, results: int) -> Shape:
        return choose_extents(
            self._shape, self.read, self.written, lambda extents: self._fits(extents, results)
        )

    def _plan(self, extents: Shape, writes_behind: bool) -> Plan:
        parts = self._parts(extents)
        if parts == extents:
            return Plan(extents, writes_behind)
        lengths = zip(parts, extents, self._shape, strict=True)
        return Plan(extents, writes_behind, tuple(m if m < e else n for m, e, n in lengths))

    def _parts(self, extents: Sequence[int]) -> Shape:
        if math.prod(extents) <= self._part:
            return tuple(extents)
        grain = self.read.smallest_block(extents)
        return _in_order(self.read.order, extents, grain, int(self._part))

    def _fits(self, extents: Sequence[int], results: int) -> bool:
        return self._memory(extents, results) <= self._max_memory

    def _memory(self, extents: Sequence[int], results: int) -> int:
        dst, src = self._dst, self._src
        count, part = math.prod(extents), math.prod(self._parts(extents))
        reading = part * src.dtype.itemsize + src.workspace(part)
        return reading + results * count * dst.dtype.itemsize + dst.workspace(count)


def _in_order(order: Shape, shape: Sequence[int], grain: Shape, elements: int) -> Shape:
    extents = piece_extents([shape[a] for a in order], [grain[a] for a in order], elements)
    return tuple(extents[order.index(axis)] for axis in range(len(order)))


def _passes(store: Store, side: Side, shape: Shape, extents: Shape) -> float:
    if side.chunks is not None:
        return side.chunk_visits(shape, extents) / side.chunk_visits(shape, shape)
    nbytes, axis = side.run(shape, extents)
    return max(_PAGE_BYTES / max(nbytes, 1), 1) if store.is_paged and axis is not None else 1
