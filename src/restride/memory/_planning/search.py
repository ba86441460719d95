"""Finds offsets for buffers. The search itself is in csrc/solver."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from restride._core import _solver
from restride.memory._buffers import MAX_BYTES, NONE, Buffers, Column
from restride.memory._planning.check import Uses, find_collision, plain_bound, uses_of


class Solution(NamedTuple):
    """The caller checks the offsets."""

    offsets: Column
    lower_bound: int


def search(
    buffers: Buffers,
    capacity: int | None,
    timeout: float,
    report: Callable[[int, int], object] = lambda height, lower_bound: None,
) -> tuple[Solution, KeyboardInterrupt | None]:
    """The best that was found, and the Ctrl-C that cut the search short if there was one."""
    began = time.monotonic()
    uses = uses_of(buffers)
    _check_pins(buffers, uses)
    bound = plain_bound(buffers)
    _check_bound(bound, capacity)

    # A buffer that never holds a byte stays at zero, or at its pin.
    offsets = np.maximum(buffers.offset, 0)
    rows, item_of_use = np.unique(uses.row, return_inverse=True)
    planner = _solver.Planner(
        np.column_stack([buffers.size, buffers.alignment, buffers.offset, buffers.hint])[rows],
        np.column_stack(uses._replace(row=item_of_use)),
    )
    interrupt = None
    try:
        enough = NONE if capacity is None else min(capacity, 2 * MAX_BYTES)
        planner.run(enough, bound, timeout - (time.monotonic() - began), report)
    except KeyboardInterrupt as error:
        interrupt = error
    bound = max(bound, planner.lower_bound)
    _check_bound(bound, capacity)
    found = np.empty_like(rows)
    planner.copy_offsets(found)
    offsets[rows] = found

    return Solution(offsets, bound), interrupt


def _check_pins(buffers: Buffers, uses: Uses) -> None:
    is_pinned = buffers.offset != NONE
    if (askew := np.flatnonzero(is_pinned & (buffers.offset % buffers.alignment != 0))).size:
        buffer = buffers[int(askew[0])]
        raise ValueError(
            f"solve: cannot fit: buffer {buffer.id!r} is pinned to {buffer.offset}, which is not a "
            f"multiple of its alignment {buffer.alignment}; move it, or leave out its offset"
        )
    if collision := find_collision(buffers, uses.select(is_pinned[uses.row]), buffers.offset):
        raise ValueError(
            f"solve: cannot fit: the pinned {collision}; move one, or leave out its offset"
        )


def _check_bound(bound: int, capacity: int | None) -> None:
    if capacity is not None and bound > capacity:
        raise ValueError(
            f"solve: cannot fit {capacity:,} bytes: every plan needs at least {bound:,}; "
            "raise the capacity"
        )
