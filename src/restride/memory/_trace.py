"""A step's buffers: what the planner takes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from restride.memory._buffers import Buffer, Buffers
from restride.memory._formats import files
from restride.memory._formats.stored import Content


class Trace:
    """A list of buffers with their sizes and lifetimes: what `solve` takes.

    Parameters
    ----------
    buffers
        Up to 2,000,000 tuples `(id, lower, upper, size)`, or dicts with these keys. A buffer takes
        `size` bytes from the time `lower` until just before `upper`. Its `id` is a unique name,
        which is kept as text. The optional fields `alignment`, `offset`, `gaps` and `hint` may
        follow; the guide to planning explains them.

    Raises
    ------
    TypeError
        If a buffer lacks a field, or one of its numbers is not an integer.
    ValueError
        If an id is repeated, a size is negative, or a lifetime ends before it starts.

    Examples
    --------
    >>> rs.memory.Trace([("a", 0, 2, 64), {"id": "b", "lower": 1, "upper": 3, "size": 8}])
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
        """The buffers as a read-only sequence of named tuples, in the order given."""
        return self._buffers

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> "Trace":
        """Reads a saved trace, a CSV, a PyTorch profiler trace or a CUDA memory snapshot.

        Parameters
        ----------
        path
            The file, which may be gzipped. Its content decides its format, and not its name.
        device
            Which device to take from a PyTorch trace or snapshot, such as "cpu" or "cuda:1". By
            default it is the one that allocates most.

        Returns
        -------
        Trace
            The file's buffers.

        Raises
        ------
        OSError
            If the file cannot be read.
        ValueError
            If it is damaged or in no known format, or has no allocations on `device`.

        Examples
        --------
        >>> rs.memory.Trace([("a", 0, 2, 64)]).save("buffers.csv")
        >>> rs.memory.Trace.load("buffers.csv").buffers[0].size
        64
        """
        content = files.read(path, device=device)
        return cls._of(content.buffers, content.details)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trace to a file, which later releases will read too.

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
        >>> rs.memory.Trace([("a", 0, 2, 64)]).save("trace.json")
        """
        files.write(path, Content(self._buffers, self._details))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Trace):
            return NotImplemented
        return (self._buffers, self._details) == (other._buffers, other._details)

    def __repr__(self) -> str:
        if self._filled is None:
            return "<Trace: recording>"
        return f"<Trace of {len(self._buffers):,} buffers>"
