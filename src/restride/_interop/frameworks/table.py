"""Tables, whose columns each have a dtype and memory of their own, as matrices."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.cast import NO_CAST, check_cast
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.layout import Order, Shape, memory_order
from restride._interop import masks
from restride._interop.frameworks.adapter import Adapter
from restride._interop.request import Request

Parts = list[tuple[Any, Any]]  # as `_native.read_columns` takes them


class Table(NamedTuple):
    """Columns of numbers, where they lie. A single column has one axis."""

    columns: _native.Columns
    shape: Shape
    dtypes: tuple[DType, ...]  # each one once
    dtype: DType  # the common one, which the rules for `casting` and `scale` see
    null: str  # the name of a column that has one, if any
    is_by_rows: bool  # the order of the matrix that its library would make

    def check(self, dtype: DType, request: Request, casting: str = "unsafe") -> None:
        if self.null:
            masks.check_nulls_survive(request._replace(name=self.null), dtype)
        if casting != "unsafe":
            check_cast(self.dtype, dtype, casting, request.operation)

    def converted(
        self, dtype: DType, operation: str, is_turned: bool, order: Order, cast: tuple[Any, ...]
    ) -> NDArray[Any] | None:
        """`cast` is scale, shift, saturate and rounding. It declines as any native path does."""
        columns, shape, _, common, _, is_by_rows = self
        if not is_engine_dtype(dtype):
            return None
        shape, axes = shape[::-1] if is_turned else shape, ()
        if type(order) is not str or order != "C":
            strides = (2, 1) if is_by_rows != is_turned else (1, 2)
            axes = memory_order(order, shape, strides[: len(shape)], operation)  # type: ignore[assignment]
        result = _native.empty(shape, dtype, axes)
        is_filled = _native.fill_from_columns(columns, result, is_turned, common, *cast)
        return result if is_filled else None


class TableAdapter(Adapter):
    is_by_rows = False

    def find_parts(self, x: Any, request: Request) -> Parts | NDArray[Any] | None:
        """Or the one array that holds all of x. None leaves x to `read_whole`."""
        raise NotImplementedError

    def name_null(self, x: Any, position: int, request: Request) -> str:
        """The name of a column with a null, if that may become NaN. Otherwise this raises."""
        raise NotImplementedError

    def read_whole(self, x: Any, request: Request) -> NDArray[Any]:
        """As its library makes one array of it, which may share its memory."""
        raise NotImplementedError

    def shape_of(self, x: Any) -> Shape:
        shape: Shape = x.shape
        return shape

    def open(self, x: Any, request: Request) -> Table | NDArray[Any] | None:
        """None unless it has columns, and they all hold numbers."""
        parts = self.find_parts(x, request)
        if not isinstance(parts, list):
            return parts
        shape = self.shape_of(x)
        found = _native.read_columns(shape[0], shape[1] if len(shape) == 2 else 1, parts)
        if found is None or not found[1]:
            return None
        columns, dtypes, first_null = found
        null = "" if first_null < 0 else self.name_null(x, first_null, request)
        return Table(columns, shape, dtypes, _common(dtypes, bool(null)), null, self.is_by_rows)

    def read(self, x: Any, request: Request) -> NDArray[Any]:
        cast = request.cast or NO_CAST
        is_numeric = cast.dtype is None or is_engine_dtype(cast.dtype)
        table = self.open(x, request) if request.may_copy and is_numeric else None
        if type(table) is not Table:
            return self.read_whole(x, request)
        target = cast.target_for(table.dtype)
        if table.dtypes == (target,) and not table.null:
            return self.read_whole(x, request) if self.may_share(x) else _matrix(table, request)
        table.check(target, request, request.casting)
        if cast.factors:  # they apply to the common dtype
            return _matrix(table, request)
        return _matrix(table, request, target, *cast.options)

    def may_share(self, x: Any) -> bool:
        """Whether `read_whole` can be free, for columns of one dtype."""
        return True


def _matrix(
    table: Table,
    request: Request,
    dtype: DType | None = None,
    saturate: bool = False,
    rounds: bool = False,
) -> NDArray[Any]:
    cast = None, None, saturate, "nearest" if rounds else "trunc"
    result = table.converted(
        table.dtype if dtype is None else dtype, request.operation, False, "K", cast
    )
    assert result is not None
    return result


@functools.lru_cache(256)
def _common(dtypes: tuple[DType, ...], has_null: bool) -> DType:
    return np.result_type(*dtypes, np.float32 if has_null else bool)
