"""The facts about this machine that decide how fast a copy is."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from restride._core import _native


@dataclass(frozen=True)
class Machine:
    processor: str
    architecture: str
    cpus: int  # those that this process may run on
    system: str
    python: str
    isa: str
    supported_isas: list[str]


def describe_machine() -> Machine:
    has_affinity = hasattr(os, "sched_getaffinity")
    return Machine(
        processor=_processor(),
        architecture=platform.machine(),
        cpus=len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1,
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        isa=_native.isa(),
        supported_isas=list(_native.supported_isas()),
    )


def _processor() -> str:
    with suppress(OSError):
        cpuinfo = Path("/proc/cpuinfo").read_text(errors="replace")
        if model := re.search(r"^model name\s*:\s*(.+)", cpuinfo, re.MULTILINE):
            return model[1].strip()
    return platform.processor() or platform.machine()
