"""netCDF, classic and 4, through netCDF4. Values are unpacked, and missing ones become NaN."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import numpy as np

from restride import _platform
from restride._files.file import InputFile
from restride._files.formats import hdf5
from restride._files.formats.interface import Contents, Format, Shard, cut_short
from restride._files.formats.labels import FILL, Labels, packing_of, plain_attributes
from restride._files.formats.libraries import library, reading
from restride._files.stores.hdf5 import Dataset
from restride._files.stores.sliced import Sliced
from restride._files.stores.store import Store
from restride._files.stores.unpacked import unpacked

_CLASSIC = (b"CDF\1", b"CDF\2", b"CDF\5")
_ITEMSIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))
_WORTH_H5PY = 2**24


def read(file: InputFile, files: ExitStack) -> Contents:
    netcdf = library("netCDF4", "netcdf", file.name)
    is_classic = file.start.startswith(_CLASSIC)
    arrays: dict[str, Store] = {}
    labels: dict[str, Labels] = {}
    # It takes only text, and Latin-1 passes each byte on as it is.
    path = _platform.narrow_path(os.path.abspath(file.name)).decode("latin1")
    with reading(file.name):
        if is_classic and (needed := _classic_size(file.stream)) > file.size:
            raise cut_short(file.name, f": it needs {needed:,} bytes but has {file.size:,}")
        root = files.enter_context(netcdf.Dataset(path, encoding="latin1"))
        root.set_auto_maskandscale(False)
        root.set_auto_chartostring(False)
        in_h5py = functools.cache(lambda: _open_in_h5py(file.name, files))
        for name, variable in _variables(root):
            store = Sliced(variable, f"{file.name}:{name}")
            if store.chunks and store.nbytes >= _WORTH_H5PY:  # which is decoded on all cores
                twin = in_h5py().get(name)
                if getattr(twin, "shape", None) == store.shape and twin.dtype == store.dtype:
                    store = Dataset(twin, store.name)
            store.guard, store.knows_dtype = functools.partial(reading, file.name), True
            store.is_paged = not store.chunks
            arrays[name], labels[name] = _decoded(store, variable, netcdf.default_fillvals)
        metadata = plain_attributes(root.__dict__)
    return Contents(arrays, [file], [Shard(arrays.keys(), metadata)], labels=labels.__getitem__)


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for inner in group.groups.values():
        yield from _variables(inner)


def _open_in_h5py(path: str, files: ExitStack) -> Any:
    with suppress(ImportError, OSError):
        return files.enter_context(hdf5.open_to_read(path))
    return {}


def _decoded(store: Store, variable: Any, default_fills: dict[str, Any]) -> tuple[Store, Labels]:
    """Integers without a scale stay integers, and keep the attribute that marks missing ones."""
    labels = Labels(variable.dimensions, dict(variable.__dict__))
    if variable.dtype is str or type(variable.datatype).__name__ == "VLType":
        store.dtype = np.dtype(object)
    if store.dtype.itemsize > 1:  # what was never written holds this
        labels.implied[FILL] = default_fills.get(store.dtype.str[1:])
    packing = packing_of(labels.implied | labels.attributes, store.dtype)
    if packing and (packing.is_scaled or packing.stored or store.dtype.kind == "f"):
        return unpacked(store, packing), labels.unpacked()
    return store, labels


def _classic_size(stream: BinaryIO) -> int:
    """Where the data ends, by the header. The library would read zeros beyond the file's end."""
    stream.seek(3)
    version = stream.read(1)[0]
    width = 8 if version == 5 else 4

    def number(size: int = width) -> int:
        if len(data := stream.read(size)) < size:
            raise EOFError("it ends inside its header")
        return int.from_bytes(data, "big")

    def skip(nbytes: int) -> None:
        stream.seek(nbytes + -nbytes % 4, os.SEEK_CUR)

    def entries() -> Iterator[None]:
        """A list has a tag and a count, and each entry starts with a name."""
        number(4)
        for _ in range(number()):
            skip(number())
            yield

    def skip_attributes() -> None:
        for _ in entries():
            skip(_ITEMSIZES[number(4)] * number())

    records = number()
    lengths = [number() for _ in entries()]
    skip_attributes()
    fixed, repeated = [0], []
    for _ in entries():
        shape = [lengths[number()] for _ in range(number())]
        skip_attributes()
        nbytes = _ITEMSIZES[number(4)] * math.prod(filter(None, shape))
        number()
        end = number(4 if version == 1 else 8) + nbytes
        if shape and not shape[0]:
            repeated.append((end, nbytes))
        else:
            fixed.append(end)
    if records in (0, 256**width - 1):  # the second is for a count that was never written
        return max(fixed)
    pitch = sum(nbytes + -nbytes % 4 * (len(repeated) > 1) for _, nbytes in repeated)
    return max(fixed + [end + (records - 1) * pitch for end, _ in repeated])


FORMAT = Format(
    "netcdf", r"\.(nc4?|cdf|netcdf)", lambda start: start.startswith(_CLASSIC), read, is_volume=True
)
