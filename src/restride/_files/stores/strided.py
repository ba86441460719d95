"""A view with any strides, over bytes in a file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._core.views import is_dense
from restride._files.blocks import Block, extents_of
from restride._files.copies import cast_into
from restride._files.file import File
from restride._files.stores.dense import DenseFile
from restride._files.stores.store import Scratch, Store, Transposed

_LONGEST_READ = 2**20


def view_in(file: File, offset: int, shape: Shape, strides: Shape, dtype: DType) -> Store:
    """The simplest store for that layout. Strides are in bytes, and none is negative."""
    axes = tuple(range(len(shape)))
    if 0 in shape or is_dense(shape, strides, dtype.itemsize, axes):
        return DenseFile(file, offset, shape, dtype)
    order = tuple(sorted(axes, key=lambda axis: -strides[axis]))
    if is_dense(shape, strides, dtype.itemsize, order):
        base = DenseFile(file, offset, tuple(shape[axis] for axis in order), dtype)
        return Transposed(base, tuple(map(order.index, axes)))
    return StridedFile(file, offset, shape, strides, dtype)


class StridedFile(Store):
    """It has gaps or repeats. It is only read."""

    def __init__(self, file: File, offset: int, shape: Shape, strides: Shape, dtype: DType) -> None:
        self.name, self.shape, self.dtype = file.name, shape, dtype
        self._file, self._offset = file, offset
        self._strides = tuple(step if n > 1 else 0 for n, step in zip(shape, strides, strict=True))

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        values = scratch.array(extents_of(block), self.dtype)
        first = sum(part.start * step for part, step in zip(block, self._strides, strict=True))
        self._fill(values, self._offset + first, scratch.inner)
        return values

    def _fill(self, values: NDArray[Any], start: int, scratch: Scratch) -> None:
        """Reads all the bytes that the values span, in halves if those are many."""
        reaches = [(n - 1) * step for n, step in zip(values.shape, self._strides, strict=True)]
        if (span := sum(reaches) + self.dtype.itemsize) > _LONGEST_READ:
            axis = reaches.index(max(reaches))
            first, second = np.array_split(values, 2, axis)
            self._fill(first, start, scratch)
            self._fill(second, start + first.shape[axis] * self._strides[axis], scratch)
            return
        raw = scratch.array((span,), np.dtype("u1"))
        self._file.read_runs([start], raw.data)
        cast_into(values, np.ndarray(values.shape, self.dtype, raw, 0, self._strides))
