"""Nested lists and tuples. NumPy alone would drop their arrays' masks, and round some integers."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.views import MOST_AXES
from restride._interop import ndarray
from restride._interop.request import Request

# Gives a NumPy array for an array of any library, and anything else as it is.
ItemReader = Callable[[Any, Request], Any]

_MOST_ITEMS = 2**31
_SCALARS = frozenset({bool, int, float, complex, str, bytes, *np.sctypeDict.values()})


def as_elements(x: Any, dtype: np.dtype[Any] | None) -> Any:
    """A list of objects or of records as an array: only the dtype says where its elements start."""
    has_own_elements = dtype is not None and (dtype.kind == "O" or dtype.names is not None)
    if not (has_own_elements and isinstance(x, list | tuple)):
        return x
    # NumPy walks no more items than the lengths of the first lists give.
    count, first = 1, x
    for _ in range(MOST_AXES):
        if isinstance(first, list | tuple) and first:
            count, first = count * len(first), first[0]
    _check_count(count, "the list")
    return np.asarray(x, dtype)


def _check_count(count: int, subject: object) -> None:
    if count > _MOST_ITEMS:
        raise ValueError(
            f"{subject} has over {_MOST_ITEMS:,} items, counting each time that it holds the same "
            "list; pass an array, which may be broadcast"
        )


def read(x: Any, request: Request, read_item: ItemReader) -> NDArray[Any]:
    if not request.may_copy:
        return ndarray.read_values(x, request)  # which refuses
    kinds: set[type] = set()

    # Lists of lists, by identity: each one vetted, its count of items, and the list itself.
    seen: dict[int, tuple[Any, int, Any]] = {}
    open_lists: set[int] = set()  # one that holds itself is nested without end

    def vetted(item: Any, path: tuple[int, ...]) -> tuple[Any, int]:
        if not isinstance(item, list | tuple):
            if type(item) not in _SCALARS and type(item) is not np.ndarray:
                name = request.name + "".join(f"[{index}]" for index in path)
                item = read_item(item, request._replace(name=name))
            kinds.add(type(item))
            return item, 1
        if len(path) == MOST_AXES or id(item) in open_lists:
            raise ValueError(f"{request} is nested over {MOST_AXES} deep; give it fewer axes")
        if id(item) not in seen:
            if (found := set(map(type, item))) <= _SCALARS:
                kinds.update(found)
                return item, len(item) or 1
            open_lists.add(id(item))
            parts = [vetted(part, (*path, index)) for index, part in enumerate(item)]
            open_lists.remove(id(item))
            seen[id(item)] = [part for part, _ in parts], sum(count for _, count in parts), item
        return seen[id(item)][:2]

    items, count = vetted(x, ())
    _check_count(count, request)
    try:
        array = np.asarray(items)
    except ValueError as error:
        raise ValueError(f"{request} is ragged ({error}); give its items one shape") from None
    # NumPy's common type for integers on both sides of 2**63 is float64.
    if array.dtype.kind == "f" and int in kinds and kinds <= {int, bool}:
        with suppress(OverflowError):
            return np.asarray(items, np.uint64)
        return np.asarray(items, object)
    return array
