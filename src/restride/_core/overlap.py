"""Whether arrays share bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.layout import Shape

_QUICK_SEARCH = 1_000
_LONG_SEARCH = 10_000_000


def may_overlap(a: NDArray[Any], b: NDArray[Any], max_work: Any = _QUICK_SEARCH) -> bool:
    """False only if no byte is shared. The exact answer can take exponential time."""
    try:
        return np.shares_memory(a, b, max_work=max_work)
    except (np.exceptions.TooHardError, OverflowError):
        return True


def may_overlap_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """False only if no two elements share a byte."""
    # Only its addresses are looked at.
    array = np.lib.stride_tricks.as_strided(np.empty(1, f"V{itemsize}"), shape, strides)
    if array.size == 0 or array.flags.forc:
        return False
    # Two elements that collide differ first on some axis. Shifting both keeps the collision, so
    # one of them can be taken at index 0 there, and both at index 0 on the axes before.
    for _ in range(array.ndim):
        if may_overlap(array[:1], array[1:], _LONG_SEARCH):
            return True
        array = array[0, ...]
    return False
