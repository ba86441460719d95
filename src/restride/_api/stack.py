"""`stack`: many arrays into one batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from restride._core.casting import Rounding, check_cast, drops_imaginary_part
from restride._core.dtypes import DType, as_dtype, is_engine_dtype
from restride._core.layout import normalize_axes
from restride._core.views import MOST_AXES
from restride._interop.protocols.dlpack import in_native_order
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request
from restride._runtime.device import CPU, Device, usable_device
from restride._runtime.external import check_no_capture
from restride._runtime.stream import Stream
from restride._tensor import Tensor
from restride._transfer.collate import collate
from restride._transfer.copy import allocate, device_of, new_copy
from restride._transfer.factors import factors_of
from restride._transfer.host import check_can_saturate, warn_of_imaginary_part
from restride._transfer.job import Job, job_of
from restride._transfer.many import streams_for


def stack(
    arrays: Iterable[Any],
    dtype: Any = None,
    *,
    device: Device | str | None = None,
    axes: Sequence[int] | None = None,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
    stream: Stream | object | None = None,
    non_blocking: bool = False,
    borrow: bool = False,
) -> Tensor:
    """`np.stack(arrays).transpose(axes)` as a new dense Tensor, in one pass.

    >>> image = np.zeros((256, 256, 3), "uint8")
    >>> stack([image[:224, :224], image[32:, :31:-1]], "float32", axes=(0, 3, 1, 2)).shape
    (2, 3, 224, 224)

    The arrays have one shape, and any kinds, strides and devices. The result is on `device`, or
    else beside them. The other options are those of `Tensor.to`.
    """
    job = job_of("stack", "unsafe", saturate, rounding, non_blocking, borrow)
    items = _read_items(arrays)
    origins = [device_of(item, "stack") for item in items]
    to = _common_device(origins) if device is None else usable_device(device, "stack")
    streams_for(stream, [(to, origin) for origin in dict.fromkeys(origins)], "stack")
    check_no_capture(items, "stack")
    source = _common_dtype(items)
    target = in_native_order(source) if dtype is None else as_dtype(dtype, "stack")
    stacked = (len(items), *items[0].shape)
    axes = normalize_axes(range(len(stacked)) if axes is None else axes, len(stacked), "stack")
    shape, back = tuple(stacked[axis] for axis in axes), tuple(map(axes.index, range(len(axes))))
    factors = factors_of(scale, shift, source, target, shape, "stack")

    items = [_cast(item, source, Job("stack")) for item in items]
    check_cast(source, target, "unsafe", "stack")
    if not (is_engine_dtype(source) and is_engine_dtype(target)):
        # NumPy casts, and fills in what "U" or "datetime64" leaves open.
        items = [_cast(item, target, Job("stack", options=job.options)) for item in items]
        target = _common_dtype(items)
        items = [_cast(item, target, Job("stack")) for item in items]
        check_can_saturate(target, job.options, "stack")
    elif drops_imaginary_part(source, target):
        warn_of_imaginary_part(target, "stack")

    pinner = next((origin for origin in origins if origin is not CPU), None)
    if to is CPU and job.non_blocking and pinner is not None:
        result = allocate(shape, None, target, pinner, "stack", True)
    else:
        result = allocate(shape, None, target, to, "stack", False)
    if result.nbytes:
        job = job._replace(factors=factors and factors.transpose(back))
        collate(result.transpose(back), items, job, stream)
    return result


def _read_items(arrays: Any) -> list[ArrayOrTensor]:
    if not isinstance(arrays, Iterable) or isinstance(arrays, str | bytes | Mapping | set):
        raise TypeError(
            f"stack: arrays must be a sequence of arrays, not {type(arrays).__name__}; pass a list"
        )
    items: list[ArrayOrTensor] = []
    for index, item in enumerate(arrays):
        if type(item) is not np.ndarray:
            item = read(item, Request("stack", f"arrays[{index}]", is_source=True, may_copy=True))
        if items and item.shape != items[0].shape:
            raise ValueError(
                f"stack: arrays[{index}] has shape {item.shape} but arrays[0] has "
                f"{items[0].shape}; crop or pad them to one shape"
            )
        items.append(item)
    if not items:
        raise ValueError("stack: arrays is empty, so the result has no shape; pass at least one")
    if items[0].ndim == MOST_AXES:
        raise ValueError(f"stack: the result would have over {MOST_AXES} axes; reshape the arrays")
    return items


def _common_device(origins: list[Device]) -> Device:
    for index, origin in enumerate(origins):
        if origin is not origins[0]:
            raise ValueError(
                f"stack: arrays[{index}] is on {origin} but arrays[0] is on {origins[0]}; "
                "pass device= to say where the result goes"
            )
    return origins[0]


def _common_dtype(items: list[ArrayOrTensor]) -> DType:
    dtypes = [item.dtype for item in items]
    distinct = list(dict.fromkeys(dtypes))
    try:
        return np.result_type(*distinct) if distinct[1:] else distinct[0]
    except TypeError:
        listed = ", ".join(f"arrays[{dtypes.index(dtype)}] is {dtype}" for dtype in distinct)
        raise TypeError(f"stack: no dtype holds them all ({listed}); convert them to one") from None


def _cast(item: ArrayOrTensor, dtype: DType, job: Job) -> ArrayOrTensor:
    if item.dtype == dtype:
        return item
    is_on_host = not (is_engine_dtype(item.dtype) and is_engine_dtype(dtype))
    return new_copy(item, CPU if is_on_host else None, dtype, "K", job, None)
