"""The work that is queued on one piece of memory."""

from collections.abc import Generator
from typing import Any

from restride._runtime.event import DONE, Event


class Pending:
    """The last write, and each queue's last read since. Queues keep it up to date."""

    __slots__ = ("reads", "write")

    def __init__(self) -> None:
        self.write = DONE
        self.reads: dict[object, Event] = {}

    @property
    def events(self) -> tuple[Event, ...]:
        """The reads are looked at first: if a new write has just replaced them, it is seen."""
        return (*self.reads.copy().values(), self.write)

    @property
    def is_done(self) -> bool:
        return all(event.is_done for event in self.events)

    @property
    def has_failed(self) -> bool:
        return self.write._failure is not None

    def wait(self, writes: bool, /) -> None:
        """Waits for the last write and, if the caller `writes`, for the reads too.

        A failed read did this memory no harm. A failed write raises until it is forgotten.
        """
        self.write.wait()
        if writes and self.reads:
            for read in self.reads.copy().values():
                read._finish()

    def __await__(self) -> Generator[Any, None, None]:
        yield from self.write.__await__()
        for read in self.reads.copy().values():
            yield from read._finish_async()
