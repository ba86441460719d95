"""`restride info`."""

import argparse

import ml_dtypes
import numpy as np

import restride
from restride._backends.registry import BACKENDS
from restride._runtime.device import devices_of
from restride._runtime.machine import describe_machine

SUMMARY = "show the version, instruction set, threads and devices"


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show what Restride runs with on this machine."
    parser.epilog = (
        "RESTRIDE_ISA chooses the instruction set, and RESTRIDE_NUM_THREADS the threads."
    )


def run(args: argparse.Namespace) -> None:
    machine = describe_machine()
    facts = {
        "restride": restride.__version__,
        "instruction set": f"{machine.isa} (available: {', '.join(machine.supported_isas)})",
        "threads": f"{restride.get_num_threads()} (CPUs available: {machine.cpus})",
        "processor": f"{machine.processor} ({machine.architecture})",
        "system": machine.system,
        "python": machine.python,
        "numpy": np.__version__,
        "ml_dtypes": ml_dtypes.__version__ + _slow_import(ml_dtypes.__version__, np.__version__),
    }
    for backend_name in BACKENDS:
        found = devices_of(backend_name)
        if isinstance(found, str):
            facts[backend_name] = f"missing: {found}"
        else:
            facts |= {str(d): d._listing.description for d in found if d._listing}
    for name, value in facts.items():
        print(f"{name:17}{value}")


def _slow_import(version: str, numpy: str) -> str:
    """ml_dtypes 0.7.0 registers thousands of loops, which older NumPys add in quadratic time."""
    if version == "0.7.0" and np.lib.NumpyVersion(numpy) < "2.5.0":
        return " (slow to import with this NumPy; use NumPy 2.5 or ml_dtypes 0.6 to start sooner)"
    return ""
