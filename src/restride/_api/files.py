"""`load`, `load_into`, `inspect` and `save`."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._core.cast import cast_options
from restride._core.dtypes import DType, as_dtype
from restride._core.errors import warn_caller
from restride._core.patterns import Patterns, read_patterns
from restride._files import saving
from restride._files.copies import result_dtype
from restride._files.file import as_path
from restride._files.filling import Loaded, fill, places_in
from restride._files.formats import format_named, index, interface, npy, output_format
from restride._files.formats.interface import Contents, Outline, Shard
from restride._files.formats.names import split_input
from restride._files.inspection import FileInfo, describe
from restride._files.loading import load_arrays
from restride._files.models import Weights, open_weights
from restride._files.selection import Wishes, check_float, describe_unscaled, select
from restride._files.sizes import as_size
from restride._files.stores.opened import store_of
from restride._files.stores.store import Store
from restride._interop.frameworks.registry import Kind, check_kind
from restride._interop.request import Request
from restride._runtime.device import Device, usable_device


def load(
    path: str | os.PathLike[str],
    *,
    device: Device | str = "cpu",
    dtype: Any = None,
    kind: Kind = None,
    names: Patterns = "*",
    keep: Patterns = (),
    saturate: bool = False,
    dequantize: bool = False,
) -> Any:
    """Loads one array from a .npy file, or a dict of them from a checkpoint or a model's folder.

    On the CPU the file is mapped, and writing to an array never changes it. With another `device`
    or a `dtype`, the data streams through small buffers.

    Parameters
    ----------
    path
        A .npy, .npz, .safetensors, .gguf, .bin, .pt or .pth file, an index of shards, or a model's
        folder. No pickle in it is ever run.
    device
        Where to put the arrays.
    dtype
        The dtype to cast to. In a checkpoint it applies to the floating tensors only.
    kind
        The library whose arrays to return, such as "numpy" or "torch". The default is Tensors.
    names
        Shell patterns for the tensors of a checkpoint that are to be loaded.
    keep
        Shell patterns for the tensors that are loaded but not cast.
    saturate
        Whether to clamp values to the finite range of the dtype.
    dequantize
        Whether to give quantised weights as floats, without their scales.

    Returns
    -------
    array or dict
        The file's one array, or its arrays by name.

    Raises
    ------
    ValueError
        If the file is damaged, or is in no format that Restride reads.
    TypeError
        If the cast is not possible, or `kind` cannot hold one of the arrays.
    OSError
        If the file cannot be read.

    Examples
    --------
    >>> rs.save("model.safetensors", {"weight": np.ones((2, 3), "float32")})
    >>> rs.load("model.safetensors", dtype="float16", kind="numpy")["weight"].dtype
    dtype('float16')
    """
    name = as_path(path, "load")
    to = None if dtype is None else as_dtype(dtype, "load")
    place = usable_device(device, "load")
    framework = check_kind(kind, place, "load")
    cast_options(saturate, "trunc", "load")
    if not isinstance(dequantize, bool | np.bool_):
        raise TypeError(f"load: dequantize must be True or False, not {dequantize!r}")
    is_all = isinstance(names, str) and names == "*"
    only = None if is_all else read_patterns(names, "names", "load") or (lambda name: False)
    wishes = Wishes(to, bool(saturate), read_patterns(keep, "keep", "load"), only, bool(dequantize))
    with ExitStack() as files:
        opened = open_weights(name, files)
        is_one_array = opened[0].contents.is_one_array
        stores, dtypes = (
            _one_array(opened[0].contents, wishes) if is_one_array else _tensors(opened, wishes)
        )
        may_map = to is None and not saturate
        arrays = load_arrays(
            stores, dtypes, wishes.cast, device=place, framework=framework, may_map=may_map
        )
        for weights in opened:
            weights.contents.check_unchanged()
    return arrays[""] if is_one_array else arrays


def _tensors(opened: list[Weights], wishes: Wishes) -> tuple[dict[str, Store], dict[str, DType]]:
    if wishes.dtype is not None:
        check_float(wishes.dtype, "load: dtype")
    stores: dict[str, Store] = {}
    dtypes: dict[str, DType] = {}
    for weights in opened:
        found, prefix = select(weights, wishes), weights.prefix
        if found.unscaled:
            warn_caller(
                f"load: {describe_unscaled(found.unscaled, weights.path, 'dequantize=True')}",
                UserWarning,
            )
        stores |= {prefix + k: v for k, v in found.arrays.items()} if prefix else found.arrays
        dtypes |= {prefix + k: v for k, v in found.dtypes.items()} if prefix else found.dtypes
    return stores, dtypes


def _one_array(contents: Contents, wishes: Wishes) -> tuple[dict[str, Store], dict[str, DType]]:
    store, dtype = contents.arrays[""], wishes.dtype
    if dtype is None and not wishes.saturate:
        return contents.arrays, {}
    if dtype is not None and dtype != store.dtype and npy.is_raw(store.dtype):
        if npy.can_name(dtype) or dtype.itemsize != store.dtype.itemsize:
            raise TypeError(
                f"load: {store.name} holds raw {store.dtype.itemsize}-byte elements, which "
                f"cannot be cast to {dtype}; pass the dtype that was saved, such as bfloat16"
            )
        store = npy.reinterpreted(contents, dtype)
    return {"": store}, {"": result_dtype(f"load: {store.name}", store.dtype, dtype, wishes.cast)}


def load_into(
    target: Any,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
) -> Loaded:
    """Streams a checkpoint into a PyTorch module or a dict of arrays, with no second copy.

    The arrays keep their dtypes, layouts and devices. A quantised weight is dequantised where the
    target has no place for its scales, and a tied weight needs only one of its names.

    Parameters
    ----------
    target
        The module, or the dict of arrays by name, to fill.
    path
        Any checkpoint that `load` reads.
    strict
        Whether a name that only one side has is an error. Nothing is written then.
    rename
        A function that gives the target's name for each of the checkpoint's, or None to skip it.

    Returns
    -------
    Loaded
        Its `missing` has the target's names that the checkpoint lacks, and its `unexpected` has the
        checkpoint's names that the target lacks.

    Raises
    ------
    ValueError
        If the file is damaged, a shape differs, or the names differ and `strict` is set.
    OSError
        If the file cannot be read.

    Examples
    --------
    >>> rs.save("model.safetensors", {"weight": np.ones(2, "float32")})
    >>> state = {"weight": np.zeros(2, "float16")}
    >>> loaded = rs.load_into(state, "model.safetensors")
    >>> state["weight"].tolist(), len(loaded.missing)
    ([1.0, 1.0], 0)
    """
    if not isinstance(strict, bool | np.bool_):
        raise TypeError(f"load_into: strict must be True or False, not {strict!r}")
    if not (rename is None or callable(rename)):
        raise TypeError(f"load_into: rename must be a function from name to name, not {rename!r}")
    places, name = places_in(target), as_path(path, "load_into")
    with ExitStack() as files:
        opened = open_weights(name, files)
        if opened[0].contents.is_one_array:
            raise ValueError(f"load_into: {name} holds one array with no name; use copyto and load")
        loaded = fill(places, opened, bool(strict), rename or (lambda name: name), name)
        for weights in opened:
            weights.contents.check_unchanged()
    return loaded


def inspect(path: str | os.PathLike[str]) -> FileInfo:
    """Says what a file or a model's folder holds, from its headers alone.

    Parameters
    ----------
    path
        Anything that `convert_file` reads, except raw bytes. "FILE:NAME" picks one array.

    Returns
    -------
    FileInfo
        Its `format` is a name such as "zarr". Its `arrays` give the `shape`, `dtype`, `scheme` and
        `chunks` of each array by name, which is "" for the one array of a .npy file. For a single
        array, `metadata` includes its attributes and its "axis_names".

    Raises
    ------
    ValueError
        If the file is damaged, or is in no format that Restride reads.
    OSError
        If the file cannot be read.
    ImportError
        If the format's library is not installed.

    Examples
    --------
    >>> np.save("image.npy", np.zeros((480, 640), "uint8"))
    >>> info = rs.inspect("image.npy")
    >>> info.format, info.arrays[""].shape
    ('npy', (480, 640))
    """
    file, name = split_input(as_path(path, "inspect"))
    with ExitStack() as files:
        return describe(open_weights(file, files), name)


def save(
    path: str | os.PathLike[str],
    arrays: Any,
    *,
    metadata: dict[str, str] | None = None,
    shard_size: int | str = "5GB",
) -> None:
    """Writes one array to a .npy file, or a dict of them to a .safetensors file.

    The file appears whole or not at all, and replaces one that is there.

    Parameters
    ----------
    path
        The file to write. A name such as "model.safetensors.index.json" gives shards and their
        index.
    arrays
        One array, or a dict of them by name. They may be of any library, in any layout and on any
        device.
    metadata
        Text to store in a safetensors file, by key.
    shard_size
        The most bytes in each shard, or a size such as "2GB".

    Returns
    -------
    None

    Raises
    ------
    ValueError
        If the name is that of no format that `save` writes.
    TypeError
        If the format cannot hold one of the arrays.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> rs.save("columns.npy", np.arange(6).reshape(2, 3).T)
    >>> np.load("columns.npy").shape
    (3, 2)
    """
    name, limit = as_path(path, "save"), as_size(shard_size, "save: shard_size")
    if name.lower().endswith(".json"):
        output_format(name)
    found = format_named(name)
    if found is None or found.create is None:
        raise ValueError(
            f"save: {name} names no format that save writes; "
            "end it in .npy, .safetensors or .safetensors.index.json"
        )
    if shard_size == "5GB":
        limit = interface.SHARD_BYTES
    elif found is not index.FORMAT:
        raise ValueError(
            f"save: {name} is one file, which shard_size cannot cut; "
            "end it in .safetensors.index.json"
        )
    stores: dict[str, Store]
    packed: dict[str, Any] = {}
    if found.holds_one_array:
        if isinstance(arrays, Mapping) or metadata is not None:
            raise TypeError(
                "save: a .npy file holds one array and no metadata; save to .safetensors instead"
            )
        stores = {"": store_of(arrays, Request("save", "the array"))}
    elif isinstance(arrays, Mapping):
        stores, packed = saving.stores_of(arrays)
    else:
        raise TypeError(
            f"save: a checkpoint holds a dict of arrays, not {type(arrays).__name__}; "
            "pass {'name': array}, or save to .npy"
        )
    layouts = {key: (store.shape, store.dtype) for key, store in stores.items()} | packed
    outline = Outline(layouts, [Shard(layouts, saving.checked_metadata(metadata))], limit)
    saving.write(found, name, outline, stores)
