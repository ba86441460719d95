"""The processor, its caches and the memory."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

assert sys.platform != "win32"

_CACHES = "/sys/devices/system/cpu/cpu0/cache"


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_cpus() -> int:
    """Those that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def confined_to_cpus(count: int) -> Iterator[None]:
    """Takes the other CPUs away meanwhile, where the system allows it."""
    with ExitStack() as restore:
        if sys.platform == "linux":
            allowed = sorted(os.sched_getaffinity(0))
            with suppress(OSError):  # some sandboxes forbid it
                os.sched_setaffinity(0, allowed[-count:])  # CPU 0 serves the most interrupts
                restore.callback(os.sched_setaffinity, 0, allowed)
        yield


def largest_cache() -> int:
    """In bytes, or 0 if the system does not say."""
    if sys.platform == "darwin":
        names = "hw.l3cachesize", "hw.l2cachesize", "hw.perflevel0.l2cachesize"
        return max(int.from_bytes(_sysctl(name), sys.byteorder) for name in names)
    with suppress(OSError, ValueError):
        levels = (name for name in os.listdir(_CACHES) if name.startswith("index"))
        sizes = (_text_of(os.path.join(_CACHES, name, "size")).strip() for name in levels)
        return max(int(size.removesuffix("K")) for size in sizes if size) * 1024
    return 0


def processor_name() -> str:
    """Empty if the system does not say."""
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    model = re.search(r"^model name\s*:\s*(.+)", _text_of("/proc/cpuinfo"), re.MULTILINE)
    return model[1].strip() if model else ""


def system_name() -> str:
    """With its release, for reports."""
    name = os.uname()
    return f"{name.sysname} {name.release}"


def _text_of(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    arguments = name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    return b"" if ctypes.CDLL(None).sysctlbyname(*arguments) else value.raw[: size.value]
