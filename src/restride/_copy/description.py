"""The values that describe a copy, and how a public function's arguments become them."""

from typing import Any, NamedTuple

import numpy as np

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST, Cast, cast_options
from restride._core.dtypes import DType, as_dtype
from restride._core.factors import NEUTRAL, as_array
from restride._core.layout import Shape
from restride._core.views import part_of
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request
from restride._runtime.device import CPU, Device
from restride._runtime.storage import Storage


class Copy(NamedTuple):
    """One that has been checked. The engine can cast it, or both sides have one dtype."""

    dst: TensorBase
    src: TensorBase
    cast: Cast = NO_CAST
    is_new: bool = False  # dst overlaps nothing, and has no bytes worth keeping

    def part(self, where: tuple[slice, ...]) -> "Copy":
        dst, src, cast, is_new = self
        return Copy(part_of(dst, where), part_of(src, where), cast.part(where), is_new)


class NewCopy(NamedTuple):
    """A checked copy into a dense array that has still to be allocated."""

    src: TensorBase
    dtype: DType
    order: Shape  # its axes, slowest first
    cast: Cast


class Call(NamedTuple):
    """Where and when the copies of one public call run. Errors and warnings name `operation`."""

    operation: str
    stream: Any = None  # as it was given, or its queue once `run.with_queue` has checked it
    non_blocking: bool = False
    borrow: bool = False


def read_call(operation: str, stream: object, non_blocking: Any, borrow: Any) -> Call:
    if type(non_blocking) is not bool or type(borrow) is not bool:
        for name, flag in (("non_blocking", non_blocking), ("borrow", borrow)):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{operation}: {name} must be True or False, not {flag!r}")
    return Call(operation, stream, bool(non_blocking), bool(borrow))


def read_cast(
    operation: str,
    dtype: Any = None,
    scale: Any = None,
    shift: Any = None,
    saturate: Any = False,
    rounding: Any = "trunc",
) -> Cast:
    options = cast_options(saturate, rounding, operation)
    dtype = None if dtype is None else as_dtype(dtype, operation)
    if scale is None and shift is None:
        return Cast(dtype, options)
    nulls: list[str] = []
    factors = (
        _read_factor(scale, "scale", operation, nulls),
        _read_factor(shift, "shift", operation, nulls),
    )
    return Cast(dtype, options, factors, False, nulls[0] if nulls else "")


def _read_factor(value: Any, name: str, operation: str, nulls: list[str]) -> TensorBase:
    value = NEUTRAL[name] if value is None else value
    if not isinstance(value, int | float | str):
        value = read(value, Request(operation, name, is_source=True, may_copy=True, nulls=nulls))
    return as_operand(value if isinstance(value, TensorBase) else as_array(value, name, operation))


def as_operand(array: ArrayOrTensor) -> TensorBase:
    """Unlike a tensor that users get, this may hold objects, which only NumPy then touches."""
    if isinstance(array, TensorBase):
        return array
    if (tensor := _native.from_ndarray(array)) is not None:
        return tensor
    storage, layout = Storage(array.ctypes.data, array), (array.dtype, array.shape, array.strides)
    return _native.make_tensor(storage, *layout, 0, not array.flags.writeable)


def device_of(array: ArrayOrTensor, operation: str) -> Device:
    if not isinstance(array, TensorBase) or (storage := array._storage).is_host:
        return CPU
    return storage.opened_device or storage.open_device(operation)
