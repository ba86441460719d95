"""The interface of an array that moves a block at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.blocks import Block, Side


class Scratch:
    """Memory for one block after another."""

    def __init__(self) -> None:
        self._bytes: NDArray[np.uint8] | None = None
        self.offered: NDArray[Any] | None = (
            None  # where the block is going: reading there saves a copy
        )

    def array(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        offered = self.offered
        if offered is not None and (offered.shape, offered.dtype) == (shape, dtype):
            return offered
        nbytes = math.prod(shape) * dtype.itemsize
        if self._bytes is None or self._bytes.nbytes < nbytes:
            self.release()  # first, or both would count against the limit
            # Zeroed, so that padding in records never carries this process's memory into a file.
            self._bytes = np.zeros(nbytes, np.uint8)
        return np.ndarray(shape, dtype, self._bytes)

    @functools.cached_property
    def inner(self) -> "Scratch":
        """Another, for what a store reads in order to make the block."""
        return Scratch()

    def release(self) -> None:
        self._bytes = None


class Store:
    """A source or a sink of blocks. `name` is the subject of error messages."""

    name: str
    shape: Shape
    dtype: DType
    chunks: Shape | None = None  # the shape of what is best moved whole
    scheme: str | None = None  # how the values are quantised where they are stored
    is_thread_safe = True  # one store may be written while another is read
    is_self_contained = False  # even while one is read that is not thread-safe
    overlaps_writes = False  # one may start while the last is ending, which leaves cores idle
    is_sequential = False  # to go back, it has to read from its start again
    is_paged = False  # it lies in a file, so a short run costs a whole page
    knows_dtype = True  # or else `read` may return another
    is_concurrent = False  # small blocks are cheap, and several threads may move them at once
    is_indivisible = False  # its only block is all of it
    keeps_blocks = False  # it may hold on to the memory that `write` gives it

    @property
    def order(self) -> Shape:
        return tuple(range(len(self.shape)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def side(self, axes: Sequence[int]) -> Side:
        """The layout of this store once it is transposed by `axes`."""
        chunks = self.chunks and tuple(self.chunks[axis] for axis in axes)
        return Side(tuple(map(axes.index, self.order)), self.dtype.itemsize, chunks)

    def flat(self) -> "Store | None":
        """The same elements along one axis, in C order, if they lie that way."""
        return None

    def workspace(self, elements: int) -> int:
        """The bytes that the store itself takes to move a block of so many elements."""
        return 0

    def read(self, block: Block, scratch: Scratch) -> Any:
        """The block's values, which may lie in `scratch`."""
        raise NotImplementedError

    def write(self, block: Block, values: NDArray[Any]) -> None:
        """`values` is dense, and has the store's dtype."""
        raise NotImplementedError


class Transposed(Store):
    """`base.transpose(axes)`. The loop moves the blocks of `base`."""

    def __init__(self, base: Store, axes: Shape) -> None:
        self.base, self.axes = base, axes
        self.name, self.dtype, self.scheme = base.name, base.dtype, base.scheme
        self.shape = tuple(base.shape[axis] for axis in axes)

    def read(self, block: Block, scratch: Scratch) -> Any:
        stored = tuple(block[self.axes.index(axis)] for axis in range(len(block)))
        return self.base.read(stored, scratch.inner).transpose(self.axes)
