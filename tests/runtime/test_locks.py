"""The locks that Ctrl-C cannot leave locked."""

import re
from pathlib import Path

import pytest
from support.system import run_python

import restride as rs


@pytest.mark.posix
@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_real_signal_never_leaves_one_locked(kind):
    run_python(f"""
        import signal, restride._core.locks
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock = restride._core.locks.{kind}()
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                assert "unlocked" in repr(lock)
    """)


def test_the_package_has_no_other_lock_that_the_main_thread_takes():
    package = Path(rs.__file__).parent
    sources = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    plain = re.compile(rb"threading\.R?Lock\(")
    found = [name for name, path in sources.items() for _ in plain.findall(path.read_bytes())]
    assert found == ["_backends/cpu.py"]  # a task's, which only a stream's thread waits for
