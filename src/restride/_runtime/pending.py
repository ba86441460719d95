"""The work that is queued on one piece of memory."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from restride._runtime.event import DONE, Event


class Pending:
    """The last write, and each queue's last read since. Queues keep it up to date."""

    __slots__ = ("reads", "write")

    def __init__(self) -> None:
        self.write = DONE
        self.reads: dict[object, Event] = {}

    @property
    def is_done(self) -> bool:
        return self.write.is_done and all(read.is_done for read in list(self.reads.values()))

    @property
    def has_failed(self) -> bool:
        return self.write._failure is not None

    def wait(self, writes: bool, /) -> None:
        """Waits for the last write and, if the caller `writes`, for the reads too.

        A failed read did this memory no harm. A failed write raises until it is forgotten.
        """
        self.write.wait()
        if writes and self.reads:
            for read in list(self.reads.values()):
                read._finish()

    def __await__(self) -> Generator[Any, None, None]:
        yield from self.write.__await__()
        for read in list(self.reads.values()):
            yield from read._finish_async()

    @contextmanager
    def mending(self) -> Iterator[None]:
        """Forgets a failed write while the caller replaces every byte, and for good if it does."""
        failed = self.write
        if failed._failure is not None:  # or else another thread has just written
            self.write = DONE
        try:
            yield
        except BaseException:
            if self.write is DONE:
                self.write = failed
            raise
