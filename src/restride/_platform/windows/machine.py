"""See posix/machine.py."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE

assert sys.platform == "win32"

import winreg  # noqa: E402

from restride._platform.windows import libraries  # noqa: E402

_THIS_PROCESS = -1
_PART = struct.Struct("<8xI8xI8x")  # the relation and a cache's size, in a part of the processor
_RELATION_CACHE = 2


def physical_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
    if not libraries.function("GlobalMemoryStatusEx", BOOL, c_void_p)(status):
        raise libraries.last_error()
    return int(status[1])


def available_cpus() -> int:
    # A mask covers one group of 64, so it counts only if it takes some CPUs away.
    allowed, everything = _affinity()
    return allowed.bit_count() if 0 != allowed != everything else os.cpu_count() or 1


@contextmanager
def confined_to_cpus(count: int) -> Iterator[None]:
    allowed, _ = _affinity()
    cpus = [1 << cpu for cpu in range(allowed.bit_length()) if allowed >> cpu & 1]
    allow = libraries.function("SetProcessAffinityMask", BOOL, HANDLE, c_size_t)
    is_confined = count < len(cpus) and allow(_THIS_PROCESS, sum(cpus[-count:]))
    try:
        yield
    finally:
        if is_confined:
            allow(_THIS_PROCESS, allowed)


def largest_cache() -> int:
    describe = libraries.function("GetLogicalProcessorInformation", BOOL, c_void_p, c_void_p)
    size = DWORD()
    describe(None, ctypes.byref(size))
    parts = ctypes.create_string_buffer(size.value)
    if not describe(parts, ctypes.byref(size)):
        return 0
    found = _PART.iter_unpack(parts.raw[: size.value])
    return max((size for relation, size in found if relation == _RELATION_CACHE), default=0)


def processor_name() -> str:
    name = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    return ""


def system_name() -> str:
    version = sys.getwindowsversion()
    return f"Windows {version.major}.{version.minor}.{version.build}"


def _affinity() -> tuple[int, int]:
    allowed, everything = c_size_t(), c_size_t()
    read = libraries.function("GetProcessAffinityMask", BOOL, HANDLE, c_void_p, c_void_p)
    read(_THIS_PROCESS, ctypes.byref(allowed), ctypes.byref(everything))
    return allowed.value, everything.value
