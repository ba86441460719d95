"""A back end's queue, with the ordering of reads and writes that keeps copies from racing."""

import atexit
import ctypes
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any, Protocol

from restride._backends.contract import DriverError, Fence, Queue, Queues
from restride._backends.cpu import HOST
from restride._runtime.event import DONE, Event, Failure
from restride._runtime.pending import Pending

_MOST_READERS = 8  # queues that a storage remembers before it looks for finished ones

# Makes "find what to wait for, queue, and note it down" one step. Nothing waits while holding it.
# Re-entrant, since dropping an array can run a finaliser that copies.
_lock = threading.RLock()
# Lanes with work in flight or failures to report. This keeps them, and what they use, alive.
_busy: set["CommandQueue"] = set()
_queues: "weakref.WeakSet[CommandQueue]" = weakref.WeakSet()


class Tracked(Protocol):
    """Memory whose accesses are ordered: a storage, or a block of scratch."""

    pending: Pending | None


class CommandQueue:
    """What is behind a `Stream`. Its events finish in order."""

    def __init__(self, backend: Queues, place: str, foreign_queue: Queue = None) -> None:
        self.backend, self.place = backend, place
        self.is_foreign = foreign_queue is not None  # another library queues work here too
        try:
            self.native = foreign_queue or backend.new_queue()
        except DriverError as error:
            raise refusal("Stream", place, error) from error
        self.staged = 0  # bytes of staging that the work in flight holds
        self._flight: deque[Event] = deque()
        self._failures: list[Failure] = []
        self._helper: CommandQueue | None = None
        self._is_inherited = False
        with _lock:
            _queues.add(self)

    @property
    def helper(self) -> "CommandQueue":
        """The host's queue for this one's packing and waiting. Shared, it would pass stalls on."""
        with _lock:
            if self._helper is None:
                self._helper = CommandQueue(HOST, self.place)
            return self._helper

    def submit(
        self,
        command: Callable[..., Fence],
        arguments: tuple[Any, ...],
        dst: Tracked | None,
        src: Tracked | None,
        kept: object = None,
        staged: int = 0,
        after: Event = DONE,
    ) -> Event:
        """Queues `command(queue, *arguments)`, which writes `dst` and reads `src`.

        It runs after the last write to either, and after the reads of `dst`. Those two and `kept`
        live until it is done, which is also why no pool can hand their memory out early. It also
        runs after `after`, and fails with it.
        """
        with _lock:
            if self._flight:
                self._reap(None)
            elif self._is_inherited:
                raise forked_error(self.place)
            causes: tuple[Event, ...] = ()
            source = target = None
            try:
                if after is not DONE:
                    self._follow(after)
                    causes = (after,)
                if src is not None:
                    if (source := src.pending) is None:
                        source = src.pending = Pending()
                    elif source.write is not DONE:
                        causes += self._after_write(source)
                if dst is not None:
                    if (target := dst.pending) is None:
                        target = dst.pending = Pending()
                    elif target.write is not DONE:
                        causes += self._after_write(target)
                    if target.reads:
                        self._after_reads(target)
                event = Event()
                # After a plain call, Ctrl-C could come before the result is stored.
                (event._fence,) = starmap(command, ((self.native, *arguments),))
            except DriverError as error:
                raise refusal("copy", self.place, error) from error
            except BaseException as error:
                # Ctrl-C. The driver may have taken the command, so a marker answers for it. The
                # traceback's frames hold its arguments, and its fence if it got that far.
                if arguments:  # or else it was a marker itself
                    self.submit(self.backend.record, (), dst, src, error.__traceback__, staged)
                raise
            event._queue, event._kept, event._causes = self, (dst, src, kept), causes
            event._staged = staged
            self.staged += staged
            self._flight.append(event)
            _busy.add(self)
            if source is not None:
                if len(source.reads) >= _MOST_READERS:
                    source.reads = {k: e for k, e in source.reads.items() if not e.is_done}
                source.reads[self] = event
            if target is not None:
                target.write = event
                if target.reads:
                    target.reads = {}
            return event

    def _after_write(self, pending: Pending) -> tuple[Event, ...]:
        write = pending.write
        if write._queue is None:
            if write._failure is None:
                pending.write = DONE
                return ()
        elif write._queue is not self:
            self._follow(write)
        return (write,)

    def _after_reads(self, pending: Pending) -> None:
        for read in list(pending.reads.values()):
            self._follow(read)

    def _follow(self, event: Event) -> None:
        queue = event._queue
        if queue is None or queue is self or queue.reap(event):
            return
        if not self.backend.follow(self.native, event._fence, queue.backend):
            # The two drivers cannot see each other's fences, so a host thread passes the word.
            relay = self.helper.native
            HOST.follow(relay, event._fence, queue.backend)
            release = self.backend.hold(self.native)
            try:
                HOST.call(relay, release)
            except BaseException:  # Ctrl-C here must not stall the queue for ever
                release()
                raise

    def join(self, *events: Event) -> Event:
        """An event on this queue that ends, and fails, with `events`. Later work comes after it."""
        with _lock:
            if not self._is_inherited:
                for event in events:
                    self._follow(event)
            joined = self.submit(self.backend.record, (), None, None)
            joined._causes = events
            return joined

    def record(self) -> Event:
        """An event after all the work so far. It fails if any has that nobody has heard of."""
        with _lock:
            event = self.submit(self.backend.record, (), None, None)
            event._causes = None
            return event

    def reap(self, until: Event | None = None) -> bool:
        """Retires finished events and lets their memory go. True if it got as far as `until`."""
        with _lock:
            return self._reap(until)

    def _reap(self, until: Event | None) -> bool:
        flight = self._flight
        while flight and (until is None or until._queue is not None):
            event, failure = flight[0], None
            try:
                if not self.backend.poll(event._fence):
                    return False
            except Exception as error:
                failure = Failure(self.place, error.with_traceback(None))
            if event._causes is None:
                failure = next(self._unreported(), failure)
            else:
                for cause in event._causes:
                    if cause._queue is not None and not _reap_through(cause) and failure is None:
                        return False
                    failure = cause._failure or failure
            if failure is not None and failure not in self._failures:
                self._failures = [*self._unreported(), failure]
            if event._queue is not None:  # or else a finaliser got here first
                self.staged -= event._staged
                event._failure, event._queue = failure, None
                flight.popleft()
                event._fence = event._causes = event._kept = None
        if not flight and not (self._failures and any(self._unreported())):
            _busy.discard(self)
        return True

    def _unreported(self) -> Iterator[Failure]:
        return (failure for failure in self._failures if not failure.is_reported)

    @property
    def oldest(self) -> Event:
        with _lock:
            return self._flight[0] if self._flight else DONE

    @property
    def newest(self) -> Event:
        with _lock:
            return self._flight[-1] if self._flight else DONE

    @property
    def last_fence(self) -> Fence | None:
        with _lock:
            return self._flight[-1]._fence if self._flight else None

    def take_failure(self) -> Failure | None:
        """The first failure that no wait has raised. The others count as reported with it."""
        with _lock:
            failures = list(self._unreported())
            for failure in failures:
                failure.is_reported = True
            self.reap()
            return failures[0] if failures else None

    def _disown(self) -> None:
        """In a forked child, which has neither the parent's threads nor its driver."""
        cause = RuntimeError("it was still pending when this process was forked")
        for event in self._flight:
            failure = event._failure = Failure(self.place, cause)
            failure.is_reported, event._queue = True, None
        if self.backend is not HOST:
            self._is_inherited = True
        leak((self._flight, self.native))
        self._flight, self._failures, self.staged = deque(), [], 0
        if self.backend is HOST:
            self.native = HOST.new_queue()


def _reap_through(event: Event) -> bool:
    """`is_done`, causes first. They may lead through more queues than Python can recurse."""
    wanted = [event]
    while wanted:
        if (queue := wanted[-1]._queue) is None:
            wanted.pop()
            continue
        oldest = queue._flight[0]
        if causes := [cause for cause in oldest._causes or () if cause._queue is not None]:
            wanted += causes
        elif not queue._reap(oldest):
            return False
    return True


def reap_all() -> None:
    with _lock:
        for queue in tuple(_busy):
            queue._reap(None)


def busy_queues() -> list[CommandQueue]:
    return list(_busy)


def finish_all(place: str | None = None) -> list[CommandQueue]:
    """Waits for the work queued so far, on one device or on all, and returns its queues."""
    ends = [(queue, queue.newest) for queue in _busy.copy() if place in (None, queue.place)]
    for _, event in ends:
        event._finish()
    return [queue for queue, _ in ends]


def raise_failure(queues: list[CommandQueue], operation: str) -> None:
    failures = [failure for queue in queues if (failure := queue.take_failure())]
    if failures:
        raise failures[0].report(operation)


def refusal(operation: str, place: str, error: DriverError) -> RuntimeError:
    cure = "" if error.is_permanent else "; free some of its memory, or check the driver, and retry"
    return RuntimeError(f"{operation}: the driver of {place} refused a command ({error}){cure}")


def forked_error(place: str) -> RuntimeError:
    return RuntimeError(
        f"{place}: its driver was loaded before this process was forked, and cannot work here; "
        "start workers with multiprocessing's 'spawn' or 'forkserver' method"
    )


def leak(value: object) -> None:
    """Keeps `value` through exit. A driver's destructor may wait for work that will never end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@atexit.register
def _finish_at_exit() -> None:
    with _lock:
        leak((_busy, list(_queues)))  # Ctrl-C may cut the wait short
        if any(queue.backend is not HOST for queue in _queues):
            # For good: a daemon thread that is inside a driver when Python ends would abort it.
            _lock.acquire()
    try:
        raise_failure(finish_all(), "exit")
    except RuntimeError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for queue in list(_queues):
        queue._disown()
    _busy.clear()


os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork,
)
