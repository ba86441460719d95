import mmap
import os

import pytest

from restride import _platform
from restride._core import _native


def test_the_machine_is_described():
    assert 2**28 < _platform.physical_memory() < 2**50
    assert 1 <= _platform.available_cpus() <= os.cpu_count()
    assert _platform.largest_cache() == 0 or 2**14 <= _platform.largest_cache() < 2**32
    assert _platform.system_name().startswith(("Linux ", "Darwin ", "Windows "))


def test_the_engine_has_the_systems_page():
    assert _native.tuning()["page"] == mmap.PAGESIZE
    assert _native.tuning()["line"] in (64, 128)


@pytest.mark.linux
def test_the_largest_cache_is_found(monkeypatch, tmp_path):
    for index, size in enumerate(["48K\n", "2048K\n"]):
        (tmp_path / f"index{index}").mkdir()
        (tmp_path / f"index{index}/size").write_text(size)
    monkeypatch.setattr("restride._platform.posix.machine._CACHES", str(tmp_path))
    assert _platform.largest_cache() == 2 * 2**20


@pytest.mark.parametrize(
    "system",
    [pytest.param(0, marks=pytest.mark.linux), pytest.param(1, marks=pytest.mark.windows)],
    ids=["linux", "windows"],
)
def test_both_layers_see_the_cpus_taken_away(system):
    before = _platform.available_cpus(), _native.threads()
    with _platform.confined_to_cpus(1):
        assert (_platform.available_cpus(), _native.threads()) == (1, 1)
    assert (_platform.available_cpus(), _native.threads()) == before
