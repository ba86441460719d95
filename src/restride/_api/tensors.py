"""`view`, `asarray` and `empty`: anything in, Tensors out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._copy.allocation import allocate, check_plain_bytes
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
    """Wraps any library's array in a `Tensor` that shares its memory. It never copies.

    Parameters
    ----------
    x
        A NumPy, PyTorch, JAX, CuPy or Arrow array, a DLPack capsule, or an object with DLPack, the
        buffer protocol, `__array_interface__` or `__cuda_array_interface__`.

    Returns
    -------
    Tensor
        A view of the same elements. It keeps `x` alive, and is read-only if `x` is.

    Raises
    ------
    TypeError
        If `x` is not an array, or holds Python objects or a mask.
    BufferError
        If its memory cannot be shared as it is. `asarray` copies such an array.

    Examples
    --------
    >>> rs.view(b"abc").numpy()
    array([97, 98, 99], dtype=uint8)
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
    """Gives a `Tensor` that shares the memory of `x` if that already fits, and a copy otherwise.

    Parameters
    ----------
    x
        Anything that `view` takes, a number, a list, a Pillow image, or an object with `__array__`.
    dtype
        The result's dtype. By default it is that of `x`.
    device
        Where the result is to be, such as "cuda:0". By default it stays where `x` is.
    order
        The result's layout in memory: "C", "F", or its axes from the slowest to the fastest. The
        default, "K", accepts any strides.
    copy
        True always copies, and False never does. None copies only if it has to.

    Returns
    -------
    Tensor
        The values of `x`. Any copy is over when the call returns.

    Raises
    ------
    BufferError
        If `copy` is False and a copy is needed.
    TypeError
        If `x` is not an array, holds Python objects or a mask, or cannot be cast to `dtype`.
    ValueError
        If there is no such device, or `x` is a ragged list.

    Examples
    --------
    >>> rs.asarray([[1, 2], [3, 4]], "float32", order="F").strides
    (4, 8)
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
    if dtype is not None and dtype.hasobject:
        check_plain_bytes(dtype, "asarray")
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
    """Allocates a `Tensor` in C order, aligned to 64 bytes. Its values are whatever was there.

    Parameters
    ----------
    shape
        The length of each axis, or one length.
    dtype
        A name such as "bfloat16", or NumPy's or PyTorch's dtype object.
    device
        Where to allocate it.
    pinned_for
        A device. The tensor is then in page-locked host memory, which that device can read and
        write without a staging copy. "cpu" pins nothing.

    Returns
    -------
    Tensor
        A writable tensor from the device's pool.

    Raises
    ------
    ValueError
        If a length is negative, there is no such device, or `pinned_for` comes with a `device`
        other than the CPU.
    TypeError
        If `dtype` is unknown or holds Python objects.
    MemoryError
        If the device has no room.

    Examples
    --------
    >>> rs.empty((2, 3), "bfloat16").strides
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
