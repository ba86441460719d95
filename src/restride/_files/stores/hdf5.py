"""An h5py dataset as a store.

HDF5 compresses on one thread. The usual filters, shuffle and gzip, are applied here instead, on
all of them, and the library only fetches and stores the compressed chunks.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._files.background import share, sharers
from restride._files.blocks import Block, chunks_meeting, extents_of, overlap, within
from restride._files.copies import cast_into, converted
from restride._files.stores.sliced import Sliced
from restride._files.stores.store import Scratch

_GZIP, _SHUFFLE = 1, 2
# Smaller chunks would keep the threads waiting for the interpreter.
WORTH_SHARING = 2**14
# In work, a chunk is plain, shuffled and compressed, and zlib builds its output twice.
_COPIES_OF_A_CHUNK = 4
_ZLIB_BYTES = 2**18


class Dataset(Sliced):
    is_thread_safe = knows_dtype = True
    keeps_blocks = False

    def __init__(self, array: Any, name: str, *, is_written: bool = False) -> None:
        super().__init__(array, name, is_written=is_written)
        self.is_paged, self._filters = self.chunks is None, []
        if self.chunks and math.prod(self.chunks) * self.dtype.itemsize >= WORTH_SHARING:
            self._filters = filters_of(array) if is_stored_as_numpy(array) else []
        self._is_shared = self._filters in ([_GZIP], [_SHUFFLE, _GZIP])

    def write(self, block: Block, values: NDArray[Any]) -> None:
        """The block is made of whole chunks."""
        if not (self._is_shared and self.chunks):
            self.array[block] = values
            return
        level, chunks = self.array.compression_opts, self.chunks

        def encode(boxes: Iterator[Block]) -> None:
            for box in boxes:
                part = overlap(box, block)
                chunk = np.empty(chunks, self.dtype)
                if part != box:  # at an edge: what lies beyond shows if the dataset grows
                    chunk[...] = self.array.fillvalue
                cast_into(chunk[within(part, box)], values[within(part, block)])
                data = chunk.reshape(-1, 1).view("u1")
                if _SHUFFLE in self._filters:
                    data = converted(data.T, None)
                self.array.id.write_direct_chunk(_corner(box), zlib.compress(data.data, level))

        share(encode, chunks_meeting(block, chunks), values.nbytes)

    def _read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        if not (block and hasattr(self.array, "read_direct")):
            return super()._read(block, scratch)
        values = scratch.array(extents_of(block), self.dtype)  # which saves page faults
        if not (self._is_shared and self.chunks):
            self.array.read_direct(values, block)
            return values

        def decode(boxes: Iterator[Block]) -> None:
            for box in boxes:
                part, chunk = overlap(box, block), self._decoded(box)
                found = self.array[part] if chunk is None else chunk[within(part, box)]
                cast_into(values[within(part, block)], found)
                del chunk, found  # before the next one is decoded

        share(decode, chunks_meeting(block, self.chunks), values.nbytes)
        return values

    def _decoded(self, box: Block) -> NDArray[Any] | None:
        """None leaves it to HDF5: a chunk that was never written, skips a filter or is damaged."""
        shape, itemsize = extents_of(box), self.dtype.itemsize
        with suppress(OSError, RuntimeError, ValueError, MemoryError, zlib.error):
            skipped, packed = self.array.id.read_direct_chunk(_corner(box))
            size, inflater = math.prod(shape) * itemsize, zlib.decompressobj()
            data = np.frombuffer(inflater.decompress(packed, size + 1), "u1")
            if not skipped and inflater.eof:
                if _SHUFFLE in self._filters:
                    data = converted(data.reshape(itemsize, -1).T, None)
                return data.reshape(-1).view(self.dtype).reshape(shape)
        return None

    def _copies(self, chunks_in_block: int) -> float:
        if not self._is_shared:
            return super()._copies(1)
        size = math.prod(self.chunks or ()) * self.dtype.itemsize
        return min(chunks_in_block, sharers()) * (_COPIES_OF_A_CHUNK + _ZLIB_BYTES / size)


def filters_of(dataset: Any) -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]


def is_stored_as_numpy(dataset: Any) -> bool:
    """Whether its numbers have the same bytes in the file as in memory."""
    import h5py

    if type(dataset) is not h5py.Dataset or dataset.dtype.kind not in "iuf":
        return False
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype))


def _corner(box: Block) -> tuple[int, ...]:
    return tuple(part.start for part in box)
