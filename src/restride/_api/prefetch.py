"""`prefetch`: the next batches are on the device while the current one is in use."""

import atexit
import contextvars
import operator
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from restride._api.trees import as_kind, to
from restride._interop.frameworks.registry import Kind, check_kind
from restride._runtime.device import Device, DeviceLike, usable_device
from restride._runtime.locking import is_inside_a_call, wait_until
from restride._runtime.stream import Stream, as_default

_PATIENCE = 10.0  # seconds. A loader may never return, and must not hang a `break` for ever.

_feeders: set["weakref.ref[_Feeder]"] = set()  # a WeakSet's callback would swallow Ctrl-C


def prefetch(
    batches: Iterable[Any],
    device: DeviceLike,
    *,
    depth: int = 2,
    transform: Callable[[Any], Any] | None = None,
    kind: Kind = None,
) -> Generator[Any, None, None]:
    """Yields each batch as `to(batch, device)` would give it, while a thread loads the next ones.

    >>> [batch["x"].item() for batch in prefetch(({"x": np.array(i)} for i in range(3)), "cpu")]
    [0, 1, 2]

    At most `depth` batches are loaded ahead. A loader may reuse its buffers. `transform` gets each
    uploaded tree of Tensors on that thread, where its Restride calls default to the upload's
    stream. The Tensors that it returns are yielded as `kind`.

    An exception of the loader or of `transform` is raised in the place of its batch. Dropping or
    closing the iterator, as `break` does, ends the thread and frees the batches ahead.
    """
    device = usable_device(device, "prefetch")
    _check_options(device, depth, transform, kind)
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(
            f"prefetch: batches must be iterable, not {type(batches).__name__}; "
            "pass a loader, a generator or a list"
        )
    # On the caller's thread: a DataLoader forks its workers and draws its seed here.
    feeder = _Feeder(iter(batches), device, operator.index(depth), transform)
    results = _consume(feeder, kind)
    next(results)  # loading starts now, and from here on dropping the generator stops it
    return results


def _check_options(device: Device, depth: Any, transform: object, kind: object) -> None:
    if not hasattr(depth, "__index__"):
        raise TypeError(f"prefetch: depth must be an integer, not {depth!r}")
    if depth < 1:
        raise ValueError(
            f"prefetch: depth must be 1 or more, not {depth}; to(batch) loads none ahead"
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"prefetch: transform must be a function or None, not {transform!r}")
    check_kind(kind, device if transform is None else None, "prefetch")  # a transform may move it


class _End(NamedTuple):
    error: BaseException | None


class _Feeder:
    """The thread and its two queues. It never refers to the iterator, whose end stops it."""

    def __init__(
        self,
        batches: Iterator[Any],
        device: Device,
        depth: int,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self._batches, self._device, self._transform = batches, device, transform
        self._stream = Stream(device)
        self._depth, self._is_stopped = depth, False
        self._ready: SimpleQueue[Any] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()  # one for each place that has come free
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run,),
            name="restride-prefetch",
            daemon=True,
        )
        self.collected: list[object] = []  # see `_consume`
        self.watch: object = None
        _feeders.add(weakref.ref(self, _feeders.discard))

    def _run(self) -> None:
        try:
            while self._wait_for_room() and self._load():
                pass
            self._ready.put(_End(None))
        except BaseException as error:
            self._ready.put(_End(error))
        finally:
            self._batches = iter(())
            if self._is_stopped:  # `stop` may have given up on this thread
                self._drop_ready()

    def _wait_for_room(self) -> bool:
        if self._depth:
            self._depth -= 1
        else:
            self._taken.get()
        return not self._is_stopped

    def _load(self) -> bool:
        try:
            batch = next(self._batches)
        except StopIteration:
            return False
        if self._is_stopped:
            return False
        # This has finished with whatever the loader can reach by the time it returns.
        batch = to(batch, self._device, stream=self._stream, non_blocking=True)
        if self._transform is not None:
            with as_default(self._stream):
                batch = self._transform(batch)
        self._ready.put(batch)
        return True

    def take(self) -> Any:
        while True:
            is_alive = self.thread.is_alive()
            try:
                batch = self._ready.get(timeout=1.0)
                break
            except Empty:
                if not is_alive:
                    raise RuntimeError(
                        "prefetch: its thread is not in this process, which was forked or is "
                        "ending; call prefetch where the batches are used"
                    ) from None
        self._taken.put(None)
        return batch

    def stop(self) -> None:
        self._is_stopped = True
        self._taken.put(None)
        self._drop_ready()
        # The collector runs on any thread, at any point: the feeder's thread may be waiting for it.
        if self.collected or is_inside_a_call() or self.thread is threading.current_thread():
            return
        deadline = time.monotonic() + _PATIENCE
        if self.thread.is_alive():
            self.thread.join(_PATIENCE)
        last = self._stream._queue.newest  # until it is done, the copies hold their memory
        wait_until(lambda: last.is_done or time.monotonic() > deadline)

    def _drop_ready(self) -> None:
        self._ready = SimpleQueue()


def _consume(feeder: _Feeder, kind: Kind) -> Generator[Any, None, None]:
    # Only this frame holds the token. The collector clears weak references to what it has found
    # before it closes the generator, whereas `break` and `close` leave them until afterwards.
    token: set[None] = set()
    feeder.watch = weakref.ref(token, feeder.collected.append)
    try:
        feeder.thread.start()
        yield None
        # In a list, so that this frame holds neither a batch that was yielded nor an error.
        while not isinstance((held := [feeder.take()])[0], _End):
            # On the consumer's thread, whose current stream the framework orders after the upload.
            yield as_kind(held.pop(), kind, "prefetch")
        if held[0].error is not None:
            raise held.pop().error
    finally:
        feeder.stop()


@atexit.register
def _stop_all() -> None:
    """While Python can still run them: a thread that is cut off inside a loader may abort."""
    for reference in _feeders.copy():
        if (feeder := reference()) is not None:
            feeder.collected.clear()  # this time it is safe to wait
            feeder.stop()
