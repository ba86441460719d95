"""Takes one sample: starts the clock on idle devices, and stops it when they are idle again."""

import inspect
import math
from collections.abc import Callable
from itertools import repeat
from time import perf_counter as clock

from restride._runtime.queue import busy_queues
from restride._timing.caches import Evictor
from restride._timing.devices import Devices
from restride._timing.lazy import (
    LazyArrays,
    block_jax,
    find_lazy,
    profiled_seconds,
    unfinished_jax_arrays,
)
from restride._timing.measurement import Sample
from restride._timing.options import Options
from restride._timing.stopwatch import Stopwatch

_RESOLUTION = 1e-9  # a coarser clock may not tick at all, and ratios divide by a sample
_SUSPICIOUS_SAMPLES = 4
# After two searches this long have found nothing, searching gets this share of the time.
_LONG_SEARCH, _SEARCH_SHARE = 1e-3, 0.1


def now() -> float:
    return clock()


class Sampler:
    """One function, and what has been learnt about waiting for it."""

    def __init__(
        self, fn: Callable[[], object], devices: Devices, options: Options, evictor: Evictor | None
    ) -> None:
        self.waited_for: set[str] = set()
        self.search_seconds = 0.0  # for one call's lazy results, while the clock ran
        self.stamp_seconds = 0.0  # queueing a sample's events, while the clock ran
        self.returns_generator = False
        self._stopwatch = Stopwatch(devices)
        self._fn, self._devices, self._setup, self._evictor = fn, devices, options.setup, evictor
        self._is_lazy = False
        self._hides_jax_arrays = False
        self._returns_none = True
        self._taken = 0
        self._last_search = 0.0
        self._next_search = -math.inf

    @property
    def may_drop_results(self) -> bool:
        """Whether it has returned nothing, and left nothing to wait for."""
        return self._returns_none and not self.waited_for

    def take(self, calls: int) -> Sample:
        """The mean of `calls` calls in a row."""
        self._prepare()
        fn, more = self._fn, repeat(None, calls - 1)
        self._stopwatch.start()
        start = clock()
        if self._is_lazy:  # MLX never computes what is dropped, and JAX cannot wait for it
            results = [fn() for _ in more]
        else:
            results = []
            for _ in more:
                fn()
        results.append(fn())
        returned = clock()
        if (queues := busy_queues()) or self._devices.gpus:
            self._stopwatch.stop(queues)
            self.stamp_seconds = clock() - returned if queues else 0.0
        was_lazy = self._is_lazy
        end, found = self._finish(results, calls, returned)
        spans = (self._stopwatch.read(), profiled_seconds(found))
        device = max((span for span in spans if span is not None), default=None)
        self._check(results[-1])
        # The other calls' results were freed on the clock, as in any loop.
        freeing = clock()
        del results, found
        freeing = clock() - freeing
        self._taken += 1
        if self._is_lazy and not was_lazy and calls > 1:
            return self.take(calls)
        if end == returned:
            returned += freeing  # with nothing to wait for, the two times are one
        return Sample(
            max(end + freeing - start, _RESOLUTION) / calls,
            max(returned - start, _RESOLUTION) / calls,
            None if device is None else device / calls,
        )

    def _prepare(self) -> None:
        if self._setup is not None:
            made = self._setup()
            self._devices.discover()
            _wait_for(find_lazy(made, self._devices.waits))
        if self._setup is not None or not self._taken:
            block_jax(unfinished_jax_arrays())
            self._devices.wait()
        if self._evictor is not None:
            self._evictor.evict()
            self._devices.wait()

    def _finish(self, results: list[object], calls: int, end: float) -> tuple[float, LazyArrays]:
        """When the work ended. Looking for more of it counts only if there is more."""
        devices, waited = self._devices, []
        if not self._is_lazy and (waited := devices.wait()):
            end = clock()
            self._stopwatch.close()
        is_new = not self._is_lazy and devices.discover()
        searching = clock()
        found = self._search(results)
        if found or is_new or self._is_lazy:
            self.search_seconds = (clock() - searching) / calls
            waited += _wait_for(found)
            waited += devices.wait()
            end = clock()
            self._stopwatch.close()
            if self._is_lazy and devices.discover():
                waited += devices.wait()
                end = clock()
            self._is_lazy |= bool(found)
        # Listing JAX's arrays is slow, so it goes on only for a function that has left one behind.
        if self._hides_jax_arrays or self._taken < _SUSPICIOUS_SAMPLES:
            searching = clock()
            hidden = unfinished_jax_arrays()
            if hidden or self._hides_jax_arrays:
                self.search_seconds = (clock() - searching) / calls
                block_jax(hidden)
                end = clock()
                self._hides_jax_arrays = True
                waited.append("JAX arrays that were not returned")
        self.waited_for.update(waited)
        return end, found

    def _search(self, results: list[object]) -> LazyArrays:
        """A large result, such as parsed JSON, can take far longer to search than to make."""
        start = clock()
        if start < self._next_search:
            return {}
        found = find_lazy(results, self._devices.waits)
        seconds = clock() - start
        if not (found or self._is_lazy) and min(seconds, self._last_search) > _LONG_SEARCH:
            self._next_search = start + seconds / _SEARCH_SHARE
        self._last_search = seconds
        return found

    def _check(self, result: object) -> None:
        self._returns_none &= result is None
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "timing: the function returned a coroutine, so none of its work has run; "
                "pass `lambda: asyncio.run(fn())`"
            )
        self.returns_generator |= inspect.isgenerator(result) or inspect.isasyncgen(result)


def _wait_for(found: LazyArrays) -> list[str]:
    for (_, wait), items in found.items():
        wait(items)
    return [name for name, _ in found]
