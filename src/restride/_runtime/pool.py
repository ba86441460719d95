"""Caches a device's memory, or the host memory that it pins, so that loops skip the driver.

The native cache, which the host's pool uses too, chooses the blocks. This adds the driver.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from restride._backends.contract import Backend, DriverError, Fence, Memory
from restride._core import _native
from restride._runtime.locking import exclusive
from restride._runtime.queue import finish_all, reap_all, refusal

_SMALLEST = 512
_SMALL = 64 << 10  # up to here sizes are powers of two
_MOST_SHELVED = 8 << 20
_STEP_BITS = 5  # beyond, 32 sizes in each doubling: a new block wastes at most 3.2%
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


class Block(_native.Loan):
    """Memory on loan from a pool. It goes back when nothing refers to it, queued work included."""

    __slots__ = ()

    @property
    def memory(self) -> Memory:
        memory: Memory = self.value[0]
        return memory


class Pool:
    def __init__(self, backend: Backend, place: str, capacity: int, *, is_pinned: bool) -> None:
        self._backend, self._place, self._is_pinned = backend, place, is_pinned
        self._capacity = capacity
        self._cache = _native.BlockCache()
        # Blocks on their way back. Consumers have seen the `_released` ones, and may still have
        # kernels on them, so those wait behind a fence.
        self._returned: list[Any] = []
        self._released: list[Any] = []
        self._fenced: list[tuple[Fence | None, list[Any]]] = []
        # Blocks that their borrower has made ready for its next call. They count as idle.
        self.shelves: dict[object, list[Any]] = {}
        self._shelved = 0  # bytes, with those that are off their shelves now
        self.allocations = 0  # by the driver, so far

    def take(self, nbytes: int, operation: str) -> Block:
        size, block = block_size(nbytes), Block(None, self._returned)
        try:
            if not self._reuse(size, block):
                self._find(size, block)
        except DriverError as error:
            raise refusal(operation, self._place, error) from error
        except MemoryError as error:
            what = "pinned memory for" if self._is_pinned else "memory on"
            raise MemoryError(
                f"{operation}: cannot get {nbytes:,} bytes of {what} {self._place}, where "
                f"Restride has {self.stats()[0]:,} bytes in use ({error}); drop some tensors, or "
                "copy in smaller parts"
            ) from None
        if (surplus := self._cache.take_surplus(self._capacity)) is not None:
            self._backend.free(surplus)
            self._shrink_to(self._capacity)
        return block

    @exclusive
    def shelf_for(self, borrower: object, nbytes: int) -> list[Any]:
        """Where one more block may wait for that borrower, which saves it a `take`."""
        if self._shelved > _MOST_SHELVED:
            self._clear_shelves()
        self._shelved += block_size(nbytes)
        return self.shelves.setdefault(borrower, [])

    def _clear_shelves(self) -> None:
        for shelf in self.shelves.values():
            shelf.clear()
        self.shelves.clear()
        self._shelved = 0

    def mark_shared(self, block: Block) -> None:
        """Other libraries may get to see `block`, so its reuse must wait for their queued work."""
        if self._backend.has_consumers:
            block.home = self._released

    def stats(self) -> tuple[int, int]:
        """Bytes in use, and bytes in use or idle."""
        self._collect(from_shelves=True)
        allocated, reserved = self._cache.stats()
        waiting = sum(used for _, blocks in self._fenced for _, _, used in blocks)
        return allocated - waiting, reserved

    def trim(self) -> None:
        self._collect(from_shelves=True)
        self._linger(_TRIM_PATIENCE, lambda: not self._fenced)
        self._shrink_to(0)

    def _reuse(self, size: int, block: Block) -> bool:
        if self._returned:
            self._cache.put_back(self._returned)
        return block.value is not None or self._cache.take(size, self._capacity, block)

    def _find(self, size: int, block: Block) -> None:
        """Tries ever dearer ways."""
        self._collect()  # in a loop, the last step's block is usually there
        if any(held >= size for _, blocks in self._fenced for _, held, _ in blocks):
            self._linger(_REUSE_PATIENCE, lambda: self._reuse(size, block))
        with suppress(MemoryError):
            return self._reuse_or_allocate(size, block)
        self._shrink_to(0)
        with suppress(MemoryError):
            return self._reuse_or_allocate(size, block)
        if size <= self._capacity:
            finish_all(None if self._is_pinned else self._place)
            self._collect(from_shelves=True)
            for fence, _ in self._fenced:
                if fence is not None:
                    self._backend.wait(fence)
            self._pass_fences()
            if not self._reuse(size, block):
                self._shrink_to(0)
        return self._reuse_or_allocate(size, block)

    def _reuse_or_allocate(self, size: int, block: Block) -> None:
        if self._reuse(size, block):
            return
        if (outgrown := self._cache.take_outgrown(size)) is not None:
            self._backend.free(outgrown)
        # Few drivers report a shortage in time.
        if self._cache.stats()[1] + size > self._capacity:
            raise MemoryError(f"there are {self._capacity:,} bytes in all")
        self._cache.add(self._backend.allocate(size, self._is_pinned), size, block)
        self.allocations += 1

    def _collect(self, *, from_shelves: bool = False) -> None:
        """Makes idle what finished work held, and what consumers have finished with."""
        reap_all()
        if from_shelves and self.shelves:
            exclusive(self._clear_shelves)()
        if self._released:
            released = self._take_released()
            try:
                self._add_fenced(self._backend.record_consumers(), released)
            except DriverError:  # no fence now, so they stay out of use until the next try
                self._released.extend(released)
        self._pass_fences()

    @exclusive
    def _take_released(self) -> list[Any]:
        return [self._released.pop() for _ in range(len(self._released))]

    @exclusive
    def _add_fenced(self, fence: Fence | None, blocks: list[Any]) -> None:
        self._fenced = [*self._fenced, (fence, blocks)]

    @exclusive
    def _pass_fences(self) -> None:
        for fence, blocks in self._fenced:
            with suppress(DriverError):  # the consumers' work has failed, and so is over
                if fence is not None and not self._backend.poll(fence):
                    continue
            self._cache.put_back(blocks)
        self._fenced = [entry for entry in self._fenced if entry[1]]
        self._cache.put_back(self._returned)

    def _linger(self, seconds: float, is_over: Callable[[], bool]) -> None:
        deadline, looks = time.perf_counter() + seconds, 0
        while not is_over() and (looks < _FEWEST_LOOKS or time.perf_counter() < deadline):
            self._pass_fences()
            looks += 1

    def _shrink_to(self, idle_bytes: int) -> None:
        while (memory := self._cache.take_surplus(idle_bytes)) is not None:
            self._backend.free(memory)
