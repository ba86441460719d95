"""CUDA for tests: the test driver, or with `--gpu` the real one."""

import importlib.util
import shutil
from pathlib import Path

import cuda_driver
import pytest
from cuda_driver import control

from restride._runtime.device import devices_of
from support.system import require_program, run_python

is_real = False

_TESTS = str(Path(__file__).parents[1])


def _has_bindings():
    return importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")


def cu():
    if not _has_bindings():
        pytest.importorskip("cuda.bindings")
    from cuda.bindings import driver

    return driver


def use_real_driver():
    global is_real
    is_real = True
    control._function = lambda name: pytest.skip("it steers or inspects the test driver")


def load_test_driver():
    if _has_bindings() and shutil.which("g++"):
        cuda_driver.load()
        from restride._backends.cuda import compiler

        # Not through XDG_CACHE_HOME, which would also move PoCL's cache.
        compiler._folder = lambda: cuda_driver.build() / "restride" / "cuda"


def cuda_devices():
    if not is_real:
        cu(), require_program("g++", "g++")
    found = devices_of("cuda")
    if isinstance(found, str):
        pytest.fail(found)
    return list(found)


def run_on_cuda(code, **environment):
    """Runs `code` in a new interpreter, on the driver that this one has."""
    if not is_real:
        return run_on_test_driver(code, **environment)
    return run_python(code, PYTHONPATH=_TESTS, **environment)


def run_on_test_driver(code, **environment):
    cu(), require_program("g++", "g++")
    defaults = {"PYTHONPATH": _TESTS, "XDG_CACHE_HOME": str(cuda_driver.build())}
    return run_python(code, **cuda_driver.environment() | defaults | environment)
