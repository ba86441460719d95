"""A place in one arena for each buffer of a trace."""

import functools
import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import numpy.typing as npt

from restride.memory._buffers import as_column
from restride.memory._formats import files
from restride.memory._formats.stored import Content
from restride.memory._planning.check import check_offsets, plain_bound
from restride.memory._trace import Trace

if TYPE_CHECKING:
    from restride.memory._replay.arenas import Replay
    from restride.memory._replay.sessions import Prepared
    from restride.memory._validation import Validation


class Plan:
    """An offset in one arena for each buffer of a trace, as `solve` returns it.

    Every plan is checked when it is made, by code that shares nothing with the search. So you can
    make one yourself to verify the result of another planner.

    Parameters
    ----------
    trace
        The buffers.
    offsets
        The offset of each buffer in bytes, in the order of `trace.buffers`.

    Raises
    ------
    ValueError
        If two buffers share a byte while both are alive, or an offset is negative, is misaligned or
        differs from the one that its buffer is pinned to.
    TypeError
        If `trace` is not a `Trace`, or an offset is not an integer.

    Examples
    --------
    >>> trace = rs.memory.Trace([("a", 0, 2, 600), ("b", 1, 3, 400)])
    >>> rs.memory.Plan(trace, [0, 600]).height
    1000
    >>> rs.memory.Plan(trace, [0, 500])
    Traceback (most recent call last):
    ValueError: buffers 'a' and 'b' both hold the bytes 500:600 at time 1; move one of them
    """

    def __init__(self, trace: Trace, offsets: npt.ArrayLike) -> None:
        if not isinstance(trace, Trace):
            raise TypeError(f"Plan: expected a Trace but found {type(trace).__name__}")
        buffers = trace._buffers
        self._trace = trace
        self._offsets = as_column(offsets, "offset", len(buffers), "Plan: buffer {}".format)
        check_offsets(buffers, self._offsets)
        self._height = int((self._offsets + buffers.size).max(initial=0))
        self._proven = 0  # a bound that a search has established

    @property
    def trace(self) -> Trace:
        """The trace that was planned."""
        return self._trace

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """Each buffer's offset from the arena's start in bytes, in the order of `trace.buffers`."""
        return tuple(self._offsets.tolist())

    @property
    def height(self) -> int:
        """The arena's size in bytes."""
        return self._height

    @functools.cached_property
    def lower_bound(self) -> int:
        """A height that no plan can beat: the peak of live bytes, or more if `solve` proved it."""
        return max(plain_bound(self._trace._buffers), self._proven)

    @property
    def is_optimal(self) -> bool:
        """Whether `height` equals `lower_bound`."""
        return self._height == self.lower_bound

    def validate(self) -> AbstractContextManager["Validation"]:
        """Checks that a block of code allocates as the recorded one did.

        The block runs on the normal heap. A trace function finds the line behind each allocation,
        which slows Python code; under a debugger or a coverage tool, lines are left out.

        Returns
        -------
        context manager
            It yields a verdict to read after the block. `is_valid`, which is also its truth value,
            says that the block made exactly the recorded requests and freed none of them later.
            Otherwise `departure` describes the first difference, and `index` is that request's
            index in `trace.buffers`.

        Raises
        ------
        ValueError
            If the plan's trace is not from `record`.

        Examples
        --------
        >>> x = np.ones(10_000)
        >>> with rs.memory.record() as trace:
        ...     total = np.sqrt(x).sum()
        >>> with rs.memory.solve(trace).validate() as validation:
        ...     total = np.sqrt(x[:5000]).sum()
        >>> validation.departure
        'request 0...: expected 80,000 bytes for NumPy, but found 40,000 bytes for NumPy'
        """
        from restride.memory._replay import sessions  # the planner works without the hooks

        return sessions.validate(self._trace)

    def replay(self) -> AbstractContextManager["Replay"]:
        """Serves the allocations of a block of code from the plan's arena.

        A block that departs from the plan still computes the right values. The arena is mapped on
        first use, and is freed with the plan.

        Returns
        -------
        context manager
            It yields the counts. `hits` and `hit_bytes` were served from the arena. `misses` and
            `miss_bytes` did not match the plan, and came from the host pool. Arrays that outlive
            the block are not in the arena, and count as neither.

        Raises
        ------
        ValueError
            If the plan's trace is not from `record`.
        MemoryError
            If the system refuses the arena.

        Examples
        --------
        >>> x = np.ones(10_000)
        >>> with rs.memory.record() as trace:
        ...     total = np.sqrt(x).sum()
        >>> with rs.memory.solve(trace).replay() as replay:
        ...     total = np.sqrt(x).sum()
        >>> replay.hits, replay.hit_bytes, replay.misses
        (1, 80000, 0)
        """
        from restride.memory._replay import sessions

        return sessions.replay(lambda: self._prepared)

    @functools.cached_property
    def _prepared(self) -> "Prepared":
        from restride.memory._replay import sessions

        return sessions.prepare(self._trace, self._offsets)

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle has no arenas."""
        return {name: value for name, value in vars(self).items() if name != "_prepared"}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a saved plan, or a CSV with an offset for every buffer, and checks it.

        Parameters
        ----------
        path
            The file, which may be gzipped.

        Returns
        -------
        Plan
            The plan, with its trace.

        Raises
        ------
        OSError
            If the file cannot be read.
        ValueError
            If it is damaged, holds only a trace, or has offsets that collide.

        Examples
        --------
        >>> rs.memory.solve(rs.memory.Trace([("a", 0, 2, 64)])).save("plan.json")
        >>> rs.memory.Plan.load("plan.json").offsets
        (0,)
        """
        content = files.read(path, as_plan=True)
        assert content.offsets is not None
        try:
            plan = cls(Trace._of(content.buffers, content.details), content.offsets)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        plan._proven = min(content.lower_bound, plan.height)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to a file, which later releases will read too.

        Parameters
        ----------
        path
            The file to write, as JSON. A name that ends in ".csv" gives a plain table instead,
            which lacks what replay needs. A further ".gz" compresses either.

        Raises
        ------
        OSError
            If the file cannot be written. An old file then stays as it was.

        Examples
        --------
        >>> rs.memory.solve(rs.memory.Trace([("a", 0, 2, 64)])).save("plan.json")
        """
        files.write(path, self._content())

    def _content(self) -> Content:
        return Content(self._trace._buffers, self._trace._details, self._offsets, self.lower_bound)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (self._trace, self.offsets) == (other._trace, other.offsets)

    # Plans never change, so caches may key on them.
    def __hash__(self) -> int:
        return hash((self._height, len(self._offsets)))

    def __repr__(self) -> str:
        verdict = "optimal" if self.is_optimal else f"lower bound {self.lower_bound:,}"
        return f"<Plan of {len(self._offsets):,} buffers in {self._height:,} bytes, {verdict}>"
