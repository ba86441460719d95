"""The steps that the host performs itself, on its own memory or on a CPU device's."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from restride._backends.contract import CpuBackend, Region
from restride._copy.aliases import span_of
from restride._copy.description import Copy
from restride._core import _native
from restride._core._native import TensorBase, unguarded_ndarray
from restride._core.cast import CastOptions
from restride._core.dtypes import is_engine_dtype, is_plain
from restride._runtime.device import Device, context_of
from restride._runtime.queue import CommandQueue

_ROUND_BYTES = 512 << 20  # Ctrl-C is heard between two rounds
_ROUND_PARTS = 4096  # so that the views of many small arrays do not all exist at once


def move(copy: Copy) -> None:
    """The caller has waited for the memory, and has ruled out an overlap."""
    dst, src = unguarded_ndarray(copy.dst), unguarded_ndarray(copy.src)
    dtype, (_, options, factors, _) = dst.dtype, copy.cast
    if factors:
        _native.copy_scaled(dst, src, *options, *map(unguarded_ndarray, factors))
    elif is_engine_dtype(dtype) or (not dtype.hasobject and (copy.is_new or is_plain(dtype))):
        _native.copy(dst, src, *options)
    else:  # objects, or a record whose gaps must stay as they are
        np.copyto(dst, src)


def move_together(parts: Iterable[tuple[NDArray[Any], ...]], options: CastOptions) -> None:
    """Each part is dst, src and any factors. They run as one piece of work, on all threads."""
    together, size = [], 0
    for part in parts:
        together.append(part)
        size += part[0].nbytes
        if size >= _ROUND_BYTES or len(together) == _ROUND_PARTS:
            _native.copy_together(tuple(together), *options)
            together, size = [], 0
    if together:
        _native.copy_together(tuple(together), *options)


def settled(tensor: TensorBase, writes: bool) -> NDArray[Any]:
    """Its elements, once the work queued on them is over. The caller has the turn."""
    tensor._storage.settle(writes)
    return unguarded_ndarray(tensor)


def move_mapped(copies: Sequence[Copy], options: CastOptions) -> None:
    """Like `move_together`, where a side may be on a CPU device, whose memory is then mapped.

    Such a driver's transfer is a memcpy on one thread. The engine streams, casts and uses them all.
    """
    arrays: dict[int, NDArray[Any]] = {}  # each dst at an even place, and its src at the next
    regions: defaultdict[Device, dict[int, Region]] = defaultdict(dict)
    tensors = list(itertools.chain.from_iterable(copy[:2] for copy in copies))
    for place, tensor in enumerate(tensors):
        storage, writes = tensor._storage, place % 2 == 0
        storage.settle(writes)
        if storage.opened_device is None:
            arrays[place] = unguarded_ndarray(tensor)
        else:
            _, start, end = span_of(tensor)
            regions[storage.opened_device][place] = Region(
                storage.buffer, start, end - start, writes
            )
    mapped: dict[Device, list[NDArray[Any]]] = {device: [] for device in regions}
    try:
        for device, wanted in regions.items():
            queue, backend = _queue_and_backend(device)
            arguments = list(wanted.values()), mapped[device]
            queue.submit(backend.map, arguments, None, None, tensors).wait()
            for (place, region), raw in zip(wanted.items(), mapped[device], strict=True):
                x = tensors[place]
                start = x._offset - region.offset
                arrays[place] = np.ndarray(x.shape, x.dtype, raw, start, x.strides)
        move_together(((arrays[i], arrays[i + 1]) for i in range(0, len(arrays), 2)), options)
    finally:
        for device, raws in mapped.items():
            if raws:
                queue, backend = _queue_and_backend(device)
                queue.submit(backend.unmap, (raws,), None, None, tensors).wait()


def _queue_and_backend(device: Device) -> tuple[CommandQueue, CpuBackend]:
    context = context_of(device)
    return context.queue, cast(CpuBackend, context.backend)
