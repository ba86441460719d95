"""Calls into the system's libraries."""

import ctypes
import functools
import sys
from typing import Any

assert sys.platform == "win32"


@functools.cache
def function(name: str, result: Any, *arguments: Any, library: str = "kernel32") -> Any:
    """Its types are its own, so it disturbs no other user of ctypes."""
    prototype = ctypes.WINFUNCTYPE(result, *arguments, use_last_error=True)
    return prototype((name, ctypes.WinDLL(library)))


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())
