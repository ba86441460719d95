"""Which dtypes the engine knows, and how users may name them."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

# In the order of `Scalar` in csrc/copy/basics.h.
ENGINE_DTYPES: tuple[DType, ...] = tuple(
    np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float32", "float64", "float16", "bfloat16"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
        *("float4_e2m1fn", "float8_e8m0fnu", "int4", "uint4"),
        *("complex64", "complex128"),
    )
)

# Codes and scales of quantised arrays. They mean little alone, so files keep them as they are.
NARROW_DTYPES = ENGINE_DTYPES[-6:-2]

# `long` and `long long` are equal dtypes with different type numbers.
SCALAR_OF_TYPE_NUMBER: dict[int, int] = {
    dtype.num: ENGINE_DTYPES.index(dtype)
    for dtype in (*ENGINE_DTYPES, *map(np.dtype, np.typecodes["AllInteger"]))
}

SHORT_NAMES = {
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
}

_OBJECT_CLASSES = (object, np.object_, np.dtypes.ObjectDType)


def is_engine_dtype(dtype: DType) -> bool:
    """Whether the engine can cast to and from `dtype`, in either byte order."""
    return dtype.num in SCALAR_OF_TYPE_NUMBER


def is_plain(dtype: DType) -> bool:
    """Whether copying an element's bytes copies its value and nothing else."""
    if dtype.hasobject:
        return False
    if dtype.subdtype is not None:
        return is_plain(dtype.base)
    if dtype.names is None:
        return True
    # A gap in a record may be a field that a view such as `table[["x", "z"]]` leaves out.
    assert dtype.fields is not None
    end = 0
    for field, offset, *_ in sorted(map(dtype.fields.__getitem__, dtype.names), key=lambda f: f[1]):
        if offset != end or not is_plain(field):
            return False
        end += field.itemsize
    return end == dtype.itemsize


def may_be_infinite(dtype: DType) -> bool:
    """Whether `dtype`, or a field of it, has an infinity."""
    if dtype.base.names is not None:
        return any(may_be_infinite(dtype.base[name]) for name in dtype.base.names)
    if dtype.base.isbuiltin != 2 and dtype.base.kind not in "fc":
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.isinf(np.array(np.inf).astype(dtype.base).astype(complex)))


def check_holds_nulls(dtype: DType, subject: object) -> None:
    """For a library that turns a null into NaN, NaT or None."""
    if not _has_missing_value(dtype):
        raise ValueError(
            f"{subject} has nulls, which {dtype} cannot hold; call fill_null(value) or "
            "drop_nulls() first, or convert to float32, where they become NaN"
        )


@functools.lru_cache(64)
def _has_missing_value(dtype: DType) -> bool:
    if not is_engine_dtype(dtype):
        return dtype.kind in "OmMfc"
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(np.array(np.nan).astype(dtype).astype(complex)))


def as_dtype(spec: Any, operation: str) -> DType:
    """The NumPy dtype for a name, or for a NumPy, PyTorch or JAX dtype."""
    if isinstance(spec, str):
        spec = SHORT_NAMES.get(spec, spec)
    elif type(spec).__module__ == "torch" and type(spec).__name__ == "dtype":
        spec = str(spec).removeprefix("torch.")
    try:
        dtype: DType = np.dtype(spec)
        # NumPy reads any class that it does not know, such as torch.Tensor, as `object`.
        if dtype.kind == "O" and isinstance(spec, type) and spec not in _OBJECT_CLASSES:
            raise TypeError
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(
            f"{operation}: {spec!r} is not a dtype; "
            "use a name such as 'float32', 'uint8', 'bfloat16' or 'float8_e4m3fn'"
        ) from None
    if dtype.subdtype is not None:
        raise TypeError(
            f"{operation}: the dtype {dtype} has a shape of its own; use {dtype.base} instead"
        )
    return dtype
