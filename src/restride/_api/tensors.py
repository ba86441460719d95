"""`view`, `asarray` and `empty`: anything in, Tensors out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._copy.allocation import allocate
from restride._copy.description import Call
from restride._copy.export import check_copy
from restride._copy.single import new_copy
from restride._core import _native
from restride._core.cast import Cast
from restride._core.dtypes import DType, as_dtype
from restride._core.errors import CopyNeededError
from restride._core.layout import Order, memory_order
from restride._core.views import as_shape, is_dense
from restride._interop.frameworks.dynamo import shield_public
from restride._interop.ndarray import as_tensor
from restride._interop.readers import READERS, read_for
from restride._interop.request import ArrayOrTensor, Request
from restride._interop.sequence import as_elements
from restride._runtime.device import CPU, Device, DeviceLike, as_device, usable_device
from restride._tensor import Tensor, as_result

shield_public(Tensor)

_VIEWED = Request("view", "x")
_SHARED = Request("asarray", "x", is_source=True)
_SHARED_OR_COPIED = Request("asarray", "x", is_source=True, may_copy=True)


def view(x: object) -> Tensor:
    """A Tensor that shares x's memory, or an error. It keeps x alive.

    >>> view(b"abc").numpy()
    array([97, 98, 99], dtype=uint8)

    x is a NumPy, PyTorch, JAX or Arrow array, a DLPack capsule, or an object with DLPack, the
    buffer protocol, `__array_interface__` or `__cuda_array_interface__`.
    """
    tensor = _native.from_ndarray(x)
    if tensor is not None:
        return tensor  # type: ignore[return-value]  # `as_result`, without the cost of a call
    found = READERS[type(x)](x, _VIEWED)
    return found if type(found) is Tensor else as_result(as_tensor(found, _VIEWED))


def asarray(
    x: object,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    order: Order = "K",
    copy: bool | None = None,
) -> Tensor:
    """A Tensor that shares x's memory if x already fits, and is a copy otherwise.

    >>> asarray([[1, 2], [3, 4]], "float32", order="F").strides
    (4, 8)

    Beyond what `view` takes, x may be a list, a Pillow image or anything with `__array__`.
    `order="K"` accepts any strides. `copy=False` raises BufferError instead of copying, and
    `copy=True` always copies.
    """
    check_copy(copy, "asarray")
    if dtype is not None:
        dtype = as_dtype(dtype, "asarray")
    if device is not None:
        device = as_device(device, "asarray")
    must_share = copy is not None and not copy
    request = _SHARED if must_share else _SHARED_OR_COPIED
    found = read_for(x if must_share else as_elements(x, dtype), request, Cast(dtype))
    misfit = _find_misfit(found, dtype, device, order)
    if not misfit and not copy:
        return as_result(as_tensor(found, request))
    if must_share:
        raise CopyNeededError(f"asarray: x {misfit}, so it cannot be shared; leave copy=False out")
    if device is not None:
        device = usable_device(device, "asarray")
    return as_result(new_copy(found, device, Cast(dtype), order, Call("asarray")), "asarray")


def _find_misfit(
    found: ArrayOrTensor, dtype: DType | None, device: Device | None, order: Order
) -> str:
    axes = memory_order(order, found.shape, found.strides, "asarray")
    if dtype is not None and dtype != found.dtype:
        return f"has dtype {found.dtype}, not {dtype}"
    is_any_order = isinstance(order, str) and order == "K"
    if not is_any_order and not is_dense(found.shape, found.strides, found.dtype.itemsize, axes):
        return f"has strides {found.strides}, not dense ones in order {order!r}"
    is_host = not isinstance(found, Tensor) or found._storage.is_host
    if device is None or (is_host and device is CPU):
        return ""
    if isinstance(found, Tensor) and device is not CPU and found.device is device:
        return ""
    return f"is not on {device}"


def empty(
    shape: int | Sequence[int],
    dtype: Any,
    *,
    device: DeviceLike = "cpu",
    pinned_for: DeviceLike = None,
) -> Tensor:
    """A new Tensor in C order, aligned to 64 bytes. Its values are whatever the memory held.

    `pinned_for` asks for page-locked host memory, and names the device that pins it.

    >>> empty((2, 3), "bfloat16").strides
    (6, 2)
    """
    lengths, dtype = as_shape(shape, "empty"), as_dtype(dtype, "empty")
    owner = usable_device(device, "empty")
    if pinned_for is not None:
        if owner is not CPU:
            raise ValueError(
                f"empty: pinned memory is on the CPU, but device is {owner}; leave one of them out"
            )
        owner = usable_device(pinned_for, "empty")
    if min(lengths, default=0) < 0:
        raise ValueError(f"empty: shape is {lengths}; give lengths of 0 or more")
    if math.prod(n for n in (*lengths, dtype.itemsize) if n) >= 2**63:
        raise ValueError(
            f"empty: shape {lengths} of {dtype} takes 2**63 bytes or more; give a smaller one"
        )
    # This refuses objects, and gives "U" a length as NumPy does.
    if dtype.hasobject or not dtype.itemsize:
        dtype = as_tensor(np.empty(0, dtype), "empty: the result").dtype
    return as_result(allocate(lengths, dtype, (), owner, "empty", pinned_for is not None))
