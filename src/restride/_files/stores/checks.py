"""Whether one store that a caller has opened can be copied into another."""

import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np

from restride._core.overlap import may_overlap, may_overlap_itself
from restride._files.stores.memory import InMemory
from restride._files.stores.sliced import Sliced, library_of
from restride._interop.ndarray import as_ndarray

_NAME = "copy_chunked"


def check_is_open(x: Any, name: str) -> None:
    if isinstance(x, str | os.PathLike):
        raise TypeError(
            f"{_NAME}: {name} is a path; open it first, as with zarr.open_array, h5py.File "
            "or np.load(..., mmap_mode='r+')"
        )
    if library_of(x) in ("zarr", "h5py") and hasattr(x, "keys"):
        raise TypeError(
            f"{_NAME}: {name} is a group of arrays; pass one of them, as {name}['name']"
        )


def check_stores(dst: InMemory | Sliced, src: InMemory | Sliced, axes: tuple[int, ...]) -> None:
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
        if dst.library == "dask" or not hasattr(dst.array, "__setitem__"):
            raise TypeError(
                f"{dst.name} is a {type(dst.array).__name__}, which stores nothing that is "
                "assigned to it; pass a memory map, a Zarr array or an h5py dataset"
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
    return getattr(array, "read_only", False) is True


def is_in_place(
    dst: Any, src: Any, target: InMemory | Sliced, source: InMemory | Sliced, axes: tuple[int, ...]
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
    (file, shift), (other_file, other_shift) = _place_in_file(dst), _place_in_file(src)
    if file is None or file != other_file:
        return None
    (low, high), (other_low, other_high) = map(np.lib.array_utils.byte_bounds, (a, b))
    if high + shift <= other_low + other_shift or other_high + other_shift <= low + shift:
        return None
    return int(a.ctypes.data + shift - b.ctypes.data - other_shift)


def _place_in_file(x: Any) -> tuple[object, int]:
    """Which file a memory map shows, and what turns its addresses into offsets there."""
    while isinstance(x, np.ndarray) and not isinstance(x.base, mmap.mmap):
        x = x.base
    if isinstance(x, np.memmap) and x.filename:
        with suppress(OSError):  # it has been deleted
            status = os.stat(x.filename)
            return (status.st_dev, status.st_ino), x.offset - x.ctypes.data
    return None, 0


def _is_same_store(dst: InMemory | Sliced, src: InMemory | Sliced) -> bool:
    if not (isinstance(dst, Sliced) and isinstance(src, Sliced)) or dst.library != src.library:
        return False
    a, b = dst.array, src.array
    if dst.library == "h5py":
        return bool(a.id == getattr(b, "id", None))
    if dst.library == "zarr":
        return _place_of_zarr(a) == _place_of_zarr(b)
    return a is b


def _place_of_zarr(array: Any) -> object:
    store = array.store
    if hasattr(store, "root"):
        return os.path.realpath(os.path.join(store.root, array.path))
    return getattr(store, "path", None) or id(store), array.path
