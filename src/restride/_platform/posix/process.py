"""Forks, signals, loaded libraries and the user's folders."""

import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable

assert sys.platform != "win32"

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CUDA_DRIVER = "libcuda.so.1"
CAN_COMPILE_EXTENSIONS = True  # at run time, against another extension's C++ symbols

_MADV_POPULATE_WRITE = 23


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`."""
    os.register_at_fork(**hooks)


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write to standard output failed because its reader has gone."""
    return isinstance(error, BrokenPipeError)


def loaded_library(name: str) -> ctypes.CDLL:
    """Raises OSError unless this process has it already."""
    return ctypes.CDLL(name, os.RTLD_NOLOAD)


def flush_c_streams() -> None:
    _libc().fflush(None)


def populate_pages(address: int, nbytes: int) -> None:
    """Takes the faults of a first write all at once, where the system can."""
    if sys.platform == "linux":
        _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _MADV_POPULATE_WRITE)


def user_caches() -> str:
    """The folder for them. It is not absolute if the user has no home."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    return base if os.path.isabs(base) else os.path.expanduser("~/.cache")


def is_private(folder: os.stat_result) -> bool:
    """Whether it is sure that strangers cannot write there."""
    return folder.st_uid in (os.geteuid(), 0) and not folder.st_mode & 0o002


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
