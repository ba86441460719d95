"""Quantising and dequantising NumPy arrays."""

import math
from enum import IntFlag
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.dtypes import DType
from restride._core.overlap import may_overlap
from restride._quantize.blocks import Blocking, blocking_of
from restride._quantize.quantized import Parts, Quantized, assemble, is_float
from restride._quantize.schemes import BYTE, FLOAT32, Rule, Scheme

# As in csrc/quantize/kernels.h.
Findings = IntFlag("Findings", "NAN INFINITY TOO_LARGE")

_LARGEST_NVFP4 = 448 * 6
_LEAST_GLOBAL_SCALE = 2.0**-120  # below it, the inverse of a block's scale would overflow
_SCALE_OF_ZEROS = 2.0**-23


def check_float(dtype: DType, name: str, operation: str) -> None:
    if not is_float(dtype):
        raise TypeError(
            f"{operation}: {name} must be a real float of at most 64 bits, such as float32 or "
            f"bfloat16, not {dtype}"
        )


def largest_magnitude(x: NDArray[Any]) -> float:
    """As a float32. It is NaN if any value is."""
    return _native.largest_magnitude(x) if x.size else 0.0


def plan_encoding(x: Any, scheme: Scheme, block: Any, operation: str) -> Blocking:
    """Every check that needs only x's shape and dtype."""
    if scheme.rule is None:
        raise ValueError(
            f"{operation}: {scheme.name} can only be dequantised; of ggml's schemes, Restride "
            "writes 'q8_0' and 'q4_0'"
        )
    check_float(x.dtype, "x", operation)
    return blocking_of(scheme, x.shape, block, operation)


def encode(
    x: NDArray[Any], scheme: Scheme, block: Any, operation: str, *, largest: float | None = None
) -> Quantized:
    """x with NumPy arrays for parts.

    Where one scale covers the array (`block` is None, or it is nvfp4's global scale), a larger
    array can be encoded in pieces by passing its `largest_magnitude`.
    """
    return encode_as(plan_encoding(x, scheme, block, operation), x, operation, largest)


def encode_as(
    blocking: Blocking, x: NDArray[Any], operation: str, largest: float | None = None
) -> Quantized:
    scheme = blocking.scheme
    assert scheme.rule is not None
    data = _native.empty(blocking.data_shape, scheme.data_dtype, ())
    scales = global_scale = None
    if scheme.scale_dtype is not None:
        scales = _native.empty(blocking.scales_shape, scheme.scale_dtype, ())
    if scheme.rule == Rule.TWO_LEVEL:
        largest = largest_magnitude(x) if largest is None else largest
        if not math.isfinite(largest):
            raise _refusal(x, scheme, operation)
        # Rounding a float64 quotient of float32s gives their float32 quotient.
        global_scale = np.array(max(largest / _LARGEST_NVFP4, _LEAST_GLOBAL_SCALE), FLOAT32)
    if x.size:
        findings = _native.encode_blocks(
            x,
            scheme.codes,
            blocking.lengths,
            data,
            scales,
            1.0 if global_scale is None else float(global_scale),
            scheme.rule,
            largest if blocking.block is None else None,
        )
        if findings and not (findings == Findings.NAN and scheme.keeps_nan):
            raise _refusal(x, scheme, operation)
    elif scales is not None and scales.size:
        scales.fill(_SCALE_OF_ZEROS)
    parts = Parts(data, scales, None, global_scale)
    return assemble(blocking, parts, sum([part.nbytes for part in parts if part is not None]))


def decode_if_plain(q: Quantized, dtype: Any, axes: Any) -> Any:
    """A new array if the parts are ordinary NumPy or PyTorch arrays on the host, or else None."""
    scheme, shape, _, lengths, _, _ = q._blocking
    return _native.dequantize_if_plain(shape, scheme.codes, lengths, dtype, axes, *q._parts)


def decode(q: Quantized, out: NDArray[Any], parts: Parts | None = None) -> None:
    """Fills `out`: writable floats of q's shape, with any strides that do not overlap.

    `parts` stands for those of q, if they are not NumPy arrays.
    """
    if not out.size:
        return
    scheme, _, _, lengths, grid, _ = q._blocking
    data, scales, zeros, global_scale = [
        part.copy() if isinstance(part, np.ndarray) and may_overlap(part, out) else part
        for part in (q._parts if parts is None else parts)
    ]
    if scales is not None:
        scales = np.asarray(scales).reshape(grid)
        scales = scales.view(scheme.scale_dtype) if scales.dtype == BYTE else scales
    if zeros is not None:
        zeros = np.asarray(zeros).reshape(grid)
    if scheme.piece == (1, 1) and not data.flags.c_contiguous:  # rows may run along any axis
        axes = sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis]) or -math.inf)
        lengths = tuple([lengths[axis] for axis in axes])
        out, data = out.transpose(axes), data.transpose(axes)
        scales, zeros = [None if x is None else x.transpose(axes) for x in (scales, zeros)]
    factor = 1.0 if global_scale is None else float(np.asarray(global_scale).item())
    _native.decode_blocks(out, scheme.codes, lengths, data, scales, factor, zeros)


def _refusal(x: NDArray[Any], scheme: Scheme, operation: str) -> ValueError:
    """Names a value that the scheme cannot hold. Halving finds it without a temporary."""
    index: list[int] = []
    while x.ndim:
        first = 0
        while len(x) > 1:
            middle = len(x) // 2
            is_later = _badness(x[middle:], scheme) > _badness(x[:middle], scheme)
            x, first = (x[middle:], first + middle) if is_later else (x[:middle], first)
        index.append(first)
        x = x[0, ...]
    value = float(x)
    if math.isfinite(value):
        why = "which is too large for the scales of"
        cure = "clip the array" if scheme.scale_dtype else "clip the array, or use 'int8'"
    else:
        why, cure = "which has no code in", "replace such values first, as np.nan_to_num does"
    where = f" at {tuple(index)}" if index else ""
    return ValueError(f"{operation}: the value{where} is {value:g}, {why} {scheme.name}; {cure}")


def _badness(x: NDArray[Any], scheme: Scheme) -> float:
    largest = largest_magnitude(x)
    if not math.isnan(largest):
        return largest
    if not scheme.keeps_nan:
        return math.inf
    with np.errstate(invalid="ignore"):  # a NaN hides the rest, but this is rare
        return float(np.abs(np.nan_to_num(x.astype("float64"), nan=0)).max())
