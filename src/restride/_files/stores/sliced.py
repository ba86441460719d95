"""Anything with a shape, a dtype and slicing, as a store."""

import math
import operator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.blocks import Block, extents_of
from restride._files.stores.store import Scratch, Store

# Zarr's default. A chunk in work exists as a piece of the block, whole, and encoded.
_CHUNKS_AT_ONCE = 10
_COPIES_OF_A_CHUNK = 3
# Zarr makes a task of about 2.5 KB for each chunk of a slice. That matters once they are many.
_BYTES_TO_TRACK_A_CHUNK = 4096
_FEW_CHUNKS = 64


class Sliced(Store):
    """Another library's array. The subclasses know their libraries, and this only behaviour.

    What an array says of its dtype is not trusted: one that applies a scale as it reads and writes
    names the dtype on disk, but returns and accepts floats.
    """

    is_thread_safe = knows_dtype = False
    keeps_blocks = True
    holds_to_dtype = False  # values that its dtype cannot hold are an error, since they'd be lost
    # Around each call to the library. A format's reader sets it, to explain the library's errors.
    guard: Any = nullcontext

    def __init__(self, array: Any, name: str, *, is_written: bool = False) -> None:
        self.array, self.name, self.library = array, name, library_of(array)
        try:
            self.shape = tuple(map(operator.index, array.shape))
            self.dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
        except TypeError:
            raise TypeError(
                f"{name} has shape {array.shape} and dtype {array.dtype}; "
                "pass an array with known lengths and a NumPy dtype"
            ) from None
        self.chunks = regular_chunks(self._chunks(is_written), self.shape)
        if is_written and not self.knows_dtype:
            self.dtype = self._accepted_dtype()

    @property
    def order(self) -> Shape:
        is_fortran = self.library == "nibabel" and getattr(self.array, "order", None) == "F"
        return super().order[:: -1 if is_fortran else 1]

    def settle_dtype(self) -> None:
        """For a caller that makes its result with this dtype. It reads one element."""
        if not self.knows_dtype and self.library != "dask" and 0 not in self.shape:
            self.dtype = np.asanyarray(self.array[(slice(0, 1),) * len(self.shape)]).dtype
        self.holds_to_dtype = True

    def workspace(self, elements: int) -> int:
        if self.chunks is None:
            return 0
        in_block = -(-elements // math.prod(map(min, self.chunks, self.shape)))
        copies = int(self._copies(in_block) * math.prod(self.chunks) * self.dtype.itemsize)
        return copies + max(in_block - _FEW_CHUNKS, 0) * _BYTES_TO_TRACK_A_CHUNK

    def read(self, block: Block, scratch: Scratch) -> Any:
        with self._guarded():
            values = self._read(block, scratch)
        if hasattr(values, "mask") and isinstance(values, np.ma.MaskedArray):
            values = self._unmasked(values, block)
        if values.shape != (shape := extents_of(block)):
            raise ValueError(
                f"{self.name} gave shape {values.shape} for a slice of shape {shape}; "
                "wait for whatever resizes it to finish"
            )
        if self.holds_to_dtype and not np.can_cast(values.dtype, self.dtype):
            raise TypeError(
                f"{self.name} has dtype {self.dtype}, but a slice of it has {values.dtype}; "
                "give it its true dtype, or copy it with copy_chunked"
            )
        return np.asarray(values)

    def write(self, block: Block, values: NDArray[Any]) -> None:
        self.array[block] = values

    def _guarded(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = self.guard()
        return guard

    def _read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        scratch.release()
        values: NDArray[Any] = np.asanyarray(self.array[block])
        return values

    def _copies(self, chunks_in_block: int) -> float:
        """How many times the size of a chunk the library holds, to move a block."""
        return min(chunks_in_block, _CHUNKS_AT_ONCE) * _COPIES_OF_A_CHUNK

    def _chunks(self, is_written: bool) -> Any:
        array = self.array
        if self.library == "netCDF4":
            return array.chunking()
        chunks = (is_written and getattr(array, "shards", None)) or getattr(array, "chunks", None)
        if chunks is None and self.library == "xarray":  # opened lazily, without Dask
            on_disk = getattr(array, "encoding", {}).get("preferred_chunks") or {}
            return [on_disk.get(dim, 1) for dim in array.dims] if on_disk else None
        return chunks

    def _accepted_dtype(self) -> DType:
        """Floats, if that is what it gives back. An empty slice tells, and reads nothing."""
        array, dtype = self.array, self.dtype
        if self.library == "netCDF4":
            if array.scale and {"scale_factor", "add_offset"} & set(array.ncattrs()):
                return np.dtype("f8")
        elif self.library == "xarray":
            return dtype
        with suppress(Exception):  # it may be one that is only written
            dtype = np.asanyarray(array[(slice(0, 0),) * len(self.shape)]).dtype
        is_wider = self.dtype.kind in "iu" and dtype.kind in "uf" and dtype.kind != self.dtype.kind
        return dtype if is_wider and self.shape and 0 not in self.shape else self.dtype

    def _unmasked(self, values: Any, block: Block) -> NDArray[Any]:
        if np.ma.is_masked(values):
            first = np.unravel_index(np.argmax(values.mask), values.shape)
            index = tuple(int(part.start + at) for part, at in zip(block, first, strict=True))
            cure = "fill it first, as with np.ma.filled"
            if self.library == "netCDF4":
                cure = (
                    "open the file with xarray, which gives NaN there, or call the variable's "
                    "set_auto_maskandscale(False) to copy the numbers as they are stored"
                )
            raise ValueError(
                f"{self.name} has a masked value at {index}, and its mask would be lost; {cure}"
            )
        return np.asarray(values.data)


def library_of(x: object) -> str:
    """The package of x's class, or of a base class that is known here."""
    packages = [str(kind.__module__).partition(".")[0] for kind in type(x).__mro__]
    known = "zarr h5py dask numpy torch jax pandas xarray netCDF4 nibabel tensorstore".split()  # noqa: SIM905
    return next((package for package in packages if package in known), packages[0])


def regular_chunks(chunks: Any, shape: Shape) -> Shape | None:
    """Dask and xarray list every chunk's length, and only the largest counts here."""
    if not isinstance(chunks, tuple | list) or len(chunks) != len(shape) or not shape:
        return None
    return tuple(max(int(max(n, default=1) if isinstance(n, tuple) else n or 1), 1) for n in chunks)
