"""What a block is read from or written to. Zarr and h5py are known only by their behaviour."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._api.chunked.blocks import Block, Side, extents_of
from restride._api.chunked.zarr_writes import writer_for
from restride._api.convert import convert
from restride._core.dtypes import DType
from restride._core.layout import Shape, memory_order
from restride._interop import ndarray
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request

# Zarr's default. A chunk in work exists as a piece of the block, whole, and encoded.
_ZARR_CHUNKS_AT_ONCE = 10
_COPIES_OF_A_CHUNK = 3
# Zarr makes a task of about 2.5 KB for each chunk of a slice. That matters once they are many.
_BYTES_TO_TRACK_A_CHUNK = 4096
_FEW_CHUNKS = 64


class Store:
    """An array that moves a block at a time. `name` is the subject of error messages."""

    name: str
    shape: Shape
    dtype: DType
    chunks: Shape | None = None
    is_thread_safe = True  # one store may be written while another is read
    keeps_blocks = False  # it may hold on to the memory that `write` gives it

    @property
    def order(self) -> Shape:
        return tuple(range(len(self.shape)))

    def side(self, axes: Sequence[int]) -> Side:
        """The layout of this store once it is transposed by `axes`."""
        chunks = self.chunks and tuple(self.chunks[axis] for axis in axes)
        return Side(tuple(map(axes.index, self.order)), self.dtype.itemsize, chunks)

    def workspace(self, elements: int) -> int:
        """The bytes that the store itself takes to move a block of so many elements."""
        return 0

    def read(self, block: Block, buffer: "Buffer") -> Any:
        """The block's values, which may lie in `buffer`."""
        raise NotImplementedError

    def write(self, block: Block, values: NDArray[Any]) -> None:
        """`values` is dense, and has the store's dtype."""
        raise NotImplementedError


class Buffer:
    """Memory for one block after another."""

    def __init__(self) -> None:
        self._bytes: NDArray[np.uint8] | None = None

    def array(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._bytes is None or self._bytes.nbytes < nbytes:
            self.release()  # first, or both would count against the limit
            # Zeroed, so that padding in records never carries this process's memory into a file.
            self._bytes = np.zeros(nbytes, np.uint8)
        return np.ndarray(shape, dtype, self._bytes)

    def release(self) -> None:
        self._bytes = None


class InMemory(Store):
    """An array on any device, or a memory map. Its blocks are views."""

    def __init__(self, array: ArrayOrTensor, name: str) -> None:
        self.array: Any = array
        self.name, self.shape, self.dtype = name, array.shape, array.dtype
        self.is_on_host = isinstance(array, np.ndarray) or array._storage.is_host

    @property
    def order(self) -> Shape:
        return memory_order("K", self.shape, self.array.strides, self.name)

    def read(self, block: Block, buffer: Buffer | None = None) -> Any:
        return self.array[(*block, ...)]


class Overwritten(InMemory):
    """A source whose blocks are the destination's, perhaps at another address."""

    def read(self, block: Block, buffer: Buffer | None = None) -> Any:
        return convert(super().read(block), order="K")


class Sliced(Store):
    """Anything with a shape, a dtype and slicing: Zarr, h5py, netCDF, Dask, xarray."""

    def __init__(self, array: Any, request: Request, *, is_written: bool) -> None:
        self.array, self.name, self._request = array, str(request), request
        self.library = library_of(array)
        try:
            self.shape = tuple(map(operator.index, array.shape))
            self.dtype = np.dtype(array.dtype)
        except TypeError:
            raise TypeError(
                f"{request} has shape {array.shape} and dtype {array.dtype}; "
                "pass an array with known lengths and a NumPy dtype"
            ) from None
        # To write part of a Zarr shard is to read and write all of it.
        shards = getattr(array, "shards", None) if is_written else None
        self.chunks = _regular_chunks(shards or getattr(array, "chunks", None), self.shape)
        self.is_thread_safe = self.library in ("zarr", "h5py")
        self.keeps_blocks = self.library != "h5py"  # Zarr's MemoryStore does, without a codec

    def workspace(self, elements: int) -> int:
        if self.chunks is None:
            return 0
        in_block = -(-elements // math.prod(map(min, self.chunks, self.shape)))
        at_once = min(in_block, 1 if self.library == "h5py" else _ZARR_CHUNKS_AT_ONCE)
        copies = at_once * _COPIES_OF_A_CHUNK * math.prod(self.chunks) * self.dtype.itemsize
        return copies + max(in_block - _FEW_CHUNKS, 0) * _BYTES_TO_TRACK_A_CHUNK

    def read(self, block: Block, buffer: Buffer) -> Any:
        shape = extents_of(block)
        if self.library == "h5py" and block and hasattr(self.array, "read_direct"):
            values = buffer.array(shape, self.dtype)
            self.array.read_direct(values, block)  # saves the page faults of a new array
            return values
        buffer.release()
        values = ndarray.read(np.asanyarray(self.array[block]), self._request)
        if values.shape != shape:
            raise ValueError(
                f"{self.name} gave shape {values.shape} for a slice of shape {shape}; "
                "wait for whatever resizes it to finish"
            )
        return values

    def write(self, block: Block, values: NDArray[Any]) -> None:
        writer_for(self.array, values)[block] = values


def store_of(x: Any, request: Request, *, is_written: bool = False) -> InMemory | Sliced:
    """Only what can share its memory is read as an array: `__array__` would load all of it."""
    if library_of(x) == "h5py" and not getattr(x, "id", True):
        raise ValueError(f"{request} is in an HDF5 file that is closed; keep the file open")
    try:
        found = read(x, request)
    except (TypeError, BufferError):
        if library_of(x) not in ("numpy", "torch", "jax", "pandas") and _is_sliceable(x):
            return Sliced(x, request, is_written=is_written)
        if is_written:
            raise
        found = read(x, request._replace(is_source=True, may_copy=True))
    store = InMemory(found, str(request))
    if store.is_on_host and not is_written:  # a write goes through the Tensor, which tells autograd
        store.array = ndarray.as_ndarray(found, request, writes=False)
    return store


def library_of(x: object) -> str:
    """The package of x's class, or of a base class that is known here."""
    packages = [str(kind.__module__).partition(".")[0] for kind in type(x).__mro__]
    known = ("zarr", "h5py", "dask", "numpy", "torch", "jax", "pandas")
    return next((package for package in packages if package in known), packages[0])


def _is_sliceable(x: object) -> bool:
    has_fields = all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))
    return has_fields and not isinstance(x, type) and not hasattr(x, "toarray")  # not if sparse


def _regular_chunks(chunks: Any, shape: Shape) -> Shape | None:
    """Dask and xarray list every chunk's length, and only the largest counts here."""
    if not isinstance(chunks, tuple) or len(chunks) != len(shape) or not shape:
        return None
    return tuple(max(int(max(n) if isinstance(n, tuple) else n), 1) for n in chunks)
