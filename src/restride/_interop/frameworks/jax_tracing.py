"""`convert` in JAX's own operations, for a tracer, wherever they give Restride's values.

XLA rounds some casts twice, flushes subnormal numbers to zero, and fuses a product with a sum.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from restride._core.cast import CastOptions
from restride._core.dtypes import NARROW_DTYPES, DType, is_engine_dtype
from restride._core.factors import as_array, working_dtype

_SINGLE = np.dtype("float32")
_HAVE_SUBNORMALS = ("bfloat16", "float32", "float64", "complex64", "complex128")  # in arithmetic
# Factors beyond this keep every product and sum of the other dtypes out of the subnormal range.
_SMALLEST_FACTOR = 2.0**-60


def convert(
    x: Any, target: DType, axes: tuple[int, ...], scale: Any, shift: Any, options: CastOptions
) -> Any:
    def refuse(reason: str) -> NoReturn:
        line = "x" if axes == tuple(range(x.ndim)) else f"x.transpose({axes})"
        if scale is not None or shift is not None:
            line = f"({line}.astype('float32'){' * scale' * (scale is not None)}"
            line += f"{' + shift' * (shift is not None)})"
        if options.round_to_nearest and target.kind in "iu":
            line += ".round()"
        if options.saturate and target.kind != "b":
            line += ".clip({}, {})".format(*_range_of(target))
        raise TypeError(
            f"convert: x is a JAX tracer, and JAX's values would differ, as {reason}; if that will "
            f"do, write {line}.astype('{target}'), and otherwise use jax.pure_callback"
        )

    result, source = jnp.transpose(x, axes), np.dtype(x.dtype)
    if scale is not None or shift is not None:
        working = working_dtype(source, target, "convert")
        if jax.dtypes.canonicalize_dtype(working) != working:
            refuse(f"{source} is scaled to {target} in float64, and x64 is off")
        if source.name in _HAVE_SUBNORMALS or source in NARROW_DTYPES:
            refuse(f"it flushes subnormal numbers when it scales {source}")
        factors = {"scale": scale, "shift": shift}
        for name, factor in factors.items():
            if isinstance(factor, jax.core.Tracer):
                refuse(f"it flushes subnormal numbers, which the traced {name} may lead to")
            if factor is not None:
                factors[name] = factor = as_array(factor, name, "convert").astype(working)
                _check_broadcast(factor.shape, name, result.shape)
                if ((abs(factor) < _SMALLEST_FACTOR) & (factor != 0)).any():
                    refuse(f"it flushes subnormal numbers, which so small a {name} leads to")
        result, source = _scaled(result.astype(working), **factors), working
        reason = _find_double_rounding(source, target)
    else:
        reason = _find_double_rounding(source, target) or _find_flush(source, target)
    if reason:
        refuse(reason)
    if options.saturate and source.kind == "c":
        refuse("it cannot clamp complex numbers")
    if options.round_to_nearest and target.kind in "iu" and source.kind not in "biu":
        result = jnp.round(result.astype(_wide_enough(source)))
    return (_clamped(result, target) if options.saturate else result).astype(target)


def _check_broadcast(given: tuple[int, ...], name: str, shape: tuple[int, ...]) -> None:
    pairs = zip(given[::-1], shape[::-1], strict=False)
    if len(given) > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(
            f"convert: {name} has shape {given}, which does not broadcast to the result's {shape}; "
            "each of its axes must match the result's or be 1"
        )


def _find_double_rounding(source: DType, target: DType) -> str:
    if source == target:
        return ""
    if any(not is_engine_dtype(d) or d in NARROW_DTYPES for d in (source, target)):
        return f"it has its own rules for a cast from {source} to {target}"
    is_small_float = target.kind not in "biuc" and target.itemsize < 4
    is_wide_integer = source.kind in "iu" and source.itemsize >= 4
    is_double = source.name in ("float64", "complex128")
    if (is_double and is_small_float) or (is_wide_integer and target.name == "bfloat16"):
        return f"it rounds twice from {source} to {target}"
    return ""


def _find_flush(source: DType, target: DType) -> str:
    doubles = [dtype.name in ("float64", "complex128") for dtype in (source, target)]
    changes_width = doubles[0] != doubles[1] and target.kind not in "iu"
    if source.name in _HAVE_SUBNORMALS and (changes_width or target.kind == "b"):
        return f"it flushes subnormal numbers from {source} to {target}"
    return ""


def _scaled(x: Any, scale: Any, shift: Any) -> Any:
    if scale is not None:
        x = x * scale
    if shift is None:
        return x
    # No product is subnormal, so this changes none. But it keeps the sum from being fused.
    x = jnp.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)
    # XLA would drop a sum with 0, which turns -0 into +0.
    return jnp.where((x == 0) & (shift == 0) & ~np.signbit(shift), 0, x + shift)


def _wide_enough(dtype: DType) -> DType:
    return dtype if dtype.name == "float64" else _SINGLE


def _range_of(dtype: DType) -> tuple[Any, Any]:
    info: Any = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    number = int if "int" in dtype.name else float
    return number(info(dtype).min), number(info(dtype).max)


def _clamped(x: Any, target: DType) -> Any:
    source = np.dtype(x.dtype)
    if "b" in (source.kind, target.kind) or source in NARROW_DTYPES:
        return x
    if target.kind in "iu":
        if source.kind not in "iu":
            return x  # XLA clamps these as it casts
        (low, high), (least, most) = _range_of(target), _range_of(source)
        return jnp.clip(x, source.type(max(low, least)), source.type(min(high, most)))
    if source.kind in "iu" and _range_of(source)[1] <= _range_of(target)[1]:
        return x
    # By the result's bits, since a comparison of floats may become a `min` that flushes.
    real = np.finfo(target).dtype if target.kind == "c" else target
    limit, rounded = np.asarray(_range_of(real)[1], real), x.astype(real)
    overflows = ~jnp.isfinite(rounded) & ~jnp.isnan(x)
    return jnp.where(overflows, jnp.where(x > 0, limit, -limit), rounded)
