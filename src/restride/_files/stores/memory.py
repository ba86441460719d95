"""Arrays in memory as stores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape, memory_order
from restride._files.blocks import Block
from restride._files.copies import cast_into, converted, new_array
from restride._files.stores.store import Scratch, Store
from restride._interop.request import ArrayOrTensor


class InMemory(Store):
    """An array on any device, or a memory map. Its blocks are views."""

    def __init__(self, array: ArrayOrTensor, name: str) -> None:
        self.array: Any = array
        self.name, self.shape, self.dtype = name, array.shape, array.dtype
        self.is_concurrent = isinstance(array, np.ndarray)

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.array, np.ndarray) or self.array._storage.is_host

    @property
    def order(self) -> Shape:
        return memory_order("K", self.shape, self.array.strides, self.name)

    def flat(self) -> Store | None:
        is_dense = self.is_concurrent and self.array.flags.c_contiguous
        return InMemory(self.array.reshape(-1), self.name) if is_dense else None

    def read(self, block: Block, scratch: Scratch | None = None) -> Any:
        return self.array[(*block, ...)]


class Overwritten(InMemory):
    """A source whose blocks are the destination's, perhaps at another address."""

    def read(self, block: Block, scratch: Scratch | None = None) -> Any:
        values = super().read(block)
        if isinstance(values, np.ndarray):
            return converted(values, None, "K")
        private = new_array(values.shape, values.dtype, values.device, "copy_chunked")
        cast_into(private, values)
        return private


class Concatenated(Store):
    """The elements of small NumPy arrays, one after another."""

    is_indivisible = True

    def __init__(self, arrays: Sequence[NDArray[Any]], size: int, dtype: DType, name: str) -> None:
        self._arrays, self.shape, self.dtype, self.name = arrays, (size,), dtype, name

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        return np.concatenate(self._arrays, axis=None, out=scratch.array(self.shape, self.dtype))
