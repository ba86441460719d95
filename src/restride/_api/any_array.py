"""`convert` and `copyto` for arrays of any kind, on any device."""

from collections.abc import Sequence
from datetime import date, timedelta
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core._native import TensorBase
from restride._core.casting import CastOptions
from restride._core.dtypes import DType, as_dtype, is_engine_dtype
from restride._core.layout import Order, memory_order, normalize_axes
from restride._interop.frameworks.adapter import Framework
from restride._interop.frameworks.registry import NUMPY, framework_of, note_write
from restride._interop.ndarray import as_ndarray
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request
from restride._interop.sequence import as_elements
from restride._runtime.event import Event
from restride._runtime.external import unowned
from restride._runtime.stream import queue_of
from restride._tensor import Tensor
from restride._transfer.copy import copy, host_scaling, new_copy
from restride._transfer.export import export
from restride._transfer.factors import factors_of
from restride._transfer.host import dense_copy
from restride._transfer.job import Job
from restride._transfer.job import job_of as job_of
from restride._transfer.route import dense_strides

_X = Request("convert", "x", is_source=True, may_copy=True)
_RESULT = Request("convert", "the result")
_SRC = Request("copyto", "src", is_source=True, may_copy=True)
_DST = Request("copyto", "dst")


def convert(
    x: Any,
    dtype: Any,
    axes: Sequence[int] | None,
    order: Order,
    options: CastOptions,
    scale: Any,
    shift: Any,
) -> Any:
    if dtype is not None:
        dtype = as_dtype(dtype, "convert")
    found = read(as_elements(x, dtype), _X)
    is_on_device = isinstance(found, Tensor) and not found._storage.is_host
    framework = framework_of(x)
    array: Any = found if is_on_device else as_ndarray(found, _X, writes=False)
    if axes is not None:
        array = array.transpose(normalize_axes(axes, array.ndim, "convert"))
    framework.check_no_gradient(x, _X)
    framework.check_dtype(array.dtype if dtype is None else dtype, "convert")
    if framework.needs_c_order:
        memory_order(order, array.shape, array.strides, "convert")
        order = "C"
    scaling = None
    job = Job("convert", "unsafe", options, True)
    if scale is not None or shift is not None:
        target = array.dtype if dtype is None else dtype
        job = job._replace(
            factors=factors_of(scale, shift, array.dtype, target, array.shape, "convert")
        )
        for name, factor in (("scale", scale), ("shift", shift)):
            if framework_of(factor) is framework:
                framework.check_no_gradient(factor, Request("convert", name))
        scaling = None if is_on_device else host_scaling(job)
    if is_on_device:
        return _convert_on_device(framework, array, dtype, order, job)
    result = dense_copy(array, dtype, order, options, "convert", scaling)
    return framework.wrap_new(result, "convert", x)


def _convert_on_device(
    framework: Framework, source: Tensor, dtype: DType | None, order: Order, job: Job
) -> Any:
    stream = framework.current_stream(source._storage.ordinal)
    if stream is None:
        result = new_copy(source, None, dtype, order, job, None)
        # Off the host, a Tensor stands in for NumPy.
        return result if framework is NUMPY else export(result, framework.kind, False, "convert")
    dtype = source.dtype if dtype is None else dtype
    device = source._storage.open_device("convert")
    queue_of(stream, (device,), "convert")  # refuses a graph capture
    axes = memory_order(order, source.shape, source.strides, "convert")
    strides = dense_strides(source.shape, dtype.itemsize, axes)
    array = framework.allocate(source.shape, strides, dtype, device)
    target = read(array, _RESULT)
    assert isinstance(target, Tensor)
    copy(unowned(target, device), unowned(source, device), job, stream, is_new=True)
    return array


def copyto(dst: Any, src: Any, scale: Any, shift: Any, job: Job, stream: object) -> Event:
    target, source, job = read_pair(dst, src, scale, shift, job)
    event = copy(target, source, job, stream)
    if isinstance(target, TensorBase) and target._storage.origin is not None:
        note_write(target)
    return event


def read_pair(
    dst: Any, src: Any, scale: Any, shift: Any, job: Job
) -> tuple[ArrayOrTensor, ArrayOrTensor, Job]:
    """The two sides of a `copyto`, and its job with what they add to it."""
    is_scaled = scale is not None or shift is not None
    target = dst if type(dst) is Tensor else read(dst, _DST)
    if type(src) is not Tensor and type(src) is not np.ndarray:
        if _fits_kind(src, target.dtype) and job.casting not in ("no", "equiv"):
            # Before it is scaled, it need not fit.
            src = _number_for(
                src, np.dtype(float) if is_scaled else target.dtype, job.options.saturate
            )
            job = job._replace(casting="unsafe")
        elif _is_one_element(src, target.dtype):
            src = np.asarray(src, object if target.dtype.kind == "O" else None)
            if target.dtype.kind in "mM" and src.dtype.kind == "O":
                src = src.astype(f"{target.dtype.kind}8")
        src = read(as_elements(src, target.dtype), _SRC)
    if is_scaled:
        factors = factors_of(scale, shift, src.dtype, target.dtype, target.shape, "copyto")
        job = job._replace(factors=factors)
    return target, src, job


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
    return is_engine_dtype(dtype) and dtype.kind in kinds


def _number_for(number: Any, dtype: DType, saturate: bool) -> NDArray[Any]:
    if dtype.kind not in "iu":
        is_huge = isinstance(number, int) and not -(2**63) <= number < 2**64
        return np.asarray(float(number) if is_huge else number)
    limits = np.iinfo(dtype)
    clamped = min(max(number, limits.min), limits.max)
    if clamped != number and not saturate:
        raise OverflowError(
            f"copyto: {number} does not fit {dtype}; pass saturate=True to clamp it"
        )
    return np.asarray(clamped, dtype)
