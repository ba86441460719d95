"""One copy, from its checks to its end. Casts that the engine lacks are NumPy's, here alone."""

import functools
from typing import Any

import numpy as np

from restride._copy import host
from restride._copy.allocation import allocate_result
from restride._copy.description import Call, Copy, NewCopy, as_operand, device_of
from restride._copy.run import issue, run, with_queue
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST, Cast, check_can_saturate, check_cast, drops_imaginary_part
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.errors import warn_caller
from restride._core.layout import Shape, check_broadcast, memory_order
from restride._core.overlap import may_overlap_itself
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import CPU, Device
from restride._runtime.event import Event
from restride._runtime.locking import in_turn


def copy_into(
    dst: ArrayOrTensor, src: ArrayOrTensor, cast: Cast, call: Call, casting: str = "unsafe"
) -> Event:
    """`copyto`, between arrays that have been read."""
    ends = device_of(dst, call.operation), device_of(src, call.operation)
    call = with_queue(call, (ends,), (dst, src))
    copy = describe(dst, src, cast, call, casting)
    return run(issue, copy, (copy.dst,), (copy.src, *cast.factors), call)


def new_copy(
    array: ArrayOrTensor, device: Device | None, cast: Cast, order: Any, call: Call
) -> TensorBase:
    """A new dense tensor with the array's values, on `device` or else beside it."""
    src = source_for(array, device, call)
    origin = device_of(src, call.operation)
    to = device or origin
    call = with_queue(call, ((to, origin),), (src,))
    src, dtype, axes, cast = describe_new(src, to, cast, order, call)
    result = allocate_result(src.shape, dtype, axes, to, origin, call)
    run(issue, Copy(result, src, cast, True), (), (src, *cast.factors), call)
    return result


def source_for(array: ArrayOrTensor, device: Device | None, call: Call) -> TensorBase:
    """An empty foreign array may not even say which GPU it is on, so its copy opens none."""
    src = as_operand(array)
    is_nowhere = not src._storage.address and src._storage.nbytes is None
    if is_nowhere and device is not None and call.stream is None:
        return as_operand(np.empty(src.shape, src.dtype))
    return src


def describe(
    dst: ArrayOrTensor, src: ArrayOrTensor, cast: Cast, call: Call, casting: str = "unsafe"
) -> Copy:
    """Raises whatever the copy would, and writes nothing."""
    target, source, operation = as_operand(dst), as_operand(src), call.operation
    shape, dtype = target.shape, target.dtype
    cast = cast.fitted(source.dtype, dtype, shape, operation)
    if target.readonly:
        raise ValueError(f"{operation}: dst is read-only; copy into a writable array")
    _check_layouts(shape, target.strides, dtype.itemsize, source.shape, operation)
    if needs_numpy(source.dtype, dtype, cast, casting, operation):
        source = _cast_with_numpy(source, dtype, device_of(target, operation), cast, call, casting)
    return Copy(target, source, cast)


def describe_new(src: TensorBase, to: Device, cast: Cast, order: Any, call: Call) -> NewCopy:
    dtype, axes = (
        cast.target_for(src.dtype),
        memory_order(order, src.shape, src.strides, call.operation),
    )
    cast = cast.fitted(src.dtype, dtype, src.shape, call.operation)
    if needs_numpy(src.dtype, dtype, cast, "unsafe", call.operation):
        src = _cast_with_numpy(src, dtype, to, cast, call, None)
        dtype = src.dtype  # NumPy has filled in what "U" or "datetime64" leaves open
    return NewCopy(src, dtype, axes, cast)


@functools.lru_cache(1024)
def _check_layouts(shape: Shape, strides: Shape, itemsize: int, src: Shape, operation: str) -> None:
    check_broadcast(src, shape, operation)
    if may_overlap_itself(shape, strides, itemsize):
        raise ValueError(
            f"{operation}: elements of dst overlap one another (shape {shape}, strides "
            f"{strides}); copy into an array that is not broadcast or a sliding window"
        )


def needs_numpy(source: DType, target: DType, cast: Cast, casting: str, operation: str) -> bool:
    """Checks the cast, and warns of what it loses."""
    if source == target:
        check_can_saturate(target, cast.options, operation)
        return False
    check_cast(source, target, casting, operation)
    if not (is_engine_dtype(source) and is_engine_dtype(target)):
        return True
    if source.kind == "c" and drops_imaginary_part(source, target):
        message = f"{operation}: a cast to {target} drops the imaginary part; pass x.real"
        warn_caller(message, np.exceptions.ComplexWarning)
    return False


def _cast_with_numpy(
    src: TensorBase, dtype: DType, to: Device, cast: Cast, call: Call, casting: Any
) -> TensorBase:
    """Apart from the destination, since NumPy may give up halfway. A new one has no `casting`."""
    operation, what = call.operation, f"the cast from {src.dtype} to {dtype} is NumPy's"
    if not src._storage.is_host and to is not CPU:
        raise TypeError(
            f"{operation}: {what}, which cannot run on {to}; move the tensor to the CPU first"
        )
    if any(cast.options):
        raise TypeError(
            f"{operation}: {what}, which has neither saturate nor rounding; leave them out, or "
            "convert to float64 first"
        )
    if not src._storage.is_host:
        src = new_copy(src, CPU, NO_CAST, "K", Call(operation, call.stream))

    def converted() -> Any:
        once: Any = (*(slice(None) if step else slice(1) for step in src.strides), ...)
        array = host.settled(src, False)[once]
        if casting is None:
            return array.astype(dtype)
        # Unlike `astype`, this refuses a destination such as "m8" that leaves its unit open.
        np.copyto(result := np.zeros_like(array, dtype), array, casting)
        return result

    try:
        result = in_turn((src,), (), operation, converted)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        error.add_note(f"{operation} was casting from {src.dtype} to {dtype}, and wrote nothing")
        raise
    return as_operand(np.broadcast_to(result, src.shape))
