"""The host's queues: each runs Python calls in order, on a thread that ends when it is idle."""

import functools
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from restride._backends.contract import DriverError, Queues
from restride._core.locks import Lock
from restride._core.threads import new_thread

_IDLE_SECONDS = 1.0


class Task:
    __slots__ = ("call", "error", "is_done", "running")

    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self.call: Any = function, arguments
        self.error: Exception | None = None
        self.is_done = False
        self.running = threading.Lock()  # released by another thread
        self.running.acquire()

    def run(self) -> None:
        try:
            self.call[0](*self.call[1])
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames would keep the arrays alive
        self.call, self.is_done = None, True
        self.running.release()


class Worker:
    """It has no `threading.Condition`, which Ctrl-C can leave locked."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._lock = Lock()
        self._thread: threading.Thread | None = None

    def put(self, task: Task) -> None:
        with self._lock:
            if self._thread is None:
                # A daemon, so that an idle one cannot delay exit. Exit waits for the work itself.
                thread = new_thread(self._serve, "stream", daemon=True)
                thread.start()
                self._thread = thread
            self._tasks.put(task)

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # its start was interrupted, and a second thread would break the order
        while True:
            try:
                self._tasks.get(timeout=_IDLE_SECONDS).run()
            except Empty:
                with self._lock:
                    if self._tasks.empty():
                        self._thread = None
                        return


class Host:
    """`Queues`, and `call` to put work on them. Host memory comes from the native pool."""

    def new_queue(self) -> Worker:
        return Worker()

    def call(self, queue: Worker, function: Callable[..., object], *arguments: Any) -> Task:
        task = Task(function, arguments)
        queue.put(task)
        return task

    def record(self, queue: Worker) -> Task:
        return self.call(queue, lambda: None)

    def hold(self, queue: Worker) -> Callable[[], None]:
        gate: SimpleQueue[None] = SimpleQueue()
        release = functools.partial(gate.put, None)
        try:
            self.call(queue, gate.get)
        except BaseException:  # Ctrl-C here must not stall the queue for ever
            release()
            raise
        return release

    def follow(self, queue: Worker, fence: Any, owner: Queues) -> bool:
        self.call(queue, owner.wait, fence)
        return True

    def poll(self, fence: Task) -> bool:
        if fence.is_done and fence.error is not None:
            raise DriverError(str(fence.error) or repr(fence.error)) from fence.error
        return fence.is_done

    def wait(self, fence: Task) -> None:
        with fence.running:
            pass


HOST: Host = Host()
