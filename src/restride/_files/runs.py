"""Small arrays that lie one after another move as one, since each copy has a fixed cost."""

import math
from collections.abc import Iterable, Iterator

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
    run, next_key = None, None
    for name, src, dst, dtype in arrays:
        if type(src) is type(dst) is PackedFile:
            src, dst, dtype = src.raw, dst.raw, src.raw.dtype  # type: ignore[attr-defined]
        size = math.prod(src.shape)
        read, written = size * src.dtype.itemsize, size * dtype.itemsize
        # What an array must have to continue a run, and what the one after it must have.
        key: object = None
        after: object = None
        if joins and read < SMALL_BYTES and (dst is None or type(dst) is DenseFile):
            to, at = (None, 0) if dst is None else (dst.file, dst.offset)
            stop = at + written if to else 0
            if type(src) is DenseFile:
                key = src.file, src.offset, src.dtype, to, at, dtype
                after = src.file, src.offset + read, src.dtype, to, stop, dtype
            elif type(src) is InMemory and src.is_concurrent:
                key, after = (src.dtype, to, at, dtype), (src.dtype, to, stop, dtype)
        if run and key and key == next_key and run.ends[-1] * dtype.itemsize < _RUN_BYTES:
            run.names.append(name)
            run.sources.append(src)
            run.ends.append(run.ends[-1] + size)
        else:
            if run:
                yield run
            run = Run(name, src, dst, dtype)
        next_key = after
    if run:
        yield run
