"""Empties the caches, by filling them with something else."""

import numpy as np

from restride import _platform
from restride._api.convert import copyto
from restride._timing.devices import Devices

_UNKNOWN_CACHE = 64 * 2**20


class Evictor:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        # Written, since untouched pages are all the same page of zeros.
        self._filler = np.ones((2, (_platform.largest_cache() or _UNKNOWN_CACHE) // 8), np.int64)

    def evict(self) -> None:
        for gpu in self._devices.gpus:
            gpu.evict()
        copyto(self._filler[0], self._filler[1])  # on every thread, for the cores' own caches
        self._filler.max()  # reading leaves no dirty lines for the timed call to write back
