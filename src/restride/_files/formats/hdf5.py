"""HDF5, through h5py.

A dataset is added to a copy of an existing file, which then replaces it. HDF5 has no journal, so a
failure in the file itself could leave all of it unreadable.
"""

import errno
import functools
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from restride._files.atomic import Drafts
from restride._files.file import InputFile
from restride._files.formats.interface import (
    Contents,
    Format,
    NewArray,
    Shard,
    check_space,
    refuse_to_delete,
)
from restride._files.formats.labels import Labels, plain, plain_attributes
from restride._files.formats.libraries import library, reading
from restride._files.stores.dense import DenseFile
from restride._files.stores.hdf5 import Dataset, filters_of, is_stored_as_numpy
from restride._files.stores.store import Store

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# They point at other objects of the file.
_BOOKKEEPING = ("DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4")
_MOST_CHUNK_BYTES = 2**32 - 1
_LOCK_VIOLATION = "GetLastError() = 33)"  # on Windows, HDF5 gives no errno for it


def open_to_read(path: str) -> Any:
    try:
        return library("h5py", "hdf5", path).File(path, "r")
    except OSError as error:
        if not (isinstance(error, BlockingIOError) or _LOCK_VIOLATION in str(error)):
            raise
        raise ValueError(f"{path} is open in a program that writes to it; close it there") from None


def read(file: InputFile, files: ExitStack) -> Contents:
    with reading(file.name):
        root = files.enter_context(open_to_read(file.name))
        members = dict(_members(root, "", {root}))
        datasets = {name: each for name, each in members.items() if hasattr(each, "shape")}
        for dataset in datasets.values():  # or one behind a link would keep its own file open
            files.callback(dataset.id.close)
        # A dataset that has several names is one store.
        stores = {each: _store(each, name, file, root) for name, each in reversed(datasets.items())}
        metadata = plain_attributes(_attributes(root).attributes)
    return Contents(
        {name: stores[dataset] for name, dataset in datasets.items()},
        [file],
        [Shard(datasets.keys(), metadata)],
        labels=lambda name: _labels(datasets[name], file.name),
        fields={"hdf5": datasets},
        absent={name: link.filename for name, link in members.items() if name not in datasets},
    )


def _members(group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """The datasets, and the links to other files that lead nowhere."""
    for name in group:
        member = None
        with suppress(RuntimeError):  # links that go round in a circle
            member = group.get(name)  # None for a link that leads nowhere
        if hasattr(member, "keys"):
            if member not in seen:
                yield from _members(member, f"{prefix}{name}/", seen | {member})
        elif getattr(member, "shape", None) is not None:
            yield f"{prefix}{name}", member
        elif member is None and hasattr(link := group.get(name, getlink=True), "filename"):
            yield f"{prefix}{name}", link


def _store(dataset: Any, name: str, file: InputFile, root: Any) -> Store:
    if dataset.chunks is None and is_stored_as_numpy(dataset) and dataset.file == root:
        offset, is_whole = dataset.id.get_offset(), dataset.id.get_storage_size() == dataset.nbytes
        if offset and is_whole and not dataset.external and offset + dataset.nbytes <= file.size:
            return DenseFile(file, offset, dataset.shape, dataset.dtype)
    store = Dataset(dataset, f"{file.name}:{name}")
    check = functools.cache(lambda: _check_readable(dataset, store.name))

    @contextmanager
    def guard() -> Iterator[None]:
        with reading(file.name):
            check()
            yield

    store.guard = guard
    return store


def _check_readable(dataset: Any, name: str) -> None:
    import h5py

    if not all(map(h5py.h5z.filter_avail, filters_of(dataset))):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401  (which registers its filters)
        if lacking := [n for n in filters_of(dataset) if not h5py.h5z.filter_avail(n)]:
            raise ValueError(
                f"{name} is compressed with filter {lacking[0]}, which this HDF5 lacks; "
                "run pip install hdf5plugin, or set HDF5_PLUGIN_PATH"
            )
    if dataset.is_virtual and "HDF5_VDS_PREFIX" not in os.environ:
        for path, inner in {(each.file_name, each.dset_name) for each in dataset.virtual_sources()}:
            if "%" not in path + inner and (lacking_part := _lacking(dataset.file, path, inner)):
                raise ValueError(  # HDF5 would give the fill value, and say nothing
                    f"{name} takes its values from {lacking_part}, which is missing; "
                    "put the files of its set beside it"
                )


def _lacking(root: Any, path: str, name: str) -> str | None:
    """What is missing of one source of a virtual dataset."""
    if path == ".":
        return name if root.get(name) is None else None
    folder = os.path.dirname(root.filename)
    places = os.path.join(folder, path), path, os.path.join(folder, os.path.basename(path))
    if (found := next(filter(os.path.isfile, places), None)) is None:
        return path
    with open_to_read(found) as other:
        return f"{path}:{name}" if other.get(name) is None else None


def _attributes(node: Any) -> Labels:
    labels = Labels()
    for name in node.attrs:
        if not name.startswith(_BOOKKEEPING):
            try:
                labels.attributes[name] = node.attrs[name]
            except (OSError, TypeError):
                labels.others.append(f"the attribute {name}, which h5py cannot read")
    return labels


def _labels(dataset: Any, path: str) -> Labels:
    with reading(path):
        labels = _attributes(dataset)
        names = [dim.label or None for dim in dataset.dims]
        for axis, dim in enumerate(dataset.dims):
            with suppress(RuntimeError, OSError, KeyError):
                for scale in dim.values():
                    names[axis] = names[axis] or scale.name.rpartition("/")[2]
                    labels.others.append(f"the coordinates in {scale.name.lstrip('/')}")
        if dataset.parent.name != "/" and len(dataset.parent.attrs):
            labels.around.append("the attributes of its group")
    labels.axes = tuple(names) if any(names) else ()
    return labels


@contextmanager
def write(new: NewArray) -> Iterator[Store]:
    h5py = library("h5py", "hdf5", new.path)
    new.check_dtype("HDF5", "biufcSV")
    name, layout = new.name or new.old_name.rpartition("/")[2] or "data", _layout(new)
    is_added = _is_added(new, h5py)
    # A file that appears meanwhile holds another program's arrays.
    overwrite = is_added or (new.force and os.path.lexists(new.path))
    with Drafts(overwrite=overwrite, is_derived=True) as drafts, ExitStack() as opened:
        draft = drafts.add(new.path, 0, is_named=True)
        old_size = os.path.getsize(new.path) if is_added else 0
        check_space(draft.hidden, old_size + new.nbytes * ("compression" not in layout))
        if is_added:
            old = opened.enter_context(InputFile(new.path))
            opened.enter_context(open_to_read(new.path))  # which locks writers out
            shutil.copyfile(new.path, draft.hidden)
        with _closing(h5py.File(draft.hidden, "r+" if is_added else "w", rdcc_nbytes=0)) as root:
            if root.get(name, getlink=True) is not None:
                del root[name]
            dataset = root.create_dataset(name, new.shape, new.dtype, **layout)
            _write_labels(dataset, new)
            offset = dataset.id.get_offset() if is_stored_as_numpy(dataset) else None
            if offset is None or not new.nbytes:
                yield Dataset(dataset, new.path, is_written=True)
        if offset is not None and new.nbytes:
            yield DenseFile(draft, offset, new.shape, new.dtype)
        if is_added:
            draft.flush(waits_for_disk=True)  # now, so that the check comes just before the rename
            old.check_unchanged()
            if not os.path.samestat(old.status, os.stat(new.path)):
                raise ValueError(
                    f"{new.path} was replaced by another program meanwhile; "
                    "add arrays to it one at a time"
                )
        opened.close()
        drafts.commit()


@contextmanager
def _closing(root: Any) -> Iterator[Any]:
    """After a failed write, closing fails too, and would hide the cause."""
    try:
        yield root
    except BaseException:
        with suppress(Exception):
            root.close()
        raise
    try:
        root.close()
    except RuntimeError as error:
        raise OSError(errno.EIO, f"HDF5 could not finish it ({error})") from error


def _is_added(new: NewArray, h5py: Any) -> bool:
    """Whether the dataset joins those of a file that exists. Refuses what would lose any."""
    if not os.path.isfile(new.path) or not (new.name or new.force):
        return False
    if not h5py.is_hdf5(new.path):
        if new.name and os.path.getsize(new.path):
            raise ValueError(
                f"{new.path} exists and is not HDF5; choose another name, or delete it"
            )
        return False
    if new.name and not os.access(new.path, os.W_OK):  # which would not stop a rename
        raise ValueError(f"{new.path} is read-only; make it writable, or choose another file")
    with reading(new.path), open_to_read(new.path) as root:
        if not new.name:
            refuse_to_delete(new.path, [name for name, _ in _members(root, "", {root})])
            return False
        parts = new.name.split("/")
        for depth in range(1, len(parts) + 1):
            name = "/".join(parts[:depth])
            if root.get(name, getlink=True) is None:
                break
            is_group, is_last = hasattr(root.get(name), "keys"), depth == len(parts)
            if is_group == is_last or (is_group and root[name].file != root):
                what = "a group" if is_group and is_last else "not a group of that file"
                raise ValueError(f"{new.path}:{name} is {what}; choose another name for the array")
        else:
            if not new.force:
                raise ValueError(f"{new.path}:{new.name} exists; pass --force to replace it")
    return True


def _layout(new: NewArray) -> dict[str, Any]:
    """Chunks are those that were asked for or the source's. HDF5's own compression is kept."""
    import h5py

    new.refuse("HDF5", "shards", "order", "zarr_format")
    chunks = new.chunks or new.old_chunks
    if not (chunks and new.nbytes):
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)  # so that it has a place at once
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        return {"dcpl": settings} if new.shape else {}
    layout: dict[str, Any] = {"chunks": tuple(map(min, chunks, new.shape))}
    if math.prod(layout["chunks"]) * new.dtype.itemsize > _MOST_CHUNK_BYTES:
        raise ValueError(f"a chunk of {new.path} must be under 4 GiB; pass smaller --chunks")
    old = new.fields.get("hdf5", {}).get(new.old_name)
    if old is not None and old.compression in ("gzip", "lzf"):
        layout |= {
            name: getattr(old, name) for name in ("compression", "compression_opts", "shuffle")
        }
    return layout


def _write_labels(dataset: Any, new: NewArray) -> None:
    for axis, name in enumerate(new.labels.axes):
        if name:
            dataset.dims[axis].label = name
    lost, as_text = [], []
    for name, value in new.labels.attributes.items():
        try:
            is_native = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
            value = value if is_native else plain(value)
            if not (is_native or _is_uniform(value)):
                value = json.dumps(value, ensure_ascii=False)
                as_text.append(name)
            dataset.attrs[name] = value
        except (TypeError, ValueError, OSError, RuntimeError, OverflowError):  # as over 64 KiB
            lost.append(name)
    new.leave_out(lost, "HDF5 cannot hold")
    if as_text := [name for name in as_text if name not in lost]:
        new.notes.append(f"HDF5 has no nested attributes, so these are JSON: {', '.join(as_text)}")


def _is_uniform(value: Any) -> bool:
    """Whether it is an array of only numbers or only text, or one of them."""
    leaves = np.array(value, object).ravel()
    return any(all(isinstance(x, kind) for x in leaves) for kind in (str, int | float))


FORMAT = Format(
    "hdf5",
    r"\.(h5|hdf5?|he5|nxs|cxi|emd|nwb|h5ad)",
    lambda start: start.startswith((SIGNATURE, b"MATLAB 7.3")),
    read,
    write=write,
    is_volume=True,
)
