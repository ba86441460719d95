"""Other libraries' CUDA streams and pointers. This module is the back end's `Sharing`."""

from typing import Any

from restride._backends.contract import DriverError
from restride._backends.cuda.handles import stream_of
from restride._backends.cuda.monitor import CudaMonitor
from restride._backends.sharing import ForeignStream, Location, Monitor

TITLE = "CUDA"
DLPACK_TYPES: tuple[int, ...] = (2, 13)  # plain and managed


def read_stream(stream: Any, operation: str) -> ForeignStream | None:
    """None unless it is a PyTorch or CuPy stream, or has `__cuda_stream__`."""
    if isinstance(stream, type):
        return None
    libraries = {str(base.__module__).partition(".")[0] for base in type(stream).__mro__}
    # The default streams have the same handles on every device, so only these tell them apart.
    if "torch" in libraries and hasattr(stream, "cuda_stream"):
        return stream_of(stream.cuda_stream, stream, stream.device.index)
    # `torch.Stream`, which `torch.accelerator` gives. Its handle is read last, as others' raise.
    is_generic = "torch" in libraries and hasattr(type(stream), "native_handle")
    if is_generic and stream.device.type == "cuda":
        return stream_of(stream.native_handle, stream, stream.device.index)
    if "cupy" in libraries and hasattr(stream, "ptr") and hasattr(stream, "device_id"):
        ordinal = stream.device_id if stream.device_id >= 0 else None
        return stream_of(stream.ptr, stream, ordinal)
    described = getattr(stream, "__cuda_stream__", None)
    if described is None:
        return None
    match described() if callable(described) else described:  # early on, it was a property
        case (0, int(handle)) if 0 <= handle < 2**64 and not isinstance(handle, bool):
            return stream_of(handle, stream)
        case found:
            raise TypeError(
                f"{operation}: stream.__cuda_stream__() must give (0, handle), not {found!r:.80}; "
                "report this to the library that made it"
            )


def locate(address: int, operation: str) -> Location:
    from restride._backends.cuda import driver  # late: it needs cuda-bindings

    try:
        location = driver.look_up(address)
    except DriverError as error:
        raise RuntimeError(
            f"{operation}: the CUDA driver cannot say where {address:#x} is ({error}); check "
            "`nvidia-smi`, and start worker processes with the 'spawn' method"
        ) from error
    if location is None:
        raise ValueError(
            f"{operation}: the CUDA driver does not know the `data` pointer {address:#x}; "
            "check that the array is alive, and was made in this process"
        )
    return location


def new_monitor() -> Monitor:
    return CudaMonitor()
