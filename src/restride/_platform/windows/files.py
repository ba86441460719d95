"""See posix/files.py."""

import ctypes
import errno
import mmap
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

assert sys.platform == "win32"

import msvcrt  # noqa: E402

from restride._platform.windows import libraries  # noqa: E402

_LARGEST_CALL = 2**25  # network drives and older systems refuse much more
_MOST_DESCRIPTORS = 8192  # in the C runtime
_PATIENCE = 2.0  # seconds

_ACCESS_DENIED, _SHARING_VIOLATION, _END_OF_FILE, _MAPPED_FILE = 5, 32, 38, 1224
_END_OF_FILE_INFO, _ACCESS_LIST = 6, 4
_DELETE, _OPEN_EXISTING, _LINK_ITSELF = 0x10000, 3, 0x200000

_DEVICE = re.compile(r"(?i)(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\..*)?")
_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')


def open_descriptor(path: str, flags: int, mode: int = 0o666) -> int:
    try:
        return os.open(path, flags | os.O_BINARY, mode)
    except PermissionError:
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
        raise


def twin_of(stream: BinaryIO) -> BinaryIO:
    # The name cannot pass to another file while `stream` is open.
    return open(stream.name, "rb", buffering=0)


def read_at(fd: int, memory: memoryview, offset: int) -> int:
    return _transfer("ReadFile", fd, memory, offset)


def write_at(fd: int, memory: memoryview, offset: int) -> int:
    return _transfer("WriteFile", fd, memory, offset)


def _transfer(name: str, fd: int, memory: memoryview, offset: int) -> int:
    call = libraries.function(name, BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
    data, count = np.frombuffer(memory[:_LARGEST_CALL], np.uint8), DWORD()
    overlapped = (ctypes.c_uint64 * 4)(0, 0, offset)
    succeeded = call(msvcrt.get_osfhandle(fd), data.ctypes, data.size, byref(count), overlapped)
    if not succeeded and ctypes.get_last_error() != _END_OF_FILE:
        raise libraries.last_error()
    return count.value


def start_reading(fd: int, starts: Sequence[int], length: int) -> None:
    pass


def start_writing(fd: int, starts: Sequence[int], length: int) -> None:
    pass


def reserve(fd: int, size: int) -> None:
    pass


def resize(fd: int, size: int) -> None:
    # os.ftruncate would write all the zeros.
    if size >= 2**63:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    call = libraries.function("SetFileInformationByHandle", BOOL, HANDLE, c_int, c_void_p, DWORD)
    if not call(msvcrt.get_osfhandle(fd), _END_OF_FILE_INFO, byref(ctypes.c_int64(size)), 8):
        raise libraries.last_error()


def wait_for_disk(fd: int) -> None:
    os.fsync(fd)


def spare_descriptors() -> int:
    return _MOST_DESCRIPTORS // 4


def open_unnamed(folder: str, mode: int) -> int | None:
    return None


def give_name(fd: int, path: str) -> None:
    raise AssertionError("every file has a name on Windows")


def inherit_permissions(fd: int, name: str, old: os.stat_result, old_name: str) -> None:
    types = BOOL, LPCWSTR, DWORD, c_void_p
    read = libraries.function("GetFileSecurityW", *types, DWORD, c_void_p, library="advapi32")
    write = libraries.function("SetFileSecurityW", *types, library="advapi32")
    security = ctypes.create_string_buffer(2**17)  # a list has at most 64 KiB
    if read(old_name, _ACCESS_LIST, security, len(security), byref(DWORD())):
        write(name, _ACCESS_LIST, security)


def check_name(path: str) -> None:
    name = os.path.basename(path)
    if _DEVICE.fullmatch(name):
        reason = f"Windows keeps the name {name.partition('.')[0]} for a device"
    elif found := _FORBIDDEN.search(name):  # after a colon, the data would go to a hidden stream
        reason = f"Windows allows no {found[0]!r} in a name"
    elif name.endswith((".", " ")) and name not in (os.curdir, os.pardir):
        reason = "Windows would drop the dot or the space at its end"
    else:
        return
    raise ValueError(f"cannot write {path}: {reason}; choose another name")


def check_replaceable(paths: Iterable[str]) -> None:
    for path in filter(os.path.lexists, paths):
        if os.lstat(path).st_file_attributes & stat.FILE_ATTRIBUTE_READONLY:
            reason = (
                "it is read-only, and Windows cannot replace such a file; "
                "clear that attribute, or write to another name"
            )
            raise PermissionError(errno.EACCES, reason, path)
        try:
            _patiently(_open_alone, path)
        except OSError as error:
            if error.winerror not in (_SHARING_VIOLATION, _MAPPED_FILE):
                continue  # the rename will say what is wrong
            reason = (
                "it is open or mapped, and Windows cannot replace such a file; write to another "
                "name, or close the programs that use it and delete the arrays loaded from it"
            )
            raise PermissionError(errno.EACCES, reason, path) from None


def _open_alone(path: str) -> None:
    types = HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE
    create = libraries.function("CreateFileW", *types)
    handle = create(path, _DELETE, 0, None, _OPEN_EXISTING, _LINK_ITSELF, None)
    if handle == HANDLE(-1).value:
        raise libraries.last_error()
    libraries.function("CloseHandle", BOOL, HANDLE)(handle)


def replace(old: str, new: str) -> None:
    _patiently(os.replace, old, new)


def take_free_name(old: str, new: str) -> None:
    _patiently(os.rename, old, new)


def _patiently(action: Callable[..., None], *paths: str) -> None:
    """Virus scanners and indexers hold each new file open for a moment."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return action(*paths)
        except OSError as error:
            is_held = error.winerror in (_ACCESS_DENIED, _SHARING_VIOLATION)
            if not is_held or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def narrow_path(path: str) -> bytes:
    # Such a library takes the system's code page, where Python would give it UTF-8.
    for spelling in (path,) if path.isascii() else (_short_path(path), path):
        with suppress(UnicodeEncodeError):
            return spelling.encode("mbcs")
    raise ValueError(
        f"the library for {path} cannot open a path with characters outside Windows' code page; "
        "copy the file to a path without them"
    )


def _short_path(path: str) -> str:
    """With the 8.3 names of its parts, on a drive that keeps them."""
    call = libraries.function("GetShortPathNameW", DWORD, LPCWSTR, c_void_p, DWORD)
    short = ctypes.create_unicode_buffer(2**15)  # no path is longer
    return short.value if call(path, short, len(short)) else path


def system_error(code: int) -> OSError:
    return ctypes.WinError(code)


def read_link(path: str) -> str:
    # `realpath` leaves these prefixes out, and the two are compared.
    return os.readlink(path).replace("\\\\?\\UNC\\", "\\\\", 1).removeprefix("\\\\?\\")


def map_private(fd: int, size: int) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(mmap.mmap(fd, size, access=mmap.ACCESS_COPY), np.uint8)
    except OSError as error:
        reason = (
            f"cannot map the file ({error.strerror}); Windows sets memory aside for all of it, so "
            "enlarge the paging file, or read parts of it with load_into"
        )
        raise OSError(error.errno, reason) from None
