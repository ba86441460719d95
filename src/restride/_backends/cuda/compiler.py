"""Compiles kernels with NVRTC, and keeps them on disk: each takes some tenths of a second."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from restride import _platform
from restride._backends.contract import DriverError
from restride._backends.cuda.driver import INSTALL, cu, nvrtc

# A file is this line, the SHA-256 of the image, and the image.
_HEADER = b"restride kernel 1\n"


def build(source: str, architecture: int) -> bytes:
    """An image for `cuModuleLoadData`. `architecture` is 90 for compute capability 9.0."""
    version, options = options_for(architecture)
    key = hashlib.sha256(repr((_HEADER, version, options, source)).encode()).hexdigest()
    image = _read(key)
    if image is None:
        image = compile_image(source, options)
        _write(key, image)
    return image


def options_for(architecture: int) -> tuple[tuple[int, ...], list[str]]:
    """NVRTC's version, and its options."""
    try:
        version = tuple(nvrtc.nvrtcVersion()[1:])
        supported = _check(nvrtc.nvrtcGetSupportedArchs())
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0].partition(": ")[0]
        raise DriverError(
            f"NVRTC did not load ({reason}): {INSTALL[cu.CUDA_VERSION < 13000]}"
        ) from None
    older = [known for known in supported if known <= architecture]
    if not older:
        raise DriverError(
            f"NVRTC {version[0]}.{version[1]} no longer compiles for sm_{architecture}: "
            + INSTALL[1]
        )
    # A cubin loads even if NVRTC is newer than the driver. A GPU that is newer than NVRTC gets PTX.
    target = f"sm_{architecture}" if architecture in older else f"compute_{max(older)}"
    # A fused multiply-add would round differently from the host.
    options = [f"--gpu-architecture={target}", "--std=c++17", "--fmad=false"]
    if version >= (12, 9):
        options.append("--no-cache")  # or NVRTC calls into the driver itself
    return version, options


def compile_image(source: str, options: list[str]) -> bytes:
    program = _check(nvrtc.nvrtcCreateProgram(source.encode(), b"restride.cu", 0, [], []))
    try:
        encoded = [option.encode() for option in options]
        if status := nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)[0]:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace").strip()
            raise DriverError(f"a kernel did not build: {status.name}: {text}")
        if "=sm_" in options[0]:
            return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    # The bindings write into a `bytes`. Python shares those of one byte, so it must be longer.
    size = _check(get_size(program))
    output = bytes(size + 2)
    _check(get(program, output))
    return output[:size]


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DriverError(result[0].name)
    return result[-1]


def _folder() -> Path:
    if not os.path.isabs(caches := _platform.user_caches()):
        raise FileNotFoundError("there is no home folder")
    return Path(caches, "restride", "cuda")


def _read(key: str) -> bytes | None:
    try:
        stored = (_folder() / key).read_bytes()
    except OSError:
        return None
    # The driver trusts the lengths inside an image, and could crash on a damaged one.
    image = stored[len(_HEADER) + 32 :]
    return image if stored == _framed(image) else None


def _write(key: str, image: bytes) -> None:
    with suppress(OSError):  # without a cache, every process compiles
        folder = _folder()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_framed(image))
            os.replace(partial, folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)


def _framed(image: bytes) -> bytes:
    return _HEADER + hashlib.sha256(image).digest() + image
