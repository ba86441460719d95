"""For the timer: the CUDA contexts that exist already, whichever library made them.

PyTorch, CuPy, JAX, Numba and Restride share one context for each GPU, and only the driver knows
which are open. CuPy's own `synchronize` would open one. This needs no package.
"""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from restride import _platform
from restride._backends.cuda.handles import LEGACY_STREAM

_L2_CACHE_SIZE = 38


class CudaMonitor:
    """Holds each context that it finds, until `close`."""

    def __init__(self) -> None:
        self._library: Any = None
        self._gpus: dict[int, Gpu] = {}

    def open_devices(self) -> list["Gpu"]:
        if self._library is None:
            try:
                self._library = _platform.loaded_library(_platform.CUDA_DRIVER)
            except OSError:
                return []
        count = c_int()
        if self._library.cuDeviceGetCount(byref(count)):
            return []  # nobody has called cuInit, or this is a forked child
        for ordinal in range(count.value):
            if ordinal in self._gpus:
                continue
            device, flags, is_active, context = c_int(), c_uint(), c_int(), c_void_p()
            self.call("cuDeviceGet", byref(device), ordinal)
            self.call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
            if is_active:
                self.call("cuDevicePrimaryCtxRetain", byref(context), device)
                self._gpus[ordinal] = Gpu(self, ordinal, device, context)
        return list(self._gpus.values())

    def newest(self, function: str) -> str:
        return f"{function}_v2" if hasattr(self._library, f"{function}_v2") else function

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise RuntimeError(
                f"timing: {function} failed with {(name.value or b'%d' % status).decode()}; "
                "queued work has probably failed, so run the function once with "
                "CUDA_LAUNCH_BLOCKING=1"
            )

    def close(self) -> None:
        """It ignores errors: after a failed kernel every call fails, and that has been raised."""
        while self._gpus:
            _, gpu = self._gpus.popitem()
            if not self._library.cuCtxPushCurrent_v2(gpu.context):
                for event in gpu.events:
                    self._library.cuEventDestroy_v2(event)
                if gpu.filler:
                    self._library.cuMemFree_v2(gpu.filler)
                self._library.cuCtxPopCurrent_v2(byref(c_void_p()))
            self._library.cuDevicePrimaryCtxRelease_v2(gpu.device)


class Gpu:
    """An `OpenDevice`."""

    def __init__(
        self, monitor: CudaMonitor, ordinal: int, device: c_int, context: c_void_p
    ) -> None:
        self.name, self.ordinal = f"cuda:{ordinal}", ordinal
        self.device, self.context = device, context
        self.events: list[c_void_p] = []
        self.filler = c_uint64()
        self._call = monitor.call
        self._elapsed_time = monitor.newest("cuEventElapsedTime")
        self._stamps = 0

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def synchronize(self) -> None:
        with self._current():
            self._call("cuCtxSynchronize")

    def restart(self) -> None:
        self._stamps = 0
        self.stamp()
        self.synchronize()  # or work on another stream could overtake it

    def stamp(self, streams: Iterable[int] = ()) -> None:
        with self._current():
            for stream in {LEGACY_STREAM, *streams}:
                if self._stamps == len(self.events):
                    event = c_void_p()
                    self._call("cuEventCreate", byref(event), 0)
                    self.events.append(event)
                self._call("cuEventRecord", self.events[self._stamps], c_void_p(stream))
                self._stamps += 1

    def read(self) -> list[float]:
        first, *later = self.events[: self._stamps]
        seconds, milliseconds = [], c_float()
        with self._current():
            self._call("cuCtxSynchronize")
            for event in later:
                self._call(self._elapsed_time, byref(milliseconds), first, event)
                seconds.append(milliseconds.value / 1e3)
        return seconds

    def evict(self) -> None:
        """Fills the L2 cache with something else."""
        size = c_int()
        self._call("cuDeviceGetAttribute", byref(size), _L2_CACHE_SIZE, self.device)
        nbytes = c_size_t(max(2 * size.value, 2**20))
        with self._current():
            if not self.filler:
                self._call("cuMemAlloc_v2", byref(self.filler), nbytes)
            self._call("cuMemsetD8_v2", self.filler, 0, nbytes)
