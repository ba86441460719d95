"""Moves a wire array between the host and a device, or between two devices, through staging."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._backends.contract import Buffer
from restride._backends.cpu import HOST
from restride._core import _native
from restride._runtime.device import Context
from restride._runtime.event import DONE, Event
from restride._runtime.pool import Block
from restride._runtime.queue import CommandQueue, Tracked
from restride._transfer.route import Cast, Chunk, Wire

CHUNK_BYTES = 4 << 20
SLOTS = 4  # chunks of one transfer that can be under way
QUEUE_BYTES = 64 << 20  # of staging, for all the transfers in flight on one stream


class Port(NamedTuple):
    """The wire array's place on a device, and the queue that reads or writes it there."""

    context: Context
    queue: CommandQueue
    memory: Tracked
    buffer: Buffer
    offset: int


class HostSide(NamedTuple):
    """An array to pack or unpack: on the caller's thread, or, given its storage, by a worker."""

    array: NDArray[Any]
    cast: Cast
    storage: Tracked | None

    def call(self, dst: NDArray[Any], src: NDArray[Any], chunk: Chunk) -> tuple[Any, ...]:
        """The function that moves one chunk, and its arguments. It follows `cast.ready`."""
        options, table = self.cast
        if table is None:
            return _native.copy, dst, src, *options
        return _native.copy_scaled, dst, src, *options, *table.part(chunk.where).arrays()


def take_slot(context: Context, queue: CommandQueue, nbytes: int, operation: str) -> Block:
    """Pinned staging. The caller waits here while `queue` already holds its share."""
    while queue.staged and queue.staged + nbytes > QUEUE_BYTES:
        queue.oldest._finish()
    return context.pinned.take(nbytes, operation)


class _Ring:
    """A few slots that a transfer's chunks take in turn. Each orders its own reads and writes."""

    def __init__(self, port: Port, wire: Wire, operation: str) -> None:
        self._wire, self._queue = wire, port.queue
        size = min(wire.nbytes, max(CHUNK_BYTES, wire.dtype.itemsize))
        count = len(list(itertools.islice(wire.chunks(CHUNK_BYTES), SLOTS)))
        self.slots = [take_slot(port.context, port.queue, size, operation) for _ in range(count)]

    def __iter__(self) -> Iterator[tuple[Chunk, Block, NDArray[Any]]]:
        """Each chunk, its slot, and the bytes of the slot that it fills."""
        for chunk, slot in zip(self._wire.chunks(CHUNK_BYTES), itertools.cycle(self.slots)):
            assert slot.memory.array is not None
            yield chunk, slot, slot.memory.array[: chunk.nbytes]

    def elements(self, chunk: Chunk, raw: NDArray[Any]) -> NDArray[Any]:
        return np.ndarray(chunk.shape, self._wire.dtype, raw, 0, self._wire.strides)

    def close(self, dst: Tracked) -> Event:
        """The transfer's event: a last write to `dst`, whose queue answers for the slots."""
        staged = sum(slot.size for slot in self.slots)
        return self._queue.submit(self._queue.backend.record, (), dst, None, None, staged)


def upload(dst: Port, src: HostSide, wire: Wire, operation: str) -> Event:
    """Packs one chunk while another is sent."""
    ready = src.cast.ready
    if src.storage is None:
        ready.wait()
    ring, send = _Ring(dst, wire, operation), dst.context.backend.upload
    for chunk, slot, raw in ring:
        packing = src.call(ring.elements(chunk, raw), src.array[chunk.where], chunk)
        if src.storage is not None:
            dst.queue.helper.submit(HOST.call, packing, slot, src.storage, after=ready)
        else:
            if slot.pending is not None:
                slot.pending.wait(True)
            packing[0](*packing[1:])
        dst.queue.submit(send, (dst.buffer, dst.offset + chunk.start, raw), dst.memory, slot)
    return ring.close(dst.memory)


def download(dst: HostSide, src: Port, wire: Wire, operation: str) -> Event:
    """Unpacks one chunk while others arrive."""
    ring, fetch = _Ring(src, wire, operation), src.context.backend.download
    arriving: deque[tuple[Event, tuple[Any, ...]]] = deque()

    def unpack_oldest() -> None:
        arrival, unpacking = arriving.popleft()
        arrival.wait()
        dst.cast.ready.wait()
        unpacking[0](*unpacking[1:])

    for chunk, slot, raw in ring:
        if len(arriving) == len(ring.slots):
            unpack_oldest()
        event = src.queue.submit(
            fetch, (raw, src.buffer, src.offset + chunk.start), slot, src.memory
        )
        unpacking = dst.call(dst.array[chunk.where], ring.elements(chunk, raw), chunk)
        if dst.storage is None:
            arriving.append((event, unpacking))
        else:
            src.queue.helper.submit(HOST.call, unpacking, dst.storage, slot, after=dst.cast.ready)
    while arriving:
        unpack_oldest()
    return DONE if dst.storage is None else ring.close(dst.storage)


def relay(dst: Port, src: Port, wire: Wire, operation: str) -> Event:
    """From one device to another: directly if the driver can, and otherwise through the host."""
    to, origin = dst.context.backend, src.context.backend
    if to.can_read(origin):
        arguments = (dst.buffer, dst.offset, src.buffer, src.offset, wire.nbytes, origin)
        return dst.queue.submit(to.copy, arguments, dst.memory, src.memory)
    ring = _Ring(dst, wire, operation)
    for chunk, slot, raw in ring:
        fetching = (raw, src.buffer, src.offset + chunk.start)
        src.queue.submit(origin.download, fetching, slot, src.memory)
        sending = (dst.buffer, dst.offset + chunk.start, raw)
        dst.queue.submit(to.upload, sending, dst.memory, slot)
    return ring.close(dst.memory)
