"""`solve`."""

import numbers
import operator
from collections.abc import Callable

from restride._core.errors import warn_caller
from restride.memory._plan import Plan
from restride.memory._planning import search as planning
from restride.memory._trace import Trace


def solve(trace: Trace, *, capacity: int | None = None, timeout: float = 10) -> Plan:
    """Gives each buffer of a trace an offset in one arena, which is as small as it can find.

    The search returns as soon as it has proved its plan optimal. Without a `capacity`, Ctrl-C ends
    it and gives the best plan so far, with a RuntimeWarning. It runs on the calling thread and
    releases the GIL. On one machine, a search that ends before its timeout always gives the same
    plan.

    Parameters
    ----------
    trace
        The buffers, with their sizes and lifetimes.
    capacity
        The bytes that the arena may take. The search then stops at the first plan that fits.
    timeout
        The seconds to search, from 0 to `math.inf`. The first plan and the final check are made
        even if they take longer.

    Returns
    -------
    Plan
        The best plan that was found. Its `is_optimal` says whether no plan can be lower.

    Raises
    ------
    ValueError
        If it is proven that no plan exists: pinned buffers collide or are misaligned, or every plan
        needs more than `capacity`. Also if `capacity` or `timeout` is negative.
    TimeoutError
        If no plan within `capacity` was found in time. The message gives the best height.
    TypeError
        If `trace` is not a `Trace`, or `capacity` or `timeout` is not a number.

    Examples
    --------
    >>> trace = rs.memory.Trace([("a", 0, 2, 600), ("b", 1, 3, 400), ("c", 2, 4, 500)])
    >>> rs.memory.solve(trace)
    <Plan of 3 buffers in 1,000 bytes, optimal>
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
    capacity = _checked_arguments(trace, capacity, timeout)
    (offsets, bound), interrupt = planning.search(trace._buffers, capacity, timeout, report)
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
