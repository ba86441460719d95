"""Copies between NumPy arrays: what goes through the engine, and what through NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.casting import CastOptions, check_cast, drops_imaginary_part
from restride._core.dtypes import DType, is_engine_dtype, is_plain, may_be_infinite
from restride._core.errors import warn_caller
from restride._core.layout import Shape, check_broadcast, memory_order
from restride._core.overlap import may_overlap, may_overlap_itself
from restride._core.scaling import NEUTRAL, Scaling, as_factor, working_dtype


def copy_into(
    dst: NDArray[Any],
    src: NDArray[Any],
    casting: str,
    options: CastOptions,
    operation: str,
    scaling: Scaling | None = None,
) -> None:
    """Checks everything, and only then writes."""
    check_destination(dst, src.shape, operation)
    src = _without_repeats(src, dst.ndim)
    src = _castable(src, dst.dtype, casting, options, operation)
    if may_overlap(dst, src):
        src = dense_copy(src, None, "K", CastOptions(), operation)
    _move(dst, src, options, scaling, is_fresh=False)


def check_destination(dst: NDArray[Any], src_shape: Shape, operation: str) -> None:
    if not dst.flags.writeable:
        raise ValueError(f"{operation}: dst is read-only; copy into a writable array")
    check_broadcast(src_shape, dst.shape, operation)
    if may_overlap_itself(dst):
        raise ValueError(
            f"{operation}: elements of dst overlap one another (shape {dst.shape}, strides "
            f"{dst.strides}); copy into an array that is not broadcast or a sliding window"
        )


def dense_copy(
    src: NDArray[Any],
    dtype: DType | None,
    order: Any,
    options: CastOptions,
    operation: str,
    scaling: Scaling | None = None,
) -> NDArray[Any]:
    """A new array from the host pool."""
    axes = memory_order(order, src.shape, src.strides, operation)
    if dtype is None:
        dtype = src.dtype
        check_can_saturate(dtype, options, operation)
    else:
        src = _castable(src, dtype, "unsafe", options, operation)
        if not is_engine_dtype(dtype):
            dtype = src.dtype  # NumPy has filled in what "U" or "datetime64" leaves open
    result = _native.empty(src.shape, dtype, axes)
    _move(result, src, options, scaling, is_fresh=True)
    return result


def scaling_of(
    scale: Any, shift: Any, source: DType, target: DType, shape: Shape, operation: str
) -> Scaling | None:
    """Checks `scale` and `shift` against a result of that shape, and copies them."""
    if scale is None and shift is None:
        return None
    dtype, tables = working_dtype(source, target, operation), []
    for name, value in (("scale", scale), ("shift", shift)):
        factor = as_factor(NEUTRAL[name] if value is None else value, name, shape, operation)
        tables.append(np.empty(factor.shape, dtype))
        _native.copy(tables[-1], factor, False, False)
    return Scaling(*tables)


def warn_of_imaginary_part(dtype: DType, operation: str) -> None:
    message = f"{operation}: a cast to {dtype} drops the imaginary part; pass x.real"
    warn_caller(message, np.exceptions.ComplexWarning)


def _without_repeats(src: NDArray[Any], ndim: int) -> NDArray[Any]:
    """`src` with at most `ndim` axes, and with broadcast ones back at length 1."""
    extra = max(src.ndim - ndim, 0)
    index: Any = [slice(None) if stride else slice(1) for stride in src.strides[extra:]]
    return src[(*[0] * extra, *index, ...)]


def _castable(
    src: NDArray[Any], dtype: DType, casting: str, options: CastOptions, operation: str
) -> NDArray[Any]:
    """`src` if the engine can make `dtype` of it, and otherwise NumPy's cast of it."""
    if src.dtype == dtype:
        check_can_saturate(dtype, options, operation)
        return src
    check_cast(src.dtype, dtype, casting, operation)
    if is_engine_dtype(src.dtype) and is_engine_dtype(dtype):
        if drops_imaginary_part(src.dtype, dtype):
            warn_of_imaginary_part(dtype, operation)
        return src
    if any(options):
        raise TypeError(
            f"{operation}: the cast from {src.dtype} to {dtype} is NumPy's, which has neither "
            "saturate nor rounding; leave them out, or convert to float64 first"
        )
    # Apart from the destination, since NumPy may give up halfway.
    try:
        return src.astype(dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        error.add_note(f"{operation} was casting from {src.dtype} to {dtype}, and wrote nothing")
        raise


def check_can_saturate(dtype: DType, options: CastOptions, operation: str) -> None:
    """Even without a cast, `saturate` promises that no infinity is left."""
    if options.saturate and not is_engine_dtype(dtype) and may_be_infinite(dtype):
        raise TypeError(
            f"{operation}: {dtype} is copied as it is, so saturate would leave its infinities; "
            "leave saturate out, or convert to float64 first"
        )


def _move(
    dst: NDArray[Any],
    src: NDArray[Any],
    options: CastOptions,
    scaling: Scaling | None,
    *,
    is_fresh: bool,
) -> None:
    if scaling is not None:
        _native.copy_scaled(dst, src, *options, *scaling)
    elif is_engine_dtype(dst.dtype) or (
        not dst.dtype.hasobject and (is_fresh or is_plain(dst.dtype))
    ):
        _native.copy(dst, src, *options)
    else:
        np.copyto(dst, src)
