"""All that files and stores ask of the copy layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._copy.allocation import allocate_result
from restride._copy.description import Call, device_of
from restride._copy.export import export
from restride._copy.run import with_queue
from restride._copy.single import copy_into, new_copy
from restride._core import _native
from restride._core.cast import NO_CAST, Cast, drops_imaginary_part
from restride._core.dtypes import DType
from restride._core.layout import Order, Shape
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import NUMPY, TENSOR, note_write
from restride._interop.ndarray import adopt
from restride._quantize.device import can_decode, decode
from restride._quantize.quantized import Quantized, is_float
from restride._runtime.device import CPU, Device
from restride._runtime.event import DONE, Event
from restride._tensor import Tensor  # from this import on, the tensors that are made have its class


def cast_into(dst: Any, src: Any, cast: Cast = NO_CAST, *, non_blocking: bool = False) -> Event:
    """Each side is a NumPy array or a Tensor."""
    saturate, is_nearest = cast.options
    rounding = "nearest" if is_nearest else "trunc"
    is_plain = not (non_blocking or cast.factors)
    if is_plain and _native.copy_if_plain(dst, src, "unsafe", saturate, rounding, None, None):
        return DONE
    event = copy_into(dst, src, cast, Call("copyto", non_blocking=non_blocking))
    if isinstance(dst, Tensor):
        note_write(dst)
    return event


def decodes_itself(dst: Any) -> bool:
    """Whether the array is on a device that can dequantise into it."""
    return can_decode(device_of(dst, "load")) and is_float(dst.dtype)


def decode_into(dst: Tensor, q: Quantized, cast: Cast) -> Event:
    """Queues the upload of q's parts, and the device's work. The parts may then change."""
    place = dst.device
    call = with_queue(Call("load", non_blocking=True), ((place, CPU),), (dst,))
    event = decode(q._blocking, q._parts, dst, call, cast.options.saturate)
    note_write(dst)
    return event


def converted(array: NDArray[Any], dtype: DType | None, order: Order = "C") -> NDArray[Any]:
    made = _native.convert_if_plain(array, dtype, None, order, None, None, False, "trunc")
    if made is None:
        made = new_copy(array, None, Cast(dtype), order, Call("convert"))._storage.owner
    result: NDArray[Any] = made
    return result


def new_array(
    shape: Shape, dtype: DType, device: Device, operation: str, kind: Framework | None = None
) -> Any:
    """A NumPy array on the CPU, and a Tensor elsewhere. `kind` is what it will be given as."""
    if device is CPU:
        return _native.empty(shape, dtype, ())
    return allocate_result(shape, dtype, (), device, device, Call(operation), kind)


def as_kind(array: Any, framework: Framework, operation: str) -> Any:
    """Takes over a NumPy array that nobody else can reach, or a Tensor."""
    if isinstance(array, np.ndarray):
        if framework is NUMPY:
            return array
        array = adopt(array, operation)
    return array if framework is TENSOR else export(array, framework.kind, None, operation)


def views_of(raw: NDArray[np.uint8], framework: Framework) -> Callable[[Shape, DType, int], Any]:
    """Makes small dense arrays at offsets in private bytes. Tensors share one storage."""
    if framework is not TENSOR:
        return lambda shape, dtype, offset: np.ndarray(shape, dtype, raw, offset)
    storage, make = adopt(raw, "load")._storage, _native.make_tensor
    return lambda shape, dtype, offset: make(storage, dtype, shape, None, offset, False)


def result_dtype(name: str, source: DType, dtype: DType | None, cast: Cast = NO_CAST) -> DType:
    """Refuses a bad cast before anything is written, and gives a dtype such as "U" its width."""
    # Between arrays this only warns, but a file may be the only copy.
    if dtype is not None and drops_imaginary_part(source, dtype):
        raise TypeError(
            f"{name} is complex, and {dtype} would drop the imaginary part; choose a complex dtype"
        )
    cast = Cast(dtype, cast.options)
    try:
        to = new_copy(np.empty(0, source), None, cast, "C", Call("convert")).dtype
    except OverflowError as error:  # units of time that are too far apart
        raise TypeError(
            f"{source} cannot become {dtype} ({error}); choose another dtype"
        ) from error
    if dtype is None:
        return source
    if to.kind == "M" and to != source and np.datetime_data(to)[0] == "generic":
        raise TypeError(f"{to} has no unit; give one, as in 'datetime64[s]'")
    return to
