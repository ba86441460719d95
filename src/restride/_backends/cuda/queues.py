"""A primary context's streams and events."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from restride._backends.backlog import Backlogs
from restride._backends.contract import DriverError, Queues
from restride._backends.cuda.driver import Status, check, cu, error_of, newer_status, status_of
from restride._backends.cuda.handles import PER_THREAD_STREAM, check_handle
from restride._core import _native
from restride._core._native import Loan

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NOT_READY = Status.CUDA_ERROR_NOT_READY
# The second is CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER, which the bindings of CUDA 12 lack.
_UNSUPPORTED = (Status.CUDA_ERROR_NOT_SUPPORTED, 36)
_FIRST_WITH_CONTEXT_EVENTS = 12050

Command = Callable[..., tuple[Any, ...]]  # a driver call, whose last argument is the stream


class Fence(Loan):
    """An event, from the moment that its command goes to the driver. Later it is a spare again."""

    __slots__ = ("error", "is_issued")
    event: Any = Loan.value

    def __init__(self, spares: list[Any], *, is_issued: bool = False) -> None:
        Loan.__init__(self, None, spares)
        self.is_issued = is_issued
        self.error: DriverError | None = None


class _IssuedFence(Loan):
    """A `Fence` whose command the driver has accepted. Making one runs no Python."""

    __slots__ = ()
    event: Any = Loan.value
    is_issued, error = True, None


class Queue(Loan):
    """A stream, which becomes a spare unless it is another library's."""

    __slots__ = ("backlog", "handle", "owner", "thread")
    stream: Any = Loan.value

    def __init__(self, stream: Any, spares: list[Any] | None = None) -> None:
        Loan.__init__(self, stream, spares)
        self.backlog: deque[Callable[[], bool]] = deque()
        self.owner: object = None
        self.handle = int(stream)
        self.thread = threading.get_ident() if self.handle == PER_THREAD_STREAM else None


_backlogs = Backlogs()


class CudaQueues:
    """Every driver call is made with the context pushed, and leaves the thread as it was."""

    _issued_fence = _IssuedFence

    def __init__(self, context: Any, driver_version: int) -> None:
        self.context = context
        self._has_context_events = driver_version >= _FIRST_WITH_CONTEXT_EVENTS
        self._spare_events: list[Any] = []
        self._spare_streams: list[Any] = []
        # These are in csrc/python/cuda_calls.cpp.
        self.on_stream = partial(_native.cuda_on_stream, int(context))
        self.run_here = _native.cuda_run
        self.issue_here = partial(_native.cuda_issue, self)
        self.poll_here = partial(_native.cuda_poll, self)

    def call(self, function: Command, *arguments: Any) -> tuple[Any, ...]:
        """A call that queues nothing. It does not spoil a graph that is being captured."""
        is_pushed, mode = True, None
        try:
            if status := cu.cuCtxPushCurrent(self.context)[0]:
                is_pushed = False
                return (status,)
            mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
            return function(*arguments)
        except (KeyError, ValueError) as error:
            return (newer_status(error),)
        finally:
            try:
                if mode is not None:
                    cu.cuThreadExchangeStreamCaptureMode(mode)
            finally:
                if is_pushed:
                    cu.cuCtxPopCurrent()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return check(self.call(lambda: (Status.CUDA_SUCCESS, function(*arguments))))

    def _new_event(self) -> Any:
        try:
            return self._spare_events.pop()
        except IndexError:
            return check(self.call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def enqueue(self, queue: Queue, command: Command | None, arguments: tuple[Any, ...]) -> Fence:
        fence = Fence(self._spare_events)
        if not queue.backlog:
            self._issue(queue, command, arguments, fence)
            if fence.error is not None:
                raise fence.error
            return fence

        def take_turn() -> bool:
            if not fence.is_issued:
                self._issue(queue, command, arguments, fence)
            return True

        _backlogs.add(queue, take_turn)
        return fence

    def _issue(
        self, queue: Queue, command: Command | None, arguments: tuple[Any, ...], fence: Fence
    ) -> None:
        is_pushed = False
        try:
            fence.event = self._new_event()
            is_pushed = True
            if status := cu.cuCtxPushCurrent(self.context)[0]:
                is_pushed = False
            else:
                try:
                    status = command and command(*arguments, queue.stream)[0]
                except (KeyError, ValueError) as error:
                    status = newer_status(error)
                # Even after a refusal: what follows this fence relies on it for earlier commands.
                status = cu.cuEventRecord(fence.event, queue.stream)[0] or status
            if status:
                fence.error = error_of(status)
        except DriverError as error:
            fence.error = error
        finally:
            if is_pushed:
                cu.cuCtxPopCurrent()
        fence.is_issued = True

    def new_queue(self) -> Queue:
        try:
            stream = self._spare_streams.pop()
        except IndexError:
            stream = check(self.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        return Queue(stream, self._spare_streams)

    def record(self, queue: Queue) -> Fence:
        return self.enqueue(queue, None, ())

    def hold(self, queue: Queue) -> Callable[[], None]:
        return _backlogs.hold(queue)

    def follow(self, queue: Queue, fence: Any, owner: Queues) -> bool:
        if not isinstance(owner, CudaQueues):
            return False

        def take_turn() -> bool:
            # It fails only if the context is lost, and then so does the next command.
            if fence.is_issued and fence.event is not None:
                self.call(cu.cuStreamWaitEvent, queue.stream, fence.event, 0)
            return bool(fence.is_issued)

        if queue.backlog or not fence.is_issued:
            _backlogs.add(queue, take_turn)
        elif fence.event is not None:
            check(self.call(cu.cuStreamWaitEvent, queue.stream, fence.event, 0))
        return True

    def poll(self, fence: Fence) -> bool:
        if not fence.is_issued:
            _backlogs.resume()
            return False
        if fence.event is not None and (status := self.call(cu.cuEventQuery, fence.event)[0]):
            if status == _NOT_READY:
                return False
            raise error_of(status)
        if fence.error is not None:
            raise fence.error
        return True

    def wait(self, fence: Fence) -> None:
        _backlogs.wait_until_issued(fence)
        if fence.event is not None:
            self.call(cu.cuEventSynchronize, fence.event)

    # Other libraries' streams

    def record_consumers(self) -> Fence | None:
        if self._has_context_events:
            fence = Fence(self._spare_events, is_issued=True)
            fence.event = self._new_event()
            result = self.call(cu.cuCtxRecordEvent, self.context, fence.event)
            if result[0] not in _UNSUPPORTED:
                check(result)
                return fence
            self._has_context_events = False  # the version is no promise of every function
        check(self.call(cu.cuCtxSynchronize))
        return None

    def identify(self, handle: int, operation: str) -> int | None:
        check_handle(handle, operation)

        def ask() -> int | None:
            result = cu.cuStreamIsCapturing(handle)
            if result[0] == Status.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or check(result):
                raise RuntimeError(
                    f"{operation}: the stream is capturing a CUDA graph, and Restride's copies "
                    "cannot be replayed; make this call before or after the capture"
                )
            if int(check(cu.cuStreamGetCtx(handle))) != int(self.context):
                return None
            return int(check(cu.cuStreamGetId(handle)))

        try:
            identity: int | None = self.run(ask)
            return identity
        except DriverError as error:
            if error.is_permanent:
                raise
            raise ValueError(
                f"{operation}: the CUDA driver does not know the stream {handle:#x} ({error}); "
                "check that it has not been destroyed"
            ) from error

    def _refuse(self, status: int) -> NoReturn:
        raise error_of(status_of(status))

    def foreign_queue(self, handle: int, owner: object) -> Queue:
        queue = Queue(cu.CUstream(handle))
        queue.owner = owner
        return queue

    def handle_of(self, queue: Queue) -> int:
        return queue.handle

    def is_flushed(self, queue: Queue) -> bool:
        _backlogs.resume()
        return not queue.backlog
