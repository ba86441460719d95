"""Finds unfinished results anywhere in a value, and waits for them. It imports no library."""

import functools
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np

from restride._backends.registry import OWNER_OF_TYPE

Wait: TypeAlias = Callable[[list[Any]], object]
LazyArrays: TypeAlias = dict[tuple[str, Wait], list[Any]]  # by what to call them and how to wait
_Sorter: TypeAlias = Callable[[Any, Collection[str]], tuple[str, Wait] | None]

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
# These lead to the whole program, and hold no results.
_OPAQUE = (
    *_PLAIN,
    type,
    np.generic,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.FrameType,
    types.CodeType,
    types.GeneratorType,
)
_DLPACK_HOST = (1, 3, 11)  # plain, and pinned by CUDA or ROCm


def find_lazy(value: object, synchronized: Collection[str]) -> LazyArrays:
    """What needs a wait of its own, given the devices that are `synchronized` as a whole."""
    found: LazyArrays = {}
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        sorter = _sorter_of(type(item))  # type: ignore[arg-type]
        if sorter is _nothing or id(item) in seen:
            continue
        seen[id(item)] = item
        if sorter is None:
            parts = _parts_of(item)
            if not _PLAIN.issuperset(map(type, parts)):
                pending += parts
        elif (kind := sorter(item, synchronized)) is not None:
            found.setdefault(kind, []).append(item)
    return found


def lazy_libraries_in_use() -> list[str]:
    """Those whose work can be reached only through its results."""
    in_use = {"JAX": _has_jax_started(), "MLX": sys.modules.get("mlx.core") is not None}
    return [name for name, is_in_use in in_use.items() if is_in_use]


def _parts_of(item: Any) -> list[Any]:
    if issubclass(type(item), np.ndarray):
        return list(item.flat) if item.dtype == object else []
    return gc.get_referents(item)  # items, attributes and slots, without running any code


def _nothing(item: Any, synchronized: Collection[str]) -> None:
    return None


@functools.lru_cache(maxsize=512)
def _sorter_of(kind: type) -> _Sorter | None:
    """None for what may hold results."""
    if issubclass(kind, _OPAQUE):
        return _nothing
    if issubclass(kind, np.ndarray):
        return None
    for base in kind.__mro__:
        if sorter := _BY_CLASS.get(f"{str(base.__module__).partition('.')[0]}.{base.__name__}"):
            return sorter
    if hasattr(kind, "block_until_ready"):
        return _always("JAX arrays", block_jax)
    return _sort_dlpack if hasattr(kind, "__dlpack_device__") else None


def _always(name: str, wait: Wait) -> _Sorter:
    return lambda item, synchronized: (name, wait)


# JAX


def block_jax(arrays: list[Any]) -> None:
    for array in arrays:
        # One that was donated has become part of a later result.
        if not (hasattr(array, "is_deleted") and array.is_deleted()):
            array.block_until_ready()


def unfinished_jax_arrays() -> list[Any]:
    """All that are alive, returned or not. JAX has no wait for a whole device."""
    if not _has_jax_started():
        return []  # listing would start it, on every GPU
    arrays = sys.modules["jax"].live_arrays()
    return [array for array in arrays if not (array.is_deleted() or array.is_ready())]


def _has_jax_started() -> bool:
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    return jax is not None and bridge is not None and bool(bridge.backends_are_initialized())


# MLX


def _evaluate_mlx(arrays: list[Any]) -> None:
    sys.modules["mlx.core"].eval(arrays)


# pyopencl


def _wait_events(events: list[Any]) -> None:
    for event in events:  # one by one, as they may belong to different contexts
        event.wait()


def _finish_queues(queues: list[Any]) -> None:
    for queue in queues:
        queue.finish()


def _finish_arrays(arrays: list[Any]) -> None:
    for array in arrays:
        array.finish()
        if array.queue is not None:  # a kernel of the user's own leaves no event on the array
            array.queue.finish()


_EVENTS = ("pyopencl events", _wait_events)


def profiled_seconds(found: LazyArrays) -> float | None:
    """How long the returned pyopencl events kept their busiest device busy, if they all know."""
    if _EVENTS not in found:
        return None
    spans = defaultdict(list)
    try:
        for event in found[_EVENTS]:
            span = event.profile.start, event.profile.end
            spans[event.command_queue.device.int_ptr].append(span)
    except sys.modules["pyopencl"].Error:  # its queue does not profile
        return None
    return max(sum(_without_overlap(own)) for own in spans.values()) / 1e9


def _without_overlap(spans: list[tuple[int, int]]) -> Iterator[int]:
    reached = 0
    for start, end in sorted(spans):
        yield max(0, end - max(start, reached))
        reached = max(reached, end)


# Arrays on devices that are not synchronised as a whole


def _sort_torch(tensor: Any, synchronized: Collection[str]) -> tuple[str, Wait] | None:
    device = tensor.device
    if device.type in ("cpu", "meta") or f"{device.type}:{device.index or 0}" in synchronized:
        return None
    return f"a download from {device}", _download_torch


def _download_torch(tensors: list[Any]) -> None:
    for tensor in tensors:
        tensor.detach().cpu()


def _sort_cupy(array: Any, synchronized: Collection[str]) -> tuple[str, Wait] | None:
    if f"cuda:{array.device.id}" in synchronized:
        return None
    return f"CuPy's device {array.device.id}", _synchronize_cupy  # on ROCm


def _synchronize_cupy(arrays: list[Any]) -> None:
    arrays[0].device.synchronize()


def _sort_dlpack(array: Any, synchronized: Collection[str]) -> tuple[str, Wait] | None:
    try:
        kind, index = array.__dlpack_device__()
    except Exception:  # such as an Arrow array with nulls; each library has its own exception
        return None
    if kind in _DLPACK_HOST or f"{OWNER_OF_TYPE.get(kind)}:{index}" in synchronized:
        return None
    return f"a download of {type(array).__name__}", _download_dlpack


def _download_dlpack(arrays: list[Any]) -> None:
    for array in arrays:
        try:
            array.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=True)
        except (BufferError, TypeError, ValueError, NotImplementedError) as error:
            if not hasattr(array, "__array__"):
                raise TypeError(
                    f"timing: the returned {type(array).__name__} is on a device that can be "
                    f"neither waited for nor read ({error}); return nothing, and pass sync="
                ) from error
            np.asarray(array)


_BY_CLASS: dict[str, _Sorter] = {
    "mlx.array": _always("MLX arrays", _evaluate_mlx),
    "pyopencl.Event": _always(*_EVENTS),
    "pyopencl.CommandQueue": _always("pyopencl queues", _finish_queues),
    "pyopencl.Array": _always("pyopencl arrays", _finish_arrays),
    "torch.Tensor": _sort_torch,
    "cupy.ndarray": _sort_cupy,
    # Every one of Restride's streams is waited for.
    **{f"restride.{name}": _nothing for name in ("TensorBase", "Event", "Stream", "Device")},
}
