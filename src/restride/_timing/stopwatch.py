"""Times the work on the devices' own clocks, with events queued before and after it."""

from collections.abc import Iterator
from typing import cast

from restride._backends.contract import ClockedBackend, Fence, Queue
from restride._backends.sharing import OpenDevice
from restride._interop.frameworks.registry import FRAMEWORKS
from restride._runtime.device import shared_backend
from restride._runtime.queue import CommandQueue
from restride._timing.devices import Devices

# If a GPU is busy this long after the last event, its work is on a stream that has no events.
_SLACK_SECONDS, _SLACK_SHARE = 200e-6, 0.1


class Stopwatch:
    """For one function. Call `start`, `stop` when it has returned, `close`, and `read`."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._gpus: list[OpenDevice] = []
        # The other devices on which this function has left work, from the sample after that on.
        self._queues: dict[ClockedBackend, Queue] = {}
        self._starts: dict[ClockedBackend, Fence] = {}
        self._ends: dict[ClockedBackend, Fence] = {}
        self._is_partial = False
        self._closings = 0

    def start(self) -> None:
        self._gpus, self._ends, self._is_partial = self._devices.gpus, {}, False
        self._closings = 0
        self._starts = {backend: backend.stamp(q, []) for backend, q in self._queues.items()}
        for backend, start in self._starts.items():
            backend.wait(start)
        for gpu in self._gpus:
            gpu.restart()

    def stop(self, queues: list[CommandQueue]) -> None:
        for gpu in self._gpus:
            own = [queue for queue in queues if queue.place == gpu.name and _is_on_device(queue)]
            self._is_partial |= not all(
                shared_backend(queue).is_flushed(queue.native) for queue in own
            )
            handles = {shared_backend(queue).handle_of(queue.native) for queue in own}
            gpu.stamp({*handles, *_current_streams(gpu.ordinal)})
        for backend in {queue.backend for queue in queues if hasattr(queue.backend, "stamp")}:
            self._stamp(cast(ClockedBackend, backend), queues)

    def _stamp(self, backend: ClockedBackend, queues: list[CommandQueue]) -> None:
        if backend in self._starts:
            fences = (queue.last_fence for queue in queues if queue.backend is backend)
            after = [fence for fence in fences if fence is not None]
            self._ends[backend] = backend.stamp(self._queues[backend], after)
        else:
            self._is_partial = True
            self._queues[backend] = backend.new_clock_queue()

    def close(self) -> None:
        """As soon as the devices are idle, and again if more work is found."""
        for gpu in self._gpus:
            gpu.stamp()
        self._closings += 1

    def read(self) -> float | None:
        """The longest time on any device. None if the events have missed some of the work."""
        spans, closings = [], []
        for gpu in self._gpus:
            stamps = gpu.read()
            spans.append(max(stamps[: -self._closings]))
            closings.append(stamps[-1])
        for backend, end in self._ends.items():
            spans.append(backend.seconds_between(self._starts[backend], end))
        if not spans or min(spans) < 0 or self._is_partial:
            return None
        if len(self._gpus) < len(self._devices.gpus):
            return None
        longest = max(spans)
        is_covered = min(closings, default=0) <= longest * (1 + _SLACK_SHARE) + _SLACK_SECONDS
        return longest if is_covered else None


def _is_on_device(queue: CommandQueue) -> bool:
    return hasattr(queue.backend, "handle_of")  # a helper has its device's name, and a host thread


def _current_streams(ordinal: int) -> Iterator[int]:
    for framework in FRAMEWORKS.values():
        if framework.has_started() and (stream := framework.current_stream(ordinal)):
            yield stream.handle
