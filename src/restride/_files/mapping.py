"""A private, writable map of a file.

Python's `mmap` would hold a descriptor for each map, and reserve memory for every page that could
be written, which Linux refuses for a file that is larger than memory.
"""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._files.file import InputFile

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_FAILED = ctypes.c_void_p(-1).value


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


def map_file(file: InputFile) -> NDArray[np.uint8]:
    """All its bytes. A page that is written becomes a copy, so the file never changes."""
    size = file.size
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NO_RESERVE
    with file.opened() as fd:
        address = _libc().mmap(None, size, access, flags, fd, 0)
    if address == _FAILED:
        number = ctypes.get_errno()
        cure = "raise `ulimit -v`, or copy it to a local disk"
        raise OSError(number, f"cannot map the file ({os.strerror(number)}); {cure}", file.name)
    return np.asarray(_Pages(address, size))


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    span = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = *span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = *span, ctypes.py_object  # the weak reference, which it ignores
    return libc
