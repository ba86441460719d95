"""One call on another thread."""

import threading
from collections.abc import Callable

from restride._core.locks import Lock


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
            threading.Thread(target=self._run, name="restride-writer").start()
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
