"""Nested dicts, lists and tuples: taking them apart, and building their like."""

import copy
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Path: TypeAlias = tuple[Any, ...]  # keys and indices, from the root

_DEEPEST = 100
_MOST_REPEATS = 10_000_000  # nodes that count again, since their container is there several times


def is_branch(node: object) -> bool:
    return _is_branch_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _is_branch_type(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


def spelled(path: Path) -> str:
    """As Python would index it: `['layers'][0]`."""
    return "".join(f"[{key!r}]" for key in path)


def name_leaf(error: BaseException, path: Path, operation: str) -> None:
    """Puts the path into the message of an error that one leaf caused."""
    if not path:
        return
    opening, message = f"{operation}: ", str(error)
    if message.startswith(opening):
        error.args = (f"{opening}at {spelled(path)}, {message.removeprefix(opening)}",)
    else:
        error.add_note(f"{operation} was at {spelled(path)}, and wrote nothing")


def dotted(path: Path) -> str:
    """As `keep` sees it: `layers.0.weight`."""
    return ".".join(map(str, path))


class _Branch(NamedTuple):
    container: Any
    keys: Sequence[Any]
    parts: list[Any]  # leaves and branches
    size: int  # in nodes, with repeats


def flatten(
    tree: Any, operation: str
) -> tuple[list[tuple[Path, Any]], Callable[[Iterable[Any]], Any]]:
    """The leaves with their paths, and a function that builds the tree's like from new leaves."""
    seen: dict[int, _Branch | None] = {}
    root = _outline(tree, (), seen, operation) if is_branch(tree) else tree
    listed = 1 + sum(len(branch.parts) for branch in seen.values() if branch)
    if seen and root.size - listed > _MOST_REPEATS:
        raise ValueError(
            f"{operation}: the tree holds the same containers so often that they add over "
            f"{_MOST_REPEATS:,} nodes; pass each of them once"
        )
    leaves: list[tuple[Path, Any]] = []
    _list_leaves(root, (), leaves, operation)
    return leaves, lambda new: _build(root, iter(new))


def _outline(node: Any, path: Path, seen: dict[int, _Branch | None], operation: str) -> _Branch:
    """Each container is read once. `seen` has None for those that are still being read."""
    if (known := seen.get(id(node))) is not None:
        return known
    if id(node) in seen:
        raise ValueError(
            f"{operation}: the tree contains itself at {spelled(path)}; take that reference out"
        )
    _check_depth(path, operation)
    seen[id(node)] = None
    items = dict(node.items()) if isinstance(node, Mapping) else None
    parts = list(node if items is None else items.values())
    keys, size = range(len(parts)) if items is None else list(items), 1 + len(parts)
    for index, part in enumerate(parts):
        if is_branch(part):
            parts[index] = _outline(part, (*path, keys[index]), seen, operation)
            size += parts[index].size - 1
    seen[id(node)] = branch = _Branch(node, keys, parts, size)
    return branch


def _list_leaves(node: Any, path: Path, leaves: list[tuple[Path, Any]], operation: str) -> None:
    if type(node) is not _Branch:
        leaves.append((path, node))
        return
    _check_depth(path, operation)
    for key, part in zip(node.keys, node.parts, strict=True):
        _list_leaves(part, (*path, key), leaves, operation)


def _build(node: Any, new: Iterator[Any]) -> Any:
    if type(node) is not _Branch:
        return next(new)
    parts = [_build(part, new) for part in node.parts]
    if isinstance(node.container, Mapping):
        return _mapping_like(node.container, dict(zip(node.keys, parts, strict=True)))
    return _sequence_like(node.container, parts)


def _mapping_like(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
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
    return getattr(type(model), "_make", type(model))(parts)


def paired_leaves(
    dst: Any, src: Any, operation: str, path: Path = ()
) -> Iterator[tuple[Path, Any, Any]]:
    """Each leaf of `dst`, with what `src` has in its place. Keys match in any order."""
    if not is_branch(dst):
        yield path, dst, src
        return
    _check_depth(path, operation)
    if mismatch := _find_mismatch(dst, src, path):
        raise ValueError(f"{operation}: {mismatch}; give both trees the same structure")
    for key in dst if isinstance(dst, Mapping) else range(len(dst)):
        yield from paired_leaves(dst[key], src[key], operation, (*path, key))


def _find_mismatch(dst: Any, src: Any, path: Path) -> str:
    place = spelled(path)
    if not is_branch(src) or isinstance(dst, Mapping) != isinstance(src, Mapping):
        return f"dst{place} is of type {type(dst).__name__} but src{place} of {type(src).__name__}"
    if not isinstance(dst, Mapping):
        is_even = len(dst) == len(src)
        return "" if is_even else f"dst{place} has {len(dst)} items but src{place} has {len(src)}"
    gaps = []
    for name, tree, other in (("src", src, dst), ("dst", dst, src)):
        if missing := [key for key in other if key not in tree]:
            rest = f" (and {len(missing) - 1} more)" if missing[1:] else ""
            gaps.append(f"{name}{spelled((*path, missing[0]))} is missing{rest}")
    return " and ".join(gaps)


def _check_depth(path: Path, operation: str) -> None:
    if len(path) == _DEEPEST:
        raise ValueError(
            f"{operation}: the tree is over {_DEEPEST} deep at {spelled(path[:4])}..., so it "
            "probably contains itself; take that reference out"
        )
