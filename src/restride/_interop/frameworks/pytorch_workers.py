"""Results in shared memory, which leave a `DataLoader`'s worker without being copied again."""

import functools
import math
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from restride import _platform
from restride._core import _native
from restride._core.dtypes import DType
from restride._core.layout import Shape

_ALIGNMENT = 64
# Each block holds a file open. A batch leaves the worker at once, but a dataset may keep thousands
# of its own stacks, in a cache or to shuffle them.
_MOST_BLOCKS = 32

_storages: list["weakref.ref[Any]"] = []  # of the blocks that may still be alive here


def new_block(layouts: list[tuple[Shape, DType]]) -> "SharedBlock | None":
    """None if this worker holds too many, or shared memory is full, as in a small container."""
    _storages[:] = [storage for storage in _storages if storage() is not None]
    try:
        return SharedBlock(layouts) if len(_storages) < _MOST_BLOCKS else None
    except RuntimeError:
        return None


class SharedBlock:
    """Holds all the arrays of a batch, since each block costs the main process a connection."""

    def __init__(self, layouts: list[tuple[Shape, DType]]) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % _ALIGNMENT)
        storage = torch.UntypedStorage._new_shared(max(starts[-1], 1))
        _storages.append(weakref.ref(storage))
        _platform.populate_pages(storage.data_ptr(), starts[-1])
        self._storage, self._starts, memory = storage, starts, np.asarray(_Memory(storage))
        self.arrays: list[NDArray[Any]] = [
            np.ndarray(shape, dtype, memory, start)
            for (shape, dtype), start in zip(layouts, starts, strict=False)
        ]

    def as_torch(self) -> list[Any]:
        """PyTorch sends its own tensors by reference if it knows that their storage is shared."""
        return [
            torch.empty(0, dtype=_torch_dtype(array.dtype), device="cpu").set_(
                self._storage, start // array.itemsize, array.shape
            )
            for array, start in zip(self.arrays, self._starts, strict=False)
        ]


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)  # NumPy takes microseconds to spell a name


class _Memory:
    """The base of the NumPy arrays in a block."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        data = storage.data_ptr(), False
        self.__array_interface__ = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": data}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, (self.storage,)


@functools.cache
def send_by_reference(tensor_class: type) -> None:
    """In this worker, for NumPy arrays and Tensors that lie in a block. Others go by value."""
    for kind in (np.ndarray, tensor_class):
        ForkingPickler.register(kind, _reduce)


def _reduce(x: Any) -> Any:
    is_array = isinstance(x, np.ndarray)
    base = x if is_array else x._storage.owner
    while isinstance(base, np.ndarray):
        base = base.base
    if type(base) is not _Memory or not x.nbytes:
        return x.__reduce_ex__(4)  # multiprocessing's protocol
    array = x if is_array else x.numpy()
    start = array.ctypes.data - base.storage.data_ptr()
    return _rebuild, (base, x.shape, x.dtype, start, x.strides, None if is_array else type(x))


def _rebuild(
    memory: _Memory, shape: Shape, dtype: DType, start: int, strides: Shape, tensor_class: Any
) -> Any:
    """Unpickling `tensor_class` has defined it, if it is not None."""
    array = np.ndarray(shape, dtype, np.asarray(memory), start, strides)
    return array if tensor_class is None else _native.from_ndarray(array)
