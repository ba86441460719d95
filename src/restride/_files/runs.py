"""Small arrays that lie one after another move as one, since each copy has a fixed cost."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from restride._core.dtypes import DType
from restride._files.stores.dense import DenseFile
from restride._files.stores.memory import Concatenated, InMemory
from restride._files.stores.packed import PackedFile
from restride._files.stores.store import Store

SMALL_BYTES = 2**15
_RUN_BYTES = 2**20


class Run:
    """Named arrays that go from `src` to `dst`. Each stops before the element in `ends`."""

    def __init__(self, name: str, src: Store, dst: Store | None, dtype: DType) -> None:
        self.names, self.sources, self.ends = [name], [src], [math.prod(src.shape)]
        self.dtype, self._dst = dtype, dst

    @property
    def src(self) -> Store:
        first, size = self.sources[0], self.ends[-1]
        if len(self.sources) == 1:
            return first
        if isinstance(first, DenseFile):
            return DenseFile(first.file, first.offset, (size,), first.dtype)
        arrays = [source.array for source in self.sources if isinstance(source, InMemory)]
        return Concatenated(arrays, size, first.dtype, first.name)

    @property
    def dst(self) -> Store:
        first = self._dst
        assert first is not None
        if len(self.sources) > 1 and isinstance(first, DenseFile):
            return DenseFile(first.file, first.offset, (self.ends[-1],), first.dtype)
        return first


def runs_of(
    arrays: Iterable[tuple[str, Store, Store | None, DType]], *, joins: bool = True
) -> Iterator[Run]:
    """Takes each array's name, source, destination and new dtype.

    Without a destination, the caller makes one for each run.
    """
    run = None
    # What an array must have to continue the run. There may be many, so this is spelled out.
    last: Any = None
    last_dst: Any = None
    end = room = next_src = next_dst = 0
    src: Any
    dst: Any
    for name, src, dst, dtype in arrays:
        if type(src) is type(dst) is PackedFile:
            src, dst, dtype = src.raw, dst.raw, src.raw.dtype
        size, is_read = math.prod(src.shape), type(src) is DenseFile
        read = size * src.dtype.itemsize
        is_small = (
            joins
            and read < SMALL_BYTES
            and (is_read or (type(src) is InMemory and src.is_concurrent))
            and (dst is None or type(dst) is DenseFile)
        )
        if (
            run is not None
            and is_small
            and end < room
            and type(src) is type(last)
            and src.dtype is last.dtype
            and dtype is run.dtype
            and (not is_read or (src.offset == next_src and src.file is last.file))
            and (dst is None or (dst.offset == next_dst and dst.file is last_dst.file))
        ):
            end += size
            run.names.append(name)
            run.sources.append(src)
            run.ends.append(end)
        else:
            if run is not None:
                yield run
            run, last, last_dst, end = Run(name, src, dst, dtype), src, dst, size
            room = _RUN_BYTES // max(dtype.itemsize, 1) if is_small else 0
        if is_small and is_read:
            next_src = src.offset + read
        if is_small and dst is not None:
            next_dst = dst.offset + size * dtype.itemsize
    if run is not None:
        yield run
