"""The rules for `scale` and `shift`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core._native import TensorBase
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.layout import Shape
from restride._core.views import relaid

_SINGLE, _DOUBLE = np.dtype("float32"), np.dtype("float64")


# Adding +0 would turn -0 into +0.
NEUTRAL = {"scale": 1.0, "shift": -0.0}


def working_dtype(source: DType, target: DType, operation: str) -> DType:
    """The dtype in which values are scaled and shifted."""
    for dtype in (source, target):
        if dtype.kind == "c" or not is_engine_dtype(dtype):
            raise TypeError(
                f"{operation}: scale and shift work on bool, integers and floats up to float64, "
                f"not on {dtype}; leave them out, or pass a real array such as x.real"
            )
    is_wide = [d.itemsize >= (4 if d.kind in "iu" else 8) for d in (source, target)]
    return _DOUBLE if any(is_wide) else _SINGLE


def as_array(value: Any, name: str, operation: str) -> NDArray[Any]:
    if hasattr(value, "filled") and isinstance(value, np.ma.MaskedArray):  # np.ma is slow to load
        raise TypeError(
            f"{operation}: {name} has a mask, which would be lost; pass {name}.filled()"
        )
    try:
        factor = np.asarray(float(value) if type(value) is int and abs(value) >> 63 else value)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{operation}: {name} is not a number or an array ({error})") from None
    found = type(value).__name__ if factor.dtype.kind in "OU" and not factor.ndim else factor.dtype
    _check_real(factor.dtype, found, name, operation)
    return factor


def _check_real(dtype: DType, found: object, name: str, operation: str) -> None:
    if dtype.kind == "c" or not is_engine_dtype(dtype):
        raise TypeError(
            f"{operation}: {name} must be a real number or an array of them, not {found}"
        )


def fitted_factor(factor: TensorBase, name: str, shape: Shape, operation: str) -> TensorBase:
    """A view at the result's rank, with length 1 and stride 0 where it does not vary."""
    _check_real(factor.dtype, factor.dtype, name, operation)
    missing = len(shape) - factor.ndim
    padded, strides = (1,) * missing + factor.shape, (0,) * missing + factor.strides
    if missing < 0 or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise ValueError(
            f"{operation}: {name} has shape {factor.shape}, which does not broadcast to the "
            f"result's {shape}; {_cure(factor.shape, shape)}"
        )
    compact = tuple(n if stride else min(n, 1) for n, stride in zip(padded, strides, strict=True))
    steps = tuple(step if n > 1 else 0 for n, step in zip(compact, strides, strict=True))
    return relaid(factor, compact, steps)


def _cure(given: Shape, shape: Shape) -> str:
    if len(given) == 1 and given[0] in shape:
        wanted = given + (1,) * shape[::-1].index(given[0])
        return f"for one value along that axis, reshape it to {wanted}"
    return "it applies after `axes`, so each of its axes must match the result's or be 1"
