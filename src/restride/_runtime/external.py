"""Orders copies both ways with the streams of other libraries that can reach the memory."""

from collections.abc import Iterable, Sequence

from restride._backends.contract import Backend, DriverError, Fence, Queue
from restride._backends.sharing import ForeignStream
from restride._core import _native
from restride._core._native import TensorBase
from restride._runtime.device import Context, Device, context_of, shared_backend
from restride._runtime.event import DONE, Event
from restride._runtime.locking import exclusive, wait_until
from restride._runtime.queue import CommandQueue, refusal
from restride._runtime.storage import ExternalStreams, Storage

_MOST_QUEUES = 256  # that one device keeps; a second queue on one stream does no harm


def queue_on(context: Context, stream: ForeignStream, operation: str) -> CommandQueue | None:
    """The queue that works on `stream`. None if that is not a stream of this device."""
    backend, place = shared_backend(context), context.queue.place
    try:
        identity = backend.identify(stream.handle, operation)
    except DriverError as error:
        raise refusal(operation, place, error) from error
    if identity is None:
        return None
    if stream.handle == backend.handle_of(context.queue.native):
        return context.queue
    if (queue := context.foreign_queues.get(identity)) is None:
        if len(context.foreign_queues) >= _MOST_QUEUES:
            context.foreign_queues.clear()
        queue = CommandQueue(backend, place, backend.foreign_queue(stream.handle, stream.owner))
        context.foreign_queues[identity] = queue
    return queue


def lasting_queue(context: Context, stream: ForeignStream | None, name: int) -> CommandQueue | None:
    """`queue_on`, kept by the library's `name` for the stream. None unless that lasts for good."""
    if stream is None or stream.is_lent or stream.thread is not None:
        return None
    try:
        queue = queue_on(context, stream, "copy")
    except (RuntimeError, ValueError):
        return None  # the general way meets this too, and names the operation
    return queue and context.lasting_queues.setdefault(name, queue)


def follow_default(context: Context, queue: CommandQueue) -> None:
    """Puts what comes next on `queue` after the default stream's work, wherever that was queued.

    Nothing else orders two calls on a library's array, if its current stream changes between them.
    """
    for other in {context.queue, *context.acting.copy()} - {queue}:
        if (newest := other.newest).is_done:
            _drop_if_idle(context.acting, other)
        else:
            queue.join(newest)
    if queue.is_foreign:
        flush(queue)


@exclusive
def _drop_if_idle(queues: set[CommandQueue], queue: CommandQueue) -> None:
    if queue.newest is DONE:
        queues.discard(queue)


def fence_the_unfenced(context: Context) -> None:
    """So that a wait for all queues covers them. A stream that is capturing is left for later."""
    backend = shared_backend(context)
    for queue in context.unfenced.copy():
        try:
            backend.identify(backend.handle_of(queue.native), "synchronize")
        except DriverError:
            pass  # the marker fails too, and says why
        except RuntimeError:
            continue
        try:
            context.unfenced.discard(queue)  # first: another thread may add it again
            _mark(queue)
        except KeyboardInterrupt:
            context.unfenced.add(queue)
            raise


def _queue_for(storage: Storage, stream: ForeignStream, operation: str) -> CommandQueue | None:
    return queue_on(context_of(storage.open_device(operation)), stream, operation)


def consumer_queue(storage: Storage, stream: ForeignStream, operation: str) -> CommandQueue:
    """The queue on the stream for which the storage is to be exported."""
    if (queue := _queue_for(storage, stream, operation)) is None:
        raise ValueError(
            f"{operation}: the tensor is on {storage.place} but the stream "
            f"{stream.handle:#x} is on another device; pass a stream of the tensor's device"
        )
    return queue


def share(
    storage: Storage, queue: CommandQueue | None, later_streams: ExternalStreams, operation: str
) -> None:
    """Makes device memory, which already counts as exported, safe on the consumer's queue.

    `later_streams` are where the consumer may use it from then on.
    """
    if queue is not None:
        follow_others((storage,), [queue], operation)
    storage.share_with(later_streams)
    if queue is not None:
        hand_over(storage, queue)


def queues_of(storage: Storage, operation: str) -> tuple[list[CommandQueue], bool]:
    """Where others may use the storage, and whether they may on unknown streams too."""
    if (external_streams := storage.external_streams) is None or not storage.address:
        return [], False
    external_streams = external_streams.now(storage.ordinal)
    queues = [_queue_for(storage, stream, operation) for stream in external_streams.streams]
    known = [queue for queue in queues if queue is not None]
    # A producer may name a stream of the device that was current instead of the array's.
    return known, external_streams.is_unknown or len(known) < len(queues)


def check_no_capture(sources: Iterable[object], operation: str) -> None:
    """Refuses now if a stream of theirs is capturing a graph, which an allocation could spoil."""
    for src in sources:
        if isinstance(src, TensorBase) and src._storage.external_streams:
            queues_of(src._storage, operation)


def follow_others(
    storages: Iterable[Storage], at_work: Sequence[CommandQueue], operation: str
) -> None:
    """Puts what comes next on these queues after all that others have queued on the storages."""
    # Every refusal comes before anything is queued.
    found = [
        (storage, storage.external_streams, storage.is_reachable, *queues_of(storage, operation))
        for storage in dict.fromkeys(storages)
        if storage.external_streams
    ]
    for storage, external_streams, was_reachable, queues, is_unknown in found:
        own = next(queue for queue in at_work if queue.place == storage.place)
        context = context_of(storage.device)
        if context.acting and context.queue in at_work:
            follow_default(context, context.queue)
        marks = [(other, _mark(other)) for other in queues if [other] != at_work]
        if is_unknown:
            marks.append((own, _mark_everything(storage, own, operation)))
        for queue in at_work:
            for other, mark in marks:
                if other is not queue:
                    queue.join(mark)
        if not was_reachable:
            # They have let go, so this is the last of their work. As a write, it binds every queue.
            own.submit(own.backend.record, (), storage, None)
            storage.forget_streams(external_streams)


def adopt(storage: Storage, operation: str) -> None:
    """For memory that a library has just allocated, and will not touch before it is shared."""
    for queue in queues_of(storage, operation)[0]:
        queue.submit(queue.backend.record, (), storage, None)  # as a write, it binds every queue
    storage.external_streams = None


def _mark(queue: CommandQueue) -> Event:
    return queue.submit(queue.backend.record, (), None, None)


def _mark_everything(storage: Storage, queue: CommandQueue, operation: str) -> Event:
    backend = context_of(storage.device).backend
    try:
        fence = backend.record_consumers()
    except DriverError as error:
        raise refusal(operation, queue.place, error) from error
    return queue.submit(_record_after, (backend, fence), None, None)


def _record_after(queue: Queue, backend: Backend, fence: Fence | None) -> Fence:
    if fence is not None:
        backend.follow(queue, fence, backend)
    return backend.record(queue)


def hold_others_back(storage: Storage, operation: str) -> None:
    """Puts what others queue on the storage from now on after Restride's work on it."""
    if storage.is_frozen:
        return
    queues, is_unknown = queues_of(storage, operation)
    if is_unknown:
        storage.settle(True)
    else:
        for queue in queues:
            hand_over(storage, queue)


def hand_over(storage: Storage, queue: CommandQueue) -> None:
    """Makes the storage safe to read and write on `queue`'s stream."""
    if (pending := storage.pending) is not None:
        for event in pending.events:
            if event._queue is not queue and not event.is_done:
                queue.join(event)
    flush(queue)
    if pending is not None and pending.has_failed:
        pending.write.wait()


def flush(queue: CommandQueue) -> None:
    """Waits until the driver has all of the queue's work, which may follow a host thread."""
    backend = shared_backend(queue)
    wait_until(lambda: backend.is_flushed(queue.native))


def unowned(tensor: TensorBase, device: Device) -> TensorBase:
    """The same memory, for work on its library's current stream, which is all the order it needs.

    Queued work does not keep it alive, so the library reuses it as early as after its own kernels.
    """
    address = tensor._storage.address
    storage = Storage(address, None, tensor._storage.device_type, tensor._storage.ordinal)
    storage.opened_device, storage.buffer = device, address
    layout = tensor.dtype, tensor.shape, tensor.strides, tensor._offset
    return _native.make_tensor(storage, *layout, tensor.readonly)
