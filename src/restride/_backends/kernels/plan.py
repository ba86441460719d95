"""Chooses the kernels for a copy, and their blocks."""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from restride._backends.contract import BY_VALUE, Placement
from restride._backends.kernels.program import (
    GROUP_SIZE,
    TURNS,
    Program,
    choose_program,
    choose_scaling_program,
)
from restride._backends.kernels.walk import Axis, Region, Walk, simplify, split
from restride._core.cast import CastOptions

_CPU_GROUP_ELEMENTS = 16384  # enough to hide the cost of starting a group
_CPU_WIDEST_GATHER = 512  # short rows let one block's stores overlap the next one's loads


class Launch(NamedTuple):
    """One kernel call. It takes the buffers, the walk and `pack_offsets`.

    In OpenCL the walk is in a buffer too, and in CUDA it is passed by value.
    """

    program: Hashable
    kernel: str
    walk: bytes
    groups: int
    group_size: int


@functools.lru_cache(maxsize=1024)
def plan_copy(
    shape: tuple[int, ...],
    dst: Placement,
    src: Placement,
    options: CastOptions,
    *,
    is_cpu: bool = False,
    most_threads: int = GROUP_SIZE,
    factors: tuple[Placement, ...] = (),
) -> tuple[Launch, ...]:
    """The launches that copy `src` to `dst`, in any order. The two must not overlap.

    `factors` are scale and shift, in the working dtype, aligned, and both in one table or BY_VALUE.
    `most_threads` is the largest group that the device can run.
    """
    if 0 in shape or dst.dtype.itemsize == 0:
        return ()
    has_table = bool(factors) and factors[0].offset != BY_VALUE
    operands = (dst, src, *factors) if has_table else (dst, src)
    axes = [Axis(*axis) for axis in zip(shape, *(each.strides for each in operands), strict=True)]
    axes = [axis for axis in axes if axis.extent > 1]
    dst_grain = math.gcd(dst.offset, *(axis.dst_stride for axis in axes))
    src_grain = math.gcd(src.offset, *(axis.src_stride for axis in axes))
    if factors:
        work, grains = factors[0].dtype, (dst_grain, src_grain)
        program = choose_scaling_program(dst.dtype, src.dtype, work, options, grains, is_cpu)
    else:
        program = choose_program(dst.dtype, src.dtype, options, dst_grain, src_grain, is_cpu)
    group_size = 1 if is_cpu else min(1 << (most_threads.bit_length() - 1), GROUP_SIZE)
    program = program._replace(group_size=group_size, has_table=has_table)
    word = program.dst.size
    axes.append(Axis(dst.dtype.itemsize // word, word, word))
    plan = _plan_for_cpu if is_cpu else _plan_for_gpu
    regions = split(simplify(axes, *(each.offset for each in operands)), has_table)
    return tuple(launch for region in regions for launch in plan(program, region))


def _launch(program: Program, kernel: str, walk: Walk, blocks_per_group: int) -> Launch:
    groups = -(-walk.blocks // blocks_per_group)
    packed = walk.pack(blocks_per_group, program.has_table)
    return Launch(program, kernel, packed, groups, program.group_size)


def _crossing_axis(region: Region) -> int | None:
    """The axis along which the source is densest, unless that is the first."""
    steps = [abs(axis.src_stride) for axis in region.axes]
    denser = [i for i, step in enumerate(steps) if 0 < step < steps[0]]
    return min(denser, key=steps.__getitem__, default=None)


def _plan_for_gpu(program: Program, region: Region) -> Iterator[Launch]:
    y = _crossing_axis(region)
    if y is not None:
        walk = _gpu_tiles(program, region, y)
        if 4 * region.size >= walk.blocks * program.tile:  # or most threads would idle
            yield _launch(program, "copy_tiles", walk, 1)
            return
    extent = region.axes[0].extent
    packed = extent - extent % program.lanes if _can_pack(program, region) else 0
    if packed:
        walk = Walk(region.cut(0, 0, packed), program.lanes)
        yield _launch(program, "copy_packs", walk, program.group_size * TURNS)
    if packed < extent:
        walk = Walk(region.cut(0, packed, extent))
        yield _launch(program, "copy_elements", walk, program.group_size * TURNS)


def _gpu_tiles(program: Program, region: Region, y: int) -> Walk:
    """As square as the extents allow."""
    widest, highest = (1 << (region.axes[i].extent - 1).bit_length() for i in (0, y))
    side = 1 << (program.tile.bit_length() // 2)
    width = max(min(widest, max(side, program.tile // max(highest, 2))), 2)
    return Walk(region, width, program.tile // width, y)


def _can_pack(program: Program, region: Region) -> bool:
    x, *others = region.axes
    dst_grain = math.gcd(region.dst_offset, *(axis.dst_stride for axis in others))
    src_grain = math.gcd(region.src_offset, *(axis.src_stride for axis in others))
    return (
        (x.dst_stride, x.src_stride) == (program.dst.size, program.src.size)
        and dst_grain % (program.lanes * program.dst.size) == 0
        and src_grain % (program.lanes * program.src.size) == 0
    )


def _plan_for_cpu(program: Program, region: Region) -> Iterator[Launch]:
    x = region.axes[0]
    y = _crossing_axis(region)
    if y is None:
        y = 1 if len(region.axes) > 1 else None
        width = min(x.extent, program.tile)
    else:
        # Two cache lines of each source row, and whole vectors of each destination row.
        rows = min(region.axes[y].extent, 64, max(128 // program.src.size, 16))
        width = min(x.extent, _CPU_WIDEST_GATHER, program.tile // rows // 64 * 64)
    height = 1 if y is None else min(region.axes[y].extent, program.tile // width)
    gathers = x.dst_stride == program.dst.size and x.src_stride != program.src.size
    kernel = "copy_gathered" if gathers and not (x.scale_stride or x.shift_stride) else "copy_rows"
    blocks_per_group = max(_CPU_GROUP_ELEMENTS // (width * height), 1)
    yield _launch(program, kernel, Walk(region, width, height, y), blocks_per_group)
