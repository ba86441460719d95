"""pandas' series, indexes, frames and extension arrays."""

import sys
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from restride._interop import ndarray
from restride._interop.frameworks.table import Parts, TableAdapter
from restride._interop.request import Request

_FIRST = np.zeros(1, np.int64)


class Pandas(TableAdapter):
    class_names = ("pandas.Series", "pandas.Index", "pandas.DataFrame", "pandas.ExtensionArray")

    def find_parts(self, x: Any, request: Request) -> Parts | NDArray[Any] | None:
        blocks = _blocks_of(x)
        if len(blocks) == 1 and type(blocks[0][0]) is np.ndarray:
            whole: NDArray[Any] = blocks[0][0].T
            return whole.reshape(-1, 1) if whole.ndim < x.ndim else whole
        for index, (values, places) in enumerate(blocks):
            if type(values) is np.ndarray:
                continue
            if hasattr(values.dtype, "pyarrow_dtype"):
                chunks = values.__arrow_array__()
                if not hasattr(chunks, "__arrow_c_stream__"):
                    return None
                blocks[index] = chunks.__arrow_c_stream__(), int(places[0])
            elif values.dtype.kind in "biuf" or values.dtype.name == "category":
                if _has_null(values):
                    self.name_null(x, int(places[0]), request)
                blocks[index] = _numbers_of(values), places
            else:
                return None
        return blocks or None

    def name_null(self, x: Any, position: int, request: Request) -> NoReturn:
        # `__array__` would turn the integers into floats, and a cast would then turn NaN into 0.
        subject, dtype = str(request), getattr(x, "dtype", None) if x.ndim == 1 else None
        if x.ndim == 2:
            subject, dtype = f"{request}[{x.columns[position]!r}]", x.dtypes.iloc[position]
        raise ValueError(
            f"{subject} has nulls, and the mask of its dtype {dtype} would be lost; "
            "call fillna(value), dropna() or to_numpy(dtype, na_value=value) first"
        )

    def read_whole(self, x: Any, request: Request) -> NDArray[Any]:
        for values, places in _blocks_of(x) if request.is_source else ():
            if type(values) is not np.ndarray and _has_null(values):
                self.name_null(x, int(places[0]), request)
        return ndarray.read_values(x, request)

    def may_share(self, x: Any) -> bool:
        return bool(x.ndim == 1)  # a frame of several nullable columns would give objects


def _blocks_of(x: Any) -> Parts:
    """Each array with the positions of its columns. One with two axes has a row for each."""
    pandas = sys.modules["pandas"]
    if isinstance(x, pandas.DataFrame):
        try:  # not public, but asking for a column costs as much as casting thousands of values
            return [(block.values, block.mgr_locs.as_array) for block in x._mgr.blocks]
        except AttributeError:
            return [(_values_of(column), _FIRST + i) for i, (_, column) in enumerate(x.items())]
    return [] if isinstance(x, pandas.MultiIndex) or x.ndim != 1 else [(_values_of(x), _FIRST)]


def _values_of(column: Any) -> Any:
    if isinstance(column.dtype, np.dtype):
        return np.asarray(getattr(column, "values", column))
    return getattr(column, "array", column)


def _numbers_of(values: Any) -> NDArray[Any]:
    """Of an extension array without nulls."""
    return values._data if _mask_of(values) is not None else np.asarray(values)


def _mask_of(values: Any) -> Any:
    mask = getattr(values, "_mask", None)  # not public either: `isna` copies it
    return mask if type(mask) is np.ndarray and hasattr(values, "_data") else None


def _has_null(values: Any) -> bool:
    """Whether a value is marked as missing apart from the values, unlike NaN and NaT."""
    if (mask := _mask_of(values)) is not None:
        return bool(np.count_nonzero(mask))
    is_nullable = getattr(values.dtype, "na_value", None) is sys.modules["pandas"].NA
    return (is_nullable or values.dtype.name == "category") and bool(values.isna().any())
