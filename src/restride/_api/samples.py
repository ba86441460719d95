"""Takes the samples of a batch apart into columns, one for each leaf of their common tree."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from restride._core.tree import Opened, Path, check_depth, find_mismatch, parts_like, spelled
from restride._interop.containers import (
    hides_arrays,
    is_array_type,
    open_node,
    warn_of_hidden_arrays,
)
from restride._interop.readers import is_array

_NUMBERS = (numbers.Number, np.bool_, np.number)
_PLAIN_NUMBERS = frozenset({bool, int, float})

Builder = Callable[[Iterator[Any]], Any]  # takes a result for each of its columns


class Column(NamedTuple):
    path: Path
    items: Sequence[Any]
    holds: Literal["arrays", "numbers", "other"]


def is_leaf(node: Any) -> bool:
    """A list of numbers, or of such lists, is an array."""
    if type(node) in (dict, tuple):
        return False
    if type(node) is list:
        for _ in range(64):  # it may hold itself
            if not node or type(node[0]) is not list:
                return set(map(type, node)) <= _PLAIN_NUMBERS or all(map(_is_number, node))
            node = node[0]
    return open_node(node) is None


def _is_number(x: Any) -> bool:
    return isinstance(x, _NUMBERS) or (isinstance(x, np.generic) and x.dtype.kind in "VmM")


def columns_of(samples: Sequence[Any]) -> tuple[list[Column], Builder]:
    columns: list[Column] = []
    return columns, _split(samples, (), columns)


def _split(nodes: Sequence[Any], path: Path, columns: list[Column]) -> Builder:
    first, kinds = nodes[0], set(map(type, nodes))
    if is_leaf(first):
        columns.append(Column(path, nodes, _sort_of(nodes, kinds, path)))
        return next
    check_depth(path, "stack")
    model = open_node(first)
    assert model is not None
    parts = _transposed(nodes, kinds, model, path)
    keyed = zip(model.keys, parts, strict=True)
    builders = [_split(part, (*path, key), columns) for key, part in keyed]
    return lambda results: model.build([build(results) for build in builders])


def _transposed(nodes: Sequence[Any], kinds: set[type], model: Opened, path: Path) -> list[Any]:
    if kinds <= {dict, tuple, list} and len(kinds) == len(set(map(len, nodes))) == 1:
        if not model.is_named:
            return list(zip(*nodes, strict=True))
        try:
            return [[node[key] for node in nodes] for key in model.keys]
        except KeyError:
            pass
    rows = []
    for index, node in enumerate(nodes):
        opened = open_node(node)
        first, this = ("arrays[0]", nodes[0], model), (f"arrays[{index}]", node, opened)
        mismatch = find_mismatch(first, this, path)
        if not mismatch and opened is not None and opened.static != model.static:
            mismatch = f"arrays[{index}]{spelled(path)} has other static fields than arrays[0]"
        if mismatch or opened is None:
            raise ValueError(f"stack: {mismatch}; give every sample the same structure")
        rows.append(parts_like(opened, model))
    return list(zip(*rows, strict=True))


def _sort_of(
    nodes: Sequence[Any], kinds: set[type], path: Path
) -> Literal["arrays", "numbers", "other"]:
    if kinds <= _PLAIN_NUMBERS:
        return "numbers"
    if len(kinds) == 1 and type(nodes[0]) is not np.ndarray and is_array_type(type(nodes[0])):  # type: ignore[arg-type]
        return "arrays"
    sorts = {kind: _sort_of_one(next(x for x in nodes if type(x) is kind)) for kind in kinds}
    if (found := set(sorts.values())) <= {"arrays", "numbers"}:
        return "numbers" if found == {"numbers"} else "arrays"
    if found != {"other"}:
        first = sorts[type(nodes[0])]
        alike = {first} if first == "other" else {"arrays", "numbers"}
        index = next(i for i, node in enumerate(nodes) if sorts[type(node)] not in alike)
        names = [(f"arrays[{i}]", nodes[i], None) for i in (0, index)]
        mismatch = find_mismatch(names[0], names[1], path)
        raise ValueError(f"stack: {mismatch}; give every sample the same structure")
    if hides_arrays(nodes[0]):
        warn_of_hidden_arrays((0, *path), nodes[0], "stack", "are listed but not stacked")
    return "other"


def _sort_of_one(node: Any) -> str:
    if _is_number(node):
        return "numbers"
    if not is_leaf(node):
        return "containers"
    return "arrays" if type(node) in (list, range) or is_array(node) else "other"
