"""DLPack. The capsules themselves are in csrc/interop/dlpack.cpp."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from restride._backends.cuda.handles import LEGACY_STREAM, stream_of
from restride._backends.sharing import ForeignStream
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._interop.request import Request
from restride._runtime import external
from restride._runtime.device import HOST_TYPE
from restride._runtime.storage import ExternalStreams

# Device types.
HOST: int = HOST_TYPE
CUDA, _CUDA_MANAGED = 2, 13

_VERSION = (1, 3)
_NO_STREAM = -1

_WIDTHS = (8, 16, 32, 64)
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (2, 4, *_WIDTHS)},
    **{(1, bits): f"uint{bits}" for bits in (2, 4, *_WIDTHS)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (32, 64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)},
    (15, 6): "float6_e2m3fn",
    (16, 6): "float6_e3m2fn",
    (17, 4): "float4_e2m1fn",
}
_DTYPES: dict[tuple[int, int], DType] = {
    key: np.dtype(scalar)
    for key, name in _NAMES.items()
    if (scalar := getattr(ml_dtypes, name, None) or getattr(np, name, None))
}
# ml_dtypes pads narrower types to a byte. A flag can say so, but consumers do not look at it.
_CODES = {dtype: code for (code, bits), dtype in _DTYPES.items() if bits >= 8}

_native.set_dlpack_dtypes({code << 8 | bits: dtype for (code, bits), dtype in _DTYPES.items()})


def read_capsule(capsule: object, request: Request) -> TensorBase:
    return _native.from_capsule(capsule, request, request.may_copy)


def read_exchanged(x: object, request: Request) -> TensorBase | None:
    """By the C exchange API, which synchronises nothing. None if x's type has no usable one."""
    table = getattr(type(x), "__dlpack_c_exchange_api__", None)
    tensor = _native.from_exchange_api(table, x, request, request.may_copy)
    if tensor is not None and tensor._storage.device_type == CUDA:
        storage = tensor._storage
        if _native.current_stream(table, storage.ordinal) is not None:
            note_producer(
                tensor, ExternalStreams.of_library(_stream_finder(table), storage.ordinal)
            )
    return tensor


@functools.lru_cache(16)
def _stream_finder(table: object) -> Callable[[int], ForeignStream]:
    return lambda ordinal: stream_of(_native.current_stream(table, ordinal) or 0, is_lent=True)


def note_producer(tensor: TensorBase, external_streams: ExternalStreams) -> None:
    """Names the streams of a tensor that was just read."""
    if tensor._storage.external_streams is None:  # or else it is an export of ours, come back
        tensor._storage.external_streams = external_streams


def read(x: Any, request: Request, *, is_legacy_writable: bool = False) -> TensorBase:
    # Named, because PyTorch takes a missing stream to mean "do not synchronise".
    stream = {"stream": LEGACY_STREAM} if is_on_cuda(x, request) else {}
    try:
        copy = None if request.may_copy else False
        capsule = x.__dlpack__(**stream, max_version=_VERSION, copy=copy)
    except TypeError:  # a producer from before version 1.0
        capsule = x.__dlpack__(**stream)
    return _native.from_capsule(capsule, request, request.may_copy, is_legacy_writable)


def is_on_cuda(x: Any, request: object) -> bool:
    if not hasattr(x, "__dlpack_device__"):
        return False
    device_type, _ = _pair(x.__dlpack_device__(), f"{request}.__dlpack_device__()")
    return device_type in (CUDA, _CUDA_MANAGED)


def _pair(value: Any, subject: str) -> tuple[int, int]:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise TypeError(f"{subject} must be two integers, such as (1, 0), not {value!r}") from None
    return first, second


def device_of(tensor: TensorBase) -> tuple[int, int]:
    storage = tensor._storage
    if storage.is_host:
        return HOST, 0
    return storage.exported_type or storage.device_type, storage.ordinal


def goes_to_host(tensor: TensorBase, dl_device: object) -> bool:
    """Whether `__dlpack__` is to give host memory. The only other place is where the tensor is."""
    if dl_device is None:
        return tensor._storage.is_host
    wanted = _pair(dl_device, "__dlpack__: dl_device")
    if wanted != (HOST, 0) and wanted != (here := device_of(tensor)):
        place = "the CPU" if tensor._storage.is_host else tensor._storage.place
        raise BufferError(
            f"__dlpack__: the tensor is on {place}, {here}, but dl_device is {dl_device!r}; "
            f"import it on {place} and move it from there"
        )
    return wanted == (HOST, 0)


def consumer_stream(stream: Any, is_host: bool) -> ForeignStream | None:
    """What `__dlpack__`'s `stream` stands for. None if there is no stream to order with."""
    if stream is None:
        return None if is_host else stream_of(LEGACY_STREAM)
    if is_host:
        raise ValueError(f"__dlpack__: host memory has no streams; pass None, not {stream!r}")
    if isinstance(stream, bool) or not isinstance(stream, int | np.integer):
        raise TypeError(f"__dlpack__: stream must be an integer or None, not {stream!r}")
    if not (stream == _NO_STREAM or 0 < stream < 2**64):
        raise ValueError(
            f"__dlpack__: stream is {stream}; pass 1 for CUDA's legacy default stream, 2 for the "
            "per-thread one, a stream's handle, or -1 for no synchronisation"
        )
    return None if stream == _NO_STREAM else stream_of(int(stream))


def is_versioned(max_version: object) -> bool:
    return max_version is not None and _pair(max_version, "__dlpack__: max_version")[0] >= 1


def can_name(dtype: DType) -> bool:
    """Whether DLPack has `dtype`, once that is in the machine's byte order."""
    return in_native_order(dtype) in _CODES


def in_native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def find_obstacle(tensor: TensorBase) -> str | None:
    """Why this memory must not be shared with an unknown consumer, if so."""
    if not tensor.dtype.isnative:
        return "has the other byte order"
    itemsize = tensor.dtype.itemsize
    for axis, stride in enumerate(tensor.strides):
        if (stride < 0 or stride % itemsize) and tensor.shape[axis] > 1 and tensor.nbytes:
            # PyTorch aborts the process on a negative stride.
            problem = "negative strides" if stride < 0 else "strides that are not whole elements"
            return f"has {problem}, {tensor.strides}"
    return None


def is_aligned(tensor: TensorBase, alignment: int) -> bool:
    return not tensor.nbytes or (tensor._storage.address + tensor._offset) % alignment == 0


def capsule_of(tensor: TensorBase, *, is_versioned: bool = False, is_copy: bool = False) -> object:
    """The caller rules out obstacles and dtypes with no name, and orders device memory."""
    return _native.to_capsule(tensor, _CODES[tensor.dtype], is_versioned, is_copy)


def device_capsule(
    tensor: TensorBase,
    stream: ForeignStream | None,
    later_streams: ExternalStreams,
    operation: str,
    **flags: bool,
) -> object:
    """`capsule_of`, for memory that is then safe to use on the consumer's `stream`."""
    storage = tensor._storage
    storage.open_device(operation)
    queue = None if stream is None else external.consumer_queue(storage, stream, operation)
    capsule = capsule_of(tensor, **flags)
    external.share(storage, queue, later_streams, operation)
    return capsule


class Producer:
    """For a `from_dlpack` that takes no bare capsule. It offers even read-only memory as legacy.

    For device memory, `export` makes a capsule that is safe on the stream that it is given.
    """

    def __init__(
        self, tensor: TensorBase, export: Callable[[object], object] | None = None
    ) -> None:
        self._tensor, self._export = tensor, export

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_of(self._tensor)

    def __dlpack__(self, *, stream: object = None, **options: object) -> object:
        return capsule_of(self._tensor) if self._export is None else self._export(stream)
