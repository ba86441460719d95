"""Whether one store that a caller has opened can be copied into another."""

import os
from typing import Any

import numpy as np

from restride._core.overlap import may_overlap, may_overlap_itself
from restride._files.stores.maps import place_in_file
from restride._files.stores.memory import InMemory
from restride._files.stores.sliced import Sliced, library_of
from restride._files.stores.store import Store
from restride._interop.ndarray import as_ndarray

_NAME = "copy_chunked"


def check_is_open(x: Any, name: str) -> None:
    if isinstance(x, str | os.PathLike):
        raise TypeError(
            f"{_NAME}: {name} is a path; open it first, as with zarr.open_array, h5py.File "
            "or np.load(..., mmap_mode='r+')"
        )
    library = library_of(x)
    if library == "nibabel" and hasattr(x, "dataobj"):
        raise TypeError(f"{_NAME}: {name} is an image; pass its voxels, as {name}.dataobj")
    is_group = hasattr(type(x), "variables" if library in ("netCDF4", "xarray") else "keys")
    if library in ("zarr", "h5py", "netCDF4", "xarray") and is_group:
        raise TypeError(
            f"{_NAME}: {name} is a group of arrays; pass one of them, as {name}['name']"
        )


def check_stores(dst: InMemory | Sliced, src: Store, axes: tuple[int, ...]) -> None:
    for store in (dst, src):
        if store.dtype.hasobject or store.dtype.shape:
            raise TypeError(
                f"{store.name} has dtype {store.dtype}, whose elements are not plain values of "
                "one size; use a numeric or fixed-width dtype"
            )
    if (shape := tuple(src.shape[axis] for axis in axes)) != dst.shape:
        is_permuted = sorted(shape) == sorted(dst.shape)
        cure = (
            "pass the axes that turn one into the other" if is_permuted else "make dst that shape"
        )
        raise ValueError(f"{dst.name} has shape {dst.shape} but the result has {shape}; {cure}")
    if _is_read_only(dst):
        raise ValueError(f"{dst.name} is read-only; open it for writing, as with mode 'r+'")
    if isinstance(dst, Sliced):
        # A lazy one takes assignments, into a private copy.
        is_lazy = dst.library == "xarray" and not getattr(dst.array, "_in_memory", False)
        if is_lazy or dst.library == "dask" or not hasattr(dst.array, "__setitem__"):
            raise TypeError(
                f"{dst.name} is a {'lazy ' * is_lazy}{type(dst.array).__name__}, which stores "
                "nothing that is assigned to it; pass a memory map, a Zarr array, an h5py dataset "
                "or a netCDF4 variable"
            )
    elif dst.is_on_host and may_overlap_itself(
        dst.array.shape, dst.array.strides, dst.dtype.itemsize
    ):
        raise ValueError(
            f"{dst.name} has elements that overlap one another; "
            "copy into an array that is not broadcast or a sliding window"
        )


def _is_read_only(store: InMemory | Sliced) -> bool:
    array = store.array
    if isinstance(store, InMemory):
        return bool(not array.flags.writeable if isinstance(array, np.ndarray) else array.readonly)
    if store.library == "h5py":
        return bool(array.file.mode == "r")
    if store.library == "tensorstore":
        return not array.writable
    return getattr(array, "read_only", False) is True


def is_in_place(
    dst: Any, src: Any, target: InMemory | Sliced, source: Store, axes: tuple[int, ...]
) -> bool:
    """Whether each element is copied onto itself. Any other overlap is refused."""
    if isinstance(target, InMemory) and isinstance(source, InMemory):
        if (distance := _distance_if_shared(dst, src, target, source)) is None:
            return False
        strides = tuple(source.array.strides[axis] for axis in axes)
        is_alike = (strides, source.dtype.itemsize) == (target.array.strides, target.dtype.itemsize)
        if is_alike and not distance:
            return True
    elif not _is_same_store(target, source):
        return False
    elif axes == tuple(sorted(axes)):
        return True
    raise ValueError(
        f"{_NAME}: dst and src share their storage, so blocks would overwrite values that are "
        "yet to be read; copy to a new store"
    )


def _distance_if_shared(dst: Any, src: Any, target: InMemory, source: InMemory) -> int | None:
    """The bytes between the first elements of two arrays, or None if they cannot overlap."""
    if not (target.is_on_host and source.is_on_host):
        if target.is_on_host or source.is_on_host:
            return None
        is_shared = target.array._storage is source.array._storage
        return int(target.array._offset - source.array._offset) if is_shared else None
    a, b = (as_ndarray(store.array, store.name, writes=False) for store in (target, source))
    if may_overlap(a, b):
        return int(a.ctypes.data - b.ctypes.data)
    # Two maps of one file have different addresses.
    here = place_in_file(a, dst)
    if (
        not (here and here.is_shared and (there := place_in_file(b, src)))
        or here.file != there.file
    ):
        return None
    (low, high), (other_low, other_high) = map(np.lib.array_utils.byte_bounds, (a, b))
    shift = here.shift - there.shift
    if high + shift <= other_low or other_high <= low + shift:
        return None
    return int(a.ctypes.data + shift - b.ctypes.data)


def is_mapped(x: Any, store: Store) -> bool:
    if not (isinstance(store, InMemory) and store.is_on_host):
        return False
    place = place_in_file(as_ndarray(store.array, store.name, writes=False), x)
    return place is not None and place.is_shared


def _is_same_store(dst: Store, src: Store) -> bool:
    if not (isinstance(dst, Sliced) and isinstance(src, Sliced)):
        return False
    return dst.array is src.array or _home_of(dst) == _home_of(src)


def _home_of(store: Sliced) -> object:
    """Equal for two handles of one array."""
    array = store.array
    if store.library == "h5py":
        return getattr(array, "id", id(array))
    if store.library == "netCDF4":
        group = array.group()
        return os.path.realpath(group.filepath()), group.path, array.name
    if store.library == "zarr":
        if hasattr(array.store, "root"):
            return os.path.realpath(os.path.join(array.store.root, array.path))
        return getattr(array.store, "path", None) or id(array.store), array.path
    if store.library == "tensorstore" and array.kvstore and array.kvstore.url.startswith("file:"):
        return os.path.realpath(array.kvstore.path)
    return id(array)
