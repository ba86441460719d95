"""The end of a piece of queued work, and the ways to wait for it."""

import time
from collections.abc import Generator
from typing import Any

from restride._core._native import make_immortal
from restride._runtime.locking import nap_after, wait_until


class Failure:
    """What went wrong with one command. Everything that depends on the command shares it."""

    __slots__ = ("cause", "is_reported", "place")

    def __init__(self, place: str, cause: Exception) -> None:
        self.place, self.cause, self.is_reported = place, cause, False

    def report(self, operation: str) -> RuntimeError:
        self.is_reported = True
        is_permanent = getattr(self.cause, "is_permanent", False)
        cure = "" if is_permanent else "; copy the data again"
        error = RuntimeError(
            f"{operation}: a copy that was queued on {self.place} failed ({self.cause}), so what "
            f"it wrote, and every copy of that, is undefined{cure}"
        )
        error.__cause__ = self.cause
        return error


class Event:
    """Marks the end of a copy, or a point in a stream. `copyto` and `Stream.record` make one.

    Call `wait`, look at `is_done`, or in asyncio write `await event`.

    Examples
    --------
    >>> rs.copyto(np.empty(3), 1.0)
    <restride.Event: done>
    """

    __slots__ = ("_causes", "_failure", "_fence", "_kept", "_queue", "_staged")

    def __init__(self) -> None:
        self._queue: Any = None  # its CommandQueue, until it is known to be done
        self._failure: Failure | None = None
        self._fence: Any = None
        self._kept: object = None
        self._causes: tuple[Event, ...] | None = ()  # whose failure is its own; None: all before it
        self._staged = 0

    @property
    def is_done(self) -> bool:
        """Whether the work is over, well or badly. It never blocks."""
        queue = self._queue
        return queue is None or bool(queue.reap(self))

    def wait(self) -> None:
        """Blocks until the work is over. Ctrl-C ends the wait, and the work goes on.

        Raises
        ------
        RuntimeError
            If the work has failed.

        Examples
        --------
        >>> event = rs.copyto(rs.empty(3, "float32"), 1.0, non_blocking=True)
        >>> event.wait()
        >>> event.is_done
        True
        """
        if self._queue is not None:
            self._finish()
        if self._failure is not None:
            raise self._failure.report("wait")

    def _finish(self) -> None:
        if not self.is_done:
            wait_until(lambda: self.is_done)

    def __await__(self) -> Generator[Any, None, None]:
        yield from self._finish_async()
        self.wait()

    def _finish_async(self) -> Generator[Any, None, None]:
        start = time.perf_counter()
        while not self.is_done:
            import asyncio  # late: it takes longer to import than all of Restride

            yield from asyncio.sleep(nap_after(time.perf_counter() - start)).__await__()

    def __repr__(self) -> str:
        state = "pending" if not self.is_done else "failed" if self._failure else "done"
        return f"<restride.Event: {state}>"


DONE: Event = Event()
make_immortal(DONE)
