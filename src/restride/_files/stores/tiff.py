"""The pages of a TIFF file as a store. tifffile decodes each strip or tile, on any thread."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.layout import Shape
from restride._files.background import share, sharers
from restride._files.blocks import Block, chunks_meeting, extents_of, overlap, within
from restride._files.copies import cast_into
from restride._files.stores.store import Scratch, Store

# Smaller strips would keep the threads waiting for the interpreter.
_WORTH_SHARING = 2**11
_SMALL_BYTES = 2**15


class Pages(Store):
    """One of tifffile's series. It is only read.

    Inside, it has six axes or more: those that count pages, and then a page's planes of samples,
    depth, rows, columns and samples. The series' own shape lacks some that have length 1.
    """

    def __init__(
        self, series: Any, name: str, guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.name, self.shape, self.dtype = name, tuple(series.shape), np.dtype(series.dtype)
        series.parent.filehandle.set_lock(True)
        self._series, self._guard, self._lock = series, guard, series.parent.filehandle.lock
        page = series.keyframe
        lengths = [n for n in self.shape if n > 1]
        outer = lengths[: len(lengths) - sum(n > 1 for n in page.shaped)]
        self._full: Shape = (*outer, *page.shaped)
        self._axes = [axis for axis, n in enumerate(self._full) if n > 1]
        if page.is_tiled:
            segment = page.tiledepth, page.tilelength, page.tilewidth
        else:
            segment = (
                1,
                min(page.rowsperstrip or page.imagelength, page.imagelength),
                page.imagewidth,
            )
        self._segment: Shape = (*(1 for _ in outer), 1, *segment, page.shaped[-1])
        # Otherwise its shape cuts across the pages, or its values are a function of theirs.
        self._is_paged = (
            [self._full[axis] for axis in self._axes] == lengths
            and math.prod(outer) == len(series)
            and series.transform is None
        )
        inner = (self._segment[axis] for axis in self._axes)
        chunks = tuple(next(inner) if n > 1 else 1 for n in self.shape) if self._is_paged else None
        self.chunks = chunks or self.shape or None

    def workspace(self, elements: int) -> int:
        size = math.prod(self.chunks or ())
        return min(-(-elements // size), sharers()) * 3 * size * self.dtype.itemsize

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        if not self._is_paged:
            with self._guard():
                return np.asarray(self._series.asarray().reshape(self.shape)[(*block, ...)])
        values = scratch.array(extents_of(block), self.dtype)
        parts = (part for part, n in zip(block, self.shape, strict=True) if n > 1)
        wanted = tuple(next(parts) if n > 1 else slice(0, 1) for n in self._full)
        into, outer = values.reshape(extents_of(wanted)), len(wanted) - 5
        counts = [-(-n // m) for n, m in zip(self._full, self._segment, strict=True)]
        segments = list(chunks_meeting(wanted[outer:], self._segment[outer:]))
        numbers = [_position(box, self._segment[outer:], counts[outer:]) for box in segments]
        # Each piece of work is some segments of one page, which is looked up once for them.
        size = math.prod(self._segment) * self.dtype.itemsize
        # tifffile's own loop over a whole page is the faster one for many small strips.
        is_whole = size < _SMALL_BYTES and into.shape[outer:] == self._full[outer:]
        is_whole &= not self._series.is_multifile
        at_once = len(segments) if is_whole else max(2**18 // size, 1)
        tasks = [
            (page, start)
            for page in chunks_meeting(wanted[:outer], self._segment[:outer])
            for start in range(0, len(segments), at_once)
        ]

        def decode(mine: Iterator[tuple[Block, int]]) -> None:
            for where, start in mine:
                with self._lock:
                    page = self._series[_position(where, self._segment[:outer], counts[:outer])]
                plane = into[tuple(part.start for part in within(where, wanted[:outer]))]
                if is_whole:
                    page.asarray(out=plane, squeeze=False, lock=self._lock, maxworkers=1)
                    continue
                for index in range(start, min(start + at_once, len(segments))):
                    box, found = segments[index], self._decoded(page, numbers[index])
                    part = overlap(box, wanted[outer:])
                    place = plane[within(part, wanted[outer:])]
                    if found is None:
                        place[...] = page.keyframe.nodata
                    else:
                        cast_into(place, found[None][within(part, box)])

        with self._guard():
            share(decode, tasks, values.nbytes * (size >= _WORTH_SHARING))
        return values

    def _decoded(self, page: Any, number: int) -> Any:
        """None for a segment that a sparse file leaves out."""
        offset, count, key = page.dataoffsets[number], page.databytecounts[number], page.keyframe
        if not (offset and count):
            return None
        with self._lock:
            handle = page.parent.filehandle
            was_closed = handle.closed  # as the other files of an OME set are
            handle.open()
            handle.seek(offset)
            data = handle.read(count)
            if was_closed:
                handle.close()
            decode = key.decode
        if len(data) < count:
            raise EOFError(f"{handle.name} ends inside a page")
        return decode(data, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]


def _position(box: Block, cell: Sequence[int], counts: Sequence[int]) -> int:
    """The number of a grid's cell, in C order."""
    number = 0
    for part, n, count in zip(box, cell, counts, strict=True):
        number = number * count + part.start // n
    return number
