"""Streams a checkpoint into arrays that exist."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride._core._native import TensorBase
from restride._core.errors import warn_caller
from restride._core.overlap import may_overlap_itself
from restride._core.tree import flatten
from restride._files.copies import result_dtype
from restride._files.formats.interface import shown
from restride._files.loading import MAX_MEMORY
from restride._files.loop import Copy, copy_all
from restride._files.losses import Losses
from restride._files.models import Weights
from restride._files.selection import decoding_to, dequantized, lacks_scales
from restride._files.stores.memory import InMemory
from restride._files.stores.store import Store
from restride._interop.frameworks.registry import note_write
from restride._interop.ndarray import as_ndarray
from restride._interop.readers import is_array, read
from restride._interop.request import ArrayOrTensor, Request

Rename = Callable[[str], str | None]

_NAME = "load_into"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Loaded:
    """The target's names that got no value, and the checkpoint's that found no place."""

    missing: list[str]
    unexpected: list[str]


def places_in(target: Any) -> dict[str, ArrayOrTensor]:
    """The writable memory of a module's state, or of a tree of arrays, by dotted names."""
    if not isinstance(target, Mapping):
        if not callable(getattr(target, "state_dict", None)):
            raise TypeError(
                f"{_NAME}: target must be a PyTorch module or a dict of arrays, not "
                f"{type(target).__name__}; pass it first, and the path second"
            )
        target = _state_of(target)
    places = {}
    for path, leaf in flatten(target, _NAME)[0]:
        if is_array(leaf):
            name = ".".join(map(str, path))
            if name in places:
                raise ValueError(f"{_NAME}: target has two arrays called {shown(name)}; rename one")
            places[name] = read(leaf, Request(_NAME, f"target[{shown(name)}]"))
    return places


def _state_of(module: Any) -> Mapping[str, Any]:
    """A hook of `state_dict` may give copies, and to fill those would change nothing."""
    if not hasattr(module, "named_buffers"):
        raise TypeError(
            f"{_NAME}: a {type(module).__name__} is not a module; pass a dict of its arrays"
        )
    state: Mapping[str, Any] = module.state_dict(keep_vars=True)
    own = [*module.parameters(), *module.buffers()]
    identities = set(map(id, own))
    for name, x in state.items():
        if is_array(x) and id(x) not in identities and not name.endswith("_extra_state"):
            memory = getattr(x, "untyped_storage", lambda: None)()
            if not any(memory is each.untyped_storage() for each in own):
                raise TypeError(
                    f"{_NAME}: the module's state_dict() gives a copy of {shown(name)}, which "
                    "cannot be filled; call its load_state_dict with what load gives"
                )
    return {name: x for name, x in state.items() if not name.endswith("_extra_state")}


def fill(
    places: Mapping[str, ArrayOrTensor],
    opened: list[Weights],
    strict: bool,
    rename: Rename,
    path: str,
) -> Loaded:
    """Checks everything, and only then writes."""
    sources: dict[str, Store] = {}
    for weights in opened:
        for name, store in _sources(weights, places, rename):
            if sources.setdefault(name, store) is not store:
                raise ValueError(
                    f"{_NAME}: two tensors of {path} get the name {shown(name)}; change rename"
                )
    # Of tied names, the last one counts, as it would if each were written in turn.
    chosen = {_identity(place): name for name, place in places.items() if name in sources}
    missing = [name for name, place in places.items() if _identity(place) not in chosen]
    unexpected = [name for name in sources if name not in places]
    if strict and (missing or unexpected):
        faults = [
            f"{label} {_listed(names)}"
            for label, names in (("lacks", missing), ("has the unexpected", unexpected))
            if names
        ]
        raise ValueError(f"{_NAME}: {path} {', and '.join(faults)}; pass rename= or strict=False")
    losses = Losses()
    copies = [_copy(name, places[name], sources[name], losses) for name in chosen.values()]
    if cut := [name for name in chosen.values() if _drops_fractions(places[name], sources[name])]:
        warn_caller(
            f"{_NAME}: {path} has floats for {_listed(cut)}, where the target has integers, so "
            "their fractions are dropped; give the target floats there, or skip them with rename=",
            RuntimeWarning,
        )
    for name in chosen.values():
        if isinstance(place := places[name], TensorBase):
            note_write(place)
    copy_all(copies, MAX_MEMORY)
    if losses.overflows:
        warn_caller(
            f"{_NAME}: {losses.overflows.total():,} of the values are out of the range of their "
            f"targets' dtypes, in {_listed(list(losses.overflows))}; give those a wider dtype",
            RuntimeWarning,
        )
    return Loaded(missing, unexpected)


def _sources(
    weights: Weights, places: Mapping[str, ArrayOrTensor], rename: Rename
) -> Iterable[tuple[str, Store]]:
    def new_name(name: str) -> str | None:
        if not ((new := rename(weights.prefix + name)) is None or isinstance(new, str)):
            raise TypeError(
                f"{_NAME}: rename gave {new!r} for {shown(name)}; return a str, or None to skip it"
            )
        return new

    def stays_raw(name: str, parts: list[str]) -> bool:
        return all(new_name(part) in places for part in parts) or new_name(name) is None

    for name in weights.scaled.orphans:
        place = None if (new := new_name(name)) is None else places.get(new)
        if place is not None and place.dtype != weights.contents.arrays[name].dtype:
            raise lacks_scales(name, weights)
    scaled = weights.scaled.weights
    raw = {name for name, weight in scaled.items() if stays_raw(name, weight.parts)}
    skipped = {part for name in raw if new_name(name) is None for part in scaled[name].parts}
    arrays = dequantized(weights, raw) if len(raw) < len(scaled) else weights.contents.arrays
    named = ((new_name(name), store) for name, store in arrays.items() if name not in skipped)
    return [(name, store) for name, store in named if name is not None]


def _copy(name: str, place: ArrayOrTensor, source: Store, losses: Losses) -> Copy:
    subject = f"{_NAME}: target[{shown(name)}]"
    if place.shape != source.shape:
        raise ValueError(
            f"{subject} has shape {place.shape} but {source.name} has {source.shape}; "
            "build the model from the checkpoint's own config, or skip the tensor with rename="
        )
    if not place.flags.writeable if isinstance(place, np.ndarray) else place.readonly:
        raise ValueError(f"{subject} is read-only; call load, which makes new arrays")
    if isinstance(place, np.ndarray) or place._storage.is_host:
        place = as_ndarray(place, subject, writes=True)
        if not place.flags.c_contiguous and may_overlap_itself(
            place.shape, place.strides, place.itemsize
        ):
            raise ValueError(f"{subject} has elements that overlap one another; make it contiguous")
    if source.scheme:
        if "float" not in place.dtype.name or place.dtype.itemsize == 1:
            raise TypeError(
                f"{subject} is {place.dtype}, and has no place for its scales; "
                "make it a wider float"
            )
        source = decoding_to(source, place.dtype)
    if source.dtype == place.dtype:
        return Copy(InMemory(place, subject), source)
    result_dtype(f"{_NAME}: {shown(name)} of {source.name}", source.dtype, place.dtype)
    return Copy(
        InMemory(place, subject), source, watcher=losses.watcher([name], counts_underflows=False)
    )


def _drops_fractions(place: ArrayOrTensor, source: Store) -> bool:
    return place.dtype.kind in "biu" and "float" in source.dtype.name


def _identity(place: ArrayOrTensor) -> Hashable:
    if isinstance(place, np.ndarray):
        start: Hashable = place.__array_interface__["data"][0]
    else:
        storage = place._storage
        start = storage.address + place._offset
        if not storage.is_host:
            start = start, storage.device_id, storage.address or id(storage)
    return (start if place.nbytes else id(place)), place.shape, place.strides, place.dtype


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return ", ".join(map(shown, names[:_MOST_NAMED])) + more
