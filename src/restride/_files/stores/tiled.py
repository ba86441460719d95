"""An array in a temporary file, as dense tiles."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.background import share, sharers
from restride._files.blocks import Block, extents_of, piece_extents, within
from restride._files.copies import cast_into
from restride._files.file import File
from restride._files.stores.dense import bytes_of
from restride._files.stores.store import Scratch, Store

# A tile stays in the cache between the file and its place in a block.
_TILE_BYTES = 2**20


class TiledFile(Store):
    """It is written in blocks of one shape and read in blocks of another. Both are whole tiles."""

    name = "the temporary file"
    is_self_contained = True
    file: File

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self._cuts: list[list[int]] = []

    def cut(self, written: Shape, read: Shape) -> None:
        common = tuple(map(min, written, read))
        most = piece_extents(common, (1,) * len(common), _TILE_BYTES // self.dtype.itemsize)
        for n, *steps, longest in zip(self.shape, written, read, most, strict=True):
            edges = sorted({n, *range(0, n, steps[0]), *range(0, n, steps[1])})
            spans = itertools.pairwise(edges)
            self._cuts.append([*(at for span in spans for at in range(*span, longest)), n])

    def workspace(self, elements: int) -> int:
        return min(elements * self.dtype.itemsize, sharers() * _TILE_BYTES)

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        values = scratch.array(extents_of(block), self.dtype)

        def read_tiles(tiles: Iterator[Block]) -> None:
            own = Scratch()
            for tile in tiles:
                place = values[within(tile, block)]
                dense = place if place.flags.c_contiguous else own.array(place.shape, self.dtype)
                self.file.read_runs([self._offset(tile)], bytes_of(dense))
                if dense is not place:
                    cast_into(place, dense)

        share(read_tiles, self._tiles(block), values.nbytes)
        return values

    def write(self, block: Block, values: NDArray[Any]) -> None:
        own = Scratch()
        for tile in self._tiles(block):  # on one thread, since writes to a file take turns
            dense = place = values[within(tile, block)]
            if not place.flags.c_contiguous:
                cast_into(dense := own.array(place.shape, self.dtype), place)
            self.file.write_runs([self._offset(tile)], bytes_of(dense))

    def _tiles(self, block: Block) -> Iterator[Block]:
        spans = []
        for cuts, part in zip(self._cuts, block, strict=True):
            edges = cuts[bisect.bisect_left(cuts, part.start) : bisect.bisect(cuts, part.stop)]
            assert (edges[0], edges[-1]) == (part.start, part.stop)
            spans.append(list(itertools.starmap(slice, itertools.pairwise(edges))))
        return itertools.product(*spans)

    def _offset(self, tile: Block) -> int:
        """Tiles lie in C order, so each axis adds all that precedes the tile along it."""
        before, thickness = 0, 1
        for axis, part in enumerate(tile):
            before += thickness * part.start * math.prod(self.shape[axis + 1 :])
            thickness *= part.stop - part.start
        return before * self.dtype.itemsize
