"""Polars' series and frames. A null becomes NaN, as in Polars, and is refused where it cannot."""

import sys
from typing import Any

from numpy.typing import NDArray

from restride._interop import masks, ndarray
from restride._interop.frameworks.table import Parts, TableAdapter
from restride._interop.request import Request


class Polars(TableAdapter):
    class_names = ("polars.Series", "polars.DataFrame")

    def find_parts(self, x: Any, request: Request) -> Parts | None:
        if not hasattr(x, "__arrow_c_stream__"):  # before Polars 1.3
            return None
        return [(x.__arrow_c_stream__(), None if _is_frame(x) else 0)]

    def name_null(self, x: Any, position: int, request: Request) -> str:
        return f"{request.name}[{x.columns[position]!r}]" if _is_frame(x) else request.name

    def read_whole(self, x: Any, request: Request) -> NDArray[Any]:
        dtype = request.cast.dtype if request.cast else None
        if dtype is not None or request.nulls is not None:
            for position, column in enumerate(x.get_columns() if _is_frame(x) else [x]):
                if _has_null(column):
                    in_column = request._replace(name=self.name_null(x, position, request))
                    masks.check_nulls_survive(in_column, dtype)
        try:
            return ndarray.read_values(x, request)
        except RuntimeError:  # in place of the ValueError that NumPy asks for
            request.allow_copy("does not lie in memory as one array", "leave copy=False out")
            raise


def _is_frame(x: Any) -> bool:
    return hasattr(type(x), "get_columns")


def _has_null(column: Any) -> bool:
    polars = sys.modules["polars"]
    if column.null_count():
        return True
    if column.dtype == polars.Struct:
        return any(map(_has_null, column.struct.unnest().get_columns()))
    is_nested = column.dtype == polars.Array and column.dtype.size and len(column)
    return bool(is_nested) and _has_null(column.reshape((-1,)))
