"""pandas' series, indexes, frames and extension arrays."""

import sys
from typing import Any

from numpy.typing import NDArray

from restride._interop import ndarray
from restride._interop.frameworks.adapter import Adapter
from restride._interop.request import Request


class Pandas(Adapter):
    class_names = ("pandas.Series", "pandas.Index", "pandas.DataFrame", "pandas.ExtensionArray")

    def read(self, x: Any, request: Request) -> NDArray[Any]:
        if request.is_source and x.ndim == 1:
            _check_no_nulls(x, str(request))
        elif request.is_source and isinstance(x, sys.modules["pandas"].DataFrame):
            for position, dtype in enumerate(x.dtypes):
                if _has_mask(dtype):
                    _check_no_nulls(x.iloc[:, position], f"{request}[{x.columns[position]!r}]")
        return ndarray.read_values(x, request)


def _has_mask(dtype: Any) -> bool:
    """Whether missing values are marked apart from the values, unlike NaN and NaT."""
    is_nullable = getattr(dtype, "na_value", None) is sys.modules["pandas"].NA
    return is_nullable or dtype.name == "category"


def _check_no_nulls(column: Any, subject: str) -> None:
    # `__array__` would turn the integers into floats, and a cast would then turn NaN into 0.
    if _has_mask(column.dtype) and column.isna().any():
        raise ValueError(
            f"{subject} has nulls, and the mask of its dtype {column.dtype} would be lost; "
            "call fillna(value), dropna() or to_numpy(dtype, na_value=value) first"
        )
