"""Finds the store for an array that a caller has opened."""

import os
from typing import Any

import numpy as np

from restride._files.file import InputFile
from restride._files.stores.hdf5 import Dataset
from restride._files.stores.memory import InMemory
from restride._files.stores.nifti import voxels_in
from restride._files.stores.sliced import Sliced, library_of
from restride._files.stores.store import Store
from restride._files.stores.zarr import TensorStoreArray, ZarrArray
from restride._interop import ndarray
from restride._interop.readers import read
from restride._interop.request import Request

_KNOWN = {"h5py": Dataset, "zarr": ZarrArray, "tensorstore": TensorStoreArray}


def store_of(x: Any, request: Request) -> Store:
    """A source whose dtype is that of its values."""
    store = source_of(x, request)
    if isinstance(store, Sliced):
        store.settle_dtype()
    return store


def source_of(x: Any, request: Request) -> Store:
    return _as_voxels(x) or _open(x, request, is_written=False)


def destination_of(x: Any, request: Request) -> InMemory | Sliced:
    return _open(x, request, is_written=True)


def _open(x: Any, request: Request, *, is_written: bool) -> InMemory | Sliced:
    """Only what can share its memory is read as an array: `__array__` would load all of it."""
    library = library_of(x)
    if library == "xarray" and _holds_ndarray(x):
        x, library = x.data, "numpy"  # so that memory which the two sides share is seen
    if library == "h5py" and not getattr(x, "id", True):
        raise ValueError(f"{request} is in an HDF5 file that is closed; keep the file open")
    if library == "netCDF4" and hasattr(x, "group") and not x.group().isopen():
        raise ValueError(f"{request} is in a netCDF file that is closed; keep the file open")
    if library in (*_KNOWN, "xarray") and _is_sliceable(x):
        return _KNOWN.get(library, Sliced)(x, str(request), is_written=is_written)
    try:
        found = read(x, request)
    except (TypeError, BufferError):
        if library not in ("numpy", "torch", "jax", "pandas", "polars") and _is_sliceable(x):
            return Sliced(x, str(request), is_written=is_written)
        if is_written:
            raise
        found = read(x, request._replace(is_source=True, may_copy=True))
    store = InMemory(found, str(request))
    if store.is_on_host and not is_written:  # a write goes through the Tensor, which tells autograd
        store.array = ndarray.as_ndarray(found, request, writes=False)
    return store


def _holds_ndarray(labelled: Any) -> bool:
    """Not by its `data`, which would load a lazy one."""
    return isinstance(getattr(getattr(labelled, "variable", labelled), "_data", None), np.ndarray)


def _is_sliceable(x: object) -> bool:
    has_fields = all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__"))
    return has_fields and not isinstance(x, type) and not hasattr(x, "toarray")  # not if sparse


def _as_voxels(x: Any) -> Store | None:
    """nibabel's `dataobj` would decompress its file from the start for every block."""
    if f"{type(x).__module__}.{type(x).__name__}" != "nibabel.arrayproxy.ArrayProxy":
        return None
    path = x.file_like
    if not (isinstance(path, str | os.PathLike) and x.order == "F"):
        return None
    if not os.fspath(path).lower().endswith((".nii", ".img", ".gz", ".mgz", ".mgh")):
        return None
    with InputFile(os.fspath(path)) as file:  # which is opened again for each read
        return voxels_in(file, x.offset, tuple(map(int, x.shape)), x.dtype, x.slope, x.inter)
