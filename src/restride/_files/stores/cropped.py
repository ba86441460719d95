"""A part of another store."""

import math
from collections.abc import Sequence
from typing import Any

from restride._files.blocks import Block
from restride._files.stores.store import Scratch, Store, Transposed

Crop = Sequence[range | int]  # for each axis. An integer drops its axis.


class Cropped(Store):
    """It is only read. Steps are positive, and what they skip is read too."""

    def __init__(self, base: Store, crop: Crop) -> None:
        self._base, self._crop = base, crop
        self.name, self.dtype = base.name, base.dtype
        kept = {axis: part for axis, part in enumerate(crop) if isinstance(part, range)}
        self.shape = tuple(map(len, kept.values()))
        if base.chunks:
            self.chunks = tuple(-(-base.chunks[a] // part.step) for a, part in kept.items()) or None
        self.is_sequential, self.is_paged = base.is_sequential, base.is_paged
        self.is_thread_safe = base.is_thread_safe
        self._steps = [(len(part), part.step) for part in kept.values() if part.step > 1]

    def workspace(self, elements: int) -> int:
        spanned = elements * math.prod(step for n, step in self._steps if n > 1)
        return (spanned - elements) * self.dtype.itemsize + self._base.workspace(spanned)

    def read(self, block: Block, scratch: Scratch) -> Any:
        parts = iter(block)
        wanted = [p[next(parts)] if isinstance(p, range) else range(p, p + 1) for p in self._crop]
        values = self._base.read(tuple(slice(p[0], p[-1] + 1) for p in wanted), scratch.inner)
        picks = (slice(None, None, p.step) if isinstance(p, range) else 0 for p in self._crop)
        return values[(*picks, ...)]


def cropped(store: Store, crop: Crop) -> Store:
    if not isinstance(store, Transposed):
        return Cropped(store, crop)
    # The loop has to see how the elements lie, so the transposition stays outermost.
    base = Cropped(store.base, [crop[store.axes.index(axis)] for axis in range(len(crop))])
    kept = [axis for axis, part in zip(store.axes, crop, strict=True) if isinstance(part, range)]
    return Transposed(base, tuple(map(sorted(kept).index, kept)))
