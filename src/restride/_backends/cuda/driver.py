"""The CUDA driver: loading it, its errors, and the questions that need no context."""

import re
from typing import Any

from restride._backends.contract import DriverError, UnavailableError
from restride._backends.sharing import Location
from restride._core import _native

INSTALL = (
    "run `pip install 'cuda-bindings>=13,<14' 'nvidia-cuda-nvrtc>=13,<14'` (the cuda13 extra)",
    "run `pip install 'cuda-bindings>=12.9.2,<13' nvidia-cuda-nvrtc-cu12` (the cuda12 extra)",
)

try:
    from cuda.bindings import driver as cu
    from cuda.bindings import nvrtc
except ImportError as error:
    raise UnavailableError(
        f"cuda-bindings cannot be imported ({error}); {INSTALL[0]}, or with a driver before 580 "
        f"{INSTALL[1]}"
    ) from None

__all__ = [
    "INSTALL",
    "Status",
    "check",
    "cu",
    "error_of",
    "look_up",
    "newer_status",
    "nvrtc",
    "pinned_end",
    "start",
    "status_of",
]

Status = cu.CUresult
_Attribute = cu.CUpointer_attribute

_OLDEST_DRIVERS = {12: 525, 13: 580}  # NVIDIA's release, by CUDA's major version

# What csrc/python/cuda_calls.cpp calls itself, with the signatures of CUDA 12.0.
_DIRECT = (
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing"),
    *("cuThreadExchangeStreamCaptureMode", "cuMemcpyAsync", "cuLaunchKernel"),
    *("cuEventRecord", "cuEventQuery"),
)
_DIRECT_VERSION, _WITH_LEGACY_STREAM = 12000, 1

# After one of these the driver refuses everything.
_STICKY = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE"),
        *("INVALID_PC", "HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
        *("ECC_UNCORRECTABLE", "CONTAINED", "TENSOR_MEMORY_LEAK", "EXTERNAL_DEVICE"),
    )
}
_CURES = {
    "CUDA_ERROR_NO_DEVICE": "check that `nvidia-smi` lists a GPU, and check CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STUB_LIBRARY": "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "reboot, to finish the upgrade of NVIDIA's driver",
    "CUDA_ERROR_NOT_INITIALIZED": "in a forked worker, use the 'spawn' start method instead",
}


class _NewerStatus(int):
    """A status that the driver has, and the bindings, which may be older, do not."""

    @property
    def name(self) -> str:
        return f"CUDA error {int(self)}"


def newer_status(error: Exception) -> _NewerStatus:
    """The status for which a call of the bindings has raised `error`. It re-raises any other."""
    found = re.fullmatch(r"(\d+)( is not a valid CUresult)?", str(error))
    if found is None:
        raise error
    return _NewerStatus(found[1])


def status_of(number: int) -> Any:
    try:
        return Status(number)
    except (KeyError, ValueError):
        return _NewerStatus(number)


def error_of(status: Any) -> DriverError:
    if status.name in _STICKY:
        return DriverError(
            f"{status.name}, which leaves CUDA unusable: restart the process",
            is_permanent=True,
        )
    if status == Status.CUDA_ERROR_CONTEXT_IS_DESTROYED:
        return DriverError(
            f"{status.name}: the GPU was reset, as by cudaDeviceReset or Numba's cuda.close(); "
            "restart the process, and leave that call out",
            is_permanent=True,
        )
    if "STREAM_CAPTURE" in status.name:
        return DriverError(f"{status.name}: a CUDA graph is being captured, so end that first")
    return DriverError(status.name)


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, if it has one."""
    if result[0]:
        raise error_of(result[0])
    return result[-1]


def start() -> int:
    """Initialises the driver, which opens no context, and returns its CUDA version."""
    try:
        version: int = cu.cuDriverGetVersion()[1] or 0
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UnavailableError(
            f"NVIDIA's driver did not load ({reason}); install it, version {_OLDEST_DRIVERS[12]} "
            "or later, and in a container pass the GPUs in"
        ) from None
    needed = cu.CUDA_VERSION // 1000
    if 0 < version < needed * 1000:
        other = f", or {INSTALL[1]}" if version >= 12000 else ""
        raise UnavailableError(
            f"NVIDIA's driver has CUDA {version // 1000}.{version % 1000 // 10}, and cuda-bindings "
            f"needs {needed}; update the driver to version "
            f"{_OLDEST_DRIVERS.get(needed, 'of that CUDA')} or later{other}"
        )
    if status := cu.cuInit(0)[0]:
        cure = _CURES.get(status.name, "check that `nvidia-smi` works")
        raise UnavailableError(f"NVIDIA's driver did not start ({status.name}); {cure}")
    _native.set_cuda_functions(tuple(map(_address_of, _DIRECT)))
    return version


def _address_of(function: str) -> int:
    status, address, *_ = cu.cuGetProcAddress(
        function.encode(), _DIRECT_VERSION, _WITH_LEGACY_STREAM
    )
    if status or not address:
        raise UnavailableError(
            f"NVIDIA's driver has no {function}; update it to {_OLDEST_DRIVERS[12]} or later"
        )
    return int(address)


def look_up(address: int) -> Location | None:
    """Where memory that a GPU can reach belongs. None if the driver does not know it."""
    questions = [
        _Attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        _Attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        _Attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED,
        _Attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
    ]
    kind, ordinal, is_managed, context = _ask(questions, address)
    if not kind:  # the driver reports success and zeros, which look like device 0
        return None
    is_private = kind == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE and not is_managed
    return Location(ordinal, context if is_private else 0)


def pinned_end(address: int) -> int:
    """The end of the page-locked allocation that holds `address`, or 0."""
    questions = [
        _Attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        _Attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        _Attribute.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ]
    kind, first, size = _ask(questions, address)
    return first + size if kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST and first <= address else 0


def _ask(questions: list[Any], address: int) -> list[int]:
    return list(map(int, check(cu.cuPointerGetAttributes(len(questions), questions, address))))
