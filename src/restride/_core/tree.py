"""Nested containers: taking them apart, and building their like."""

import contextlib
import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Path: TypeAlias = tuple[Any, ...]  # keys and indices, from the root

LEAF_ERRORS = (TypeError, ValueError, BufferError, OverflowError)

_DEEPEST = 100
_MOST_REPEATS = 10_000_000  # nodes that count again, since their container is there several times


class Field(str):
    """The name of an attribute, as a key in a path."""


class Opened(NamedTuple):
    """What a container holds."""

    keys: Sequence[Any]
    parts: list[Any]
    build: Callable[[list[Any]], Any]  # its like, around other parts
    is_named: bool  # the keys are names, whose order does not matter
    static: Any = None  # what else `build` puts in


Opener: TypeAlias = Callable[[Any], Opened | None]  # None for a leaf


def open_plain(node: Any) -> Opened | None:
    """Dicts, lists, tuples and their kin."""
    if not _is_branch_type(type(node)):  # type: ignore[arg-type]
        return None
    if type(node) in (list, tuple) or not (type(node) is dict or isinstance(node, Mapping)):
        parts = list(node)
        return Opened(range(len(parts)), parts, functools.partial(_sequence_like, node), False)
    items = dict(node.items())
    keys = list(items)
    return Opened(keys, list(items.values()), functools.partial(_mapping_like, node, keys), True)


def open_dataclass(node: Any) -> Opened:
    """With the attributes that are no fields. Its like is a copy, so `__post_init__` is not run."""
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    names += [name for name in getattr(node, "__dict__", ()) if name not in names]

    def build(parts: list[Any]) -> Any:
        result = copy.copy(node)
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(result, name, part)  # it may be frozen
        return result

    return Opened(list(map(Field, names)), [getattr(node, name) for name in names], build, True)


def is_branch(node: object) -> bool:
    return _is_branch_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _is_branch_type(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


def spelled(path: Path) -> str:
    """As Python would index it: `['layers'][0].weight`."""
    return "".join(f".{key}" if type(key) is Field else f"[{key!r}]" for key in path)


def name_leaf(error: BaseException, path: Path, operation: str) -> None:
    """Puts the path into the message of an error that one leaf caused."""
    if not path:
        return
    opening, message = f"{operation}: ", str(error)
    if message.startswith(opening):
        error.args = (f"{opening}at {spelled(path)}, {message.removeprefix(opening)}",)
    else:
        error.add_note(f"{operation} was at {spelled(path)}, and wrote nothing")


@contextlib.contextmanager
def naming_leaf(path: Path, operation: str) -> Iterator[None]:
    try:
        yield
    except LEAF_ERRORS as error:
        name_leaf(error, path, operation)
        raise


def dotted(path: Path) -> str:
    """As `keep` sees it: `layers.0.weight`."""
    return ".".join(map(str, path))


class _Branch(NamedTuple):
    container: Any  # held, since it is known by its id
    opened: Opened  # its parts are leaves and branches
    size: int  # in nodes, with repeats


def flatten(
    tree: Any, operation: str, open_node: Opener = open_plain
) -> tuple[list[tuple[Path, Any]], Callable[[Iterable[Any]], Any]]:
    """The leaves with their paths, and a function that builds the tree's like from new leaves."""
    seen: dict[int, _Branch | None] = {}
    opened = open_node(tree)
    root = tree if opened is None else _outline(tree, opened, (), seen, open_node, operation)
    listed = 1 + sum(len(branch.opened.parts) for branch in seen.values() if branch)
    if seen and root.size - listed > _MOST_REPEATS:
        raise ValueError(
            f"{operation}: the tree holds the same containers so often that they add over "
            f"{_MOST_REPEATS:,} nodes; pass each of them once"
        )
    leaves: list[tuple[Path, Any]] = []
    _list_leaves(root, (), leaves, operation)
    return leaves, lambda new: _build(root, iter(new))


def _outline(
    node: Any,
    opened: Opened,
    path: Path,
    seen: dict[int, _Branch | None],
    open_node: Opener,
    operation: str,
) -> _Branch:
    """Each container is read once. `seen` has None for those that are still being read."""
    if id(node) in seen:
        raise ValueError(
            f"{operation}: the tree contains itself at {spelled(path)}; take that reference out"
        )
    check_depth(path, operation)
    seen[id(node)] = None
    keys, parts, size = opened.keys, opened.parts, 1 + len(opened.parts)
    for index, part in enumerate(parts):
        if (branch := seen.get(id(part))) is None and (inner := open_node(part)) is not None:
            branch = _outline(part, inner, (*path, keys[index]), seen, open_node, operation)
        if branch is not None:
            parts[index] = branch
            size += branch.size - 1
    seen[id(node)] = branch = _Branch(node, opened, size)
    return branch


def _list_leaves(node: Any, path: Path, leaves: list[tuple[Path, Any]], operation: str) -> None:
    if type(node) is not _Branch:
        leaves.append((path, node))
        return
    check_depth(path, operation)
    for key, part in zip(node.opened.keys, node.opened.parts, strict=True):
        _list_leaves(part, (*path, key), leaves, operation)


def _build(node: Any, new: Iterator[Any]) -> Any:
    if type(node) is not _Branch:
        return next(new)
    return node.opened.build([_build(part, new) for part in node.opened.parts])


def _mapping_like(model: Mapping[Any, Any], keys: list[Any], parts: list[Any]) -> Any:
    items = dict(zip(keys, parts, strict=True))
    # A shallow copy of any other mapping may share its contents with the original.
    if type(model) is dict or not isinstance(model, dict | UserDict):
        return items
    try:
        result = copy.copy(model)  # with its attributes, such as a state dict's `_metadata`
        if result is not model:
            for key, value in items.items():
                result[key] = value
            if getattr(model, "__dict__", None) is model:  # its attributes are its items
                result.__dict__ = result  # type: ignore[assignment]
            return result
    except (TypeError, AttributeError, KeyError, NotImplementedError):
        pass  # it is frozen, or answers for every attribute
    return type(model)(items)


def _sequence_like(model: Any, parts: list[Any]) -> Any:
    if type(model) is list:
        return parts
    if isinstance(model, list):
        result = copy.copy(model)
        result[:] = parts
        return result
    if all(part is old for part, old in zip(parts, model, strict=True)):
        return model
    if (type(model).__module__, type(model).__name__) == ("torch", "Size"):  # it holds only ints
        return tuple(parts)
    return getattr(type(model), "_make", type(model))(parts)


def paired_leaves(
    dst: Any, src: Any, operation: str, open_node: Opener, path: Path = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """Each leaf of `dst`, with what `src` has in its place. Keys match in any order."""
    if (ours := open_node(dst)) is None:
        yield path, dst, src
        return
    check_depth(path, operation)
    theirs = open_node(src)
    if mismatch := find_mismatch(("dst", dst, ours), ("src", src, theirs), path):
        raise ValueError(f"{operation}: {mismatch}; give both trees the same structure")
    assert theirs is not None
    for key, target, source in zip(ours.keys, ours.parts, parts_like(theirs, ours), strict=True):
        yield from paired_leaves(target, source, operation, open_node, (*path, key))


def parts_like(opened: Opened, model: Opened) -> list[Any]:
    """In the order of a model that it matches."""
    if not model.is_named or opened.keys == model.keys:
        return opened.parts
    by_key = dict(zip(opened.keys, opened.parts, strict=True))
    return [by_key[key] for key in model.keys]


def find_mismatch(
    first: tuple[str, Any, Opened | None], second: tuple[str, Any, Opened | None], path: Path
) -> str:
    """How two nodes differ in their keys, if they do. Each comes with the name of its tree."""
    (one, node, ours), (other, rival, theirs), place = first, second, spelled(path)
    if ours is None or theirs is None or ours.is_named != theirs.is_named:
        kinds = type(node).__name__, type(rival).__name__
        return f"{one}{place} is of type {kinds[0]} but {other}{place} of {kinds[1]}"
    if ours.keys == theirs.keys:
        return ""
    if not ours.is_named:
        counts = len(ours.keys), len(theirs.keys)
        found = f"{one}{place} has {counts[0]} items but {other}{place} has {counts[1]}"
        return found if counts[0] != counts[1] else ""
    gaps = []
    for name, have, want in ((other, {*theirs.keys}, ours.keys), (one, {*ours.keys}, theirs.keys)):
        if missing := [key for key in want if key not in have]:
            rest = f" (and {len(missing) - 1} more)" if missing[1:] else ""
            gaps.append(f"{name}{spelled((*path, missing[0]))} is missing{rest}")
    return " and ".join(gaps)


def check_depth(path: Path, operation: str) -> None:
    if len(path) == _DEEPEST:
        raise ValueError(
            f"{operation}: the tree is over {_DEEPEST} deep at {spelled(path[:4])}..., so it "
            "probably contains itself; take that reference out"
        )
