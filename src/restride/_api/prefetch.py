"""`prefetch`: the next batches are on the device while the current one is in use."""

import atexit
import contextvars
import enum
import operator
import random
import threading
import time
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from restride._api.trees import Moved, move_tree, to_on_host
from restride._copy.description import Call
from restride._core._native import to_if_plain
from restride._core.cast import NO_CAST
from restride._core.errors import warn_caller
from restride._core.threads import new_thread
from restride._interop.containers import reaches
from restride._interop.frameworks.registry import FRAMEWORKS, Kind, check_kind, framework_named
from restride._runtime.device import CPU, Device, DeviceLike, usable_device
from restride._runtime.locking import is_inside_a_call, wait_until
from restride._runtime.stream import Stream, as_default
from restride._tensor import Tensor

if TYPE_CHECKING:
    import jax
    import torch

    from restride._api.hints import Array

_PATIENCE = 10.0  # seconds. A loader may never return, and must not hang a `break` for ever.
_QUICK_SECONDS = 250e-6  # a load this short costs the consumer less than sharing the GIL does
_ENOUGH_LOADS = 8  # quick ones

_feeders: set["weakref.ref[_Feeder]"] = set()  # a WeakSet's callback would swallow Ctrl-C


@overload
def prefetch(
    batches: Iterable["Array"], device: DeviceLike, *, depth: int = 2, kind: Literal["numpy"]
) -> Generator[NDArray[Any], None, None]: ...
@overload
def prefetch(
    batches: Iterable["Array"], device: DeviceLike, *, depth: int = 2, kind: Literal["torch"]
) -> Generator["torch.Tensor", None, None]: ...
@overload
def prefetch(
    batches: Iterable["Array"], device: DeviceLike, *, depth: int = 2, kind: Literal["jax"]
) -> Generator["jax.Array", None, None]: ...
@overload
def prefetch(
    batches: Iterable["Array"],
    device: DeviceLike,
    *,
    depth: int = 2,
    kind: Literal["tensor"] | None = None,
) -> Generator[Tensor, None, None]: ...
@overload
def prefetch(
    batches: Iterable[Any],
    device: DeviceLike,
    *,
    depth: int = 2,
    transform: Callable[[Any], Any] | None = None,
    kind: Kind = None,
) -> Generator[Any, None, None]: ...
def prefetch(
    batches: Iterable[Any],
    device: DeviceLike,
    *,
    depth: int = 2,
    transform: Callable[[Any], Any] | None = None,
    kind: Kind = None,
) -> Generator[Any, None, None]:
    """Loads the next batches and moves them to a device while you use the current one.

    A thread with a stream of its own takes batches from the loader, and copies each as
    `to(batch, device)` would. So the loader may reuse its buffers. The iterator makes one pass:
    call `prefetch` again for each epoch.

    Parameters
    ----------
    batches
        Any iterable, such as a PyTorch `DataLoader` or a generator. Each batch is an array, or a
        container of arrays as for `to`.
    device
        Where the batches go.
    depth
        The most batches that are loaded, or being loaded, beyond those that you have taken.
    transform
        A function that is called on the thread with each batch of Tensors, once that is on its way
        to the device. What it returns is yielded. Its Restride calls use the upload's stream.
    kind
        The framework of the arrays that are yielded: "numpy", "torch", "jax", "cupy" or "tensor".
        None gives Tensors too, but does not open dataclasses and registered classes.

    Returns
    -------
    Generator
        The batches, in order. An exception from the loader or from `transform` is raised in the
        place of its batch. Closing or dropping the generator, as `break` does, ends the thread and
        frees the batches ahead.

    Raises
    ------
    TypeError
        If `batches` is not iterable, `depth` is not an integer, or `transform` is not callable.
    ValueError
        If `depth` is under 1, the device or the kind is unknown, or the framework cannot use that
        device.

    Warns
    -----
    RuntimeWarning
        If the loader and your loop draw from the same global random generator. Batches are then
        loaded only when you ask for them, so that a seeded run stays repeatable.

    Examples
    --------
    >>> loader = ({"x": np.full(2, i)} for i in range(3))
    >>> for batch in rs.prefetch(loader, "cpu", kind="numpy"):
    ...     print(batch["x"])
    [0 0]
    [1 1]
    [2 2]
    """
    device = usable_device(device, "prefetch")
    _check_options(device, depth, transform, kind)
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(
            f"prefetch: batches must be iterable, not {type(batches).__name__}; "
            "pass a loader, a generator or a list"
        )
    # On the caller's thread: a DataLoader forks its workers and draws its seed here.
    feeder = _Feeder(iter(batches), device, operator.index(depth), transform, kind)
    results = feeder.results()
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


_FINISHED = _End(None)


class _Pace(enum.Enum):
    AHEAD = "the thread keeps `depth` batches ready"
    ON_DEMAND = "the thread loads while the consumer waits, as both draw from one generator"
    INLINE = "the consumer loads, as that takes less time than waking the thread"


class _Feeder:
    """The thread and its two queues. It never refers to the iterator, whose end stops it."""

    def __init__(
        self,
        batches: Iterator[Any],
        device: Device,
        depth: int,
        transform: Callable[[Any], Any] | None,
        kind: Kind,
    ) -> None:
        self._batches, self._device, self._transform, self._kind = batches, device, transform, kind
        self._stream = Stream(device)
        self._depth, self._is_stopped = depth, False
        self._ready: SimpleQueue[Any] = SimpleQueue()
        self._orders: SimpleQueue[None] = SimpleQueue()  # one for each batch to load
        self._ordered = 0  # and not yet taken. The thread is idle while this is 0.
        self._pace, self._quick_loads, self._enough = _Pace.AHEAD, 0, _ENOUGH_LOADS
        self._may_inline = device is CPU and transform is None
        self._copy_on_host: Callable[..., Any] | None = None
        if self._may_inline:
            is_native = framework_named(kind).is_made_natively
            self._copy_on_host = to_if_plain if is_native else to_on_host
        # Its first load draws the sampler's seed. Before the consumer waits for it, that would race
        # with the consumer's own draws, or with those of a second loader.
        self._starts_late = type(batches).__name__ == "_SingleProcessDataLoaderIter"
        self._draws: _Draws | None = None if self._starts_late else _Draws()
        self._context = contextvars.copy_context()
        self.thread = new_thread(self._run, "prefetch", daemon=True)
        _feeders.add(weakref.ref(self, _feeders.discard))
        self._order(0 if self._starts_late else 1)

    def _order(self, count: int) -> None:
        while self._ordered < count:
            self._ordered += 1
            self._orders.put(None)

    def _run(self) -> None:
        try:
            while self._orders.get() is None and not self._is_stopped:
                held = [self._context.run(self._load)]
                if self._draws is not None:
                    self._settle_pace(self._draws)
                has_ended = type(held[0]) is _End
                self._ready.put(held.pop())
                if has_ended:
                    break
        except BaseException as error:
            self._ready.put(_End(error))
        finally:
            self._batches = iter(())
            if self._is_stopped:  # `stop` may have given up on this thread
                self._drop_ready()

    def _settle_pace(self, draws: "_Draws") -> None:
        """After one of the first loads, while the consumer can only be waiting for it."""
        if draws.note_load():
            self._pace, self._may_inline = _Pace.ON_DEMAND, self._may_inline and not draws.shared
        else:
            self._pace, self._draws = _Pace.AHEAD, None
            self._order(self._depth)

    def _load(self) -> Any:
        start = time.perf_counter()
        batch = next(self._batches, _FINISHED)
        if batch is _FINISHED or self._is_stopped:
            return _FINISHED
        batch = self._upload(batch)
        # A load may include a wait for the GIL. So only the quick ones tell.
        self._quick_loads += time.perf_counter() - start < _QUICK_SECONDS
        return batch

    def _upload(self, batch: Any) -> Any:
        """This has finished with whatever the loader can reach by the time it returns."""
        if self._copy_on_host is not None:
            copied = self._copy_on_host(batch, None, False, self._kind, ())
            if copied is not None:
                return copied
        call = Call("prefetch", self._stream, non_blocking=True)
        moved = move_tree(batch, self._device, NO_CAST, None, self._kind, call)
        for index, (path, leaf) in enumerate(moved.leaves):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind != "O":  # text or dates
                moved.leaves[index] = path, leaf.copy()
        if self._transform is None:
            return moved
        with as_default(self._stream):
            return moved.transformed(self._transform, self._kind, "prefetch")

    def results(self) -> Generator[Any, None, None]:
        """None once the thread has started, and then the batches.

        A step leaves the caches cold, so that each call on the way to a quick batch costs
        microseconds. Hence one loop, which holds neither a batch that it has yielded nor an error.
        """
        run, clock, usual_seconds = self._context.run, time.perf_counter, 0.0
        copy: Any = self._copy_on_host
        try:
            self.thread.start()
            yield None
            while True:
                if self._ordered or self._pace is not _Pace.INLINE:
                    held, usual_seconds = [self._take_from_thread()], 0.0
                else:
                    start = clock()
                    if (loaded := run(next, self._batches, _FINISHED)) is _FINISHED:
                        return
                    held = [copy(loaded, None, False, self._kind, ())]
                    if held[0] is None:
                        held[0] = run(self._upload, loaded)
                    del loaded
                    usual_seconds += (clock() - start - usual_seconds) / 16
                    if usual_seconds > 2 * _QUICK_SECONDS:
                        self._return_to_thread()
                if type(held[0]) is _End:
                    break
                if type(held[0]) is Moved:
                    # Here, since the framework orders this thread's stream after the upload.
                    held[0] = held[0].as_kind(self._kind, "prefetch")
                yield held.pop()
            if held[0].error is not None:
                raise held.pop().error
        finally:
            self.stop()

    def _return_to_thread(self) -> None:
        """Each return makes the next try rarer."""
        self._pace, self._quick_loads, self._enough = _Pace.AHEAD, 0, 2 * self._enough
        self._order(self._depth)

    def _take_from_thread(self) -> Any:
        if not self._ordered:
            if self._starts_late:
                self._starts_late, self._draws = False, _Draws()
            elif self._draws is not None:
                self._draws.note_step()
            self._order(1)
        batch = self._wait()
        self._ordered -= 1
        if type(batch) is _End:
            return batch
        if self._draws is not None and self._draws.shared:
            self._draws.warn()
            self._draws = None
        if self._pace is _Pace.AHEAD and self._may_inline and self._quick_loads >= self._enough:
            self._pace = _Pace.INLINE
        if self._pace is _Pace.INLINE and not self._ordered and _needs_its_thread(self._batches):
            self._pace, self._may_inline = _Pace.AHEAD, False
        if self._pace is _Pace.AHEAD:
            self._order(self._depth)
        return batch

    def _wait(self) -> Any:
        while True:
            is_alive = self.thread.is_alive()
            try:
                return self._ready.get(timeout=1.0)
            except Empty:
                if not is_alive:
                    raise RuntimeError(
                        "prefetch: its thread is not in this process, which was forked or is "
                        "ending; call prefetch where the batches are used"
                    ) from None

    def stop(self) -> None:
        self._is_stopped = True
        self._orders.put(None)
        self._drop_ready()
        # The collector runs on any thread, at any point: the feeder's thread may be waiting for it.
        if is_inside_a_call() or self.thread is threading.current_thread():
            return
        deadline = time.monotonic() + _PATIENCE
        if self.thread.is_alive():
            self.thread.join(_PATIENCE)
        last = self._stream._queue.newest  # until it is done, the copies hold their memory
        wait_until(lambda: last.is_done or time.monotonic() > deadline)

    def _drop_ready(self) -> None:
        self._ready = SimpleQueue()


class _Draws:
    """Watches the global random generators over the first two loads and the step between them."""

    def __init__(self) -> None:
        self.shared: list[str] = []  # those from which both the loader and the consumer draw
        self._states = self._read()
        self._by_consumer: list[str] | None = None

    @staticmethod
    def _read() -> dict[str, object]:
        states = {framework.title: framework.random_state() for framework in FRAMEWORKS.values()}
        return states | {"Python": random.getstate()}

    def _changed(self) -> list[str]:
        before, self._states = self._states, self._read()
        return [name for name, state in before.items() if state and state != self._states[name]]

    def note_step(self) -> None:
        self._by_consumer = self._changed()

    def note_load(self) -> bool:
        """Whether the two may share one. A sampler draws in the first load alone."""
        drawn = self._changed()
        if self._by_consumer is None:
            return bool(drawn)
        self.shared = [name for name in drawn if name in self._by_consumer]
        return bool(self.shared)

    def warn(self) -> None:
        warn_caller(
            f"prefetch: the loader and your loop both draw from {self.shared[0]}'s global random "
            "generator, so batches are not loaded ahead, which would change the results from run "
            "to run; give the loader workers, or a generator of its own",
            RuntimeWarning,
        )


def _needs_its_thread(batches: Iterator[Any]) -> bool:
    """Whether the loader is inside a `with` block, or holds something that is tied to a thread."""

    def is_tied(found: Any) -> bool:
        # From Python 3.14, the frame holds the method unbound, beside its object.
        unbound = types.FunctionType, types.MethodDescriptorType
        if type(found) in (types.MethodType, types.BuiltinMethodType, *unbound):
            return getattr(found, "__name__", None) == "__exit__"
        return issubclass(type(found), threading.local) or type(found).__module__ == "sqlite3"

    return reaches([batches], is_tied)


@atexit.register
def _stop_all() -> None:
    """While Python can still run them: a thread that is cut off inside a loader may abort."""
    for reference in _feeders.copy():
        if (feeder := reference()) is not None:
            feeder.stop()
