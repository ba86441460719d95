"""`to` and `copyto` on trees of arrays."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from restride._api.any_array import read_pair
from restride._api.tables import holds_integers
from restride._copy.aliases import find_ties, identity_of
from restride._copy.allocation import check_plain_bytes
from restride._copy.batch import copy_all, new_copies
from restride._copy.description import Call, Copy, NewCopy, device_of, read_call, read_cast
from restride._copy.export import export, hand_over
from restride._copy.single import describe, describe_new, new_copy, source_for
from restride._core._native import TensorBase, to_if_plain
from restride._core.cast import NO_CAST, Cast
from restride._core.dtypes import DType
from restride._core.errors import NotAnArrayError, warn_caller
from restride._core.patterns import Patterns, read_patterns
from restride._core.tree import (
    LEAF_ERRORS,
    Opened,
    Path,
    dotted,
    flatten,
    is_branch,
    name_leaf,
    naming_leaf,
    open_plain,
    paired_leaves,
    spelled,
)
from restride._interop.containers import hides_arrays, open_node, warn_of_hidden_arrays
from restride._interop.frameworks import dynamo
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import (
    FRAMEWORKS,
    NUMPY,
    Kind,
    check_kind,
    framework_named,
    framework_of,
    note_write,
)
from restride._interop.ndarray import as_tensor
from restride._interop.readers import is_array, read_for
from restride._interop.request import Request
from restride._runtime.device import CPU, HOST_TYPE, Device, DeviceLike, usable_device
from restride._runtime.event import Event
from restride._runtime.stream import Stream, blocks_on_host
from restride._tensor import Tensor

if TYPE_CHECKING:
    import jax
    import torch

    from restride._api.hints import Array

_LEAF = Request("to", "the array", is_source=True, may_copy=True)
_BLOCKING = Call("to")


class _Keywords(TypedDict, total=False):
    """For the overloads, which differ in the other arguments."""

    stream: Stream | object | None
    non_blocking: bool
    borrow: bool
    keep: Patterns
    saturate: bool


@overload
def to(
    tree: "Array",
    device: DeviceLike = None,
    dtype: Any = None,
    *,
    kind: Literal["numpy"],
    **options: Unpack[_Keywords],
) -> NDArray[Any]: ...
@overload
def to(
    tree: "Array",
    device: DeviceLike = None,
    dtype: Any = None,
    *,
    kind: Literal["torch"],
    **options: Unpack[_Keywords],
) -> "torch.Tensor": ...
@overload
def to(
    tree: "Array",
    device: DeviceLike = None,
    dtype: Any = None,
    *,
    kind: Literal["jax"],
    **options: Unpack[_Keywords],
) -> "jax.Array": ...
@overload
def to(
    tree: "Array",
    device: DeviceLike = None,
    dtype: Any = None,
    *,
    kind: Literal["tensor"] | None = None,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def to(
    tree: Any,
    device: DeviceLike = None,
    dtype: Any = None,
    *,
    kind: Kind = None,
    **options: Unpack[_Keywords],
) -> Any: ...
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
    """Copies every array in a dict or another container to a device, a dtype or a framework.

    Use it on a model's weights, an optimiser's state or a batch. Tied arrays stay tied, and so does
    a view that lies within another array. Small arrays cross to a device together.

    Parameters
    ----------
    tree
        An array, or any nesting of dicts, lists and tuples. Leaves that are not arrays pass
        through. With a `kind`, it may also hold dataclasses, and classes that are registered with
        PyTorch's or JAX's pytrees.
    device
        Where the copies go. The default leaves each on the device of its original.
    dtype
        The dtype that arrays of floats are cast to. Other arrays keep theirs.
    stream
        The stream on which a device's copies run. The default is the device's own.
    non_blocking
        Return as soon as the copies are queued. Whatever reads a result waits for it. A download
        then lands in pinned memory.
    borrow
        With `non_blocking`, your promise not to change the arrays until the copies are done.
    kind
        The framework of the results: "numpy", "torch", "jax", "cupy" or "tensor". None gives
        Tensors too, but does not open dataclasses and registered classes.
    keep
        Shell patterns, such as "*norm*", for arrays that are moved but not cast. They are matched
        with an array's keys and indices, joined by dots.
    saturate
        Clamp floats to the finite range of their dtype, instead of letting them overflow.

    Returns
    -------
    array or container
        The same structure, with a new dense array for each array, in the same memory order.

    Raises
    ------
    TypeError
        If an array has a mask, or the framework lacks its dtype. The message gives its path.
    ValueError
        If the device or the kind is unknown, the framework cannot use that device, or the tree
        contains itself.

    Warns
    -----
    UserWarning
        If an object that cannot be opened holds arrays, or the cast rounds a counter, such as an
        optimiser's step.

    Examples
    --------
    >>> state = {"weight": np.ones((2, 3)), "norm": np.ones(3), "steps": np.array(7), "name": "a"}
    >>> moved = rs.to(state, "cpu", "float16", kind="numpy", keep="norm")
    >>> [str(moved[key].dtype) for key in ("weight", "norm", "steps")], moved["name"]
    (['float16', 'float64', 'int64'], 'a')
    """
    if dynamo.is_compiling():
        options = {"stream": stream, "non_blocking": non_blocking, "borrow": borrow, "kind": kind}
        return dynamo.run_eagerly(to, tree, device, dtype, keep=keep, saturate=saturate, **options)
    if blocks_on_host(device, stream, non_blocking, borrow):
        converted = to_on_host(tree, dtype, saturate, kind, keep)
        if converted is not None:
            return converted
    cast = read_cast("to", dtype, saturate=saturate)
    call = read_call("to", stream, non_blocking, borrow)
    device = None if device is None else usable_device(device, "to")
    check_kind(kind, device, "to")
    moved = move_tree(tree, device, cast, read_patterns(keep, "keep", "to"), kind, call)
    return moved.as_kind(kind, "to")


def to_on_host(tree: Any, dtype: Any, saturate: Any, kind: Any, keep: Any) -> Any:
    """The whole of a blocking `to`, for a plain tree of host arrays. Otherwise None."""
    framework = FRAMEWORKS.get(kind) if type(kind) is str else None
    if framework is None or framework.is_made_natively:
        return to_if_plain(tree, dtype, saturate, kind, keep)
    if not framework.can_hold(HOST_TYPE):
        return None
    arrays = to_if_plain(tree, dtype, saturate, "numpy", keep)
    try:
        return None if arrays is None else _handed_over(arrays, framework)
    except TypeError:
        return None  # the general path lets text through, and names any other leaf


def _handed_over(node: Any, framework: Framework) -> Any:
    """For what `to_if_plain` has made, whose dicts and lists are new."""
    if type(node) is np.ndarray:
        framework.check_dtype(node.dtype, "to")
        return framework.wrap_new(node, "to")
    if isinstance(node, dict):
        for key, part in node.items():
            node[key] = _handed_over(part, framework)
    elif type(node) in (list, tuple):
        return type(node)([_handed_over(part, framework) for part in node])
    return node


class Moved(NamedTuple):
    """A tree of new Tensors, taken apart."""

    leaves: list[tuple[Path, Any]]
    rebuild: Callable[[Iterable[Any]], Any]
    subclasses: dict[Path, Callable[[Any], Any]]  # what gives an export its original's class
    is_private: bool = True  # no other code has seen the Tensors

    def as_kind(self, kind: Kind, operation: str) -> Any:
        """The tree, with that library's arrays. A Tensor that is there twice is exported once."""
        if kind is None:
            return self.rebuild(leaf for _, leaf in self.leaves)
        framework, results = framework_named(kind), []
        arrays: dict[int, Any] = {}
        for path, leaf in self.leaves:
            if isinstance(leaf, Tensor):
                if id(leaf) not in arrays:
                    with naming_leaf(path, operation):
                        arrays[id(leaf)] = self._export(leaf, framework, operation)
                leaf = arrays[id(leaf)]
                if path in self.subclasses:
                    leaf = self.subclasses[path](leaf)
            results.append(leaf)
        return self.rebuild(results)

    def _export(self, tensor: Tensor, framework: Framework, operation: str) -> Any:
        if passes_through(tensor.dtype, framework):
            framework = NUMPY
        if self.is_private:
            return hand_over(tensor, framework, operation)
        return export(tensor, framework.kind, None, operation)

    def transformed(self, transform: Callable[[Any], Any], kind: Kind, operation: str) -> "Moved":
        """A subclass stays with its Tensor, or with one of its shape that has taken its place."""
        tree = transform(self.as_kind(None, operation))
        if kind is None:
            return Moved([((), tree)], _first, {})
        leaves, rebuild = flatten(tree, operation, open_node)
        before, subclasses = dict(self.leaves), {}
        places = {id(leaf): path for path, leaf in self.leaves}
        for path, leaf in leaves if self.subclasses else ():
            origin = path if before.get(path) is leaf else places.get(id(leaf), path)
            is_like = isinstance(leaf, Tensor) and origin in self.subclasses
            if is_like and leaf.shape == before[origin].shape:
                subclasses[path] = self.subclasses[origin]
        return Moved(leaves, rebuild, subclasses, False)


def _first(leaves: Iterable[Any]) -> Any:
    return next(iter(leaves))


def move_tree(
    tree: Any,
    device: Device | None,
    cast: Cast,
    is_kept: Callable[[str], bool] | None,
    kind: Kind,
    call: Call,
) -> Moved:
    """`to`, with its arguments read, and up to the export of its results."""
    framework = framework_named(kind)
    leaves, rebuild = flatten(tree, "to", open_plain if kind is None else open_node)
    wanted, places = _describe_leaves(leaves, device, cast, is_kept, framework, call)
    ties = find_ties([new.src for new in wanted], [new.cast is NO_CAST for new in wanted])
    untied = [new for i, new in enumerate(wanted) if i not in ties]
    copies = iter(new_copies(untied, device, call, framework))
    results: list[Any] = [None if i in ties else next(copies) for i in range(len(wanted))]
    for i, tie in ties.items():
        results[i] = tie.view_of(results[tie.base], wanted[i].src.shape)
    subclasses = {}
    for index, place in enumerate(places):
        if place is not None:
            path, leaf = leaves[index]
            leaves[index] = path, results[place]
            if framework_of(leaf) is framework and (subclass := framework.find_subclass(leaf)):
                subclasses[path] = subclass
    return Moved(leaves, rebuild, subclasses)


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
    # By the leaf's id, and whether it may be cast. They keep the identities valid.
    sources: dict[tuple[int, bool], TensorBase] = {}
    known: dict[bool, dict[Hashable, int]] = {True: {}, False: {}}  # those cast, and the others

    rounded: list[Path] = []
    left: list[tuple[Path, Any]] = []

    def place_of(path: Path, leaf: Any) -> int | None:
        changes = cast.dtype is not None or cast.options.saturate
        may_cast = changes and not (is_kept and is_kept(dotted(path)))
        if (source := sources.get((id(leaf), may_cast))) is None:
            follows = cast if may_cast and not holds_integers(leaf, _LEAF) else NO_CAST
            if passes_through((found := read_for(leaf, _LEAF, follows)).dtype, framework):
                return None
            source = source_for(as_tensor(found, _LEAF), device, call)
            sources[id(leaf), may_cast] = source
        is_cast = may_cast and is_float(source.dtype)
        place = known[is_cast].setdefault(identity_of(source), len(wanted))
        if place == len(wanted):
            origin = device_of(source, "to")  # refuses memory that no device of ours can reach
            own = cast if is_cast else NO_CAST
            # With a device to go to, a cast that only NumPy has may go by way of the host.
            wanted.append(describe_new(source, CPU if device else origin, own, "K", _BLOCKING))
            check_plain_bytes(wanted[-1].dtype, "to")
            if is_cast and path and not source.ndim and _rounds_count(source, cast, path, call):
                rounded.append(path)
        return place

    places = []
    for path, leaf in leaves:
        try:
            places.append(place_of(path, leaf) if is_array(leaf) else None)
        except LEAF_ERRORS as error:
            name_leaf(error, path, "to")
            raise
        if places[-1] is None and not left and hides_arrays(leaf):
            left.append((path, leaf))
    if left:
        warn_of_hidden_arrays(*left[0], call.operation, "stay where they are")
    if rounded:
        others = f" (and {len(rounded) - 1} more)" if rounded[1:] else ""
        pattern = f"{'*.' if rounded[0][1:] else ''}{rounded[0][-1]}"
        warn_caller(
            f"to: {spelled(rounded[0])}{others} looks like a counter, and {cast.dtype} rounds it; "
            f"pass keep={pattern!r} to move it without the cast",
            UserWarning,
        )
    return wanted, places


def _rounds_count(number: TensorBase, cast: Cast, path: Path, call: Call) -> bool:
    """Whether the cast changes a whole number. If looking would mean a wait, its name decides."""
    if cast.target_for(number.dtype).itemsize >= 4:
        return False
    if call.non_blocking and not (number._storage.is_host and number._storage.is_written):
        return path[-1] in ("step", "count")
    before = new_copy(number, CPU, NO_CAST, "K", _BLOCKING)
    after = new_copy(before, CPU, cast, "K", _BLOCKING)
    value = float(before._storage.owner)
    return value.is_integer() and value != float(after._storage.owner)


def passes_through(dtype: DType, framework: Framework) -> bool:
    """Text and dates stay as they are where the framework has no dtype for them."""
    return dtype.kind in "SUTOmM" and not framework.has_dtype(dtype)


@functools.lru_cache(64)
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.isbuiltin == 2 and "float" in dtype.name)


def copyto(dst: Any, src: Any, cast: Cast, casting: str, call: Call) -> Event:
    """For a `dst` that is a container."""
    if not _holds_arrays(dst) and (not is_branch(dst) or len(dst)):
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
    for path, target, source in list(paired_leaves(dst, src, "copyto", _open_if_needed)):
        try:
            if is_array(target, may_hold_objects=True):
                copies.append(_describe_leaf(target, source, cast, casting))
            elif _holds_arrays(source):
                raise TypeError(
                    f"copyto: src has an array but dst has {type(target).__name__}; "
                    "give both trees the same structure"
                )
            elif hides_arrays(target) or hides_arrays(source):
                hider = target if hides_arrays(target) else source
                warn_of_hidden_arrays(path, hider, "copyto", "are not copied")
        except LEAF_ERRORS as error:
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


def _open_if_needed(node: Any) -> Opened | None:
    """Objects without arrays, such as a model's settings, need not match."""
    opened = open_node(node)
    return opened if opened is None or is_branch(node) or _holds_arrays(node) else None


def _holds_arrays(tree: Any) -> bool:
    leaves = flatten(tree, "copyto", open_node)[0]
    return any(is_array(leaf, may_hold_objects=True) for _, leaf in leaves)
