"""The steps that the host performs itself, on its own memory or on a CPU device's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._backends.contract import Region
from restride._copy.aliases import span_of
from restride._copy.description import Copy
from restride._core import _native
from restride._core._native import TensorBase, unguarded_ndarray
from restride._core.cast import CastOptions
from restride._core.dtypes import is_engine_dtype, is_plain
from restride._runtime.device import context_of

_ROUND_BYTES = 512 << 20  # Ctrl-C is heard between two rounds
_ROUND_PARTS = 4096  # so that the views of many small arrays do not all exist at once


def move(copy: Copy) -> None:
    """The caller has waited for the memory, and has ruled out an overlap."""
    dst, src = unguarded_ndarray(copy.dst), unguarded_ndarray(copy.src)
    dtype, (_, options, factors, *_) = dst.dtype, copy.cast
    if factors:
        _native.copy_scaled(dst, src, *options, *map(unguarded_ndarray, factors))
    elif is_engine_dtype(dtype) or (not dtype.hasobject and (copy.is_new or is_plain(dtype))):
        _native.copy(dst, src, *options)
    else:  # objects, or a record whose gaps must stay as they are
        np.copyto(dst, src)


def move_together(parts: Iterable[tuple[NDArray[Any], ...]], options: CastOptions) -> None:
    """Each part is dst, src and any factors. They run as one piece of work, on all threads."""
    together: list[tuple[NDArray[Any], ...]] = []
    size = 0
    for part in parts:
        if size >= _ROUND_BYTES or len(together) == _ROUND_PARTS:
            _native.copy_together(tuple(together), *options)
            together, size = [], 0
        together.append(part)
        size += part[0].nbytes
    _native.copy_together(tuple(together), *options)


def settled(tensor: TensorBase, writes: bool) -> NDArray[Any]:
    """Its elements, once the work queued on them is over. The caller has the turn."""
    tensor._storage.settle(writes)
    return unguarded_ndarray(tensor)


def move_mapped(copies: Sequence[Copy], options: CastOptions) -> None:
    """Like `move_together`, where a side may be on a CPU device, whose memory is then mapped.

    Such a driver's transfer is a memcpy on one thread. The engine streams, casts and uses them all.
    """
    tensors = [tensor for copy in copies for tensor in copy[:2]]  # each dst at an even place
    regions: defaultdict[Any, dict[int, Region]] = defaultdict(dict)  # by context and place
    for place, tensor in enumerate(tensors):
        storage, writes = tensor._storage, place % 2 == 0
        storage.settle(writes)
        if storage.opened_device is not None:
            _, start, end = span_of(tensor)
            region = Region(storage.buffer, start, end - start, writes)
            regions[context_of(storage.opened_device)][place] = region
    arrays: dict[int, NDArray[Any]] = {}
    mapped: dict[Any, list[NDArray[Any]]] = {context: [] for context in regions}
    try:
        for context, wanted in regions.items():
            arguments = list(wanted.values()), mapped[context]
            context.queue.submit(context.backend.map, arguments, None, None, tensors).wait()
            for (place, region), raw in zip(wanted.items(), mapped[context], strict=True):
                x = tensors[place]
                start = x._offset - region.offset
                arrays[place] = np.ndarray(x.shape, x.dtype, raw, start, x.strides)
        views = (arrays[i] if i in arrays else unguarded_ndarray(x) for i, x in enumerate(tensors))
        move_together(zip(views, views, strict=True), options)
    finally:
        for context, raws in mapped.items():
            if raws:
                context.queue.submit(context.backend.unmap, (raws,), None, None, tensors).wait()
