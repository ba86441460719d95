"""A back end's queue, with the ordering of reads and writes that keeps copies from racing."""

import atexit
import ctypes
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from typing import Any, NoReturn, Protocol

from restride import _platform
from restride._backends.contract import DriverError, Fence, Queue, Queues
from restride._backends.cpu import HOST
from restride._core import _native
from restride._runtime import locking
from restride._runtime.event import DONE, Event, Failure
from restride._runtime.locking import exclusive
from restride._runtime.pending import Pending

_MOST_READERS = 8  # queues that a storage remembers before it looks for finished ones

# Queues with work in flight or failures to report. This keeps them, and what they use, alive.
_busy: set["CommandQueue"] = set()
_all: set["weakref.ref[CommandQueue]"] = set()  # a WeakSet's callback would swallow Ctrl-C

# csrc/python/submit.cpp keeps the records of a plain command as `submit` and `_reap` do.
_native.set_queue_records(DONE, Pending, locking, _busy, DriverError, _MOST_READERS)


class Tracked(Protocol):
    """Memory whose accesses are ordered."""

    pending: Pending | None


class CommandQueue:
    """What is behind a `Stream`. Its events finish in order. Private methods need the lock."""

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
        self._is_inherited = False
        # Shared between queues, it would pass stalls on.
        self._helper = None if backend is HOST else CommandQueue(HOST, place)
        _all.add(weakref.ref(self, _all.discard))

    @property
    def helper(self) -> "CommandQueue":
        """The host's queue for this one's packing and waiting."""
        return self._helper or self

    @exclusive
    def submit(
        self,
        command: Callable[..., Fence],
        arguments: tuple[Any, ...],
        dst: Tracked | None,
        src: Tracked | None,
        kept: object = None,
        after: Event = DONE,
        *more: Tracked,
    ) -> Event:
        """Queues `command(queue, *arguments)`, which writes `dst` and reads `src` and any `more`.

        It runs after the last write to either, and after the reads of `dst`. Those two and `kept`
        live until it is done, which is also why no pool can hand their memory out early. It also
        runs after `after`, and fails with it.
        """
        causes: tuple[Event, ...] = () if after is DONE else (after,)
        sources, target = [], None
        for read in () if src is None else (src, *more):
            source = read.pending = read.pending or Pending()
            sources.append(source)
            causes += (source.write,)
        if dst is not None:
            target = dst.pending = dst.pending or Pending()
            causes += (target.write,)
        event = self._add_event(causes, *(target.reads.values() if target else ()))
        event._kept = dst, src, more, kept, arguments
        for source in sources:
            if len(source.reads) >= _MOST_READERS:
                source.reads = {queue: e for queue, e in source.reads.items() if not _reap_to(e)}
            source.reads[self] = event
        if target is not None:
            target.write, target.reads = event, {}
        return self._issue(event, command, arguments)

    @exclusive
    def join(self, *events: Event) -> Event:
        """An event here that ends, and fails, with `events`. Later work comes after it."""
        return self._issue(self._add_event(events), self.backend.record, ())

    @exclusive
    def record(self) -> Event:
        """An event after all the work so far. It fails if any has that nobody has heard of."""
        return self._issue(self._add_event(None), self.backend.record, ())

    def _add_event(self, causes: tuple[Event, ...] | None, *reads: Event) -> Event:
        """Notes a command down, and makes it wait for its causes and for those reads."""
        if self._flight:
            self._reap(None)
        elif self._is_inherited:
            raise forked_error(self.place)
        try:
            for earlier in (*(causes or ()), *reads):
                if earlier._queue is not None and earlier._queue is not self:
                    self._follow(earlier)
        except DriverError as error:
            raise refusal("copy", self.place, error) from error
        event = Event()
        event._queue, event._causes = self, causes
        _busy.add(self)
        self._flight.append(event)
        return event

    def _issue(self, event: Event, command: Callable[..., Fence], arguments: Any) -> Event:
        try:
            # After a plain call, Ctrl-C could come before the result is stored.
            (event._fence,) = starmap(command, ((self.native, *arguments),))
        except DriverError as error:
            raise refusal("copy", self.place, error) from error
        except BaseException as error:
            # The frames hold the fence if there was one, and dropping that could wait for it.
            event._kept = event._kept, error.__traceback__
            raise
        return event

    def _refuse(self, error: DriverError) -> NoReturn:
        raise refusal("copy", self.place, error) from error

    def _fence_of(self, event: Event) -> Fence:
        """After a refusal or Ctrl-C the driver may have the command, so a marker stands for it."""
        if event._fence is None:
            event._fence = self.backend.record(self.native)
        return event._fence

    def _follow(self, event: Event) -> None:
        queue = event._queue
        if queue._reap(event):
            return
        fence = queue._fence_of(event)
        if not self.backend.follow(self.native, fence, queue.backend):
            # The two drivers cannot see each other's fences, so a host thread passes the word.
            HOST.follow(self.helper.native, fence, queue.backend)
            release = self.backend.hold(self.native)
            try:
                HOST.call(self.helper.native, release)
            except BaseException:  # Ctrl-C here must not stall the queue for ever
                release()
                raise

    @exclusive
    def count_staging(self, event: Event, nbytes: int) -> None:
        """Adds to `staged` until `event` is done."""
        if event._queue is self:
            event._staged += nbytes
            self.staged += nbytes

    @exclusive
    def reap(self, until: Event | None = None) -> bool:
        """Retires finished events and lets their memory go. True if it got as far as `until`."""
        return self._reap(until)

    def _reap(self, until: Event | None) -> bool:
        flight = self._flight
        while flight and (until is None or until._queue is not None):
            event, failure = flight[0], None
            try:
                if not self.backend.poll(event._fence or self._fence_of(event)):
                    return False
            except DriverError as error:  # and not what a signal handler raises meanwhile
                failure = Failure(self.place, error.with_traceback(None))
            if event._causes is None:
                failure = next(iter(self._unreported()), failure)
            for cause in event._causes or ():
                if cause._queue is not None and not _reap_to(cause) and failure is None:
                    return False
                failure = cause._failure or failure
            if failure is not None and failure not in self._failures:
                self._failures = [*self._unreported(), failure]
            locking.drop_later(event._kept)
            self.staged -= event._staged
            event._failure, event._queue = failure, None
            del flight[0]
            event._fence = event._causes = event._kept = None
        if not flight and not (self._failures and self._unreported()):
            _busy.discard(self)
        return True

    def _unreported(self) -> list[Failure]:
        return [failure for failure in self._failures if not failure.is_reported]

    @property
    def oldest(self) -> Event:
        return self._event_at(0)

    @property
    def newest(self) -> Event:
        return self._event_at(-1)

    def _event_at(self, index: int) -> Event:
        try:
            return self._flight[index]
        except IndexError:
            return DONE

    @property
    def last_fence(self) -> Fence | None:
        return self.newest._fence

    @exclusive
    def take_failure(self) -> Failure | None:
        """The first failure that no wait has raised. The others count as reported with it."""
        failures = self._unreported()
        for failure in failures:
            failure.is_reported = True
        self._reap(None)
        return failures[0] if failures else None

    def _disown(self) -> None:
        """In a forked child, which has neither the parent's threads nor its driver."""
        for event in self._flight:
            _fail_at_fork(event, self.place)
        leak((self._flight, self.native))
        self._flight, self._failures, self.staged = deque(), [], 0
        if self.backend is HOST:
            self.native = HOST.new_queue()
        else:
            self._is_inherited = True


def _reap_to(event: Event) -> bool:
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
    for queue in busy_queues():
        queue.reap()


def busy_queues() -> list[CommandQueue]:
    return list(_busy.copy())


def finish_all(place: str | None = None) -> list[CommandQueue]:
    """Waits for the work queued so far, on one device or on all, and returns its queues."""
    ends = [(queue, queue.newest) for queue in busy_queues() if place in (None, queue.place)]
    for _, event in ends:
        event._finish()
    return [queue for queue, _ in ends]


def raise_failure(queues: list[CommandQueue], operation: str) -> None:
    failures = [failure for queue in queues if (failure := queue.take_failure())]
    if failures:
        raise failures[0].report(operation)


@exclusive
def keep_failed(pending: Pending, failed: Event) -> None:
    """Puts back a failed write that was forgotten for a copy which did not get to replace it."""
    write = pending.write
    if write._queue is None:
        pending.write = failed
    else:
        write._causes = (*(write._causes or ()), failed)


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


def _live_queues() -> list[CommandQueue]:
    return [queue for reference in _all.copy() if (queue := reference()) is not None]


@atexit.register
def _finish_at_exit() -> None:
    leak((_busy, queues := _live_queues()))  # Ctrl-C may cut the wait short
    if any(queue.backend is not HOST for queue in queues):
        locking.shut_other_threads_out()
    try:
        raise_failure(finish_all(), "exit")
    except RuntimeError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _fail_at_fork(event: Event, place: str) -> Event:
    failure = Failure(place, RuntimeError("it was still pending when this process was forked"))
    failure.is_reported, event._failure, event._queue = True, failure, None
    return event


def _before_fork() -> None:
    """The child cannot ask the driver which work was over, so the parent does."""
    with suppress(RuntimeError):  # in a signal handler
        reap_all()


def _after_fork() -> None:
    for queue in _live_queues():
        queue._disown()
    _busy.clear()
    for storage in locking.abandon_other_turns():
        if not storage.is_foreign:  # or else its owner can read it regardless
            storage.pending = Pending()
            storage.pending.write = _fail_at_fork(Event(), "cpu")


_platform.at_fork(before=_before_fork, after_in_child=_after_fork)
