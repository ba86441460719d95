"""Which of a checkpoint's arrays are cast, and to what."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from restride._core.dtypes import DType
from restride._files.formats.interface import FLOATS
from restride._files.stores.store import Store

Matcher = Callable[[str], bool]

_FLOATS = frozenset([*FLOATS, *(dtype.newbyteorder() for dtype in FLOATS)])


class FloatCast(NamedTuple):
    """A cast of the floating tensors, but for those to `keep`."""

    dtype: DType | None = None
    saturate: bool = False
    keep: Matcher | None = None

    def applies_to(self, name: str, store: Store) -> bool:
        return store.dtype in _FLOATS and not (self.keep and self.keep(name))

    def dtypes_of(self, arrays: Mapping[str, Store]) -> dict[str, DType]:
        """The new dtype of each array that it applies to."""
        if self.dtype is None and not self.saturate:
            return {}
        return {
            name: store.dtype if self.dtype is None else self.dtype
            for name, store in arrays.items()
            if self.applies_to(name, store)
        }

    @property
    def options(self) -> dict[str, Any]:
        return {"saturate": True} if self.saturate else {}


def check_float(dtype: DType, subject: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(
            f"{subject} casts a checkpoint's floating tensors, and cannot make them {dtype}; "
            f"choose from {', '.join(dtype.name for dtype in FLOATS)}"
        )
