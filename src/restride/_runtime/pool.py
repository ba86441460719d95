"""Caches a device's memory, or the host memory that it pins, so that loops skip the driver."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from restride._backends.contract import Backend, DriverError, Fence, Memory
from restride._runtime.pending import Pending
from restride._runtime.queue import finish_all, reap_all, refusal

_SMALLEST = 512
_SMALL = 64 << 10  # up to here sizes are powers of two
_STEP_BITS = 5  # beyond, 32 sizes in each doubling: a block wastes at most 3.2%
_LEAST_IDLE_LIMIT = 256 << 20
# Even an idle device takes a moment to pass a fence. These are far less than the driver's
# allocations and frees can take.
_REUSE_PATIENCE, _TRIM_PATIENCE = 200e-6, 20e-3
_FEWEST_LOOKS = 10  # in that time, all of which a thread on a busy machine may spend suspended


def block_size(nbytes: int) -> int:
    if nbytes <= _SMALLEST:
        return _SMALLEST
    bits = (nbytes - 1).bit_length()
    if nbytes <= _SMALL:
        return 1 << bits
    step = 1 << (bits - 1 - _STEP_BITS)
    return -(-nbytes // step) * step


class Block:
    """Memory on loan from a pool. It goes back when nothing refers to it, queued work included."""

    __slots__ = ("home", "memory", "pending", "size")

    def __init__(self, memory: Memory, size: int, home: list[Memory]) -> None:
        self.memory, self.size, self.home = memory, size, home
        self.pending: Pending | None = None

    def __del__(self) -> None:
        # This runs on any thread at any time, so it takes no lock and calls no driver.
        try:  # noqa: SIM105  (`suppress` would take longer than all the rest)
            self.home.append(self.memory)
        except AttributeError:  # Ctrl-C came before `__init__`
            pass


class Pool:
    def __init__(self, backend: Backend, place: str, capacity: int, *, is_pinned: bool) -> None:
        self._backend, self._place, self._is_pinned = backend, place, is_pinned
        self._capacity = capacity
        # By size. Consumers have seen the `_released` blocks, and may still have kernels on them.
        self._idle: defaultdict[int, list[Memory]] = defaultdict(list)
        self._released: defaultdict[int, list[Memory]] = defaultdict(list)
        self._fenced: list[tuple[Fence | None, int, Memory]] = []
        self._reserved = self._peak = 0
        self.allocations = 0  # by the driver, so far
        self._lock = threading.RLock()

    def take(self, nbytes: int, operation: str) -> Block:
        size = block_size(nbytes)
        idle = self._idle[size]
        if not idle:
            reap_all()  # in a loop, the last step's block is usually there
        try:
            memory = idle.pop()
        except IndexError:
            try:
                memory = self._find(size, nbytes, operation)
            except DriverError as error:
                raise refusal(operation, self._place, error) from error
        return Block(memory, size, idle)

    def mark_shared(self, block: Block) -> None:
        """Other libraries may get to see `block`, so its reuse must wait for their queued work."""
        if self._backend.has_consumers:
            block.home = self._released[block.size]

    def stats(self) -> tuple[int, int]:
        """Bytes in use, and bytes in use or idle."""
        self._collect()
        with self._lock:
            waiting = sum(size for _, size, _ in self._fenced)
            return self._reserved - self._idle_bytes() - waiting, self._reserved

    def trim(self) -> None:
        self._collect()
        self._linger(_TRIM_PATIENCE, lambda: bool(self._fenced))
        self._free_idle()

    def _find(self, size: int, nbytes: int, operation: str) -> Memory:
        self._collect()
        if any(size == fenced for _, fenced, _ in self._fenced):
            self._linger(_REUSE_PATIENCE, lambda: not self._idle[size])
        with suppress(MemoryError):
            return self._reuse_or_allocate(size)
        self._free_idle()
        with suppress(MemoryError):
            return self._reuse_or_allocate(size)
        if size <= self._capacity:
            finish_all(None if self._is_pinned else self._place)
            self._collect(waits=True)
            if not self._idle[size]:
                self._free_idle()
        try:
            return self._reuse_or_allocate(size)
        except MemoryError as error:
            what = "pinned memory for" if self._is_pinned else "memory on"
            raise MemoryError(
                f"{operation}: cannot get {nbytes:,} bytes of {what} {self._place}, where "
                f"Restride has {self.stats()[0]:,} bytes in use ({error}); drop some tensors, or "
                "copy in smaller parts"
            ) from None

    def _reuse_or_allocate(self, size: int) -> Memory:
        with suppress(IndexError):
            return self._idle[size].pop()
        with self._lock:
            idle = self._idle_bytes()
            self._peak = max(self._peak, self._reserved - idle + min(size, self._capacity))
            # Sizes that never come again must not pile up: few drivers report a shortage in time.
            if idle > max(2 * self._peak, _LEAST_IDLE_LIMIT):
                self._free_idle()
            if self._reserved + size > self._capacity:
                raise MemoryError(f"there are {self._capacity:,} bytes in all")
            memory = self._backend.allocate(size, self._is_pinned)
            self._reserved += size
            self.allocations += 1
            return memory

    def _idle_bytes(self) -> int:
        return sum(size * len(idle) for size, idle in self._idle.copy().items())

    def _collect(self, *, waits: bool = False) -> None:
        """Makes idle what finished work held, and what consumers have finished with."""
        reap_all()
        with self._lock:
            released = [
                (size, memories.pop())
                for size, memories in self._released.copy().items()
                for _ in range(len(memories))
            ]
            try:
                fence = self._backend.record_consumers() if released else None
            except DriverError:  # no fence now, so they stay out of use until the next try
                for size, memory in released:
                    self._released[size].append(memory)
            else:
                self._fenced += [(fence, *entry) for entry in released]
            self._pass_fences(waits=waits)

    def _pass_fences(self, *, waits: bool = False) -> None:
        with self._lock:
            fenced, self._fenced = self._fenced, []
            for fence, size, memory in fenced:
                if waits and fence is not None:
                    self._backend.wait(fence)
                with suppress(DriverError):  # the consumers' work has failed, and so is over
                    if fence is not None and not self._backend.poll(fence):
                        self._fenced.append((fence, size, memory))
                        continue
                self._idle[size].append(memory)

    def _linger(self, seconds: float, is_worth_it: Callable[[], bool]) -> None:
        deadline, looks = time.perf_counter() + seconds, 0
        while is_worth_it() and (looks < _FEWEST_LOOKS or time.perf_counter() < deadline):
            self._pass_fences()
            looks += 1

    def _free_idle(self) -> None:
        with self._lock:
            for size, idle in self._idle.copy().items():
                with suppress(IndexError):  # `take` pops without the lock
                    while True:
                        self._backend.free(idle.pop())
                        self._reserved -= size
