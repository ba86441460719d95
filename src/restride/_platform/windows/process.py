"""See posix/process.py."""

import ctypes
import errno
import os
import signal
import sys
from collections.abc import Callable
from ctypes import wintypes

assert sys.platform == "win32"

from restride._platform.windows import libraries  # noqa: E402

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
CUDA_DRIVER = "nvcuda.dll"
CAN_COMPILE_EXTENSIONS = False


def at_fork(**hooks: Callable[[], object]) -> None:
    pass


def is_closed_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL)


def loaded_library(name: str) -> ctypes.CDLL:
    if not libraries.function("GetModuleHandleW", wintypes.HMODULE, wintypes.LPCWSTR)(name):
        raise libraries.last_error()
    return ctypes.CDLL(name)


def flush_c_streams() -> None:
    ctypes.CDLL("ucrtbase").fflush(None)


def populate_pages(address: int, nbytes: int) -> None:
    pass


def user_caches() -> str:
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        if os.path.isabs(base := os.environ.get(variable, "")):
            return base
    return os.path.expanduser(r"~\AppData\Local")


def is_private(folder: os.stat_result) -> bool:
    return False  # its status does not say
