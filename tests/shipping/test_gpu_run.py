"""The parts of `make test-gpu` that need no build."""

import sys
import zipfile

import pytest
from gpu_run import kit, steps

TESTS = """
import pytest, time
def test_good(): pass
def test_bad(): assert 1 == 2
@pytest.mark.parametrize("n", [1, 2])
def test_absent(n): pytest.skip("two GPUs are needed")
def test_endless(): open(__file__ + ".begun", "w"), time.sleep(600)
"""


def write_wheel(folder, name):
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        info = f"{name}-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")


def test_every_file_with_cuda_tests_is_found_once():
    found = steps.files_with_cuda_tests()
    assert {"tests/copy", "tests/quantize/test_device.py", "tests/runtime/test_cuda.py"} < {*found}
    assert not [path for path in found if path.startswith("tests/copy/")]


def test_a_build_in_the_kit_serves_only_its_own_sources_and_python(tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "ROOT", tmp_path)
    (tmp_path / "csrc").mkdir()
    for name in ("pyproject.toml", "CMakeLists.txt", "csrc/a.h"):
        (tmp_path / name).write_text("1")
    (folder := tmp_path / kit.sources_digest()).mkdir()
    (folder / "restride-1-cp30-cp30-linux.whl").touch()
    assert kit.built_wheel(tmp_path) is None
    (wheel := folder / "restride-1-cp{}{}-none-linux.whl".format(*sys.version_info)).touch()
    assert kit.built_wheel(tmp_path) == wheel
    (tmp_path / "csrc/a.h").write_text("2")
    assert kit.built_wheel(tmp_path) is None


@pytest.mark.slow
def test_only_what_is_missing_comes_from_the_kit(tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "requirements", lambda cuda, builds: ["iniconfig", "lacking"])
    write_wheel(tmp_path, "iniconfig")
    with pytest.raises(kit.KitError, match=r"has lacking; .* prepare --python 3\."):
        kit.missing_wheels(tmp_path, builds=False)
    write_wheel(tmp_path, "lacking")
    (found,) = kit.missing_wheels(tmp_path, builds=False)
    assert found.endswith("lacking-1.0-py3-none-any.whl")


@pytest.mark.slow
def test_a_step_that_runs_out_of_time_says_how_far_it_got(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "SITE", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # The clock stands for one that runs out once the last test has begun.
    begun, wait = tmp_path / "test_x.py.begun", steps.subprocess.Popen.wait
    (tmp_path / "test_x.py").write_text(TESTS)
    (tmp_path / "pytest.ini").touch()

    def wait_until_begun(process, timeout=None):
        if timeout is None or timeout == steps._GRACE:
            return wait(process)
        while not begun.exists() and process.poll() is None:
            steps.time.sleep(0.05)
        return wait(process, 0)

    monkeypatch.setattr(steps.subprocess.Popen, "wait", wait_until_begun)
    outcome = steps.Run(tmp_path, tmp_path, 470, 0, [])._pytest("x", [str(tmp_path)], 1)
    assert outcome[:2] == (False, "OUT OF TIME after 1 passed, 1 failed, 2 skipped")
    assert outcome.details.splitlines() == [
        "FAILED test_x::test_bad: assert 1 == 2",
        "Skipped 2: two GPUs are needed",
    ]
