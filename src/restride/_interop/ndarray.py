"""NumPy arrays, and whatever NumPy can make one of."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.errors import CopyNeededError, NotAnArrayError
from restride._interop.masks import check_unmasked
from restride._interop.request import ArrayOrTensor, Request


def read(x: Any, request: Request) -> NDArray[Any]:
    if type(x) is np.ndarray:
        return x
    check_unmasked(x, request)
    return np.asarray(x)


def read_values(x: Any, request: Request) -> NDArray[Any]:
    """Numbers, strings, lists, and objects with `__array__`."""
    if not request.is_source:
        raise NotAnArrayError(
            f"{request} must be an array that can share its memory, not {type(x).__name__}; "
            + request.advise("make one of it with asarray")
        )
    if request.may_copy:
        return read(np.asanyarray(x), request)
    try:
        return read(np.array(x, copy=False, subok=True), request)
    except ValueError as error:
        raise CopyNeededError(
            f"{request} is a {type(x).__name__} that cannot share its memory; leave copy=False out"
        ) from error


def as_tensor(found: ArrayOrTensor, subject: object) -> TensorBase:
    if isinstance(found, TensorBase):
        return found
    tensor = _native.from_ndarray(found)
    if tensor is None:
        raise not_plain_error(subject, found.dtype)
    return tensor


def not_plain_error(subject: object, dtype: np.dtype[Any]) -> TypeError:
    return TypeError(
        f"{subject} has dtype {dtype}, but a Tensor's elements are plain bytes; "
        "cast it to a numeric dtype, or keep it in NumPy, where convert and copyto take it"
    )


def adopt(array: NDArray[Any], operation: str) -> TensorBase:
    """A tensor over a new array, which the caller forgets: nobody else can reach it."""
    tensor = as_tensor(array, f"{operation}: the result")
    tensor._storage.is_foreign, tensor._storage.nbytes = False, array.nbytes
    return tensor


def as_ndarray(found: ArrayOrTensor, subject: object, *, writes: bool) -> NDArray[Any]:
    """The memory itself, once it is safe to touch. Read-only unless the caller `writes`."""
    if not isinstance(found, TensorBase):
        return found
    check_on_host(found, subject)
    return _native.to_ndarray(found, writes)


def check_on_host(tensor: TensorBase, subject: object) -> None:
    if not tensor._storage.is_host:
        raise BufferError(
            f"{subject} is on {tensor._storage.place}, and the host cannot read that memory; "
            "move it with to('cpu')"
        )
