"""Chooses the kernels for a copy, and their blocks."""

import functools
import math
from collections.abc import Hashable
from itertools import chain, starmap
from typing import NamedTuple

from restride._backends.contract import BY_VALUE, Placement
from restride._backends.kernels import gpu
from restride._backends.kernels.program import (
    GROUP_SIZE,
    Program,
    choose_program,
    choose_scaling_program,
)
from restride._backends.kernels.walk import Axis, Region, Walk, simplify, split
from restride._core.cast import CastOptions

FEW_ELEMENTS = 1 << 16  # a GPU copies fewer in about the time of a launch, with any kernel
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
    few: int = FEW_ELEMENTS,
) -> tuple[Launch, ...]:
    """The launches that copy `src` to `dst`, in any order. The two must not overlap.

    `factors` are scale and shift, in the working dtype, aligned, and both in one table or BY_VALUE.
    `most_threads` is the largest group that the device can run. Tests lower `few`, so that small
    arrays take the kernels of large ones.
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
    regions = split(simplify(axes, *(each.offset for each in operands)), has_table)
    if is_cpu:
        return tuple(_plan_for_cpu(program, region) for region in regions)
    choices = (gpu.choose(program, region, region.size < few) for region in regions)
    return tuple(starmap(_launch, chain.from_iterable(choices)))


def _launch(program: Program, kernel: str, walk: Walk, blocks_per_group: int) -> Launch:
    groups = -(-walk.blocks // blocks_per_group)
    packed = walk.pack(blocks_per_group, program.has_table, program.src.size)
    return Launch(program, kernel, packed, groups, program.group_size)


def _plan_for_cpu(program: Program, region: Region) -> Launch:
    x = region.axes[0]
    y = region.crossing_axis()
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
    return _launch(program, kernel, Walk(region, width, height, y), blocks_per_group)
