"""The engine on one instruction set: in this process, or emulated for the other architecture."""

import contextlib
import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np

import restride as rs
from restride._core import _native
from restride._core.dtypes import ENGINE_DTYPES, SCALAR_OF_TYPE_NUMBER
from restride._core.factors import NEUTRAL, working_dtype
from support.system import require_program

ROOT = Path(__file__).parents[2]
# qemu has no AVX-512.
_IS_X86 = platform.machine() in ("x86_64", "AMD64")
FOREIGN, FOREIGN_ISAS = ("aarch64", ["neon"]) if _IS_X86 else ("x86_64", ["baseline", "avx2"])


@contextlib.contextmanager
def tuned(threads=1, **changes):
    """Other sizes for the planner, so that small arrays take the paths of large ones."""
    tuning, previous_threads = _native.tuning(), rs.get_num_threads()
    _native.set_tuning(tuning | changes)
    rs.set_num_threads(threads)
    try:
        yield
    finally:
        _native.set_tuning(tuning)
        _native.set_threads(previous_threads, True)


@contextlib.contextmanager
def using_isa(isa):
    previous = _native.isa()
    _native.set_isa(isa)
    try:
        yield
    finally:
        _native.set_isa(previous)


class NativeEngine:
    def __init__(self, isa):
        self.isa = isa

    def copyto(self, dst, src, **options):
        with using_isa(self.isa):
            rs.copyto(dst, src, casting="unsafe", **options)


class EmulatedEngine:
    """Talks to tests/native/engine_server.cpp."""

    def __init__(self, isa):
        self.isa = isa
        self.server = start_emulated("engine_server", isa)

    def copyto(self, dst, src, saturate=False, rounding="trunc", scale=None, shift=None):
        if dst.size == 0:
            return
        src = np.broadcast_to(src, dst.shape)
        src_low, src_high = np.lib.array_utils.byte_bounds(src)
        dst_low, dst_high = np.lib.array_utils.byte_bounds(dst if dst.base is None else dst.base)
        numbers = [rs.get_num_threads(), *_native.tuning().values()]
        for dtype in (src.dtype, dst.dtype):
            scalar = SCALAR_OF_TYPE_NUMBER.get(dtype.num, len(ENGINE_DTYPES))
            numbers += [scalar, dtype.itemsize, not dtype.isnative]
        tables = [np.empty((), "V0")] * 2
        if scale is not None or shift is not None:
            work, given = working_dtype(src.dtype, dst.dtype, ""), {"scale": scale, "shift": shift}
            tables = [rs.convert(NEUTRAL[k] if v is None else v, work) for k, v in given.items()]
        numbers += [saturate, rounding == "nearest", tables[0].itemsize, dst.ndim]
        steps = [np.broadcast_to(table, dst.shape).strides for table in tables]
        for axis in zip(dst.shape, src.strides, dst.strides, *steps, strict=True):
            numbers += axis
        numbers += [src.ctypes.data - src_low, dst.ctypes.data - dst_low]
        request = np.array(numbers, "int64").tobytes()
        for low, high in ((src_low, src_high), (dst_low, dst_high)):
            request += np.int64(high - low).tobytes() + ctypes.string_at(low, high - low)
        for table in tables:
            request += np.int64(table.nbytes).tobytes() + table.tobytes()
        self.server.stdin.write(request)
        self.server.stdin.flush()
        reply = self.server.stdout.read(dst_high - dst_low)
        assert len(reply) == dst_high - dst_low, f"the engine died with {self.server.wait()}"
        ctypes.memmove(dst_low, reply, len(reply))

    def close(self):
        self.server.communicate()


def start_emulated(program, isa):
    """A program of tests/native, built for the other architecture."""
    qemu = require_program(f"qemu-{FOREIGN}", "qemu-user")
    command = [qemu, "-cpu", "max", _build(program), isa]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _build(program):
    import fcntl

    package = f"g++-{FOREIGN.replace('_', '-')}-linux-gnu"
    compiler = require_program(f"{FOREIGN}-linux-gnu-g++", package)
    cmake = require_program("cmake", "cmake")
    build = ROOT / "build" / FOREIGN
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": FOREIGN,
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXE_LINKER_FLAGS": "-static",
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    build.mkdir(parents=True, exist_ok=True)
    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against pytest's other workers
        subprocess.run([cmake, "-S", ROOT / "tests/native", "-B", build, *defines], check=True)
        subprocess.run([cmake, "--build", build, "-j2", "--target", program], check=True)
    return build / program
