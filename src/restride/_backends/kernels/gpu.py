"""Chooses among the kernels for GPUs. The choice holds for every offset with the same remainder."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from restride._backends.kernels.cell import (
    SHIFTED,
    STRIDED,
    WHOLE,
    WIDEST_ACCESS,
    Cell,
    shared_pixels,
)
from restride._backends.kernels.program import TURNS, Program
from restride._backends.kernels.walk import NO_AXIS, Axis, Region, Walk

_MOST_CHANNELS = 8
_MOST_CELL_BYTES = 128  # on either side, since a cell lies in registers
_USUAL_CELL_BYTES = 64  # a larger cell takes narrower accesses, down to one word
_MOST_STAGED_BYTES = 16384  # so that all of a group's shared memory fits OpenCL's least, 32 KiB
_SECTOR = 32  # bytes: the least that a GPU reads or writes


class Choice(NamedTuple):
    program: Program
    kernel: str
    walk: Walk
    blocks_per_group: int


def choose(program: Program, region: Region, is_small: bool) -> Iterator[Choice]:
    """A small copy takes less time than its launch, so it shares one kernel with all others."""
    for pixels, channel in () if is_small else _as_pixels(program, region):
        y = pixels.crossing_axis()
        is_near = _pitch(program, pixels.axes[0]) > 0 and channel.extent > 1
        if y is not None and not is_near:
            # Many small matrices fill only the tiles of smaller groups.
            fewer = program._replace(group_size=max(program.group_size // 4, 1))
            if tiles := _tiles(program, pixels, channel, y) or _tiles(fewer, pixels, channel, y):
                yield tiles
                return
        bulk = _aligned_bulk(program, pixels, channel)
        if packs := _packs(program, pixels.cut(0, 0, bulk), channel):
            yield packs
            if bulk < pixels.axes[0].extent:
                rest = pixels.cut(0, bulk, pixels.axes[0].extent)
                yield _elements(program, rest._replace(axes=(*rest.axes, channel)))
            return
    yield _elements(program, region)


def _as_pixels(program: Program, region: Region) -> Iterator[tuple[Region, Axis]]:
    """Each way to take one short axis as the channels of pixels. The best comes first."""
    x, *others = region.axes
    dst_size, src_size = program.dst.size, program.src.size
    most = min(_MOST_CHANNELS, _MOST_CELL_BYTES // (_fewest_lanes(program) * program.widest))
    is_dense = x.dst_stride == dst_size
    is_interleaved = is_dense and others and others[0].dst_stride == x.extent * dst_size
    is_whole_sectors = x.src_stride == src_size and x.extent * src_size % _SECTOR == 0
    if is_interleaved and x.extent <= most and not is_whole_sectors:
        yield region._replace(axes=tuple(others)), x
    for index, axis in enumerate(others):
        if abs(axis.src_stride) == src_size and 1 < axis.extent <= min(_pitch(program, x), most):
            yield region._replace(axes=(x, *others[:index], *others[index + 1 :])), axis
    yield region, NO_AXIS


def _pitch(program: Program, axis: Axis) -> int:
    """Its step in the source, in elements, if it is short enough to load the gaps too. Or 0."""
    pitch, rest = divmod(abs(axis.src_stride), program.src.size)
    return 0 if rest or pitch > _MOST_CHANNELS else pitch


def _fewest_lanes(program: Program) -> int:
    """Which make a word on both sides."""
    return max(4 // min(program.dst.size, program.src.size), 1)


def _lanes(program: Program) -> int:
    return max(WIDEST_ACCESS // program.widest, _fewest_lanes(program))


def _grain(offset: int, *axes: Axis, is_dst: bool) -> int:
    strides = (axis.dst_stride if is_dst else axis.src_stride for axis in axes if axis.extent > 1)
    return math.gcd(offset, *strides)


def _with_source(
    cell: Cell, program: Program, pixels: Region, channel: Axis, along: int
) -> tuple[Cell, int]:
    """The cell with its way to load lanes `along` an axis, and how far before a block it starts."""
    axis, size = pixels.axes[along], program.src.size
    pitch = _pitch(program, axis)
    is_planar = abs(channel.src_stride) != size or not 1 < channel.extent <= pitch
    loaded = cell._replace(
        pitch=pitch,
        is_mirrored=axis.src_stride < 0,
        is_src_planar=is_planar,
        are_channels_reversed=not is_planar and channel.src_stride < 0,
    )
    if not pitch or loaded.src_bytes(size) > _MOST_CELL_BYTES:
        return cell._replace(src_access=STRIDED), 0
    lead = min((cell.lanes - 1) * axis.src_stride, 0)
    lead -= (channel.extent - 1) * size if loaded.are_channels_reversed else 0
    others = [each for index, each in enumerate(pixels.axes) if index != along]
    grain = _grain(pixels.src_offset + lead, *others, *[channel] * is_planar, is_dst=False)
    is_dense = pitch == (1 if is_planar else channel.extent)
    is_whole = is_dense and axis.extent % cell.lanes == 0 and grain % loaded.src_chunk(size) == 0
    return loaded._replace(src_access=WHOLE if is_whole else SHIFTED), lead


def _is_dst_aligned(cell: Cell, program: Program, pixels: Region, channel: Axis) -> bool:
    grain = _grain(
        pixels.dst_offset, *pixels.axes[1:], *[channel] * cell.is_dst_planar, is_dst=True
    )
    return grain % cell.dst_chunk(program.dst.size) == 0


def _group_size(cell: Cell, program: Program) -> int:
    most = _MOST_STAGED_BYTES // cell.dst_bytes(program.dst.size)
    return min(program.group_size, 1 << (most.bit_length() - 1))


def _has_factors(axis: Axis) -> bool:
    return bool(axis.scale_stride or axis.shift_stride)


def _elements(program: Program, region: Region) -> Choice:
    walk = Walk(region, y=1 if len(region.axes) > 1 else None)
    return Choice(program, "copy_elements", walk, program.group_size * TURNS)


def _pack_cell(program: Program, x: Axis, channel: Axis) -> Cell:
    lanes = _lanes(program)
    most = _USUAL_CELL_BYTES // (channel.extent * program.widest)
    # Short rows that end in part of a cell would leave many threads idle.
    while lanes > _fewest_lanes(program) and (
        lanes > most or (x.extent % lanes and x.extent < 4 * lanes)
    ):
        lanes //= 2
    return Cell(
        lanes,
        channels=channel.extent,
        is_dst_planar=channel.extent > 1 and channel.dst_stride != program.dst.size,
        do_factors_vary_in_x=_has_factors(x),
    )


def _aligned_bulk(program: Program, pixels: Region, channel: Axis) -> int:
    """How much of each row packs should take. A long row's last few are not worth shifting for."""
    extent, cell = pixels.axes[0].extent, _pack_cell(program, pixels.axes[0], channel)
    is_cut = extent >= 64 * cell.lanes and _is_dst_aligned(cell, program, pixels, channel)
    return extent - extent % cell.lanes if is_cut else extent


def _packs(program: Program, pixels: Region, channel: Axis) -> Choice | None:
    x, size = pixels.axes[0], program.dst.size
    cell, lead = _with_source(_pack_cell(program, x, channel), program, pixels, channel, 0)
    if x.dst_stride != cell.pixel_size(size) or program.group_size == 1:
        return None
    spare = 0
    if x.extent % cell.lanes or not _is_dst_aligned(cell, program, pixels, channel):
        if x.extent < 2 * cell.lanes:  # most threads would store single elements
            return None
        cell = cell._replace(dst_access=SHIFTED)
        spare = -(-(cell.dst_chunk(size) - 1) // cell.pixel_size(size))  # to end a shifted row
    y = 1 if len(pixels.axes) > 1 else None
    walk = Walk(pixels, cell.lanes, 1, y, channel, lead, spare)
    program = program._replace(cell=cell, group_size=_group_size(cell, program))
    slots = program.group_size * cell.turns(size, program.src.size)
    return Choice(program, "copy_packs", walk, slots - cell.overlap(size))


def _tile_cell(program: Program, x: Axis, y: Axis, channel: Axis) -> Cell:
    lanes, rows = _lanes(program), min(WIDEST_ACCESS // program.dst.size, 4)
    while rows * lanes * channel.extent * program.widest > _USUAL_CELL_BYTES:
        if lanes * program.src.size > 4 and lanes > 1:
            lanes //= 2
        elif rows * program.dst.size > 4 and rows > 1:
            rows //= 2
        else:
            break
    return Cell(
        lanes,
        rows,
        channel.extent,
        do_factors_vary_in_x=_has_factors(x),
        do_factors_vary_in_y=_has_factors(y),
    )


def _tiles(program: Program, pixels: Region, channel: Axis, along: int) -> Choice | None:
    """Of the shapes of tile, the one that wastes least in idle threads and in partial sectors."""
    x, y, size = pixels.axes[0], pixels.axes[along], program.dst.size
    cell, lead = _with_source(_tile_cell(program, x, y, channel), program, pixels, channel, along)
    pixel, threads = cell.pixel_size(size), _group_size(cell, program)
    if x.dst_stride != pixel and channel.extent > 1:
        return None
    grain = math.gcd(x.extent * pixel, _grain(pixels.dst_offset, *pixels.axes[1:], is_dst=True))
    best, best_score = None, 0.0
    for x_cells in (1 << power for power in range(threads.bit_length())):
        side, height = x_cells * cell.rows, threads // x_cells * cell.lanes
        chunk = math.gcd(side * pixel, WIDEST_ACCESS)
        access = STRIDED if x.dst_stride != pixel else SHIFTED if grain % chunk else WHOLE
        width = side - shared_pixels(chunk, pixel) * (access == SHIFTED)
        if width < 1:
            continue
        tiles = math.ceil(x.extent / width) * math.ceil(y.extent / height)
        busy = x.extent * y.extent / (tiles * side * height)
        written = min(width, x.extent) * pixel
        read = min(height, y.extent) * channel.extent * program.src.size
        score = busy / (1 + 2 * _SECTOR / written + 2 * _SECTOR / read)
        if busy >= 1 / 4 and score > best_score:
            best, best_score = (x_cells, access, width, height), score
    if best is None:
        return None
    x_cells, access, width, height = best
    cell = cell._replace(x_cells=x_cells, dst_access=access)
    walk = Walk(pixels, width, height, along, channel, lead)
    return Choice(program._replace(cell=cell, group_size=threads), "copy_tiles", walk, 1)
