"""`to` and `copyto` on trees of arrays."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from restride._api.any_array import read_pair
from restride._api.native import blocks_on_host
from restride._copy.aliases import find_ties, identity_of
from restride._copy.allocation import check_plain_bytes
from restride._copy.batch import copy_all, new_copies
from restride._copy.description import Call, Copy, NewCopy, device_of, read_call, read_cast
from restride._copy.export import export, hand_over
from restride._copy.single import describe, describe_new, new_copy, source_for
from restride._core._native import TensorBase, to_if_plain
from restride._core.cast import NO_CAST, Cast
from restride._core.dtypes import DType
from restride._core.errors import NotAnArrayError
from restride._core.patterns import Patterns, read_patterns
from restride._core.tree import Path, dotted, flatten, name_leaf, paired_leaves
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import Kind, check_kind, note_write
from restride._interop.ndarray import as_tensor
from restride._interop.readers import is_array, read
from restride._interop.request import Request
from restride._runtime.device import Device, DeviceLike, usable_device
from restride._runtime.event import Event
from restride._runtime.stream import Stream
from restride._tensor import Tensor

_LEAF = Request("to", "the array", is_source=True, may_copy=True)
_BLOCKING = Call("to")
_LEAF_ERRORS = (TypeError, ValueError, BufferError, OverflowError)


def to(
    tree: Any,
    device: DeviceLike = None,
    dtype: Any = None,
    *,
    stream: Stream | object | None = None,
    non_blocking: bool = False,
    borrow: bool = False,
    kind: Kind = None,
    keep: Patterns = (),
    saturate: bool = False,
) -> Any:
    """The same tree with a new Tensor for each array, on `device` or else beside the array.

    >>> moved = to({"weight": np.ones((2, 3)), "steps": np.array(7), "name": "head"}, None, "f2")
    >>> moved["weight"].dtype, moved["steps"].item(), moved["name"]
    (dtype('float16'), 7, 'head')

    A tree is an array, or nested dicts, lists and tuples, whose other leaves pass through. `dtype`
    and `saturate` apply to the floats only, and not to those whose dotted path matches a pattern in
    `keep`, such as "*norm*". With a `kind`, the results are that framework's arrays.

    Each copy is dense, in its array's memory order. Tied arrays stay tied, and so does a view that
    lies within another array. Small arrays travel together.

    The other options are those of `copyto`. A non-blocking download lands in pinned memory.
    """
    if blocks_on_host(device, stream, non_blocking, borrow):
        converted = to_if_plain(tree, dtype, saturate, kind, keep)
        if converted is not None:
            return converted
    cast = read_cast("to", dtype, saturate=saturate)
    call = read_call("to", stream, non_blocking, borrow)
    device = None if device is None else usable_device(device, "to")
    framework, is_kept = check_kind(kind, device, "to"), read_patterns(keep, "keep", "to")
    leaves, rebuild = flatten(tree, "to")

    wanted, places = _describe_leaves(leaves, device, cast, is_kept, framework, call)
    ties = find_ties([new.src for new in wanted], [new.cast is NO_CAST for new in wanted])
    copies = iter(new_copies([new for i, new in enumerate(wanted) if i not in ties], device, call))
    results: list[Any] = [None if i in ties else next(copies) for i in range(len(wanted))]
    for i, tie in ties.items():
        results[i] = tie.view_of(results[tie.base], wanted[i].src.shape)
    moved = (
        (path, leaf if place is None else results[place])
        for (path, leaf), place in zip(leaves, places, strict=True)
    )
    if kind is None:
        return rebuild(leaf for _, leaf in moved)
    return rebuild(_exported(list(moved), lambda x: hand_over(x, framework, "to"), "to"))


def _describe_leaves(
    leaves: list[tuple[Path, Any]],
    device: Device | None,
    cast: Cast,
    is_kept: Callable[[str], bool] | None,
    framework: Framework,
    call: Call,
) -> tuple[list[NewCopy], list[int | None]]:
    """A copy for each distinct array, and for each leaf its place among those, if it has one."""
    wanted: list[NewCopy] = []
    sources: dict[int, TensorBase] = {}  # by the leaf's id. They keep the identities valid.
    known: dict[bool, dict[Hashable, int]] = {True: {}, False: {}}  # those cast, and the others

    def place_of(path: Path, leaf: Any) -> int:
        if (source := sources.get(id(leaf))) is None:
            source = sources[id(leaf)] = source_for(
                as_tensor(read(leaf, _LEAF), _LEAF), device, call
            )
        changes = cast.target_for(source.dtype) != source.dtype or cast.options.saturate
        is_cast = changes and _is_float(source.dtype) and not (is_kept and is_kept(dotted(path)))
        place = known[is_cast].setdefault(identity_of(source), len(wanted))
        if place == len(wanted):
            origin = device_of(source, "to")  # refuses memory that no device of ours can reach
            own = cast if is_cast else NO_CAST
            wanted.append(describe_new(source, device or origin, own, "K", _BLOCKING))
            check_plain_bytes(wanted[-1].dtype, "to")
        return place

    places = []
    for path, leaf in leaves:
        try:
            is_moved = is_array(leaf) and not _passes_through(leaf, framework)
            places.append(place_of(path, leaf) if is_moved else None)
        except _LEAF_ERRORS as error:
            name_leaf(error, path, "to")
            raise
    return wanted, places


def _passes_through(leaf: Any, framework: Framework) -> bool:
    """Text and dates stay as they are where the framework has no dtype for them."""
    is_text_or_date = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SUmM"
    return is_text_or_date and not framework.has_dtype(leaf.dtype)


@functools.lru_cache(64)
def _is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.isbuiltin == 2 and "float" in dtype.name)


def copyto(dst: Any, src: Any, cast: Cast, casting: str, call: Call) -> Event:
    """For a `dst` that is a dict, a list or a tuple."""
    if not _holds_arrays(dst) and len(dst):
        raise NotAnArrayError(
            f"copyto: dst must be an array that can share its memory, or a tree of them, not "
            f"{type(dst).__name__} without any; write into a new array, and store that"
        )
    # Private, since one of them may be a leaf of dst too.
    queued = Call("copyto", non_blocking=call.non_blocking)
    cast = cast._replace(
        factors=tuple(new_copy(x, None, NO_CAST, "K", queued) for x in cast.factors)
    )
    copies = []
    for path, target, source in list(paired_leaves(dst, src, "copyto")):
        try:
            if is_array(target, may_hold_objects=True):
                copies.append(_describe_leaf(target, source, cast, casting))
            elif _holds_arrays(source):
                raise TypeError(
                    f"copyto: src has an array but dst has {type(target).__name__}; "
                    "give both trees the same structure"
                )
        except _LEAF_ERRORS as error:
            name_leaf(error, path, "copyto")
            raise
    event = copy_all(copies, call)
    for copy in copies:
        note_write(copy.dst)
    return event


def _describe_leaf(dst: Any, src: Any, cast: Cast, casting: str) -> Copy:
    if isinstance(src, Mapping) or (src is None and getattr(dst, "dtype", None) != "O"):
        raise TypeError(
            f"copyto: dst has an array but src has {type(src).__name__}; "
            "give both trees the same structure"
        )
    target, source, casting = read_pair(dst, src, cast, casting)
    for array in (target, source):
        device_of(array, "copyto")  # refuses memory that no device of ours can reach
    return describe(target, source, cast, Call("copyto"), casting)


def _holds_arrays(tree: Any) -> bool:
    return any(is_array(leaf, may_hold_objects=True) for _, leaf in flatten(tree, "copyto")[0])


def as_kind(tree: Any, kind: Kind, operation: str) -> Any:
    """The tree with its Tensors as that library's arrays."""
    if kind is None:
        return tree
    leaves, rebuild = flatten(tree, operation)
    return rebuild(_exported(leaves, lambda x: export(x, kind, None, operation), operation))


def _exported(
    leaves: list[tuple[Path, Any]], convert: Callable[[TensorBase], Any], operation: str
) -> list[Any]:
    """A Tensor that is there twice is converted once."""
    arrays = {}
    for path, leaf in leaves:
        if isinstance(leaf, Tensor) and id(leaf) not in arrays:
            try:
                arrays[id(leaf)] = convert(leaf)
            except _LEAF_ERRORS as error:
                name_leaf(error, path, operation)
                raise
    return [arrays.get(id(leaf), leaf) for _, leaf in leaves]
