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
    """The offsets of a trace's buffers. ValueError unless they keep every rule of the trace."""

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
        return self._trace

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """In bytes from the arena's start, in the order of `trace.buffers`."""
        return tuple(self._offsets.tolist())

    @property
    def height(self) -> int:
        """The arena's size in bytes."""
        return self._height

    @functools.cached_property
    def lower_bound(self) -> int:
        """No plan is lower: the peak of live bytes, or more if the search has proved it."""
        return max(plain_bound(self._trace._buffers), self._proven)

    @property
    def is_optimal(self) -> bool:
        return self._height == self.lower_bound

    def validate(self) -> AbstractContextManager["Validation"]:
        """Runs the block on the normal heap, and reports where it first departs from the plan."""
        from restride.memory._replay import sessions  # the planner works without the hooks

        return sessions.validate(self._trace)

    def replay(self) -> AbstractContextManager["Replay"]:
        """Serves the block's allocations from the arena, and counts hits, misses and bytes."""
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
        """Reads and checks a saved plan, or a CSV with an offset for every buffer."""
        content = files.read(path, as_plan=True)
        assert content.offsets is not None
        try:
            plan = cls(Trace._of(content.buffers, content.details), content.offsets)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        plan._proven = min(content.lower_bound, plan.height)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, or only the table with its offsets if `path` ends in .csv."""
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
