"""Brings stores into new arrays, on any device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.cast import NO_CAST, Cast
from restride._core.dtypes import DType
from restride._files.blocks import whole
from restride._files.copies import as_kind, converted, new_array, views_of
from restride._files.file import File, InputFile
from restride._files.formats.interface import shown
from restride._files.loop import Copy, copy_all
from restride._files.runs import SMALL_BYTES, runs_of
from restride._files.stores.dense import DenseFile
from restride._files.stores.memory import InMemory
from restride._files.stores.packed import PackedFile
from restride._files.stores.quantized import Decoder
from restride._files.stores.store import Scratch, Store, Transposed
from restride._interop.frameworks.adapter import Framework
from restride._quantize.quantized import Parts, assemble
from restride._runtime.device import CPU, Device

MAX_MEMORY = 2**24
_MOST_MAPS = 4096  # Linux allows a process 65,530. Further files are read.


def load_arrays(
    stores: Mapping[str, Store],
    dtypes: Mapping[str, DType],
    cast: Cast,
    *,
    device: Device,
    framework: Framework,
    may_map: bool,
) -> dict[str, Any]:
    """Those named in `dtypes` are cast. The rest are maps of their files, where they `may_map`."""
    sources = dict(stores)
    # Quantised arrays that are not to be decoded come as the bytes of their blocks.
    blocks = {n: s for n, s in sources.items() if type(s) is Decoder and n not in dtypes}
    sources |= {name: store.data for name, store in blocks.items()}
    pairs = _as_pairs(sources) if framework.has_pairs else []
    _narrow_integers(sources, framework)
    ties = _take_ties(sources, dtypes)
    turned = {name: store for name, store in sources.items() if type(store) is Transposed}
    sources |= {name: store.base for name, store in turned.items()}
    arrays = (
        _map(
            {n: s for n, s in sources.items() if n not in dtypes} if dtypes else sources, framework
        )
        if may_map and device is CPU
        else {}
    )
    if len(arrays) < len(sources):
        rest = {name: store for name, store in sources.items() if name not in arrays}
        arrays |= _read(rest, dtypes, cast, device, framework)
    for name, store in turned.items():
        arrays[name] = arrays[name].transpose(store.axes)
    results: dict[str, Any] = {}
    try:
        for name in stores:
            results[name] = (
                results[ties[name]]
                if name in ties
                else as_kind(arrays.pop(name), framework, "load")
            )
    except (TypeError, BufferError) as error:
        subject = f"{shown(name)} of {stores[name].name}" if name else stores[name].name
        error.add_note(f"load was reading {subject} as kind={framework.kind!r}")
        raise
    for name in pairs:
        results[name] = framework.as_pairs(results[name])
    for name, coded in blocks.items():
        results[name] = assemble(coded.blocking, Parts(results[name]), coded.data.nbytes)
    return results


def _take_ties(stores: dict[str, Store], dtypes: Mapping[str, DType]) -> dict[str, str]:
    """Removes each name whose store an earlier name has too, and returns that one for it."""
    if len(set(stores.values())) == len(stores):
        return {}
    first: dict[object, str] = {}
    ties = {name: first.setdefault((store, name in dtypes), name) for name, store in stores.items()}
    ties = {name: earlier for name, earlier in ties.items() if earlier != name}
    for name in ties:
        del stores[name]
    return ties


def _map(stores: Mapping[str, Store], framework: Framework) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    maps: dict[File, tuple[NDArray[np.uint8], Callable[..., Any]]] = {}
    for name, store in stores.items():
        if type(store) is DenseFile:
            if store.file not in maps:
                if len(maps) == _MOST_MAPS or not isinstance(store.file, InputFile):
                    continue
                pages = store.file.map()
                maps[store.file] = pages, views_of(pages, framework)
            pages, small_view = maps[store.file]
            if 0 < store.nbytes < SMALL_BYTES:
                arrays[name] = small_view(store.shape, store.dtype, store.offset)
            else:
                arrays[name] = np.ndarray(store.shape, store.dtype, pages, store.offset)
    return arrays


def _read(
    stores: Mapping[str, Store],
    dtypes: Mapping[str, DType],
    cast: Cast,
    device: Device,
    framework: Framework,
) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    copies = []
    for is_cast in (True, False):
        wanted = (
            (name, store, None, dtypes[name] if is_cast else _own_dtype(store, device))
            for name, store in stores.items()
            if (name in dtypes) is is_cast
        )
        for run in runs_of(wanted, joins=device is CPU):
            src = run.src
            array = new_array(src.shape, run.dtype, device, "load", framework)
            copies.append(
                Copy(InMemory(array, "load: the result"), src, None, cast if is_cast else NO_CAST)
            )
            if len(run.names) == 1:
                arrays[run.names[0]] = array
                continue
            start, dtype, itemsize = 0, run.dtype, run.dtype.itemsize
            view = views_of(array.view(np.uint8), framework)
            for name, store, end in zip(run.names, run.sources, run.ends, strict=True):
                arrays[name], start = view(store.shape, dtype, start * itemsize), end
    copy_all(copies, MAX_MEMORY)
    return arrays


def _own_dtype(store: Store, device: Device) -> DType:
    return store.dtype if device is CPU or store.dtype.isnative else store.dtype.newbyteorder("=")


def _as_pairs(stores: dict[str, Store]) -> list[str]:
    """Puts the bytes of float4 arrays in their place, for a framework that has only pairs."""
    names = []
    for name, store in stores.items():
        if (
            type(store) is PackedFile
            and store.dtype.name == "float4_e2m1fn"
            and store.shape[-1] % 2 == 0
        ):
            shape, raw = (*store.shape[:-1], store.shape[-1] // 2), store.raw
            stores[name] = DenseFile(raw.file, raw.offset, shape, raw.dtype)
            names.append(name)
    return names


def _narrow_integers(stores: dict[str, Store], framework: Framework) -> None:
    """A framework may lack 64-bit integers. Those that fit its narrower ones take their place."""
    if framework.narrowed(np.zeros(1, np.int64)).itemsize == 8:
        return
    for name, store in stores.items():
        if store.dtype.kind in "iu" and store.dtype.itemsize == 8:
            values = store.read(whole(store.shape), Scratch())
            narrow = framework.narrowed(converted(values, store.dtype.newbyteorder("=")))
            if narrow.itemsize < 8:
                stores[name] = InMemory(narrow, store.name)
