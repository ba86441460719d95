"""Whole calls on a table, which write each column straight to its place in the result.

They return None or False for the rest, where `TableAdapter.read` makes a matrix to start from.
"""

from typing import Any

import numpy as np

from restride._copy.description import read_cast
from restride._core._native import convert_if_plain, fill_from_columns
from restride._core.dtypes import as_dtype
from restride._core.layout import normalize_axes
from restride._interop.frameworks.registry import framework_of, table_adapter_of
from restride._interop.frameworks.table import Table
from restride._interop.readers import read, read_for
from restride._interop.request import Request

_X = Request("convert", "x", is_source=True, may_copy=True)
_DST = Request("copyto", "dst")
_SRC = Request("copyto", "src", is_source=True, may_copy=True)


def holds_integers(x: Any, request: Request) -> bool:
    """Whether x is a table without a column of floats."""
    adapter = table_adapter_of(type(x))  # type: ignore[arg-type]
    table = adapter and adapter.open(x, request)
    return type(table) is Table and table.dtype.kind != "f"


def as_matrix(src: Any, operation: str, *cast: Any) -> Any:
    """A table as an array, for a copy with `read_cast`'s arguments. Anything else as it is."""
    if table_adapter_of(type(src)) is None:  # type: ignore[arg-type]
        return src
    return read_for(src, _SRC._replace(operation=operation), read_cast(operation, *cast))


def convert(x: Any, dtype: Any, axes: Any, order: Any, *cast: Any) -> Any:
    """`cast` is scale, shift, saturate and rounding."""
    if (adapter := table_adapter_of(type(x))) is None:  # type: ignore[arg-type]
        return None
    if type(table := adapter.open(x, _X)) is not Table:
        return None if table is None else convert_if_plain(table, dtype, axes, order, *cast)
    target = table.dtype if dtype is None else as_dtype(dtype, "convert")
    if table.null:
        table.check(target, _X)
    is_turned = axes is not None and normalize_axes(axes, len(table.shape), "convert") == (1, 0)
    return table.converted(target, "convert", is_turned, order, cast)


def copyto(dst: Any, src: Any, casting: str, *cast: Any) -> bool:
    if (adapter := table_adapter_of(type(src))) is None:  # type: ignore[arg-type]
        return False
    is_plain = type(dst) is np.ndarray or framework_of(dst).kind == "torch"
    if not is_plain or type(table := adapter.open(src, _SRC)) is not Table:
        return False
    if dst.shape != table.shape:  # it may broadcast
        return False
    dtype = dst.dtype if type(dst) is np.ndarray else read(dst, _DST).dtype
    table.check(dtype, _SRC, casting)
    return fill_from_columns(table.columns, dst, False, table.dtype, *cast)
