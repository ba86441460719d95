"""Zarr 2 and 3 in a folder, through the zarr package: one array, or a group of them."""

import base64
import functools
import json
import math
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from restride import _platform
from restride._core.layout import Shape
from restride._files.folders import new_folder
from restride._files.formats.interface import Contents, Format, NewArray, Shard
from restride._files.formats.labels import FILL, Labels, holds, plain_attributes
from restride._files.formats.libraries import library, missing, reading
from restride._files.stores.store import Store
from restride._files.stores.zarr import ZarrArray

_METADATA = ("zarr.json", ".zarray", ".zgroup")
_DIMENSIONS = "_ARRAY_DIMENSIONS"  # xarray's, since Zarr 2 has no names for axes
_CHUNK_BYTES = 2**20


def is_node(path: str) -> bool:
    """Whether it is the folder of an array or of a group."""
    return any(os.path.isfile(os.path.join(path, name)) for name in _METADATA)


def _zarr(path: str) -> Any:
    zarr = library("zarr", "zarr", path)
    if not hasattr(zarr, "create_array"):
        raise missing("zarr", "zarr", path, ImportError(f"version {zarr.__version__} is too old"))
    return zarr


def _open(path: str) -> Any:
    """Consolidated metadata may be out of date, so it is not used."""
    zarr = _zarr(path)
    store = zarr.storage.LocalStore(path, read_only=True)
    with reading(path), warnings.catch_warnings(action="ignore"):
        if _is_array(path):
            return zarr.open_array(store, mode="r")
        return zarr.open_group(store, mode="r", use_consolidated=False)


def _is_array(path: str) -> bool:
    with suppress(FileNotFoundError), open(os.path.join(path, "zarr.json"), "rb") as file:
        return bool(json.load(file)["node_type"] == "array")
    return os.path.isfile(os.path.join(path, ".zarray"))


def _array_names(path: str, prefix: str = "") -> Iterator[str]:
    with reading(path):
        is_array = _is_array(path)
    if is_array:
        yield prefix.rstrip("/")
        return
    for name in sorted(os.listdir(path)):
        if is_node(inner := os.path.join(path, name)):
            yield from _array_names(inner, f"{prefix}{name}/")


def read_folder(path: str, only: str | None = None) -> Contents:
    """With the name of an array, the others are not opened. A plate may have thousands."""
    if not is_node(path):
        raise ValueError(f"{path} is not a Zarr store, as it has no metadata; check the path")
    root, only = _open(path), only and only.replace(os.sep, "/").strip("/")
    is_one = hasattr(root, "shape")
    is_found = (
        only and is_node(inner := os.path.join(path, only)) and hasattr(_open(inner), "shape")
    )
    stores = {}
    for name in [only] if only and is_found else _array_names(path):
        array = _open(os.path.join(path, name)) if name else root
        stores[name] = store = ZarrArray(array, f"{path}:{name}" if name else path)
        store.guard = functools.partial(reading, path)
    return Contents(
        dict(stores),
        [],
        [] if is_one else [Shard(stores.keys(), plain_attributes(root.attrs))],
        fields={"zarr": stores},
        unopened=_siblings(path, only) if only and is_found else (),
        is_one_array=is_one,
        format="zarr",
        labels=lambda name: _labels(stores[name].array, os.path.join(path, name)),
    )


def _siblings(path: str, name: str) -> list[str]:
    group = name[: name.rfind("/") + 1]
    return [group + each for each in os.listdir(os.path.join(path, group))]


def _labels(array: Any, path: str) -> Labels:
    attributes, image_axes = dict(array.attrs), _ome_axes(path)
    names = attributes.pop(_DIMENSIONS, None)
    if names is not None and array.metadata.zarr_format == 2 and array.dtype.kind in "iuf":
        # To xarray it marks missing values, but in an image it is black.
        if array.metadata.fill_value is not None and image_axes is None:
            attributes.setdefault(FILL, array.metadata.fill_value)
    elif isinstance(attributes.get(FILL), str) and array.dtype.kind == "f":
        with suppress(ValueError, struct.error):  # as xarray writes a float in Zarr 3
            (attributes[FILL],) = struct.unpack("<d", base64.b64decode(attributes[FILL]))
    names = getattr(array.metadata, "dimension_names", None) or names or image_axes
    if not (isinstance(names, list | tuple) and len(names) == array.ndim and any(names)):
        names = ()
    around = ["the OME-Zarr metadata of its group"] * (image_axes is not None)
    return Labels(tuple(name and str(name) for name in names), attributes, around=around)


def _ome_axes(path: str) -> list[str] | None:
    """OME-Zarr describes an image in its group. None if the array is not one."""
    folder = os.path.dirname(os.path.abspath(path))
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        group = dict(_open(folder).attrs) if is_node(folder) else {}
        axes = group.get("ome", group)["multiscales"][0].get("axes", "tczyx")
        return [axis if isinstance(axis, str) else axis["name"] for axis in axes]
    return None


@contextmanager
def write(new: NewArray) -> Iterator[Store]:
    zarr = _zarr(new.path)
    new.check_dtype("Zarr", "biufcmMSUV")
    new.refuse("Zarr", "order")
    root, parts = os.path.realpath(new.path), new.name.split("/") if new.name else []
    for depth in range(len(parts) + 1):  # each is a folder. A join would take `D:x` for a drive
        _platform.check_name(os.sep.join([new.path, *parts[:depth]]))
    # The groups on the way that exist stay as they are. All below them appears at once.
    groups: list[Any] = []
    while len(groups) < len(parts) and is_node(at := os.path.join(root, *parts[: len(groups)])):
        if hasattr(group := _open(at), "shape"):
            raise ValueError(
                f"{os.path.join(new.path, *parts[: len(groups)])} is an array, which cannot hold "
                "another; choose another name"
            )
        groups.append(group)
    target, inner = os.path.join(root, *parts[: len(groups)]), parts[len(groups) :]
    _check_replaceable(target, ":".join(filter(None, (new.path, new.name))), new.force)
    settings = _settings(new, groups[-1].metadata.zarr_format if groups else None)
    with new_folder(target, inner, beside=root, overwrite=new.force) as draft:
        with warnings.catch_warnings(
            action="ignore"
        ):  # of codecs and dtypes that the input had too
            array = zarr.create_array(
                zarr.storage.LocalStore(draft), name="/".join(inner) or None, **settings
            )
        yield ZarrArray(array, new.path, is_written=True)
    # Readers such as xarray trust a group's list of its members, where it has one.
    for depth, group in reversed(list(enumerate(groups))):
        if _is_consolidated(folder := os.path.join(root, *parts[:depth])):
            with warnings.catch_warnings(action="ignore"):
                store = zarr.storage.LocalStore(folder)
                zarr.consolidate_metadata(store, zarr_format=group.metadata.zarr_format)


def _is_consolidated(folder: str) -> bool:
    with suppress(FileNotFoundError), open(os.path.join(folder, "zarr.json"), "rb") as file:
        return bool(json.load(file).get("consolidated_metadata"))
    return os.path.exists(os.path.join(folder, ".zmetadata"))


def _check_replaceable(path: str, name: str, force: bool) -> None:
    if not os.path.lexists(path) or (os.path.isdir(path) and not os.listdir(path)):
        return
    if not is_node(path):
        raise ValueError(f"{name} exists and is not Zarr; choose another name, or delete it")
    try:
        with reading(path):
            is_array = _is_array(path)
    except ValueError:
        raise ValueError(
            f"{name} is damaged, so --force cannot tell what it holds; delete it"
        ) from None
    if not is_array:
        raise ValueError(
            f"{name} is a group, and --force would delete all that it holds; "
            "name one array in it, as in OUT.zarr:group/array, or delete it first"
        )
    if not force:
        raise ValueError(f"{name} exists; pass --force to replace it")


def _settings(new: NewArray, group_format: int | None) -> dict[str, Any]:
    """What is not asked for is as in the source, if that is Zarr too."""
    source = new.fields.get("zarr", {}).get(new.old_name)
    old = source and source.array
    old_format = None if old is None else old.metadata.zarr_format
    version = new.zarr_format or group_format or (3 if new.shards else old_format) or 3
    if group_format not in (None, version):
        raise ValueError(f"{new.path} is Zarr {group_format}; leave out --zarr-format")
    if new.shards and version == 2:
        raise ValueError(f"{new.path} is to be Zarr 2, which has no shards; leave out --shards")
    chunks, shards = new.chunks or new.old_chunks, new.shards
    if shards is None and new.chunks is None and version == 3 and source and source.shards:
        shards = new.moved(source.shards)
    if shards and not (chunks and _divides(chunks, shards)):
        if new.chunks:
            # A shard that reaches beyond the array may as well reach to the end of a chunk.
            lengths = zip(shards, new.chunks, new.shape, strict=True)
            shards = tuple(-(-s // c) * c if s >= n else s for s, c, n in lengths)
            if not _divides(new.chunks, shards):
                raise ValueError(
                    f"a shard of {new.shards} is not made of whole chunks of {new.chunks}; "
                    "make each length of --shards a multiple of that of --chunks"
                )
        else:
            chunks = _chunks_of(shards, new.dtype.itemsize)
    dtype = new.dtype if version == 2 else new.dtype.newbyteorder("=")
    settings = {"shape": new.shape, "dtype": dtype, "zarr_format": version}
    settings |= {"chunks": chunks or "auto", "shards": shards}
    if old_format == version and (old.dtype == dtype or "typesize" not in str(old.compressors)):
        settings["compressors"] = old.compressors or None
    if old is not None and old.dtype == dtype and new.keeps_values:
        settings["fill_value"] = old.metadata.fill_value
    return settings | _label_settings(new, version)


def _label_settings(new: NewArray, version: int) -> dict[str, Any]:
    """In the form that xarray reads."""
    attributes = plain_attributes(new.labels.attributes)
    new.leave_out(new.labels.attributes.keys() - attributes.keys(), "JSON cannot hold")
    settings: dict[str, Any] = {"attributes": attributes}
    names, fill = new.labels.axes, np.ravel(new.labels.attributes.get(FILL, ()))
    has_fill = fill.size == 1 and fill.dtype.kind in "iuf" and new.dtype.kind in "iuf"
    has_fill = has_fill and (new.dtype.kind == "f" or holds(new.dtype, fill))
    if has_fill:
        settings["fill_value"] = attributes[FILL] = fill.astype(new.dtype)[0].item()
    if version == 3:
        settings["dimension_names"] = names or None
        if has_fill and new.dtype.kind == "f":
            attributes[FILL] = base64.b64encode(struct.pack("<d", fill[0])).decode()
    elif names:
        attributes[_DIMENSIONS] = [name or f"dim_{axis}" for axis, name in enumerate(names)]
        # Otherwise xarray would take every zero for a missing value.
        settings["fill_value"] = attributes.pop(FILL) if has_fill else None
        settings["config"] = {"write_empty_chunks": not has_fill}
    for name, value in list(attributes.items()):
        with suppress(ValueError):
            json.dumps(value, allow_nan=False)
            continue
        del attributes[name]
        new.leave_out([name], "has NaN or infinity, and JSON cannot hold")
    return settings


def _divides(chunks: Shape, shards: Shape) -> bool:
    return not any(s % c for c, s in zip(chunks, shards, strict=True))


def _chunks_of(shards: Shape, itemsize: int) -> Shape:
    """Halves the longest even side until a chunk is small."""
    chunks = list(shards)
    while math.prod(chunks) * itemsize > _CHUNK_BYTES and (
        even := [n for n in chunks if n % 2 == 0]
    ):
        chunks[chunks.index(max(even))] //= 2
    return tuple(chunks)


def _refuse_file(file: Any, files: ExitStack) -> Contents:
    raise ValueError(
        f"{file.name} is a file, and a Zarr store is a folder; unpack it if it is a zip"
    )


FORMAT = Format("zarr", r"\.zarr", lambda start: False, _refuse_file, write=write, is_volume=True)
