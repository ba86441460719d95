"""Cuts a copy between two stores into blocks that suit both. No I/O."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from restride._core.layout import Shape

Block = tuple[slice, ...]
Fits = Callable[[Sequence[int]], bool]

# Longer runs gain nothing, and larger blocks only cost memory and delay the first write.
_AMPLE_RUN_BYTES = 2**23
# A library works on several chunks of a block at once, and idles while the last one finishes.
_AMPLE_CHUNKED_BYTES = 2**26


@dataclass(frozen=True)
class Side:
    """How one store lays out the array."""

    order: Shape  # the axes, slowest first
    itemsize: int
    chunks: Shape | None = None  # the shape of what can only be read or written whole

    def ampleness(self, shape: Sequence[int], extents: Sequence[int]) -> tuple[float, int | None]:
        """The share that a block has of the size worth having, and the axis to grow, if any."""
        nbytes, axis = self.run(shape, extents)
        if self.chunks is None:
            return nbytes / _AMPLE_RUN_BYTES, axis
        return math.prod(extents) * self.itemsize / _AMPLE_CHUNKED_BYTES, axis

    def run(self, shape: Sequence[int], extents: Sequence[int]) -> tuple[int, int | None]:
        """The bytes in each of a block's runs, and the axis that ends them, if any does."""
        nbytes = self.itemsize
        for axis in reversed(self.order):
            nbytes *= extents[axis]
            if extents[axis] < shape[axis]:
                return nbytes, axis
        return nbytes, None

    def smallest_block(self, shape: Sequence[int]) -> Shape:
        return tuple(map(min, shape, self.chunks or (1,) * len(shape)))

    def chunk_visits(self, shape: Sequence[int], extents: Sequence[int]) -> int:
        """How many chunks the blocks meet in all. Each cut inside a chunk adds a visit."""
        return math.prod(
            _ceil_div(n, chunk) + _ceil_div(n, extent) - _ceil_div(n, math.lcm(chunk, extent))
            for n, chunk, extent in zip(shape, self.smallest_block(shape), extents, strict=True)
        )


def choose_extents(shape: Sequence[int], src: Side, dst: Side, fits: Fits) -> Shape:
    """The shape of the blocks of a non-empty array: whole chunks of `dst`, and at least one.

    As far as `fits` allows, they hold whole chunks of `src` too, and then make long runs in both.
    """
    cell = _cell(shape, src, dst, fits)
    extents = list(cell)
    while True:
        # Small steps on the side with the shorter runs keep the two about equal.
        sides = (side.ampleness(shape, extents) for side in (dst, src))
        share, axis = min(sides, key=lambda side: side[0])
        if axis is None or share >= 1:
            break
        step = cell[axis]
        for more in (extents[axis] // step // 8 + 1, extents[axis] // step // 64 + 1):
            grown = _with(extents, axis, min(extents[axis] + more * step, shape[axis]))
            if fits(grown):
                extents = grown
                break
        else:
            break
    # Equal parts, so that no sliver with short runs is left at an edge.
    return tuple(
        min(_round_up(_ceil_div(n, _ceil_div(n, extent)), step), n)
        for n, extent, step in zip(shape, extents, cell, strict=True)
    )


def _cell(shape: Sequence[int], src: Side, dst: Side, fits: Fits) -> Sequence[int]:
    """The block of whole `dst` chunks that fits and cuts the fewest chunks of `src`."""
    grain, theirs = dst.smallest_block(shape), src.smallest_block(shape)
    common = [min(math.lcm(a, b), n) for a, b, n in zip(grain, theirs, shape, strict=True)]
    if fits(common):
        return common

    def candidates(extents: Sequence[int]) -> Iterator[list[int]]:
        for axis, (n, extent) in enumerate(zip(shape, extents, strict=True)):
            if extent < common[axis]:
                one_cut_fewer = _ceil_div(n, _ceil_div(n, extent) - 1)
                for wanted in (max(one_cut_fewer, extent * 9 // 8), theirs[axis], common[axis]):
                    if wanted > extent:
                        yield _with(extents, axis, min(_round_up(wanted, grain[axis]), n))

    def gain_for_size(grown: Sequence[int]) -> float:
        gain = src.chunk_visits(shape, best) / src.chunk_visits(shape, grown)
        return math.log(gain) / math.log(math.prod(grown) / math.prod(best))

    best: Sequence[int] = grain
    while True:
        grown = max(filter(fits, candidates(best)), key=gain_for_size, default=None)
        if grown is None or gain_for_size(grown) <= 0:
            return best
        best = grown


def piece_extents(shape: Sequence[int], grain: Sequence[int], elements: int) -> Shape:
    """The shape of blocks of about so many elements: multiples of `grain`, in the longest runs."""
    extents = list(map(min, grain, shape))
    for axis in reversed(range(len(shape))):
        extents[axis] = min(extents[axis] * max(elements // math.prod(extents), 1), shape[axis])
        if extents[axis] < shape[axis]:
            break
    return tuple(extents)


def iter_blocks(shape: Sequence[int], extents: Sequence[int]) -> Iterator[Block]:
    """Blocks that cover `shape` once, in C order."""
    cuts = (
        [slice(start, min(start + extent, n)) for start in range(0, n, extent)]
        for n, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*cuts)


def chunks_meeting(block: Block, chunks: Sequence[int]) -> Iterator[Block]:
    """The cells of a grid that a block meets, whole and in C order."""
    cells = (
        [slice(start, start + n) for start in range(part.start // n * n, part.stop, n)]
        for part, n in zip(block, chunks, strict=True)
    )
    return itertools.product(*cells)


def overlap(a: Block, b: Block) -> Block:
    pairs = zip(a, b, strict=True)
    return tuple([slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs])


def within(part: Block, block: Block) -> Block:
    """Where a part lies in an array that holds the block."""
    pairs = zip(part, block, strict=True)
    return tuple([slice(x.start - y.start, x.stop - y.start) for x, y in pairs])


def whole(shape: Sequence[int]) -> Block:
    return tuple(slice(0, n) for n in shape)


def extents_of(block: Block) -> Shape:
    return tuple([part.stop - part.start for part in block])


def _with(extents: Sequence[int], axis: int, extent: int) -> list[int]:
    return [*extents[:axis], extent, *extents[axis + 1 :]]


def _round_up(a: int, multiple: int) -> int:
    return _ceil_div(a, multiple) * multiple


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
