"""The engine with the cache lines and the pages of Apple's processors."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.system import require_program

pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.unsanitized]

TESTS = Path(__file__).parents[1]


def test_the_engine_and_the_pool_pass_their_tests(tmp_path):
    library, source = tmp_path / "large_pages.so", Path(__file__).with_name("large_pages.cpp")
    options = "-O1", "-shared", "-fPIC", "-Wall", "-Werror"
    subprocess.run([require_program("g++", "g++"), *options, source, "-o", library], check=True)
    files = "engine", "runtime/test_host_pool.py"
    arguments = [*(str(TESTS / name) for name in files), "-m", "not slow and not foreign"]
    code = f"""
        import mmap, sys, pytest
        from restride._core import _native

        tuning = _native.tuning()
        assert (tuning["line"], tuning["page"], mmap.PAGESIZE) == (128, 16384, 16384), tuning
        sys.exit(pytest.main([*{arguments}, "--quiet", "--capture=sys", "-pno:cacheprovider"]))
        """
    # NumPy's own advice takes pages to have 4 KiB.
    settings = {"NUMPY_MADVISE_HUGEPAGE": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment = os.environ | settings | {"LD_PRELOAD": str(library)}
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], env=environment, check=True)
