"""`load` and `save`."""

import errno
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from restride._core.cast import cast_options
from restride._core.dtypes import DType, as_dtype
from restride._core.patterns import Patterns, read_patterns
from restride._files import saving
from restride._files.copies import result_dtype
from restride._files.file import as_path
from restride._files.formats import format_named, index, interface, npy, open_file, output_format
from restride._files.formats.interface import Contents, Outline, Shard
from restride._files.loading import load_arrays
from restride._files.selection import FloatCast, check_float
from restride._files.sizes import as_size
from restride._files.stores.sliced import store_of
from restride._files.stores.store import Store
from restride._interop.frameworks.registry import Kind, check_kind
from restride._interop.request import Request
from restride._runtime.device import CPU, Device, usable_device


def load(
    path: str | os.PathLike[str],
    *,
    device: Device | str = "cpu",
    dtype: Any = None,
    kind: Kind = None,
    names: Patterns = "*",
    keep: Patterns = (),
    saturate: bool = False,
) -> Any:
    """One array from a .npy file, or a dict of them from a checkpoint.

    On the CPU the file is mapped, and writing to an array never changes it. With another `device`
    or a `dtype`, the data streams through small buffers. In a checkpoint, `dtype` and `saturate`
    apply to the floating tensors that do not match `keep`, and only those that match `names` are
    loaded. The arrays are Tensors, unless `kind` names a library.
    """
    name = as_path(path, "load")
    to = None if dtype is None else as_dtype(dtype, "load")
    place = usable_device(device, "load")
    check_kind(kind, None, "load")
    if kind == "numpy" and place is not CPU:
        raise ValueError(f"load: a NumPy array cannot be on {place}; leave out kind or device")
    cast_options(saturate, "trunc", "load")
    cast = FloatCast(to, bool(saturate), read_patterns(keep, "keep", "load"))
    is_all = isinstance(names, str) and names == "*"
    is_wanted = None if is_all else read_patterns(names, "names", "load") or (lambda name: False)
    if os.path.isdir(name):
        message = "load: this is a folder; name the .npy, .safetensors or .index.json file in it"
        raise IsADirectoryError(errno.EISDIR, message, name)
    with ExitStack() as files:
        found, contents = open_file(name, files)
        stores = contents.arrays
        if found.holds_one_array:
            stores, dtypes = _one_array(contents, cast)
        else:
            if to is not None:
                check_float(to, "load: dtype")
            if is_wanted is not None:
                stores = {key: store for key, store in stores.items() if is_wanted(key)}
            dtypes = cast.dtypes_of(stores)
        may_map = to is None and not saturate
        arrays = load_arrays(stores, dtypes, cast.options, device=place, kind=kind, may_map=may_map)
        contents.check_unchanged()
    return arrays[""] if found.holds_one_array else arrays


def _one_array(contents: Contents, cast: FloatCast) -> tuple[dict[str, Store], dict[str, DType]]:
    store, dtype = contents.arrays[""], cast.dtype
    if dtype is None and not cast.saturate:
        return contents.arrays, {}
    if dtype is not None and dtype != store.dtype and npy.is_raw(store.dtype):
        if npy.can_name(dtype) or dtype.itemsize != store.dtype.itemsize:
            raise TypeError(
                f"load: {store.name} holds raw {store.dtype.itemsize}-byte elements, which "
                f"cannot be cast to {dtype}; pass the dtype that was saved, such as bfloat16"
            )
        store = npy.reinterpreted(contents, dtype)
    return {"": store}, {
        "": result_dtype(f"load: {store.name}", store.dtype, dtype, **cast.options)
    }


def save(
    path: str | os.PathLike[str],
    arrays: Any,
    *,
    metadata: dict[str, str] | None = None,
    shard_size: int | str = "5GB",
) -> None:
    """Writes one array to a .npy file, or a dict of them to a .safetensors file.

    A path such as "model.safetensors.index.json" gives shards of up to `shard_size`, and their
    index. The arrays may be of any library, in any layout and on any device. The file appears whole
    or not at all, and replaces one that is there.
    """
    name, limit = as_path(path, "save"), as_size(shard_size, "save: shard_size")
    if name.lower().endswith(".json"):
        output_format(name)
    found = format_named(name)
    if found is None or found.create is None:
        raise ValueError(
            f"save: {name} names no format that Restride writes; "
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
