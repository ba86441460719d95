"""A step's buffers: what the planner takes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from restride.memory._buffers import Buffer, Buffers
from restride.memory._formats import files
from restride.memory._formats.stored import Content


class Trace:
    """Buffers with their lifetimes.

    Each is `(id, lower, upper, size)` or a dict with these keys, and optionally `alignment`,
    `offset` (which pins it), `gaps` and `hint`. It lives from `lower` until just before `upper`.

    >>> Trace([("a", 0, 2, 64), {"id": "b", "lower": 1, "upper": 3, "size": 8, "alignment": 8}])
    <Trace of 2 buffers>
    """

    def __init__(self, buffers: Iterable[Any] = ()) -> None:
        try:
            self._fill(buffers if isinstance(buffers, Buffers) else Buffers.from_records(buffers))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Trace: {error}") from None

    def _fill(self, buffers: Buffers, details: Mapping[str, Any] | None = None) -> None:
        self._filled: Buffers | None = buffers
        self._details = dict(details or {})  # what replay needs beyond the buffers, as JSON values

    @classmethod
    def _of(cls, buffers: Buffers, details: Mapping[str, Any] | None = None) -> "Trace":
        trace = cls(buffers)
        trace._fill(buffers, details)
        return trace

    @classmethod
    def _unfilled(cls) -> "Trace":
        """What `record` yields, and fills when its block ends."""
        trace = cls()
        trace._filled = None
        return trace

    @property
    def _buffers(self) -> Buffers:
        if self._filled is None:
            raise RuntimeError("record: the block is still running; use the trace after it")
        return self._filled

    @property
    def buffers(self) -> Sequence[Buffer]:
        """A read-only sequence of named tuples, in the order given."""
        return self._buffers

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> "Trace":
        """Reads a saved trace, a CSV, a PyTorch profiler trace or a CUDA memory snapshot.

        `device`, such as "cpu" or "cuda:1", chooses among those in the last two.
        """
        content = files.read(path, device=device)
        return cls._of(content.buffers, content.details)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, or only the table of buffers if `path` ends in .csv."""
        files.write(path, Content(self._buffers, self._details))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Trace):
            return NotImplemented
        return (self._buffers, self._details) == (other._buffers, other._details)

    def __repr__(self) -> str:
        if self._filled is None:
            return "<Trace: recording>"
        return f"<Trace of {len(self._buffers):,} buffers>"
