"""System packages and fresh interpreters."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest


def require_program(name, package):
    """The program's path. Without it the test skips, which conftest.py forbids in CI."""
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is missing: install Debian's {package}")
    return path


def run_python(code, **environment):
    """Runs `code` in a new interpreter, which must exit cleanly."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("RESTRIDE_")}
    if "PYTHONPATH" in environment and "PYTHONPATH" in inherited:  # Restride itself may be there
        environment["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result
