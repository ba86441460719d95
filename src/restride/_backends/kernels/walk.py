"""The elements of a copy as axes, and as the `Walk` struct of walk.cl."""

import math
import operator
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from restride._backends.contract import BUFFER_ALIGNMENT

# Kernels number their blocks in 31 bits, so that they can divide by multiplying.
MOST_ELEMENTS = 1 << 30


def most_digits(has_table: bool) -> int:
    """As many as keep a kernel's arguments within 1024 bytes."""
    return 19 if has_table else 32


_OFFSETS = {count: struct.Struct(f"<{count}q") for count in (2, 4)}


def pack_offsets(offsets: tuple[int, ...]) -> bytes:
    """The `Offsets` struct of walk.cl: dst and src, then scale and shift if the program scales."""
    return _OFFSETS[len(offsets)].pack(*offsets)


class Axis(NamedTuple):
    extent: int
    dst_stride: int
    src_stride: int
    scale_stride: int = 0
    shift_stride: int = 0

    def steps(self, count: int) -> tuple[int, ...]:
        """How far `count` elements lead in each operand."""
        return tuple(count * stride for stride in self[1:])


NO_AXIS = Axis(1, 0, 0)


class Region(NamedTuple):
    """Axes by rising destination stride, and the offsets of the first element."""

    axes: tuple[Axis, ...]
    dst_offset: int
    src_offset: int
    scale_offset: int = 0
    shift_offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def crossing_axis(self) -> int | None:
        """The axis along which the source is densest, unless that is the first."""
        steps = [abs(axis.src_stride) for axis in self.axes]
        denser = [i for i, step in enumerate(steps) if 0 < step < steps[0]]
        return min(denser, key=steps.__getitem__, default=None)

    def cut(self, index: int, start: int, stop: int) -> "Region":
        axis = self.axes[index]
        axes = (*self.axes[:index], axis._replace(extent=stop - start), *self.axes[index + 1 :])
        return self._replace(axes=axes).moved(axis, start)

    def moved(self, axis: Axis, count: int) -> "Region":
        return Region(self.axes, *map(operator.add, self[1:], axis.steps(count)))


def simplify(axes: Iterable[Axis], *offsets: int) -> Region:
    """The same addresses in the fewest axes, and at least one."""
    region, forward = Region((), *offsets), []
    for axis in axes:
        if axis.dst_stride < 0:
            region = region.moved(axis, axis.extent - 1)
            axis = Axis(axis.extent, *axis.steps(-1))
        if axis.extent > 1:
            forward.append(axis)
    merged: list[Axis] = []
    for axis in sorted(forward, key=lambda axis: axis.dst_stride):
        if merged and axis.steps(1) == merged[-1].steps(merged[-1].extent):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return region._replace(axes=tuple(merged) or (NO_AXIS,))


def split(region: Region, has_table: bool = False) -> Iterator[Region]:
    """Parts that are small enough for one launch."""
    long = [i for i, axis in enumerate(region.axes) if axis.extent > 1]
    if region.size > MOST_ELEMENTS:
        index = max(long, key=lambda i: region.axes[i].extent)
    elif len(long) + 2 > most_digits(has_table):  # x and y are digits even at length 1
        index = min(reversed(long), key=lambda i: region.axes[i].extent)
    else:
        yield region
        return
    extent = region.axes[index].extent
    middle = 1 << ((extent - 1).bit_length() - 1)  # a power of two keeps both parts aligned
    yield from split(region.cut(index, 0, middle), has_table)
    yield from split(region.cut(index, middle, extent), has_table)


class Walk(NamedTuple):
    """A region in blocks of `width` along its first axis by `height` along axis `y`, if any."""

    region: Region
    width: int = 1
    height: int = 1
    y: int | None = None
    channel: Axis = NO_AXIS  # one more axis, which every block holds whole
    lead: int = 0  # bytes from a block's first element in the source to where its loads start
    spare: int = 0  # elements past the end of the first axis that also get blocks

    @property
    def sides(self) -> tuple[tuple[Axis, int], ...]:
        axes = self.region.axes
        return (axes[0], self.width), (NO_AXIS if self.y is None else axes[self.y], self.height)

    @property
    def digits(self) -> list[Axis]:
        steps = [
            Axis(-(-(axis.extent + spare) // block), *axis.steps(block))
            for (axis, block), spare in zip(self.sides, (self.spare, 0), strict=True)
        ]
        others = [axis for i, axis in enumerate(self.region.axes) if i not in (0, self.y)]
        return steps + [axis for axis in others if axis.extent > 1]

    @property
    def blocks(self) -> int:
        return math.prod(digit.extent for digit in self.digits)

    def span(self, src_size: int) -> tuple[int, int]:
        """The start and size of the bytes around the source that a kernel may read."""
        axes = (*self.region.axes, self.channel)
        reaches = [(axis.extent - 1) * axis.src_stride for axis in axes]
        start = self.region.src_offset + sum(min(reach, 0) for reach in reaches)
        before = start % BUFFER_ALIGNMENT
        return start - before, before + sum(map(abs, reaches)) + src_size

    def pack(self, blocks_per_group: int, has_table: bool = False, src_size: int = 1) -> bytes:
        digits, operands = self.digits, 4 if has_table else 2
        entry = struct.Struct(f"<{operands}qII")
        starts = self.region._replace(src_offset=self.region.src_offset + self.lead)[1:]
        parts = [struct.pack(f"<{operands + 2}q", *starts[:operands], *self.span(src_size))]
        for axis, block in (*self.sides, (self.channel, self.channel.extent)):
            parts.append(entry.pack(*axis[1:][:operands], axis.extent, block))
        parts.append(struct.pack("<III4x", self.blocks, blocks_per_group, len(digits)))
        for extent, *strides in digits:
            reciprocal = -(-(1 << (31 + (extent - 1).bit_length())) // extent)
            parts.append(entry.pack(*strides[:operands], extent, reciprocal))
        parts.append(bytes(entry.size * (most_digits(has_table) - len(digits))))
        return b"".join(parts)
