"""Which file an array's memory shows, if it is a memory map or any view of one."""

import mmap
import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._core._native import TensorBase
from restride._files.file import FileMap

_MAPS = "/proc/self/maps"


class Place(NamedTuple):
    file: object  # equal for two maps of one file
    shift: int  # turns an address into an offset in the file
    is_shared: bool  # writes reach the file


def place_in_file(array: NDArray[Any], *owners: Any) -> Place | None:
    """Linux lists every map. Elsewhere, only the chain of bases from these objects tells."""
    roots = [_root(each) for each in (array, *owners)]
    if any(isinstance(root, np.ndarray) and root.flags.owndata for root in roots):
        return None
    with suppress(OSError), open(_MAPS, "rb") as maps:
        address = array.ctypes.data
        for line in maps:
            start, end = (int(edge, 16) for edge in line[: line.index(b" ")].split(b"-"))
            if start <= address < end:
                _, access, offset, device, inode = line.split()[:5]
                place = Place((device, inode), int(offset, 16) - start, access.endswith(b"s"))
                return place if int(inode) else None
    for root in roots:
        if isinstance(root, FileMap):
            return Place((root.status.st_dev, root.status.st_ino), -root.pages.ctypes.data, False)
        if path := getattr(root, "filename", None):
            # It may have been deleted. By name, Windows may give no identity for an open file.
            with suppress(OSError), open(path, "rb") as file:
                status = os.fstat(file.fileno())
                shift = root.offset - np.asarray(root).ctypes.data
                return Place((status.st_dev, status.st_ino), shift, root.mode != "c")
    return None


def _root(x: Any) -> Any:
    while True:
        if isinstance(x, TensorBase):
            x = x._storage.owner
        base = x.obj if isinstance(x, memoryview) else getattr(x, "base", None)
        if base is None or isinstance(base, mmap.mmap):
            return x
        x = base
