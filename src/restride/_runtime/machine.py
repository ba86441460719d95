"""The facts about this machine that decide how fast a copy is."""

import platform
from dataclasses import dataclass

from restride import _platform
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
    return Machine(
        processor=_platform.processor_name() or platform.processor() or platform.machine(),
        architecture=platform.machine(),
        cpus=_platform.available_cpus(),
        system=_platform.system_name(),
        python=platform.python_version(),
        isa=_native.isa(),
        supported_isas=list(_native.supported_isas()),
    )
