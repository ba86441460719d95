"""One call on another thread, and work that several threads share."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import TypeVar

from restride._core import _native
from restride._core.locks import Lock
from restride._core.threads import new_thread

T = TypeVar("T")

_MOST_SHARERS = 16
_BYTES_FOR_A_THREAD = 2**18


class Background:
    """Signals go to the main thread, so Ctrl-C never stops this work halfway.

    An executor would refuse work while Python exits, which is when programs save checkpoints.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._error: BaseException | None = None
        self._running = Lock()
        self._done = threading.Event()

    def start(self) -> None:
        try:
            new_thread(self._run, "writer").start()
        except RuntimeError:  # no thread is to be had
            self._run()

    def wait(self) -> None:
        """Raises what the work raised."""
        self._done.wait()
        if (error := self._error) is not None:
            self._error = None
            raise error

    def abandon(self) -> None:
        """Returns once the work is over, or can no longer begin."""
        with self._running:
            self._work = None

    def _run(self) -> None:
        with self._running:
            try:
                if self._work is not None:
                    self._work()
            except BaseException as error:
                self._error = error
            self._work = None
        self._done.set()


def sharers() -> int:
    return min(_native.threads(), _MOST_SHARERS)


def share(work: Callable[[Iterator[T]], None], items: Iterable[T], nbytes: int) -> None:
    """Calls `work` on several threads, the caller's among them. Each item goes to one of them."""
    left = deque(items)

    def take() -> Iterator[T]:
        with suppress(IndexError):
            while True:
                yield left.popleft()

    def run() -> None:
        try:
            work(take())
        finally:
            left.clear()  # a failure stops the others

    count = min(sharers(), len(left), nbytes // _BYTES_FOR_A_THREAD)
    helpers = [Background(run) for _ in range(count - 1)]
    with ExitStack() as stack:
        for helper in helpers:
            stack.callback(helper.abandon)
        stack.callback(left.clear)
        for helper in helpers:
            helper.start()
        run()
        for helper in helpers:
            helper.wait()
