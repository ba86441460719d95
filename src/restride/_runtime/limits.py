"""The CPUs and memory that this process may use, inside a container too."""

import math
import os
from collections.abc import Iterator

from restride import _platform


def cpu_limit(root: str = "/") -> int:
    """The machine's CPUs, or the container's quota rounded up. Affinity is checked per call."""
    limit = os.cpu_count() or 1
    for group in _control_groups("cpu", root):
        quota_and_period = _numbers(group, "cpu.max") or (
            _numbers(group, "cpu.cfs_quota_us") + _numbers(group, "cpu.cfs_period_us")
        )
        if len(quota_and_period) == 2:
            limit = min(limit, math.ceil(quota_and_period[0] / quota_and_period[1]))
    return limit


def memory_limit(root: str = "/") -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    limits = [_platform.physical_memory()]
    for group in _control_groups("memory", root):
        limits += _numbers(group, "memory.max") + _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def _control_groups(controller: str, root: str) -> Iterator[str]:
    """The folders of this process's groups and of their parents, whose limits also hold."""
    for line in _read(os.path.join(root, "proc/self/cgroup")).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        # Version 2 has one hierarchy, with no controllers named.
        if controllers and controller not in controllers.split(","):
            continue
        mount = os.path.join(root, "sys/fs/cgroup", controller if controllers else "")
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            yield os.path.join(mount, *parts[:depth])


def _numbers(folder: str, name: str) -> list[int]:
    """The positive numbers in a file. "max" and -1 stand for no limit."""
    words = _read(os.path.join(folder, name)).split()
    return [int(word) for word in words if word.isdecimal() and int(word) > 0]


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
