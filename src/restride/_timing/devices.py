"""Waits for the devices that are in use, and reads their clocks. It opens none."""

from collections.abc import Callable

from restride._backends.registry import SHARING
from restride._backends.sharing import OpenDevice
from restride._runtime.queue import CommandQueue, busy_queues, raise_failure
from restride._timing.accelerators import torch_devices


class Devices:
    def __init__(self, sync: Callable[[], object] | None) -> None:
        self.gpus: list[OpenDevice] = []
        self.waits: dict[str, Callable[[], object]] = {}  # each covers all of a device's streams
        self._sync = sync
        self._monitors = [sharing.new_monitor() for sharing in SHARING.values()]

    def discover(self) -> bool:
        """True if a device has come into use since the last call."""
        known = len(self.waits)
        self.gpus = [gpu for monitor in self._monitors for gpu in monitor.open_devices()]
        self.waits = dict(torch_devices()) | {gpu.name: gpu.synchronize for gpu in self.gpus}
        return len(self.waits) > known

    def wait(self) -> list[str]:
        """Returns what it has waited for."""
        waited = []
        if self._sync is not None:  # first: it may hand more work to a device
            self._sync()
            waited.append("sync()")
        if queues := busy_queues():
            waited += _finish(queues)
        for name, wait in self.waits.items():
            wait()
            waited.append(name)
        return waited

    def close(self) -> None:
        for monitor in self._monitors:
            monitor.close()


def _finish(queues: list[CommandQueue]) -> list[str]:
    for queue in queues:
        newest = queue.newest
        # An event's own wait polls, and may notice the end 3% late.
        if (fence := queue.last_fence) is not None:
            queue.backend.wait(fence)
        newest._finish()
    raise_failure(queues, "timing")
    return [f"Restride's streams on {queue.place}" for queue in queues]
