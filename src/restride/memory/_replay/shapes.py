"""What in a call's arguments foretells its allocations."""

import collections
import itertools
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

# Beyond this many, and so also in a structure that contains itself, nothing is looked at.
_MOST_LEAVES = 1024


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Numbers and strings are left out: a step's counter or file name would make each call new.

    Calls that get one key but allocate differently are told apart by their first requests.
    """
    found: list[object] = []
    waiting: list[Any] = [*args, *kwargs.values()]
    for value in waiting:  # which grows
        room = max(_MOST_LEAVES - len(waiting), 0)
        if isinstance(value, np.ndarray):
            found.append((value.shape, value.dtype.num, value.itemsize))  # a dtype may not hash
        elif value is None or isinstance(value, bool):
            found.append(value)
        elif isinstance(value, int | float | str):
            found.append(type(value))
        elif isinstance(value, list | tuple):
            found.append(len(value))
            waiting += value[:room]
        elif isinstance(value, dict | collections.UserDict):
            found.append(len(value))
            waiting += itertools.islice(value.values(), room)
        else:
            found.append(_shape_of_object(value))
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "is_grad_enabled"):
        found += torch.is_grad_enabled(), torch.get_num_threads()
    return tuple(found)


def _shape_of_object(value: Any) -> object:
    try:
        if not hasattr(type(value), "shape"):
            return type(value), vars(value).get("training") is True  # a PyTorch module's mode
        return type(value), tuple(map(int, value.shape)), str(getattr(value, "dtype", ""))
    except Exception:  # a ragged tensor has no shape; the step must run all the same
        return type(value)
