"""Stored numbers that stand for others: by a scale and an offset, or as marks of missing values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._files.blocks import Block, extents_of
from restride._files.copies import cast_into
from restride._files.stores.store import Scratch, Store, Transposed


class Packing(NamedTuple):
    """A value is `stored * scale + offset` in `dtype`, or NaN if it is missing or not valid."""

    dtype: DType
    scale: Any = 1
    offset: Any = 0
    missing: Sequence[Any] = ()
    valid: tuple[Any, Any] = (None, None)
    stored: DType | None = None  # what the bytes really are, if the file's dtype is not

    @property
    def is_scaled(self) -> bool:
        return bool(self.scale != 1 or self.offset != 0)


class Unpacked(Store):
    """It is only read."""

    def __init__(self, base: Store, packing: Packing) -> None:
        self._base, self._packing = base, packing
        self.name, self.shape, self.dtype = base.name, base.shape, packing.dtype
        self.chunks, self.is_thread_safe = base.chunks, base.is_thread_safe
        self.is_sequential, self.is_paged = base.is_sequential, base.is_paged
        self.is_concurrent = base.is_concurrent

    def workspace(self, elements: int) -> int:
        return elements * (self._base.dtype.itemsize + 1) + self._base.workspace(elements)

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        _, scale, offset, missing, (low, high), really = self._packing
        stored = self._base.read(block, scratch.inner)
        if really is not None:
            stored = stored.view(really.newbyteorder(stored.dtype.byteorder))
        values = scratch.array(extents_of(block), self.dtype)
        cast_into(values, stored)
        with np.errstate(all="ignore"):  # a mark of a missing value may overflow
            if scale != 1:
                values *= scale
            if offset != 0:
                values += offset
        tests = [(np.less, low), (np.greater, high), *((np.equal, mark) for mark in missing)]
        for test, bound in tests:
            if bound is not None:
                np.copyto(values, np.nan, where=test(stored, bound))
        return values


def unpacked(store: Store, packing: Packing) -> Store:
    if isinstance(store, Transposed):
        return Transposed(Unpacked(store.base, packing), store.axes)
    return Unpacked(store, packing)
