"""Fits the kernel of decode.cl to a quantised array. It is pure, and needs no device."""

import functools
import math
import struct
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from restride._backends import kernels
from restride._backends.contract import Placement
from restride._backends.kernels.formats import format_of
from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._quantize.schemes import FLOAT32, SCHEMES, Codes, Rule, Scheme

_WIDEST_STORE, _WIDEST_LOAD = 16, 8  # bytes
_LONGEST_RUN = 8  # codes
_ROWS = 4  # of a patch, unless it is turned
_LINE = 128  # bytes that neighbouring threads should write together
_LONG_ROW = 256  # values
_MOST_IN_32_BITS = 2**31 - kernels.GROUP_SIZE


class Program(NamedTuple):
    """What a build depends on. Shapes, strides and blocks are arguments."""

    constants: tuple[tuple[str, object], ...]

    def source(self, *, has_subnormals: bool) -> str:
        own = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        codes = "".join(f"#define {each.name} {each.value}\n" for each in Codes)
        prelude = kernels.float32_prelude(has_subnormals=has_subnormals)
        return "\n".join([prelude, codes, own, _read("codes.cl"), _read("decode.cl")])


class _Axis(NamedTuple):
    extent: int
    block: int
    dst: int
    data: int  # along x, from one piece to the next
    scales: int = 0
    extra: int = 0

    def share(self, most: int) -> int:
        """How many steps a thread can take, within one block or with a block for each."""
        return math.gcd(most, self.extent, self.block if self.block > 1 else 0)


_NO_AXIS = _Axis(1, 1, 0, 0)


def plan_decoding(
    scheme: Scheme,
    shape: Shape,
    lengths: Shape,
    has_extra: bool,
    saturate: bool,
    *operands: Placement,
    is_cpu: bool = False,
    most_threads: int = kernels.GROUP_SIZE,
) -> list[kernels.Launch]:
    """For values of `shape`, in blocks of `lengths`. One kernel serves GPUs and CPUs.

    The operands are the result and the data, which is dense along its last axis. A scheme with
    scales has two more, shaped as the grid: the scales, and the zero points or the global scale
    if it `has_extra`.
    """
    dst, data, *factors = operands
    size = dst.dtype.itemsize
    group_size = min(1 << (most_threads.bit_length() - 1), kernels.GROUP_SIZE)
    x, *others = _axes(scheme, shape, lengths, operands)
    is_turned = x.dst != size
    if is_turned:
        others.sort(key=lambda axis: abs(axis.dst))
    y, *others = others or [_NO_AXIS]
    lanes = min(_WIDEST_STORE // size, _LONGEST_RUN)
    run = x.share(_LONGEST_RUN if is_turned else lanes)
    rows = y.share(_ROWS if not is_turned else lanes if y.dst == size else 1)
    width, stack = rows if is_turned else run, 1
    while is_turned and abs(y.dst) < abs(x.dst) and stack * rows < min(_LINE // size, y.extent):
        stack *= 2
    axes = [x, y, *others]
    counts = [x.extent // run, -(-y.extent // (rows * stack)), *(axis.extent for axis in others)]
    threads = stack * math.prod(counts)

    def grain(operand: Placement, field: str, most: int, but: _Axis | None = None) -> int:
        steps = (getattr(axis, field) for axis in axes if axis is not but)
        return math.gcd(most, operand.offset, *steps)

    is_small = max(threads, x.extent, y.extent + rows * stack) < _MOST_IN_32_BITS
    dense_side = None if width == 1 else y if is_turned else x
    constants: dict[str, object] = {
        "CODES": scheme.codes.name,
        "PIECE_VALUES": scheme.piece[0],
        "PIECE_BYTES": scheme.piece[1],
        "GROUP_SIZE": group_size,
        "INDEX": "u32" if is_small else "u64",
        "RANK": len(axes),
        "RUN": run,
        "ROWS": rows,
        "STACK": stack,
        "WIDTH": width,
        "IS_TURNED": int(is_turned),
        "SATURATE": int(saturate),
        "DST_BYTES": size,
        "DST_GRAIN": grain(dst, "dst", width * size, dense_side),
        "DATA_GRAIN": grain(data, "data", _WIDEST_LOAD, x if scheme.piece[1] == 1 else None),
        "DST_FORMAT": _format(dst.dtype),
        "FLOAT32_FORMAT": _format(FLOAT32),
        "FLOAT16_FORMAT": _format(np.dtype("float16")),
        "E4M3_FORMAT": _format(SCHEMES["fp8"].data_dtype),
        "HAS_SCALES": int(bool(factors)),
    }
    if factors:
        scales, extra = factors
        constants |= {
            "HAS_ZEROS": int(has_extra and scheme.rule == Rule.RATIO),
            "HAS_GLOBAL_SCALE": int(has_extra and scheme.rule == Rule.TWO_LEVEL),
            "VARIES_ACROSS": int(x.block == 1),
            "VARIES_DOWN": int(y.block == 1),
            "SCALES_FORMAT": _format(scales.dtype),
            "SCALES_GRAIN": grain(scales, "scales", scales.dtype.itemsize),
            "EXTRA_FORMAT": _format(extra.dtype),
            "EXTRA_GRAIN": grain(extra, "extra", extra.dtype.itemsize),
        }
    places = f"<{len(operands)}q"
    packed = struct.pack(f"{places}2Q", *(each.offset for each in operands), threads, y.extent)
    for axis, count in zip(axes, counts, strict=True):
        packed += struct.pack(places, *axis[2:][: len(operands)])
        packed += _divisor(count) + _divisor(axis.block)
    program, groups = Program(tuple(constants.items())), -(-threads // group_size)
    return [kernels.Launch(program, "dequantize", packed, groups, group_size)]


def _axes(
    scheme: Scheme, shape: Shape, lengths: Shape, operands: Sequence[Placement]
) -> list[_Axis]:
    """The same addresses in few axes. The last comes first, and the rest as the data lies."""
    values, size = scheme.piece
    fields = zip(shape, lengths, *(each.strides for each in operands), strict=True)
    *outer, x = [_Axis(*axis) for axis in fields] or [_NO_AXIS]
    axes = [x._replace(data=size, dst=x.dst if x.extent > 1 else operands[0].dtype.itemsize)]
    outer = sorted((axis for axis in outer if axis.extent > 1), key=lambda axis: abs(axis.data))
    for axis in outer:
        inner, is_row = axes[-1], len(axes) == 1
        pieces = inner.extent // values if is_row else inner.extent
        follows = (axis.dst, axis.data) == (inner.extent * inner.dst, pieces * inner.data)
        # Rows that are long enough stay apart, so that a thread can take several.
        is_long = is_row and inner.extent >= _LONG_ROW and inner.extent % _LONGEST_RUN == 0
        joined = _joined(inner, axis) if follows and not is_long else None
        axes[-1:] = [inner, axis] if joined is None else [joined]
    return axes


def _joined(inner: _Axis, outer: _Axis) -> _Axis | None:
    """One axis for two whose values follow each other, if their blocks do too."""
    extent, (blocks, rest) = inner.extent * outer.extent, divmod(inner.extent, inner.block)
    if inner.block == inner.extent:
        return _Axis(extent, inner.extent * outer.block, inner.dst, inner.data, *outer[4:])
    follows = outer[4:] == (blocks * inner.scales, blocks * inner.extra)
    return inner._replace(extent=extent) if follows and outer.block == 1 and not rest else None


def _divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("<QII", value, ((1 << shift) - value << 32) // value + 1, shift)


def _format(dtype: DType) -> str:
    return "{" + ", ".join(str(int(field)) for field in format_of(dtype)) + "}"


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="ascii")
