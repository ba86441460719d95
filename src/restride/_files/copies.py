"""All that files and stores ask of the copy layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.casting import Rounding, cast_options, drops_imaginary_part
from restride._core.dtypes import DType
from restride._core.layout import Order, Shape
from restride._interop.frameworks.registry import note_write
from restride._interop.ndarray import adopt
from restride._runtime.device import CPU, Device
from restride._runtime.event import DONE, Event
from restride._transfer.copy import allocate, copy
from restride._transfer.export import export
from restride._transfer.factors import factors_of
from restride._transfer.host import copy_into, dense_copy, scaling_of
from restride._transfer.job import job_of


def cast_into(
    dst: Any,
    src: Any,
    *,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
    non_blocking: bool = False,
) -> Event:
    """Each side is a NumPy array or a Tensor."""
    if not non_blocking and _native.copy_if_plain(
        dst, src, "unsafe", saturate, rounding, scale, shift
    ):
        return DONE
    if type(dst) is type(src) is np.ndarray:
        scaling = scaling_of(scale, shift, src.dtype, dst.dtype, dst.shape, "copyto")
        copy_into(dst, src, "unsafe", cast_options(saturate, rounding, "copyto"), "copyto", scaling)
        return DONE
    job = job_of("copyto", "unsafe", saturate, rounding, non_blocking, False)
    if scale is not None or shift is not None:
        factors = factors_of(scale, shift, src.dtype, dst.dtype, dst.shape, "copyto")
        job = job._replace(factors=factors)
    event = copy(dst, src, job, None)
    if isinstance(dst, _native.TensorBase):
        note_write(dst)
    return event


def converted(array: NDArray[Any], dtype: DType | None, order: Order = "C") -> NDArray[Any]:
    return dense_copy(array, dtype, order, cast_options(False, "trunc", "convert"), "convert")


def new_array(shape: Shape, dtype: DType, device: Device, operation: str) -> Any:
    """A NumPy array on the CPU, and a Tensor elsewhere."""
    if device is CPU:
        return _native.empty(shape, dtype, ())
    return allocate(shape, None, dtype, device, operation, False)


def as_kind(array: Any, kind: str | None, operation: str) -> Any:
    """Takes over a NumPy array that nobody else can reach, or a Tensor."""
    if isinstance(array, np.ndarray):
        if kind == "numpy":
            return array
        array = adopt(array, operation)
    return array if kind in (None, "tensor") else export(array, kind, None, operation)


def result_dtype(
    name: str,
    source: DType,
    dtype: DType | None,
    *,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
) -> DType:
    """Refuses a bad cast before anything is written, and gives a dtype such as "U" its width."""
    # Between arrays this only warns, but a file may be the only copy.
    if dtype is not None and drops_imaginary_part(source, dtype):
        raise TypeError(
            f"{name} is complex, and {dtype} would drop the imaginary part; choose a complex dtype"
        )
    options = cast_options(saturate, rounding, "convert")
    scaling = scaling_of(scale, shift, source, source if dtype is None else dtype, (0,), "convert")
    try:
        to: DType = dense_copy(np.empty(0, source), dtype, "C", options, "convert", scaling).dtype
    except OverflowError as error:  # units of time that are too far apart
        raise TypeError(
            f"{source} cannot become {dtype} ({error}); choose another dtype"
        ) from error
    if to.kind == "M" and to != source and np.datetime_data(to)[0] == "generic":
        raise TypeError(f"{to} has no unit; give one, as in 'datetime64[s]'")
    return to
