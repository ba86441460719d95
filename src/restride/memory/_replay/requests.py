"""What a step asked for, in order: the link between a session, a trace and a schedule."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from restride._core import _native
from restride.memory._buffers import Buffers, Column
from restride.memory._trace import Trace

ALIGNMENT = 64
# In the order of `Source` in csrc/memory/schedule.h. Stored traces hold the keys.
SOURCES = {"numpy": "NumPy", "torch": "PyTorch", "restride": "Restride"}
NOT_FREED = -1
NO_PLACE, BORROWED = -1, -2


class Requests(NamedTuple):
    """Time is counted in requests: number i lives from i until just before `freed_after[i]`."""

    source: Column
    nbytes: Column
    freed_after: Column  # NOT_FREED for a result, which outlives the step

    @classmethod
    def logged_by(cls, session: _native.Session) -> "Requests":
        return cls(*np.frombuffer(session.log(), np.int64).reshape(-1, 3).T)

    @classmethod
    def behind(cls, trace: Trace, operation: str) -> "Requests":
        """The requests that `record` made the trace from."""
        if "requests" not in trace._details:
            raise ValueError(
                f"{operation}: expected a plan for a trace from memory.record(), but this one does "
                "not say which request each buffer serves; record the step, and save traces and "
                "plans as .json, since a CSV holds only the buffers"
            )
        buffers, stored = trace._buffers, trace._details["requests"]
        try:
            source = np.array([list(SOURCES).index(name) for name in stored["source"]], np.int64)
            nbytes = np.array(stored["bytes"], np.int64)
            freed_after = buffers.upper.copy()
            freed_after[np.array(stored["results"], np.int64)] = NOT_FREED
            is_whole = (
                source.shape == nbytes.shape == (len(buffers),)
                and np.array_equal(buffers.lower, np.arange(len(buffers)))
                and bool(((nbytes > 0) & (nbytes <= buffers.size)).all())
            )
        except (LookupError, OverflowError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise ValueError(
                f"{operation}: the trace's list of requests does not match its buffers, as after "
                "an edit of its file; record the step again"
            )
        return cls(source, nbytes, freed_after)

    @property
    def is_temporary(self) -> npt.NDArray[np.bool_]:
        return np.not_equal(self.freed_after, NOT_FREED)

    def buffers(self, chosen: npt.NDArray[np.bool_] | slice = slice(None)) -> Buffers:
        count = len(self.source)
        rows = np.arange(count)[chosen]
        upper = np.where(self.is_temporary, self.freed_after, count)
        # Padding is part of the size, so that the peak of live bytes is a bound that can be met.
        size = -(-self.nbytes // ALIGNMENT) * ALIGNMENT
        return Buffers(rows, upper[rows], size[rows], alignment=ALIGNMENT)

    def details(self) -> dict[str, object]:
        names = list(SOURCES)
        return {
            "requests": {
                "source": [names[source] for source in self.source.tolist()],
                "bytes": self.nbytes.tolist(),
                "results": np.flatnonzero(~self.is_temporary).tolist(),
            }
        }

    def schedule(
        self, in_arena: npt.NDArray[np.bool_], offsets: Column
    ) -> tuple[_native.Schedule, int]:
        """With `offsets` for the temporaries `in_arena`; also the size that this must have."""
        places = np.where(self.is_temporary, BORROWED, NO_PLACE)
        places[in_arena] = offsets
        height = (offsets + self.nbytes[in_arena]).max(initial=0)
        return _native.Schedule(np.stack([self.source, self.nbytes, places], axis=1)), int(height)

    def describe(self, index: int) -> str:
        return f"{self.nbytes[index]:,} bytes for {list(SOURCES.values())[self.source[index]]}"
