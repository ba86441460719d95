"""Compiles, caches and installs the allocator that shows PyTorch's CPU tensors to replay."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from restride import _platform
from restride._core import _native
from restride._core.errors import warn_caller

_SOURCE = Path(__file__).with_suffix(".cpp")
_COMPILE_SECONDS = 300

_has_tried = False


class _UnavailableError(Exception):
    """Why there is no hook, and the way out."""


def hook_torch() -> None:
    """Installs the hook if PyTorch has been imported. If that fails, it warns once."""
    global _has_tried
    torch = sys.modules.get("torch")
    if _has_tried or torch is None or not hasattr(torch, "compiled_with_cxx11_abi"):
        return
    # No lock, which a fork could leave held: two threads at worst compile it twice.
    try:
        _install(torch)
    except (_UnavailableError, OSError) as error:
        _has_tried = True
        message = f"restride.memory: PyTorch's allocations run unplanned, because {error}"
        warn_caller(message, RuntimeWarning)
    _has_tried = True


def _install(torch: ModuleType) -> None:
    if not _platform.CAN_COMPILE_EXTENSIONS:
        raise _UnavailableError("their hook cannot be compiled on this system; NumPy's are planned")
    root = Path(str(torch.__file__)).parent
    options = [
        *("-std=c++2a", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"),
    ]
    identity = torch.__version__, torch.version.git_version, platform.machine(), options
    digest = hashlib.sha256(repr(identity).encode() + _SOURCE.read_bytes()).hexdigest()
    name = f"torch-hook-{torch.__version__}-{digest[:16]}.so"

    library = None
    # The cache may be unwritable or forbid execution, or hold a file that no longer loads.
    with contextlib.suppress(OSError):
        cached = _cache_folder() / name
        try:
            library = _load(cached)
        except OSError:
            _compile(options, cached)
            library = _load(cached)
    if library is None:
        with tempfile.TemporaryDirectory(prefix="restride-") as folder:
            _compile(options, Path(folder, name))
            library = _load(Path(folder, name))

    library.restride_install.restype = ctypes.c_char_p
    if refusal := library.restride_install(ctypes.c_void_p(_native.core_for_torch())):
        raise _UnavailableError(f"{refusal.decode()}; leave PyTorch's default one in place")


def _cache_folder() -> Path:
    folder = Path(_platform.user_caches(), "restride")
    if not folder.is_absolute():
        raise FileNotFoundError("there is no home folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _platform.is_private(folder.stat()):
        raise PermissionError(f"other users could put code into {folder}")
    return folder


def _load(path: Path) -> ctypes.PyDLL:
    """The file ends with its own checksum, since loading a damaged library can crash."""
    content = path.read_bytes()
    if hashlib.sha256(content[:-32]).digest() != content[-32:]:
        raise OSError(f"{path} is damaged")
    return ctypes.PyDLL(str(path))  # no thread can fork during its calls


def _compile(options: list[str], target: Path) -> None:
    compiler = _compiler()
    with tempfile.TemporaryDirectory(prefix=".build-", dir=target.parent) as folder:
        built = Path(folder, target.name)
        try:
            result = subprocess.run(
                [*compiler, str(_SOURCE), *options, "-o", str(built)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_COMPILE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise _UnavailableError(
                f"{compiler[0]} did not finish in {_COMPILE_SECONDS} s; name another in CXX"
            ) from None
        if result.returncode or not built.exists():
            lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise _UnavailableError(
                f"{compiler[0]} could not compile their hook ({cause}); it needs PyTorch's "
                "headers and a C++20 compiler, which CXX can name"
            )
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.replace(target)


def _compiler() -> list[str]:
    if named := os.environ.get("CXX", "").strip():
        with contextlib.suppress(ValueError):
            command = [named] if shutil.which(named) else shlex.split(named)
            if shutil.which(command[0]):
                return command
        raise _UnavailableError(
            f"their hook needs a C++ compiler, and CXX={named!r} was not found; correct or unset it"
        )
    if found := next(filter(shutil.which, ("c++", "g++", "clang++")), None):
        return [found]
    raise _UnavailableError(
        "their hook needs a C++ compiler, and none was found; install g++ or clang++, "
        "or name one in CXX"
    )
