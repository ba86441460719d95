"""The voxels of a NIfTI file, which may be gzip-compressed."""

import gzip
import io
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.file import File, InputFile
from restride._files.stores.dense import DenseFile
from restride._files.stores.store import Store, Transposed
from restride._files.stores.unpacked import Packing, unpacked

GZIP = b"\x1f\x8b"
_STEP_BYTES = 2**20


def voxels_in(
    file: InputFile, offset: int, shape: Shape, dtype: DType, slope: Any, intercept: Any
) -> Store:
    """They are in Fortran order. Scaled ones are read as float64, as nibabel reads them."""
    base = DenseFile(file, offset, shape[::-1], dtype)
    if file.start.startswith(GZIP):
        base = DenseFile(Gzipped(file, offset + base.nbytes), offset, shape[::-1], dtype)
    elif offset + base.nbytes > file.size:
        raise ValueError(
            f"{file.name} is cut short: shape {shape} needs {offset + base.nbytes:,} bytes but it "
            f"has {file.size:,}; copy or download it again"
        )
    store = Transposed(base, tuple(reversed(range(len(shape)))))
    if slope is None or dtype.names or (slope, intercept or 0) == (1, 0):
        return store
    return unpacked(
        store, Packing(np.result_type(dtype, "f8"), float(slope), float(intercept or 0))
    )


class Gzipped(File):
    """What a gzip file holds. To read an earlier place, it starts again."""

    is_seekable = False

    def __init__(self, packed: InputFile, end: int | None = None) -> None:
        """A read that stops at `end` goes on to the checksum."""
        super().__init__(packed.name, None)
        self._stream, self._end = gzip.GzipFile(fileobj=_Reader(packed)), end

    def read_runs(self, starts: Sequence[int], memory: memoryview) -> None:
        length = len(memory) // len(starts)
        try:
            for index, start in enumerate(starts):
                self._stream.seek(start)
                rest = memory[index * length : (index + 1) * length]
                while rest:
                    if not (count := self._stream.readinto(rest[:_STEP_BYTES])):
                        raise EOFError
                    rest = rest[count:]
            while starts[-1] + length == self._end and self._stream.read(_STEP_BYTES):
                pass
        except EOFError:
            raise ValueError(f"{self.name} is cut short; copy or download it again") from None
        except (gzip.BadGzipFile, zlib.error):
            raise ValueError(
                f"{self.name} has damaged compressed data; copy or download it again"
            ) from None


class _Reader(io.RawIOBase):
    """Needs no closing, since it reads by position. It reads ahead, since gzip asks for little."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._position, self._ahead = file, 0, memoryview(b"")

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position, self._ahead = offset, memoryview(b"")
        return offset

    def read(self, size: int = -1) -> bytes:
        if len(self._ahead) < size:
            self._ahead = memoryview(
                bytearray(min(max(size, _STEP_BYTES), self._file.size - self._position))
            )
            if self._ahead:
                self._file.read_runs([self._position], self._ahead)
        data, self._ahead = bytes(self._ahead[:size]), self._ahead[size:]
        self._position += len(data)
        return data
