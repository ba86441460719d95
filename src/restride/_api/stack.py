"""`stack`: many arrays into one batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import restride._tensor  # noqa: F401  (it defines the class of the result)
from restride._api.native import blocks_on_host
from restride._copy.allocation import allocate_result, check_plain_bytes
from restride._copy.collate import collate
from restride._copy.description import Call, device_of, read_call, read_cast
from restride._copy.export import hand_over
from restride._copy.run import with_queue
from restride._copy.single import needs_numpy, new_copy
from restride._core._native import stack_if_plain
from restride._core.cast import Cast, Rounding
from restride._core.dtypes import DType, is_engine_dtype
from restride._core.layout import normalize_axes
from restride._core.views import MOST_AXES, transposed
from restride._interop.frameworks.registry import Kind, check_kind
from restride._interop.protocols.dlpack import in_native_order
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request
from restride._runtime.device import CPU, Device, DeviceLike, usable_device
from restride._runtime.stream import Stream


def stack(
    arrays: Iterable[Any],
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    axes: Sequence[int] | None = None,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
    stream: Stream | object | None = None,
    non_blocking: bool = False,
    borrow: bool = False,
    kind: Kind = None,
) -> Any:
    """`np.stack(arrays).transpose(axes)` as a new dense Tensor, in one pass.

    >>> image = np.zeros((256, 256, 3), "uint8")
    >>> stack([image[:224, :224], image[32:, :31:-1]], "float32", axes=(0, 3, 1, 2)).shape
    (2, 3, 224, 224)

    The arrays have one shape, and any kinds, strides and devices. The result is on `device`, or
    else beside them. With a `kind`, it is that framework's array. The other options are those of
    `Tensor.to`.
    """
    if blocks_on_host(device, stream, non_blocking, borrow):
        stacked = stack_if_plain(arrays, dtype, axes, scale, shift, saturate, rounding, kind)
        if stacked is not None:
            return stacked
    cast = read_cast("stack", dtype, scale, shift, saturate, rounding)
    call = read_call("stack", stream, non_blocking, borrow)
    items = _read_items(arrays)
    origins = list(dict.fromkeys(device_of(item, "stack") for item in items))
    to = _common_device(items, origins) if device is None else usable_device(device, "stack")
    framework = check_kind(kind, to, "stack")
    call = with_queue(call, [(to, origin) for origin in origins], items)
    source = _common_dtype(items)
    target = cast.target_for(in_native_order(source))
    stacked = (len(items), *items[0].shape)
    axes = normalize_axes(range(len(stacked)) if axes is None else axes, len(stacked), "stack")
    shape, back = tuple(stacked[axis] for axis in axes), tuple(map(axes.index, range(len(axes))))
    cast = cast.fitted(source, target, shape, "stack")

    items = _cast_all(items, Cast(source))
    if needs_numpy(source, target, cast, "unsafe", "stack"):
        items = _cast_all(items, Cast(target, cast.options))
        target = _common_dtype(items)  # NumPy has filled in what "U" or "datetime64" leaves open
        items = _cast_all(items, Cast(target))
    check_plain_bytes(target, "stack")
    origin = next((origin for origin in origins if origin is not CPU), CPU)
    result = allocate_result(shape, target, (), to, origin, call)
    if result.nbytes:
        collate(transposed(result, back), items, cast.transposed(back), call)
    return result if kind is None else hand_over(result, framework, "stack")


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


def _common_device(items: list[ArrayOrTensor], origins: list[Device]) -> Device:
    if len(origins) > 1:
        index = [device_of(item, "stack") for item in items].index(origins[1])
        raise ValueError(
            f"stack: arrays[{index}] is on {origins[1]} but arrays[0] is on {origins[0]}; "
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


def _cast_all(items: list[ArrayOrTensor], cast: Cast) -> list[ArrayOrTensor]:
    def cast_one(item: ArrayOrTensor) -> ArrayOrTensor:
        stays = is_engine_dtype(item.dtype) and is_engine_dtype(cast.target_for(item.dtype))
        return new_copy(item, None if stays else CPU, cast, "K", Call("stack"))

    return [item if item.dtype == cast.dtype else cast_one(item) for item in items]
