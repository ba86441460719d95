"""A C-ordered array in a file."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.blocks import Block, extents_of
from restride._files.file import File
from restride._files.stores.store import Scratch, Store

_LONG_RUN_BYTES = 2**16


class DenseFile(Store):
    """The array that starts `offset` bytes into a file."""

    is_paged = is_self_contained = True
    _flushed = 0

    def __init__(self, file: File, offset: int, shape: Shape, dtype: DType) -> None:
        self.file, self.name, self.offset = file, file.name, offset
        self.shape, self.dtype, self.is_concurrent = shape, dtype, file.is_seekable

    @property
    def is_sequential(self) -> bool:  # type: ignore[override]
        return not self.file.is_seekable

    def flat(self) -> "DenseFile":
        return DenseFile(self.file, self.offset, (math.prod(self.shape),), self.dtype)

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        values = scratch.array(extents_of(block), self.dtype)
        if values.nbytes:
            self.file.read_runs(self._starts(block), bytes_of(values))
        return values

    def write(self, block: Block, values: NDArray[Any]) -> None:
        """Fastest when the blocks come in C order."""
        starts = self._starts(block)
        self.file.write_runs(starts, bytes_of(values))
        if len(starts) == 1 and not self.file.awaits_disk:
            return
        # Starting the disk on what is final shortens the flush at the end.
        if (length := values.nbytes // len(starts)) >= _LONG_RUN_BYTES:
            self.file.start_flush(starts, length)
        elif (final := starts[0] - self.offset) > self._flushed:  # all that precedes the block
            self.file.start_flush([self.offset + self._flushed], final - self._flushed)
            self._flushed = final

    def _starts(self, block: Block) -> list[int]:
        """Where the block's contiguous runs start in the file."""
        if len(block) == 1:
            return [self.offset + block[0].start * self.dtype.itemsize]
        extents, first = extents_of(block), 0
        for part, n in zip(block, self.shape, strict=True):
            first = first * n + part.start
        first = self.offset + first * self.dtype.itemsize
        cut = max((axis for axis, n in enumerate(extents) if n < self.shape[axis]), default=0)
        if math.prod(extents[:cut]) == 1:
            return [first]
        starts = np.array([first], np.int64)
        for axis in range(cut):
            stride = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            starts = np.add.outer(starts, np.arange(extents[axis]) * stride).ravel()
        return list(starts.tolist())


def bytes_of(values: NDArray[Any]) -> memoryview:
    # Python's buffer protocol has no format for dates or for bfloat16.
    return values.reshape(-1).view(np.uint8).data
