"""Other libraries' arrays as stores. Zarr and h5py are known only by their behaviour."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.layout import Shape
from restride._files.blocks import Block, extents_of
from restride._files.stores.memory import InMemory
from restride._files.stores.store import Scratch, Store
from restride._files.stores.zarr_writes import writer_for
from restride._interop import ndarray
from restride._interop.readers import read
from restride._interop.request import Request

# Zarr's default. A chunk in work exists as a piece of the block, whole, and encoded.
_ZARR_CHUNKS_AT_ONCE = 10
_COPIES_OF_A_CHUNK = 3
# Zarr makes a task of about 2.5 KB for each chunk of a slice. That matters once they are many.
_BYTES_TO_TRACK_A_CHUNK = 4096
_FEW_CHUNKS = 64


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

    def read(self, block: Block, scratch: Scratch) -> Any:
        shape = extents_of(block)
        if self.library == "h5py" and block and hasattr(self.array, "read_direct"):
            values = scratch.array(shape, self.dtype)
            self.array.read_direct(values, block)  # saves the page faults of a new array
            return values
        scratch.release()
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
