"""Files that are read and written by position, whether or not a descriptor can be spared.

Data moves by system calls and not through a memory map, where a full disk, a failing one or a file
that shrinks would be a SIGBUS instead of an error.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from restride import _platform


class File:
    """`name` is for messages. While `fd` is None, the file is opened anew for each use."""

    awaits_disk = False  # it will be flushed, so each write may as well start the disk
    is_seekable = True  # or else it is best read from start to end, by one thread

    def __init__(self, name: str, fd: int | None) -> None:
        self.name, self.fd = name, fd

    @contextmanager
    def opened(self) -> Iterator[int]:
        try:
            if self.fd is not None:
                yield self.fd
                return
            fd = self._reopen()
            try:
                yield fd
            finally:
                os.close(fd)
        except OSError as error:
            error.filename = self.name
            raise

    def read_runs(self, starts: Sequence[int], memory: memoryview) -> None:
        """Fills `memory` with runs of one length."""
        length = len(memory) // len(starts)
        with self.opened() as fd:
            if len(starts) > 1:  # queues them all at the disk: read-ahead cannot foresee them
                _platform.start_reading(fd, starts, length)
            for index, start in enumerate(starts):
                rest = memory[index * length : (index + 1) * length]
                while rest:
                    if not (count := _platform.read_at(fd, rest, start)):
                        raise ValueError(
                            f"{self.name} shrank while it was read; wait for its writer to finish"
                        )
                    rest, start = rest[count:], start + count

    def write_runs(self, starts: Sequence[int], memory: memoryview) -> None:
        length = len(memory) // len(starts)
        with self.opened() as fd:
            for index, start in enumerate(starts):
                rest = memory[index * length : (index + 1) * length]
                while rest:
                    count = _platform.write_at(fd, rest, start)
                    rest, start = rest[count:], start + count

    def start_flush(self, starts: Sequence[int], length: int) -> None:
        with self.opened() as fd:
            _platform.start_writing(fd, starts, length)

    def _reopen(self) -> int:
        raise NotImplementedError


class FileMap:
    """The base of the arrays that show a file, which remembers what file that is."""

    def __init__(self, pages: NDArray[np.uint8], status: os.stat_result) -> None:
        self.pages, self.status, self.__array_interface__ = pages, status, pages.__array_interface__


class InputFile(File):
    """A regular file, which closes at the end of a `with` block. `start` is its first bytes."""

    def __init__(self, path: str) -> None:
        self.stream: BinaryIO = open(path, "rb", opener=_platform.open_descriptor)  # noqa: SIM115
        self._twin: BinaryIO = self.stream
        super().__init__(path, None)
        try:
            self.status = os.fstat(self.stream.fileno())
            if not stat.S_ISREG(self.status.st_mode):
                raise ValueError(f"{path} is a pipe or a device; save the input to a file first")
            self._twin = _platform.twin_of(self.stream)
            self.fd, start = self._twin.fileno(), memoryview(bytearray(512))
            self.size = self.status.st_size
            self.start = bytes(start[: _platform.read_at(self.fd, start, 0)])
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "InputFile":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives up `stream` and the descriptor. Runs can still be read."""
        self.fd = None
        self.stream.close()
        self._twin.close()

    def map(self) -> NDArray[np.uint8]:
        """All its bytes. A page that is written becomes a copy, so the file never changes."""
        with self.opened() as fd:
            return np.asarray(FileMap(_platform.map_private(fd, self.size), self.status))

    def check_unchanged(self) -> None:
        self._check(os.stat(self.name) if self.fd is None else os.fstat(self.fd))

    def _reopen(self) -> int:
        self.check_unchanged()
        return _platform.open_descriptor(self.name, os.O_RDONLY)

    def _check(self, now: os.stat_result) -> None:
        before = self.status
        if (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size):
            raise ValueError(
                f"{self.name} changed while it was read; wait for its writer to finish"
            )


def names_folder(path: str) -> bool:
    """Whether it ends in a separator, of which Windows has two."""
    return path.endswith((os.sep, os.altsep or os.sep))


def as_path(path: object, operation: str, name: str = "path") -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"{operation}: {name} must be the name of a file, not {type(path).__name__}; "
            "pass a str or a Path"
        )
    return os.fsdecode(path)
