"""Builds the driver, and puts it where cuda-bindings looks."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
_STAND_INS = ["libnvrtc.so.12", "libnvrtc.so.13"]
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-pipe"]


@functools.cache
def build():
    import fcntl

    """The folder of libcuda.so.1, which is built unless these sources have been already."""
    digest = hashlib.sha256()
    for path in sorted([*SOURCES.glob("*/*.cpp"), *SOURCES.glob("*/*.h"), SOURCES / "library.py"]):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("TEST_CUDA_CACHE") or SOURCES.parents[1] / "build" / "cuda_driver")
    folder = cache.resolve() / f"{platform.machine()}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                unfinished = cache / "unfinished"
                shutil.rmtree(unfinished, ignore_errors=True)
                compile_into(unfinished)
                unfinished.rename(folder)
    return folder


def compile_into(folder, compiler="g++"):
    if shutil.which(compiler) is None:
        raise RuntimeError(f"the CUDA test driver needs {compiler}: install Debian's {compiler}")
    (folder / "kernels").mkdir(parents=True)
    for header in ("prelude.h", "grid.h"):
        shutil.copy(SOURCES / "device" / header, folder)

    def run(*arguments, sources=()):
        # As one translation unit, which reads the standard headers once.
        paths = [path for pattern in sources for path in sorted(SOURCES.glob(pattern))]
        result = subprocess.run(
            [compiler, *_FLAGS, *(["-x", "c++", "-", "-x", "none"] if paths else []), *arguments],
            input="".join(f'#include "{path}"\n' for path in paths),
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise RuntimeError(f"the CUDA test driver does not build:\n{result.stderr}")

    def link(name, *arguments):
        run("-shared", f"-Wl,-soname,{name},-Bsymbolic", "-o", name, *arguments)

    with ThreadPoolExecutor(1) as pool:
        driver = pool.submit(run, "-c", "-o", "driver.o", sources=["driver/*.cpp"])
        run("-O2", "-fno-exceptions", "-c", "-o", "device.o", sources=["device/*.cpp"])
        for name in ("host_build", "nvrtc"):
            run(
                f'-DCOMPILER="{compiler}"',
                "-c",
                "-o",
                f"{name}.o",
                sources=[f"compiler/{name}.cpp"],
            )
        for name in _STAND_INS:
            link(name, "nvrtc.o", "host_build.o")
        driver.result()
    # The driver brings the stand-ins along, and cuda-bindings prefers an NVRTC that is loaded.
    needed = ["-Wl,--no-as-needed,-rpath,$ORIGIN", *_STAND_INS]
    link("libcuda.so.1", "driver.o", "host_build.o", *needed, "-pthread", "-ldl")


def environment(**settings):
    """The variables to add for a new process on the driver, such as `environment(devices=1)`."""
    rest = environment_without_driver()
    return {
        "LD_LIBRARY_PATH": _join(str(build()), rest["LD_LIBRARY_PATH"]),
        # For programs that compile before they load the driver.
        "LD_PRELOAD": _join(*_STAND_INS, rest["LD_PRELOAD"]),
        **{f"TEST_CUDA_{name.upper()}": str(int(value)) for name, value in settings.items()},
    }


def environment_without_driver():
    """The variables that give a new process the machine's own driver and the real NVRTC."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    preloaded = os.environ.get("LD_PRELOAD", "").split(":")
    return {
        "LD_LIBRARY_PATH": _join(*(f for f in folders if not Path(f, "host_build.o").exists())),
        "LD_PRELOAD": _join(*(name for name in preloaded if name not in _STAND_INS)),
    }


def load():
    """Makes this process use the driver. Call it before anything uses CUDA or NVRTC."""
    ctypes.CDLL(str(build() / "libcuda.so.1"))
    if not hasattr(ctypes.CDLL("libcuda.so.1"), "test_cuda_set"):
        raise RuntimeError("a real CUDA driver is loaded already; use tests/cuda_driver/run")


def _join(*entries):
    return ":".join(filter(None, entries))
