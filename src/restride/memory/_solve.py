"""Finds a plan for a trace. The search itself is in csrc/solver."""

import numbers
import operator
import time
from collections.abc import Callable

import numpy as np

from restride._core import _solver
from restride._core.errors import warn_caller
from restride.memory._buffers import MAX_BYTES, NONE, Buffers
from restride.memory._check import Uses, find_collision, plain_bound, uses_of
from restride.memory._plan import Plan
from restride.memory._trace import Trace


def solve(trace: Trace, *, capacity: int | None = None, timeout: float = 10) -> Plan:
    """The lowest plan found in `timeout` seconds, or by Ctrl-C. It returns early with a proof.

    With `capacity`, the first plan that fits that many bytes: ValueError if it is proven that none
    can, and TimeoutError if none was found in time.
    """
    plan, interrupt = search(trace, capacity, timeout)
    if interrupt:
        warn_caller("solve: interrupted, so this is the best plan so far", RuntimeWarning)
    return plan


def search(
    trace: Trace,
    capacity: int | None,
    timeout: float,
    report: Callable[[int, int], object] = lambda height, lower_bound: None,
) -> tuple[Plan, KeyboardInterrupt | None]:
    """`solve`, with reports of progress, and with the Ctrl-C that cut it short if there was one."""
    began = time.monotonic()
    capacity = _checked_arguments(trace, capacity, timeout)
    buffers = trace._buffers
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

    try:
        plan = Plan(trace, offsets)
    except ValueError as error:
        raise RuntimeError(f"solve: a bug in Restride made an invalid plan: {error}") from error
    plan._proven = bound
    if capacity is not None and plan.height > capacity:
        raise interrupt or TimeoutError(
            f"solve: no plan within {capacity:,} bytes was found in {timeout:g} s, though there "
            f"may be one: the best needs {plan.height:,} and the lower bound is {bound:,}; "
            "raise the timeout or the capacity"
        )
    return plan, interrupt


def _checked_arguments(trace: object, capacity: int | None, timeout: object) -> int | None:
    if not isinstance(trace, Trace):
        raise TypeError(
            f"solve: expected a Trace but found {type(trace).__name__}; "
            "make one with Trace(buffers), Trace.load(path) or record()"
        )
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"solve: expected seconds for timeout but found {timeout!r}; give a number")
    if not float(timeout) >= 0:
        raise ValueError(f"solve: timeout is {timeout}; give zero or more seconds, or math.inf")
    if capacity is None:
        return None
    try:
        capacity = operator.index(capacity)
    except TypeError:
        raise TypeError(
            f"solve: expected bytes for capacity but found {capacity!r}; give an integer"
        ) from None
    if capacity < 0:
        raise ValueError(f"solve: capacity is {capacity}; give zero or more bytes")
    return capacity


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
