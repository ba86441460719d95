"""Floats of 4 and 6 bits. A file packs them from the lowest bit up; ml_dtypes gives each a byte."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.blocks import Block, whole
from restride._files.file import File
from restride._files.stores.dense import DenseFile
from restride._files.stores.store import Scratch, Store

_GROUPS_AT_ONCE = 2**18

Bytes = NDArray[np.uint8]


class PackedFile(Store):
    """It moves in one block. `raw` is its bytes, which move as any do."""

    is_indivisible = True

    def __init__(self, file: File, offset: int, shape: Shape, dtype: DType, bits: int) -> None:
        self.name, self.shape, self.dtype, self._bits = file.name, shape, dtype, bits
        self.raw = DenseFile(file, offset, (math.prod(shape) * bits // 8,), np.dtype("u1"))

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        packed = self.raw.read(whole(self.raw.shape), Scratch())
        return _regroup(packed, 8, self._bits).view(self.dtype).reshape(self.shape)

    def write(self, block: Block, values: NDArray[Any]) -> None:
        packed = _regroup(values.reshape(-1).view(np.uint8), self._bits, 8)
        self.raw.write(whole(self.raw.shape), packed)


def _regroup(fields: Bytes, width: int, new_width: int) -> Bytes:
    """The same string of bits, cut into fields of another width."""
    group = math.lcm(width, new_width)
    source = fields.reshape(-1, group // width)
    result = np.zeros((len(source), group // new_width), np.uint8)
    for start in range(0, len(source), _GROUPS_AT_ONCE):
        rows = slice(start, start + _GROUPS_AT_ONCE)
        for old, new, shift in _overlaps(width, new_width):
            field = source[rows, old] & (2**width - 1)
            moved = field << shift if shift >= 0 else field >> -shift
            result[rows, new] |= moved & (2**new_width - 1)
    return result.reshape(-1)


def _overlaps(width: int, new_width: int) -> Iterator[tuple[int, int, int]]:
    """Old and new fields of a group that share bits, and how far the old starts after the new."""
    group = math.lcm(width, new_width)
    for old in range(group // width):
        for new in range(group // new_width):
            if -width < (shift := old * width - new * new_width) < new_width:
                yield old, new, shift
