"""The engine with the cache lines and the pages of Apple's processors."""

import subprocess
from pathlib import Path

import pytest
from support.system import require_program, run_python

pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.unsanitized]

TESTS = Path(__file__).parents[1]


def test_the_engine_and_the_pool_pass_their_tests(tmp_path):
    library, source = tmp_path / "large_pages.so", Path(__file__).with_name("large_pages.cpp")
    options = "-O1", "-shared", "-fPIC", "-Wall", "-Werror"
    subprocess.run([require_program("g++", "g++"), *options, source, "-o", library], check=True)
    files = "engine", "runtime/test_host_pool.py", "replay/test_replay.py"
    arguments = [*(str(TESTS / name) for name in files), "-m", "not slow and not foreign"]
    code = f"""
        import mmap, sys, pytest
        from restride._core import _native

        sys.stdout = sys.stderr
        tuning = _native.tuning()
        assert (tuning["line"], tuning["page"], mmap.PAGESIZE) == (128, 16384, 16384), tuning
        sys.exit(pytest.main([*{arguments}, "--quiet", "--capture=sys", "-pno:cacheprovider"]))
        """
    run_python(code, LD_PRELOAD=str(library))
