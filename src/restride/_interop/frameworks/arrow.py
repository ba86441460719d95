"""Arrow arrays, columns and tables. They are immutable, and a null has no place in a tensor."""

import sys
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from restride._core.layout import Shape
from restride._interop.frameworks.table import Parts, TableAdapter
from restride._interop.request import Request


class Arrow(TableAdapter):
    class_names = ("pyarrow.Array", "pyarrow.ChunkedArray", "pyarrow.RecordBatch", "pyarrow.Table")
    is_by_rows = True

    def find_parts(self, x: Any, request: Request) -> Parts | None:
        arrow = sys.modules["pyarrow"]
        chunks = arrow.chunked_array([x]) if isinstance(x, arrow.Array) else x
        if not hasattr(chunks, "__arrow_c_stream__"):  # before Arrow 16
            return None
        return [(chunks.__arrow_c_stream__(), None if _is_table(x) else 0)]

    def shape_of(self, x: Any) -> Shape:
        return (x.num_rows, x.num_columns) if _is_table(x) else (len(x),)

    def name_null(self, x: Any, position: int, request: Request) -> NoReturn:
        if _is_table(x):
            _refuse_nulls(x.column(position), f"{request}[{x.column_names[position]!r}]")
        _refuse_nulls(x, str(request))

    def read_whole(self, x: Any, request: Request) -> NDArray[Any]:
        return _read_table(x, request) if _is_table(x) else _read_column(x, request)

    def may_share(self, x: Any) -> bool:
        return not _is_table(x) and getattr(x, "num_chunks", 1) <= 1


def _is_table(x: Any) -> bool:
    return hasattr(type(x), "column_names")


def _read_column(x: Any, request: Request) -> NDArray[Any]:
    arrow = sys.modules["pyarrow"]
    if isinstance(x, arrow.ChunkedArray):
        if x.num_chunks > 1:
            request.allow_copy(f"is in {x.num_chunks} chunks")
        return _read_column(x.chunk(0) if x.num_chunks == 1 else x.combine_chunks(), request)
    _check_no_nulls(x, str(request))
    if isinstance(x, arrow.FixedShapeTensorArray):
        rows = _read_column(x.storage, request).reshape(len(x), *x.type.shape)
        return rows.transpose(0, *(axis + 1 for axis in x.type.permutation or range(rows.ndim - 1)))
    if isinstance(x, arrow.ExtensionArray):
        return _read_column(x.storage, request)
    if isinstance(x, arrow.FixedSizeListArray):
        items = _read_column(x.flatten(), request)
        return items.reshape(len(x), x.type.list_size, *items.shape[1:])
    if isinstance(x, arrow.DictionaryArray):
        request.allow_copy("is dictionary-encoded")
        return _read_column(x.dictionary_decode(), request)
    if x.type.num_fields:
        raise TypeError(
            f"{request} has the nested Arrow type {x.type}; "
            "pass one field, or cast lists to a fixed size"
        )
    try:
        array: NDArray[Any] = x.to_numpy(zero_copy_only=True)
    except arrow.ArrowException:
        request.allow_copy(f"has Arrow type {x.type}, which NumPy stores differently")
        array = x.to_numpy(zero_copy_only=False)
    return array


def _read_table(x: Any, request: Request) -> NDArray[Any]:
    request.allow_copy("keeps each column apart")
    for name, column in zip(x.column_names, x.columns, strict=True):
        in_column = request._replace(name=f"{request.name}[{name!r}]")
        _check_no_nulls(column, str(in_column))
        if not sys.modules["pyarrow"].types.is_primitive(column.type):
            _read_column(column, in_column)  # nulls can hide in a dictionary or a child array
    return np.asarray(x)


def _check_no_nulls(x: Any, subject: str) -> None:
    if x.null_count:
        _refuse_nulls(x, subject)


def _refuse_nulls(x: Any, subject: str) -> NoReturn:
    raise ValueError(
        f"{subject} has nulls (`null_count` is {x.null_count}), which would be lost; "
        "call fill_null(value) or drop_null() first"
    )
