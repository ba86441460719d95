"""Copies that reach every kernel for GPUs, and every way in which a cell is loaded and stored."""

from typing import NamedTuple

import numpy as np

from restride._core.factors import working_dtype
from support.kernels import check_copy, dense_strides, place


class Side(NamedTuple):
    """Two images of h by w pixels. The order lists their axes from the slowest to the fastest."""

    dtype: str
    order: str = "hwc"
    backwards: str = ""
    step: int = 1  # along the faster of h and w
    shift: int | None = 0  # bytes, times a random count, that misalign its rows; None for elements


class Pattern(NamedTuple):
    src: Side
    dst: Side
    channels: int = 1
    is_ragged: bool = False  # its sides are not multiples of 16
    factors: str | None = None  # the axes along which they vary; with none, they are arguments
    sides: tuple[int, int] = (112, 112)  # the greatest h and w


def loose(dtype, order="hwc", backwards="", step=1):
    return Side(dtype, order, backwards, step, None)


PATTERNS = {
    "cast": Pattern(Side("f2"), Side("f4")),
    "transpose": Pattern(Side("f2", "whc"), Side("f4")),
    "crop": Pattern(loose("u1"), loose("u1"), is_ragged=True),
    "short rows": Pattern(loose("u1"), Side("u1"), factors="w", sides=(400, 20)),
    "odd transpose": Pattern(loose("u1", "whc"), loose("u1"), is_ragged=True),
    "byte transpose": Pattern(Side("u1", "whc", "h"), Side("u1")),
    "to planes": Pattern(Side("u1"), Side("bfloat16", "chw"), 3, factors=""),
    "odd planes": Pattern(loose("u1", "hwc", "wc"), loose("f2", "chw"), 3, True, "c"),
    "from planes": Pattern(Side("f4", "chw"), Side("u1"), 4, factors="w"),
    "odd swap": Pattern(Side("u2", "hwc", "c", 2), loose("u2"), 3, True),
    "rotation": Pattern(loose("u1", "whc", "h"), loose("u1"), 3, True),
    "far apart": Pattern(Side("u1", "hwc", "w", 9), Side("f8"), is_ragged=True, factors="hw"),
    "with gaps": Pattern(Side("f4", "whc", "", 9), Side("f2", step=2), 1, True, "hw", (64, 64)),
    "odd bytes": Pattern(Side("c16", "whc", shift=1), Side(">c8", shift=1), is_ragged=True),
    "flat tiles": Pattern(Side("f4", "whc"), loose("f4"), sides=(592, 12)),
}


def _strides(rng, side, shape):
    dtype = np.dtype(side.dtype)
    order = [0, *("nhwc".index(letter) for letter in side.order)]
    slow, fast = (axis for axis in order if axis in (1, 2))
    padded = list(shape)
    padded[fast] = -(-shape[fast] * side.step // 16) * 16 + 16
    strides = list(dense_strides(padded, dtype.itemsize, order))
    strides[fast] *= side.step
    grain = dtype.itemsize if side.shift is None else side.shift
    extra = grain * int(rng.integers(8) * 2 + 1)
    for axis in order[: order.index(slow) + 1]:
        strides[axis] += extra * strides[axis] // strides[slow] if axis != slow else 0
    strides[slow] += extra
    signs = [-1 if letter in side.backwards else 1 for letter in "nhwc"]
    return np.multiply(strides, signs).tolist(), dtype, grain * int(rng.integers(16))


def case_of(rng, pattern):
    """Arguments for `check_copy`. Each buffer ends with its array, so a step past it is a fault."""
    sides = [most - int(rng.integers(8)) * pattern.is_ragged for most in pattern.sides]
    shape, operands = (2, *sides, pattern.channels), []
    for side in (pattern.dst, pattern.src):
        strides, dtype, before = _strides(rng, side, shape)
        memory, placement = place(rng, shape, strides, dtype, before)
        operands.append((memory[: memory.size - before], placement))
    factors = []
    if pattern.factors is not None:
        work = working_dtype(np.dtype(pattern.src.dtype), np.dtype(pattern.dst.dtype), "test")
        lengths = [
            n if axis in pattern.factors else 1 for n, axis in zip(shape, "nhwc", strict=True)
        ]
        factors = [rng.normal(size=lengths if pattern.factors else ()).astype(work) for _ in "ab"]
    return (shape, *operands), factors


def check_pattern(runner, rng, pattern, count=1, **limits):
    """Returns the kernels run."""
    used = set()
    for _ in range(count):
        case, factors = case_of(rng, PATTERNS[pattern] if isinstance(pattern, str) else pattern)
        used |= check_copy(runner, *case, is_cpu=False, factors=factors, few=0, **limits)
    return used
