"""`convert` and `copyto` for arrays of any kind, on any device."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from numbers import Number
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from restride._api import tables
from restride._copy import warm
from restride._copy.description import Call, Copy, as_operand
from restride._copy.description import read_call as read_call
from restride._copy.description import read_cast as read_cast
from restride._copy.export import hand_over
from restride._copy.run import issue, run, with_queue
from restride._copy.single import copy_into, describe_new, new_copy
from restride._core._native import TensorBase, convert_if_plain, copy_if_plain
from restride._core.cast import Cast
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.layout import Order, Shape, dense_strides, memory_order, normalize_axes
from restride._core.views import transposed
from restride._interop.containers import is_container as is_container
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import NUMPY, framework_of, note_write
from restride._interop.labels import placed as placed
from restride._interop.readers import read, read_for
from restride._interop.request import ArrayOrTensor, Request
from restride._interop.sequence import as_elements
from restride._runtime.event import DONE, Event
from restride._runtime.external import unowned
from restride._tensor import Tensor

_X = Request("convert", "x", is_source=True, may_copy=True)
_RESULT = Request("convert", "the result")
_SRC = Request("copyto", "src", is_source=True, may_copy=True)
_DST = Request("copyto", "dst")


def convert(unwatched: Callable[..., Any], x: Any, *arguments: Any) -> Any:
    """`unwatched` is the whole call, for an operator to run. It has `convert_now`'s arguments."""
    if (framework := framework_of(x)) is NUMPY:
        if arguments[3] is not None or arguments[4] is not None:
            factors = placed(x, arguments[1], arguments[3], arguments[4], "convert")
            arguments = *arguments[:3], *factors, *arguments[5:]
        result = tables.convert(x, *arguments)
        return convert_now(x, *arguments) if result is None else result
    if framework.is_watched(x):
        _check_foreign_factors(x, *arguments)
        return framework.convert_watched(unwatched, x, *arguments)
    is_in_c_order = type(order := arguments[2]) is str and order == "C"
    view = framework.native_view(x) if is_in_c_order and not framework.is_made_natively else None
    if view is not None and (result := convert_if_plain(view, *arguments)) is not None:
        framework.check_dtype(result.dtype, "convert")
        return framework.wrap_new(result, "convert", x)
    return convert_now(x, *arguments)


def _check_foreign_factors(
    x: Any, dtype: Any, axes: Any, order: Any, scale: Any, shift: Any, *_: Any
) -> None:
    """A framework's own operations would take their values, and drop their nulls and masks."""
    for name, factor in (("scale", scale), ("shift", shift)):
        if hasattr(factor, "__array__") and framework_of(factor) is NUMPY:
            cast = read_cast("convert", x.dtype if dtype is None else dtype, **{name: factor})
            cast.check_nulls(cast.target_for(x.dtype), "convert")


def convert_now(
    x: Any,
    dtype: Any,
    axes: Sequence[int] | None,
    order: Order,
    scale: Any,
    shift: Any,
    saturate: Any,
    rounding: Any,
) -> Any:
    cast = read_cast("convert", dtype, scale, shift, saturate, rounding)
    found = read_for(as_elements(x, cast.dtype), _X, cast)
    if found is not x and framework_of(x) is NUMPY:  # a list or a buffer, say: plain by now
        made = convert_if_plain(found, dtype, axes, order, scale, shift, saturate, rounding)
        if made is not None:
            return made._storage.owner if isinstance(made, TensorBase) else made
    source = as_operand(found)
    if axes is not None:
        source = transposed(source, normalize_axes(axes, source.ndim, "convert"))
    check_no_gradients(x, scale, shift, "convert")
    result = converted_like(x, source, cast, order, "convert")
    if not source._storage.is_host:

        def sample() -> warm.Sample:
            copy = Copy(as_operand(read(result, _RESULT)), source, cast, True)
            return warm.Sample(copy, False, _library_of(x))

        warm.note(None, x, (dtype, axes, order, scale, shift, saturate, rounding), sample)
    return result


def _library_of(array: Any) -> Framework | None:
    return None if type(array) is Tensor else framework_of(array)


def check_no_gradients(x: Any, scale: Any, shift: Any, operation: str) -> None:
    framework = framework_of(x)
    for name, factor in (("scale", scale), ("shift", shift)):
        if factor is not None and framework_of(factor) is framework:
            framework.check_no_gradient(factor, Request(operation, name))


def converted_like(
    x: Any, source: TensorBase, cast: Cast, order: Order, operation: str, shape: Shape | None = None
) -> Any:
    """A new array of x's kind. One in C order may be given another `shape`."""
    framework = framework_of(x)
    framework.check_dtype(cast.target_for(source.dtype), operation)
    if framework.needs_c_order:
        memory_order(order, source.shape, source.strides, operation)
        order = "C"
    if source._storage.is_host:
        array = new_copy(source, None, cast, order, Call(operation))._storage.owner
        return framework.wrap_new(array if shape is None else array.reshape(shape), operation, x)
    call = Call(operation, framework.current_stream(source._storage.ordinal), non_blocking=True)
    if call.stream is not None:
        array = _convert_as_its_kernel(framework, source, cast, order, call)
        return array if shape is None else array.reshape(shape)
    result: Any = new_copy(source, None, cast, order, call)
    if source._storage.is_frozen and type(x) is not Tensor:
        result.wait()  # XLA refuses to donate an array while a queued copy holds its export
    result = result if shape is None else result.reshape(shape)
    # Off the host, a Tensor stands in for NumPy.
    return result if framework is NUMPY else hand_over(result, framework, operation)


def _convert_as_its_kernel(
    framework: Framework, source: TensorBase, cast: Cast, order: Order, call: Call
) -> Any:
    """On the framework's current stream, into memory from its allocator."""
    device = source._storage.open_device(call.operation)
    call = with_queue(call, ((device, device),), ())
    source, dtype, axes, cast = describe_new(unowned(source, device), device, cast, order, call)
    strides = dense_strides(source.shape, dtype.itemsize, axes)
    array = framework.allocate(source.shape, strides, dtype, device)
    target = unowned(as_operand(read(array, _RESULT)), device)
    run(issue, Copy(target, source, cast, True), (), cast.factors, call)
    return array


def copyto(
    dst: Any, src: Any, cast: Cast, casting: str, call: Call, given: tuple[Any, ...]
) -> Event:
    """`given` are the options as they came, by which the call is recognised next time."""
    target, source, casting = read_pair(dst, src, cast, casting)
    if call.stream is None and not call.borrow and (target is not dst or source is not src):
        _, scale, shift, saturate, rounding, *_ = given
        if copy_if_plain(target, source, casting, saturate, rounding, scale, shift):
            return DONE
    event = copy_into(target, source, cast, call, casting)
    if isinstance(target, TensorBase):
        note_write(target)

    def sample() -> warm.Sample | None:
        copy = Copy(as_operand(target), as_operand(source), cast)
        sides = (dst, copy.dst), (src, copy.src)
        library, *others = {_library_of(x) for x, found in sides if not found._storage.is_host}
        # A borrowed copy must not hold a library's stream back.
        if others or (library is not None and call.borrow):
            return None
        return warm.Sample(copy, not call.non_blocking, library)

    warm.note(dst, src, given, sample)
    return event


def read_pair(
    dst: Any, src: Any, cast: Cast, casting: str
) -> tuple[ArrayOrTensor, ArrayOrTensor, str]:
    """The two sides of a `copyto`, and the rule for its cast."""
    target = dst if type(dst) is Tensor else read(dst, _DST)
    if type(src) is not Tensor and type(src) is not np.ndarray:
        if _fits_kind(src, target.dtype) and casting not in ("no", "equiv"):
            # Before it is scaled, it need not fit.
            dtype = np.dtype(float) if cast.factors else target.dtype
            src, casting = _number_for(src, dtype, cast.options.saturate), "unsafe"
        elif _is_one_element(src, target.dtype):
            src = np.asarray(src, object if target.dtype.kind == "O" else None)
            if target.dtype.kind in "mM" and src.dtype.kind == "O":
                src = src.astype(f"{target.dtype.kind}8")
        src = read_for(
            as_elements(src, target.dtype), _SRC, cast._replace(dtype=target.dtype), casting
        )
    return target, src, casting


def _is_one_element(x: object, dtype: DType) -> bool:
    """Whether x is a value for `dtype`, as in NumPy, and not an array or a buffer of numbers."""
    if type(x) is bytes:
        return dtype.kind in "SUOT" or (dtype.type is np.void and dtype.names is None)
    if dtype.kind in "mM":
        return isinstance(x, date | timedelta)
    return dtype.kind == "O" and (x is None or isinstance(x, Number | date | timedelta))


def _fits_kind(number: object, dtype: DType) -> bool:
    """As in NumPy, a Python number has a kind but no width."""
    kinds = {int: "iufVc", float: "fVc", complex: "c"}.get(type(number), "")
    return is_engine_dtype(dtype) and ("i" if _is_integer(dtype) else dtype.kind) in kinds


def _is_integer(dtype: DType) -> bool:
    return "int" in dtype.name  # the kind of int4 is "V"


def _number_for(number: Any, dtype: DType, saturate: bool) -> NDArray[Any]:
    if not _is_integer(dtype):
        is_huge = isinstance(number, int) and not -(2**63) <= number < 2**64
        return np.asarray(float(number) if is_huge else number)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    clamped = min(max(number, limits.min), limits.max)
    if clamped != number and not saturate:
        raise OverflowError(
            f"copyto: {number} does not fit {dtype}; pass saturate=True to clamp it"
        )
    return np.asarray(clamped, dtype)
