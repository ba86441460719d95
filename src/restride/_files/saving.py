"""Writes stores to a new file of any format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from restride._core.cast import NO_CAST, Cast
from restride._core.dtypes import DType
from restride._files.atomic import Drafts
from restride._files.formats.interface import Format, Outline, shown
from restride._files.formats.safetensors import DTYPES, METADATA, check_holds, code_of
from restride._files.loop import Copy, copy_all
from restride._files.losses import Losses
from restride._files.runs import runs_of
from restride._files.stores.memory import InMemory
from restride._files.stores.opened import store_of
from restride._files.stores.packed import PackedFile
from restride._files.stores.store import Store
from restride._interop.frameworks.registry import framework_of
from restride._interop.request import Request

MAX_MEMORY = 2**26


def copies_into(
    places: Mapping[str, Store],
    sources: Mapping[str, Store],
    cast: Cast = NO_CAST,
    losses: Losses | None = None,
) -> list[Copy]:
    """Each source goes to the place of its name."""
    copies = []
    wanted = ((name, sources[name], dst, dst.dtype) for name, dst in places.items())
    for run in runs_of(wanted):
        watcher = None if losses is None else losses.watcher(run.names, run.ends)
        copies.append(Copy(run.dst, run.src, None, cast, watcher))
    return copies


def _memory_for(stores: Mapping[str, Store]) -> int:
    """`save` has no option for this, so it makes room for the largest chunks."""
    chunked = (store for store in stores.values() if store.chunks)
    return MAX_MEMORY + max((2 * store.workspace(1) for store in chunked), default=0)


def stores_of(arrays: Mapping[Any, Any]) -> tuple[dict[str, Store], dict[str, tuple[Any, DType]]]:
    """The tensors of a new checkpoint, and the shapes and dtypes of those given as their bytes."""
    stores: dict[str, Store] = {}
    packed = {}
    for name, x in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"save: a tensor's name must be a str, not {name!r}; rename it")
        if name == METADATA:
            raise ValueError(
                f"save: the format reserves the name {METADATA}; pass metadata= instead"
            )
        if type(x) is np.ndarray and code_of(x.dtype):
            stores[name] = InMemory(x, "save: an array")
            continue
        request = Request("save", f"arrays[{shown(name)}]")
        if isinstance(x, Mapping):
            raise TypeError(
                f"{request} is a dict, and the format is flat; join the keys, as in 'a.b'"
            )
        if (raw := framework_of(x).bytes_of_pairs(x)) is not None:
            *outer, pairs = x.shape or (1,)
            packed[name] = (*outer, 2 * pairs), DTYPES["F4"]
            x = raw.reshape(-1)
        store = stores[name] = store_of(x, request)
        check_holds(request, store.shape, store.dtype)
    return stores, packed


def checked_metadata(metadata: object) -> dict[str, str] | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"save: metadata must be a dict, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(
                f"save: metadata maps text to text, but has {shown(key)}: {shown(value)}; "
                "use str() or json.dumps()"
            )
    return dict(metadata)


def write(found: Format, path: str, outline: Outline, stores: Mapping[str, Store]) -> None:
    """The file replaces one that is there, and is on disk before it has its name."""
    assert found.create is not None
    with Drafts(overwrite=True) as drafts:
        places = found.create(path, outline, drafts)
        for name, place in places.items():
            if type(place) is PackedFile and stores[name].dtype != place.dtype:
                places[name] = place.raw
        copy_all(copies_into(places, stores), _memory_for(stores))
        drafts.commit()
