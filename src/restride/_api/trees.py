"""`to` and `copyto` on trees of arrays."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from restride._api.any_array import read_pair
from restride._core._native import TensorBase
from restride._core.dtypes import DType, as_dtype, is_engine_dtype
from restride._core.errors import NotAnArrayError
from restride._core.tree import flatten, name_leaf, paired_leaves
from restride._interop.frameworks.registry import note_write
from restride._interop.ndarray import as_tensor
from restride._interop.readers import is_array, read
from restride._interop.request import Request
from restride._runtime.device import CPU, Device, usable_device
from restride._runtime.event import Event
from restride._runtime.stream import Stream
from restride._tensor import Tensor
from restride._transfer.aliases import find_ties, identity_of, tied_view
from restride._transfer.copy import allocate, device_of, is_nowhere, new_copy, vetted
from restride._transfer.export import export
from restride._transfer.factors import read_factor
from restride._transfer.job import Job, job_of
from restride._transfer.many import Pair, copy_all, disentangled, new_copies, snapshot

_LEAF = Request("to", "the array", is_source=True, may_copy=True)
_LEAF_ERRORS = (TypeError, ValueError, BufferError, OverflowError)


def to(
    tree: Any,
    device: Device | str | None = None,
    dtype: Any = None,
    *,
    stream: Stream | object | None = None,
    non_blocking: bool = False,
    borrow: bool = False,
) -> Any:
    """The same tree with a new Tensor for each array, on `device` or else beside the array.

    >>> moved = to({"weight": np.ones((2, 3)), "steps": np.array(7), "name": "head"}, None, "f2")
    >>> moved["weight"].dtype, moved["steps"].item(), moved["name"]
    (dtype('float16'), 7, 'head')

    A tree is an array, or nested dicts, lists and tuples, whose other leaves pass through. `dtype`
    casts the floats only. Each copy is dense, in its array's memory order. Tied arrays stay tied,
    and so does a view that lies within another array. Small arrays travel together.

    The other options are those of `copyto`. A non-blocking download lands in pinned memory.
    """
    job = job_of("to", "unsafe", False, "trunc", non_blocking, borrow)
    if device is not None:
        device = usable_device(device, "to")
    if dtype is not None:
        dtype = as_dtype(dtype, "to")
    leaves, rebuild = flatten(tree, "to")
    sources: list[TensorBase] = []
    by_leaf: dict[int, int] = {}  # both give an index into `sources`
    by_identity: dict[Hashable, int] = {}
    kept = []  # an identity means nothing once its memory is freed
    for path, leaf in leaves:
        if id(leaf) in by_leaf or not is_array(leaf):
            continue
        try:
            kept.append(source := as_tensor(read(leaf, _LEAF), _LEAF))
            by_leaf[id(leaf)] = by_identity.setdefault(identity_of(source), len(sources))
            if by_leaf[id(leaf)] == len(sources):
                sources.append(_castable(source, dtype, device))
        except _LEAF_ERRORS as error:
            name_leaf(error, path, "to")
            raise

    ties = find_ties(sources)
    moved = {index: source for index, source in enumerate(sources) if index not in ties}
    dtypes = [_result_dtype(source.dtype, dtype) for source in moved.values()]
    copies = new_copies(list(moved.values()), dtypes, device, job, stream)
    results = dict(zip(moved, copies, strict=True))
    for index, tie in ties.items():
        results[index] = tied_view(results[tie.base], sources[index].shape, tie)
    return rebuild(results[by_leaf[id(x)]] if id(x) in by_leaf else x for _, x in leaves)


def _result_dtype(source: DType, dtype: DType | None) -> DType:
    return dtype if dtype is not None and _is_float(source) else source


@functools.lru_cache(64)
def _is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.isbuiltin == 2 and "float" in dtype.name)


def _castable(source: TensorBase, dtype: DType | None, device: Device | None) -> TensorBase:
    """`source`, or NumPy's cast of it where the engine has none."""
    storage = source._storage
    if dtype is None and (storage.is_host or storage.nbytes is not None):
        return source
    if device is not None and not storage.is_host and is_nowhere(storage):
        source = allocate(source.shape, None, source.dtype, CPU, "to", False)  # it opens no GPU
    device_of(source, "to")  # refuses memory that no device of ours can reach
    dtype = _result_dtype(source.dtype, dtype)
    if dtype == source.dtype or (is_engine_dtype(dtype) and is_engine_dtype(source.dtype)):
        return source
    return new_copy(source, device and CPU, dtype, "K", Job("to"), None)


def copyto(dst: Any, src: Any, scale: Any, shift: Any, job: Job, stream: object) -> Event:
    """For a `dst` that is a dict, a list or a tuple."""
    if dst and not _holds_arrays(dst):
        raise NotAnArrayError(
            f"copyto: dst must be an array that can share its memory, or a tree of them, not "
            f"{type(dst).__name__} without any; write into a new array, and store that"
        )
    if scale is not None or shift is not None:
        # Private, since one of them may be a leaf of dst too.
        scale = snapshot(read_factor(scale, "scale", "copyto"), job)
        shift = snapshot(read_factor(shift, "shift", "copyto"), job)
    pairs = []
    for path, target, source in list(paired_leaves(dst, src, "copyto")):
        try:
            if is_array(target, may_hold_objects=True):
                pairs.append(_pair(target, source, scale, shift, job))
            elif _holds_arrays(source):
                raise TypeError(
                    f"copyto: src has an array but dst has {type(target).__name__}; "
                    "give both trees the same structure"
                )
        except _LEAF_ERRORS as error:
            name_leaf(error, path, "copyto")
            raise
    event = copy_all(disentangled(pairs, job), job._replace(casting="unsafe"), stream)
    for pair in pairs:
        if isinstance(pair.dst, TensorBase):
            note_write(pair.dst)
    return event


def _pair(dst: Any, src: Any, scale: Any, shift: Any, job: Job) -> Pair:
    if isinstance(src, Mapping) or (src is None and getattr(dst, "dtype", None) != "O"):
        raise TypeError(
            f"copyto: dst has an array but src has {type(src).__name__}; "
            "give both trees the same structure"
        )
    target, source, job = read_pair(dst, src, scale, shift, job)
    return Pair(*vetted(target, source, job), job.factors)


def _holds_arrays(tree: Any) -> bool:
    return any(is_array(leaf, may_hold_objects=True) for _, leaf in flatten(tree, "copyto")[0])


def as_kind(tree: Any, kind: str | None, operation: str) -> Any:
    """The tree with its Tensors as that library's arrays."""
    if kind is None:
        return tree
    leaves, rebuild = flatten(tree, operation)
    arrays = {}
    for path, leaf in leaves:
        if isinstance(leaf, Tensor) and id(leaf) not in arrays:
            try:
                arrays[id(leaf)] = export(leaf, kind, None, operation)
            except _LEAF_ERRORS as error:
                name_leaf(error, path, operation)
                raise
    return rebuild(arrays.get(id(leaf), leaf) for _, leaf in leaves)
