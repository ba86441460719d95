"""Starts processes on the test driver. The one that runs these tests never loads it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.engines import FOREIGN
from support.system import require_program, run_python

import cuda_driver
from cuda_driver.library import SOURCES, compile_into

pytestmark = pytest.mark.linux

RUN = str(SOURCES / "run")
START = "from cuda.bindings import driver as cu; from cuda_driver import control\n"


@pytest.fixture(autouse=True)
def _requirements():
    require_program("g++", "g++")
    pytest.importorskip("cuda.bindings", reason="pip install cuda-bindings")


def run(*command, **environment):
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )


def words_printed(code, environment):
    return run_python(code, PYTHONPATH=str(SOURCES.parent), **environment).stdout.split()


def test_the_rules_hold():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", SOURCES / "rules"]
    result = run(RUN, *command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", CI="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "deselected" not in result.stdout


def test_a_fresh_process_reports_the_contexts_that_it_ever_had():
    code = """
print(cu.cuDeviceGetCount()[0].name)
cu.cuInit(0)
print(cu.cuDeviceGetCount()[1], control.devices_with_context())
cu.cuDevicePrimaryCtxRetain(2), cu.cuDevicePrimaryCtxRelease(2)
print(control.devices_with_context())
"""
    found = words_printed(START + code, cuda_driver.environment(devices=3))
    assert found == ["CUDA_ERROR_NOT_INITIALIZED", "3", "[]", "[2]"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"devices": 0}, "100 13050"), ({"init_error": 803, "driver_version": 11080}, "803 11080")],
)
def test_the_environment_spoils_the_driver(settings, expected):
    code = START + "print(int(cu.cuInit(0)[0]), cu.cuDriverGetVersion()[1])"
    assert words_printed(code, cuda_driver.environment(**settings)) == expected.split()


def test_a_process_can_load_the_driver_itself():
    code = """
        import cuda_driver
        from cuda.bindings import driver, nvrtc

        cuda_driver.load()
        print(int(driver.cuInit(0)[0]), cuda_driver.control.is_active(), nvrtc.nvrtcVersion()[2])
    """
    assert words_printed(code, cuda_driver.environment_without_driver()) == ["0", "True", "999"]


def test_a_child_can_leave_the_driver(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own/libraries")
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    for _ in range(2):
        for name, value in cuda_driver.environment().items():
            monkeypatch.setenv(name, value)
    assert os.environ["LD_LIBRARY_PATH"] == f"{cuda_driver.build()}:/own/libraries"
    expected = {"LD_LIBRARY_PATH": "/own/libraries", "LD_PRELOAD": "libm.so.6"}
    assert cuda_driver.environment_without_driver() == expected


def test_run_passes_on_arguments_and_status():
    result = run(RUN, "sh", "-c", 'echo "$0"; exit 3', "a  $b")
    assert (result.stdout, result.stderr, result.returncode) == ("a  $b\n", "", 3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([], "Usage:"),
        (["no-such-program"], "cannot run no-such-program"),
        ([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], "a whole number"),
    ],
)
def test_run_explains_bad_input(command, message):
    result = run(RUN, *command, TEST_CUDA_DEVICES="two")
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.slow
def test_the_real_nvrtc_compiles_the_rules_kernels_beside_the_driver():
    probe = "from cuda.bindings import nvrtc; nvrtc.nvrtcVersion()"
    if run(sys.executable, "-c", probe, **cuda_driver.environment_without_driver()).returncode:
        pytest.skip("NVRTC is missing: pip install nvidia-cuda-nvrtc")
    code = """
        from cuda.bindings import nvrtc

        print(nvrtc.nvrtcVersion()[2] == 999)
        from cuda_driver.calls import Gpu, compile_cubin, cu
        from cuda_driver.rules.test_launches import SOURCE

        cubin, gpu = compile_cubin(SOURCE, 80), Gpu(0)
        with gpu.current():
            print(b"peek_shared" in cubin, cu.cuModuleLoadData(cubin)[0].name)
    """
    found = words_printed(code, cuda_driver.environment() | {"LD_PRELOAD": ""})
    assert found == ["False", "True", "CUDA_ERROR_INVALID_IMAGE"]


@pytest.mark.slow
def test_processes_share_a_cold_cache(tmp_path):
    cache = tmp_path / "it's a cache"
    rule = f"{SOURCES}/rules/test_launches.py::test_barriers_order_shared_memory"
    command = [RUN, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", rule]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run(*command, TEST_CUDA_CACHE=str(cache)), range(3)))
    assert [result.returncode for result in results] == [0] * 3, results
    assert [path.suffix for path in cache.glob("*/kernels/*")] == [".so"]


@pytest.mark.foreign
def test_kernels_run_on_the_other_architecture(tmp_path):
    qemu = require_program(f"qemu-{FOREIGN}", "qemu-user")
    compiler = f"{FOREIGN}-linux-gnu-g++"
    require_program(compiler, f"g++-{FOREIGN.replace('_', '-')}-linux-gnu")
    compile_into(tmp_path, compiler)
    program = tmp_path / "program"
    libraries = [tmp_path / "libcuda.so.1", tmp_path / "libnvrtc.so.13", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([compiler, SOURCES / "foreign.cpp", *libraries, "-o", program], check=True)
    result = run(qemu, "-L", f"/usr/{FOREIGN}-linux-gnu", program)
    assert result.stdout.split() == ["0", "255", "0", "700"], result.stderr
