"""Missing values that an array marks apart from its values, where `__array__` would lose them."""

import sys
from typing import Any

import numpy as np

from restride._core.dtypes import DType, check_holds_nulls
from restride._interop.request import Request


def check_unmasked(x: Any, request: Request) -> None:
    """NumPy's masked arrays are always refused, and those of others if something is masked."""
    kind = type(x)
    is_lazy = str(kind.__module__).startswith("dask.array")
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    if isinstance(getattr(x, "_meta", None) if is_lazy else x, masked):
        cure = "dask.array.ma.filled({0})" if is_lazy else "{0}.filled(value) or {0}.data"
        cure = cure.format(request.name)
        raise TypeError(f"{request} is a masked array, and its mask would be lost; pass {cure}")
    # Not `getattr` alone: a record or a labelled array would answer with a field of that name.
    if (hasattr(kind, "mask") or "mask" in getattr(x, "__dict__", ())) and _hides_values(x):
        cure = f"pass {request.name}.filled(value)" if hasattr(x, "filled") else "fill them in"
        raise TypeError(f"{request} has masked values, and its mask would be lost; {cure}")
    if hasattr(kind, "null_count") and isinstance(x.null_count, int) and x.null_count > 0:
        check_nulls_survive(request, request.cast and request.cast.dtype)


def _hides_values(x: Any) -> bool:
    mask = getattr(x, "mask", None)
    if not hasattr(type(mask), "__array__"):
        return False
    flags = np.asarray(mask)
    return flags.shape == getattr(x, "shape", flags.shape) and _has_true(flags)


def _has_true(flags: Any) -> bool:
    if flags.dtype.names:
        return any(_has_true(flags[name]) for name in flags.dtype.names)
    return flags.dtype.kind == "b" and bool(flags.any())


def check_nulls_survive(request: Request, dtype: DType | None) -> None:
    """For an array with nulls that become NaN, NaT or None. No `dtype` means no cast."""
    if request.nulls is not None:
        request.nulls.append(request.name)
    if dtype is not None:
        check_holds_nulls(dtype, request)
