"""Zarr and tensorstore arrays as stores.

tensorstore reads and writes the same folders as Zarr, and decodes on every core without Python. So
it moves the chunks of a large array on disk, if it is installed and knows the array's codecs.
"""

import functools
import importlib
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.layout import Shape
from restride._files.background import Background, sharers
from restride._files.blocks import Block, extents_of
from restride._files.stores.sliced import Sliced, regular_chunks
from restride._files.stores.store import Scratch

# For a smaller array, the import of tensorstore takes longer than it saves.
WORTH_TENSORSTORE = 2**24
# tensorstore holds a shard only once it is compressed, and the start of the next one.
_COPIES_OF_A_SHARD = 1.5
_tensorstore_process: int | None = None


class ZarrArray(Sliced):
    is_thread_safe = is_self_contained = knows_dtype = True

    def __init__(self, array: Any, name: str, *, is_written: bool = False) -> None:
        self._is_regular, self._is_written = True, is_written
        super().__init__(array, name, is_written=is_written)
        self.shards = regular_chunks(self._is_regular and getattr(array, "shards", ()), self.shape)
        store = getattr(array, "store", None)
        # A subclass or a wrapper of Zarr's own classes expects to see every read and write.
        is_plain = all(type(x).__module__.startswith("zarr.") for x in (array, store))
        self._is_on_disk = is_plain and type(store).__name__ == "LocalStore"
        self.keeps_blocks = not self._is_on_disk  # a MemoryStore does, without a codec

    @property
    def overlaps_writes(self) -> bool:  # type: ignore[override]
        return self._twin is not None

    def write(self, block: Block, values: NDArray[Any]) -> None:
        if not (self._is_on_disk and threading.current_thread() is threading.main_thread()):
            return self._write(block, values)
        # After Ctrl-C the library's threads would go on, in a folder that is about to be removed.
        writing = Background(functools.partial(self._write, block, values))
        try:
            writing.start()
            writing.wait()
        finally:
            writing.abandon()

    def _write(self, block: Block, values: NDArray[Any]) -> None:
        if self._twin is not None:
            _write(self._twin, block, values)
        else:
            (_writer_for(self.array, values) if self._is_regular else self.array)[block] = values

    def _read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        if self._twin is None:
            return super()._read(block, scratch)
        return _read(self._twin, block, scratch)

    def _chunks(self, is_written: bool) -> Any:
        try:
            return super()._chunks(is_written)  # to write part of a shard is to rewrite all of it
        except NotImplementedError:  # rectilinear chunks
            self._is_regular = False
            return getattr(self.array, f"{'write' if is_written else 'read'}_chunk_sizes", None)

    def _copies(self, chunks_in_block: int) -> float:
        if self._twin is not None:  # it has a chunk in work on each thread, or else a whole shard
            is_whole = self._is_written and self.shards
            return min(chunks_in_block, sharers()) * (_COPIES_OF_A_SHARD if is_whole else 3)
        if self._is_written and self.shards:  # its chunks are encoded, and then joined
            return super()._copies(chunks_in_block) * 2 / 3
        return super()._copies(chunks_in_block)

    @functools.cached_property
    def _twin(self) -> Any:
        """The same array in tensorstore, if that is the faster way."""
        array = self.array
        is_large = self.shape and self.nbytes >= WORTH_TENSORSTORE
        if not (is_large and self._is_on_disk and self._is_regular and self.dtype.kind in "biufc"):
            return None
        if not hasattr(array, "config") or (tensorstore := _tensorstore()) is None:
            return None
        spec = {
            "driver": "zarr3" if array.metadata.zarr_format == 3 else "zarr",
            "kvstore": {
                "driver": "file",
                "path": os.path.join(os.path.abspath(array.store.root), array.path, ""),
            },
            "store_data_equal_to_fill_value": bool(array.config.write_empty_chunks),
        }
        limits = {"data_copy_concurrency": {"limit": _native.threads()}, "file_io_sync": False}
        with suppress(ValueError):  # a codec or a field that it lacks
            context = tensorstore.Context(limits)
            twin = tensorstore.open(
                spec, read=True, write=self._is_written, context=context
            ).result()
            if twin.shape == self.shape and getattr(array.config, "read_missing_chunks", True):
                return twin
        return None


class TensorStoreArray(Sliced):
    is_thread_safe = is_self_contained = knows_dtype = True

    def __init__(self, array: Any, name: str, *, is_written: bool = False) -> None:
        super().__init__(
            array.translate_to[0] if array.rank else array, name, is_written=is_written
        )

    def write(self, block: Block, values: NDArray[Any]) -> None:
        _write(self.array, block, values)

    def _read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        return _read(self.array, block, scratch)

    def _chunks(self, is_written: bool) -> Any:
        layout = self.array.chunk_layout
        return (layout.write_chunk if is_written else layout.read_chunk).shape


def _tensorstore() -> Any:
    """The module, unless this is a fork of a process that has used it, where it would abort."""
    global _tensorstore_process
    if _tensorstore_process is None:
        multiprocessing = sys.modules.get("multiprocessing")
        if "tensorstore" in sys.modules and multiprocessing and multiprocessing.parent_process():
            return None
        _tensorstore_process = os.getpid()
    with suppress(ImportError):
        if _tensorstore_process == os.getpid():
            return importlib.import_module("tensorstore")
    return None


def _read(array: Any, block: Block, scratch: Scratch) -> NDArray[Any]:
    values = scratch.array(extents_of(block), array.dtype.numpy_dtype)  # which saves page faults
    place = sys.modules["tensorstore"].array(values, copy=False, write=True)
    place.write(array[block]).result()
    return values


def _write(array: Any, block: Block, values: NDArray[Any]) -> None:
    if array.transaction is not None:  # the caller's, which the caller commits
        array[block].write(values).result()
        return
    # A transaction ends only when all its chunks have, even if one of them fails.
    with sys.modules["tensorstore"].Transaction() as transaction:
        place = array.with_transaction(transaction)[block]
        place.write(values, can_reference_source_data_indefinitely=True).result()


def _writer_for(array: Any, values: NDArray[Any]) -> Any:
    """`array`, or a twin that stores the same for these values, which start at a chunk's corner.

    Zarr stores no chunk that holds only the fill value. To find them it compares every element, on
    the one thread that serves all reads and writes. One element is nearly always enough to tell.
    """
    is_plain = type(array).__module__.startswith("zarr.") and hasattr(array, "with_config")
    if not (is_plain and values.ndim and values.dtype.kind in "biufc"):
        return array
    if array.fill_value is None or _may_have_empty_chunk(values, array.chunks, array.fill_value):
        return array
    return array.with_config({"write_empty_chunks": True})


def _may_have_empty_chunk(values: NDArray[Any], chunks: Shape, fill: Any) -> bool:
    def differs(part: NDArray[Any]) -> Any:
        return (part != fill) & (part == part)  # whether a NaN is the fill value is Zarr's to say

    corners = values[tuple(slice(None, None, n) for n in chunks)]
    for index in np.argwhere(~differs(corners)):
        box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, chunks, strict=True))
        if not differs(values[box]).any():
            return True
    return False
