"""Descriptors, names and maps. Every descriptor is binary, and no child inherits it."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

assert sys.platform != "win32"

import fcntl  # noqa: E402
import resource  # noqa: E402

_OPEN_FILES = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_FAILED = ctypes.c_void_p(-1).value
_LARGEST_CALL = 2**30  # macOS refuses 2 GiB


def open_descriptor(path: str, flags: int, mode: int = 0o666) -> int:
    """As `os.open`, but it does not wait for the other end of a named pipe."""
    return os.open(path, flags | os.O_NONBLOCK, mode)


def twin_of(stream: BinaryIO) -> BinaryIO:
    """The same file, on whose descriptor `read_at` does not move `stream`. Close both."""
    return stream


def read_at(fd: int, memory: memoryview, offset: int) -> int:
    """Returns how many bytes it read, which is 0 only at the end. It may move the position."""
    return os.preadv(fd, [memory[:_LARGEST_CALL]], offset)


def write_at(fd: int, memory: memoryview, offset: int) -> int:
    """Returns how many bytes it wrote. It may move the position."""
    return os.pwrite(fd, memory[:_LARGEST_CALL], offset)


def start_reading(fd: int, starts: Sequence[int], length: int) -> None:
    """A hint that these runs will be read soon."""
    _advise(fd, "POSIX_FADV_WILLNEED", starts, length)


def start_writing(fd: int, starts: Sequence[int], length: int) -> None:
    """A hint that these runs may go to the disk now."""
    _advise(fd, "POSIX_FADV_DONTNEED", starts, length)


def _advise(fd: int, advice: str, starts: Sequence[int], length: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            for start in starts:
                os.posix_fadvise(fd, start, length, getattr(os, advice))


def reserve(fd: int, size: int) -> None:
    """Takes the disk space for a new file, where `resize` does not."""
    if sys.platform == "linux":
        os.posix_fallocate(fd, 0, size)


def resize(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def wait_for_disk(fd: int) -> None:
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def spare_descriptors() -> int:
    """How many more files this process may open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit = 2**20 if limit == resource.RLIM_INFINITY else limit
    try:
        return limit - len(os.listdir(_OPEN_FILES))
    except OSError:
        return limit // 4


def open_unnamed(folder: str, mode: int) -> int | None:
    """A file that even SIGKILL cannot leave behind, where the system has such files."""
    if (unnamed := getattr(os, "O_TMPFILE", 0)) and os.path.isdir(_OPEN_FILES):
        # A failure that is not about O_TMPFILE shows again when the named file is made.
        with suppress(OSError):
            return os.open(folder, unnamed | os.O_WRONLY, mode)
    return None


def give_name(fd: int, path: str) -> None:
    """To a file from `open_unnamed`."""
    # Python follows the link in /proc only when it is given a folder's descriptor.
    open_files = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(str(fd), path, src_dir_fd=open_files)
    finally:
        os.close(open_files)


def inherit_permissions(fd: int, name: str, old: os.stat_result, old_name: str) -> None:
    """Gives a new file those of the old one, as far as it may."""
    # One at a time: members may set the group, only root the owner, and FAT has none of them.
    with suppress(OSError):
        os.fchown(fd, -1, old.st_gid)
    with suppress(OSError):
        os.fchmod(fd, old.st_mode & 0o777)
    with suppress(OSError):
        os.fchown(fd, old.st_uid, -1)


def check_name(path: str) -> None:
    """Raises ValueError if a new file would not really get this name."""


def check_replaceable(paths: Iterable[str]) -> None:
    """Raises OSError if one of these exists, and its state forbids replacing or deleting it."""


def replace(old: str, new: str) -> None:
    os.replace(old, new)


def take_free_name(old: str, new: str) -> None:
    """Raises FileExistsError if `new` is taken. The file may keep its old name too."""
    os.link(old, new)  # a rename would replace what is there


def narrow_path(path: str) -> bytes:
    """The name of a file that exists, for a C library that takes it as a `char*`."""
    return os.fsencode(path)


def system_error(code: int) -> OSError:
    """The error for a number that the system itself gave to a library."""
    return OSError(code, os.strerror(code))


def read_link(path: str) -> str:
    return os.readlink(path)


def map_private(fd: int, size: int) -> NDArray[np.uint8]:
    """A file's bytes. A page that is written becomes a copy, so the file never changes.

    Python's `mmap` would hold a descriptor for each map, and reserve memory for every page that
    could be written, which Linux refuses for a file that is larger than memory.
    """
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
    address = _libc().mmap(None, size, access, flags, fd, 0)
    if address == _FAILED:
        number = ctypes.get_errno()
        cure = "raise `ulimit -v`, or copy it to a local disk"
        raise OSError(number, f"cannot map the file ({os.strerror(number)}); {cure}")
    return np.asarray(_Pages(address, size))


class _Pages:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }
        # The callback runs no Python code, which would swallow Ctrl-C.
        self._unmapping = weakref.ref(self, functools.partial(_libc().munmap, address, size))


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    span = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = *span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = *span, ctypes.py_object  # the weak reference, which it ignores
    return libc
