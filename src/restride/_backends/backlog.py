"""Holds a queue without its driver's knowledge.

A queue that is stalled inside a driver to wait for the host can deadlock. Freeing memory, loading
a kernel or flushing may wait for that queue, with any lock held, and so keep out the thread that
is to release it. Commands behind a hold stay in a backlog instead, and go to the driver when it
is released.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

_NAP = 200e-6


class Backlogged(Protocol):
    """A queue. While its backlog has entries, new commands must join it."""

    backlog: deque[Callable[[], bool]]  # each tries to take its turn, and says whether it did
    thread: int | None  # the only one that can issue its commands, if so


class Issuable(Protocol):
    """A fence."""

    is_issued: bool  # its command has gone to the driver


class Backlogs:
    """Any thread may drain them. None waits for another, since it may hold the runtime's lock."""

    def __init__(self) -> None:
        self._queues: dict[Backlogged, None] = {}  # oldest first, as they depend on one another
        self._turn: dict[str, object] = {}  # a lock that Ctrl-C cannot leave locked
        self._is_wanted = False
        self._has_leftovers = False  # after Ctrl-C, or on another thread's default stream

    def add(self, queue: Backlogged, entry: Callable[[], bool]) -> None:
        try:
            self._queues[queue] = None
            queue.backlog.append(entry)
            self._queues[queue] = None  # a drain may just have found it empty
            if len(queue.backlog) == 1:  # or else its turn comes with the one before it
                self.drain()
        except BaseException:
            self._has_leftovers = True
            raise

    def hold(self, queue: Backlogged) -> Callable[[], None]:
        """As `Queues.hold`."""
        released: list[bool] = []

        def release() -> None:
            released.append(True)
            self.drain()

        try:
            self.add(queue, lambda: bool(released))
        except BaseException:  # Ctrl-C here must not stall the queue for ever
            release()
            raise
        return release

    def wait_until_issued(self, fence: Issuable) -> None:
        while not fence.is_issued:
            self.resume()
            time.sleep(_NAP)

    def resume(self) -> None:
        if self._has_leftovers:
            self.drain()

    def drain(self) -> None:
        self._is_wanted, token, turn = True, object(), self._turn
        while self._is_wanted:
            try:
                if turn.setdefault("holder", token) is not token:
                    return
                self._is_wanted = self._has_leftovers = False
                for queue in list(self._queues):
                    self._drain_one(queue)
            except BaseException:
                self._has_leftovers = True
                raise
            finally:
                try:  # without a call, at which Ctrl-C could come
                    if turn["holder"] is token:
                        del turn["holder"]
                except KeyError:
                    pass

    def _drain_one(self, queue: Backlogged) -> None:
        if queue.thread not in (None, threading.get_ident()):
            self._has_leftovers = True
            return
        # An entry stays until it is issued, so that no new command overtakes it.
        while queue.backlog and queue.backlog[0]():
            queue.backlog.popleft()
            self._is_wanted = True
        if not queue.backlog:
            del self._queues[queue]
            if queue.backlog:
                self._queues[queue] = None
