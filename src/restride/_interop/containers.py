"""Containers beyond dicts, lists and tuples: those that can be opened, and those that cannot."""

import dataclasses
import functools
import gc
import itertools
import types
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np

from restride._core.errors import warn_caller
from restride._core.tree import Opened, Path, is_branch, open_dataclass, open_plain, spelled
from restride._interop.frameworks.registry import ADAPTERS, FRAMEWORKS, class_names_of

_VALUES = (type(None), bool, int, float, complex, str, bytes, np.generic)
# They lead to the whole program.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_MOST_SEARCHED = 2000  # objects


def open_node(node: Any) -> Opened | None:
    """Also dataclasses, and the classes registered with a framework that has been imported."""
    if _is_plain_type(type(node)):  # type: ignore[arg-type]
        return open_plain(node)
    for framework in FRAMEWORKS.values():
        if (opened := framework.open_node(node)) is not None:
            return opened
    if dataclasses.is_dataclass(node) and not is_branch(node):
        return open_dataclass(node)
    return open_plain(node)


def is_container(node: Any) -> bool:
    if _is_leaf_type(type(node)):  # type: ignore[arg-type]
        return is_branch(node)
    return is_branch(node) or open_node(node) is not None


@functools.lru_cache(256)
def _is_plain_type(kind: type) -> bool:
    return issubclass(kind, dict | list | tuple | UserDict) or _is_leaf_type(kind)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _is_leaf_type(kind: type) -> bool:
    return issubclass(kind, (*_VALUES, type)) or is_array_type(kind)  # type: ignore[arg-type]


@functools.lru_cache(256)
def is_array_type(kind: type) -> bool:
    """By the class alone, so that none of a stranger's code is run."""
    if issubclass(kind, _VALUES):
        return False
    has_adapter = any(name in ADAPTERS for name in class_names_of(kind))
    return has_adapter or hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")


def hides_arrays(leaf: Any) -> bool:
    """Whether a leaf that is passed over has arrays inside it."""
    if isinstance(leaf, np.ndarray):
        inside = list(leaf.flat[:_MOST_SEARCHED]) if leaf.dtype.kind == "O" else []
    elif _is_leaf_type(type(leaf)) or isinstance(leaf, _CODE):  # type: ignore[arg-type]
        return False
    else:
        inside = [leaf]
    return reaches(inside, lambda found: is_array_type(type(found)))  # type: ignore[arg-type]


def reaches(start: list[Any], is_wanted: Callable[[Any], bool]) -> bool:
    """Whether one of these objects, or of the first few thousand that they refer to, is wanted."""
    queue, seen = list(start), set(map(id, start))
    for found in itertools.islice(queue, _MOST_SEARCHED):
        if is_wanted(found):
            return True
        if not issubclass(type(found), _CODE) and len(queue) < _MOST_SEARCHED:
            for part in gc.get_referents(found)[:_MOST_SEARCHED]:
                if id(part) not in seen and not issubclass(type(part), _VALUES):
                    seen.add(id(part))
                    queue.append(part)
    return False


def warn_of_hidden_arrays(path: Path, leaf: Any, operation: str, outcome: str) -> None:
    if is_container(leaf):
        cure = "pass a kind, such as kind='tensor', to open it"
    elif hasattr(leaf, "state_dict"):
        cure = "pass its state_dict() instead"
    else:
        cure = "put them in a dict or a dataclass, or register the class as a pytree"
    warn_caller(
        f"{operation}: the {type(leaf).__name__}{f' at {spelled(path)}' if path else ''} holds "
        f"arrays, which {outcome}; {cure}",
        UserWarning,
    )
