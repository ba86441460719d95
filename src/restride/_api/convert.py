"""`convert` and `copyto`."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from restride._core._native import copy_if_plain
from restride._core.casting import Casting, Rounding, cast_options, check_casting
from restride._core.dtypes import as_dtype
from restride._core.layout import Order, normalize_axes
from restride._runtime.event import DONE, Event
from restride._transfer.host import copy_into, dense_copy, scaling_of

if TYPE_CHECKING:
    from restride._runtime.stream import Stream

_PLAIN = frozenset({type(None), int, float, np.float32, np.float64, np.ndarray})  # as factors


def convert(
    x: Any,
    dtype: Any = None,
    *,
    axes: Sequence[int] | None = None,
    order: Order = "C",
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
) -> Any:
    """A new dense `x.transpose(axes)`, cast to `dtype`, in one pass.

    >>> convert(np.zeros((480, 640, 3), "uint8"), "float32", axes=(2, 0, 1)).shape
    (3, 480, 640)

    `axes=None` keeps the axes as they are. `order` is the result's layout in memory: "C", "F",
    "K" (as the source), or its axes from slowest to fastest. `x * scale + shift` comes before the
    cast; both are numbers, or any arrays that broadcast against the result. `saturate` clamps to
    the target's finite range. `rounding` applies from floats to integers.

    x is anything that `asarray` takes. A PyTorch, JAX or CuPy array or a Tensor gives its own
    kind, and everything else a NumPy array. On a device the copy is queued, and the call returns.
    """
    options = cast_options(saturate, rounding, "convert")
    if type(x) is not np.ndarray or type(scale) not in _PLAIN or type(shift) not in _PLAIN:
        if isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ())):
            from restride._api import dask

            return dask.convert(
                x, dtype, axes, order, scale, shift, saturate=saturate, rounding=rounding
            )
        return _any_array().convert(x, dtype, axes, order, options, scale, shift)
    if axes is not None:
        x = x.transpose(normalize_axes(axes, x.ndim, "convert"))
    if dtype is not None:
        dtype = as_dtype(dtype, "convert")
    target = x.dtype if dtype is None else dtype
    scaling = scaling_of(scale, shift, x.dtype, target, x.shape, "convert")
    return dense_copy(x, dtype, order, options, "convert", scaling)


def copyto(
    dst: Any,
    src: Any,
    *,
    casting: Casting = "same_kind",
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
    stream: "Stream | object | None" = None,
    non_blocking: bool = False,
    borrow: bool = False,
) -> Event:
    """NumPy's `copyto`: writes `src`, broadcast and cast, into `dst`, on any devices.

    >>> columns = np.empty((3, 2), "float16")
    >>> copyto(columns, np.ones((2, 3)).T).is_done
    True

    If the two overlap, the result is that of copying `src` first. After an error, `dst` is
    untouched. `scale`, `shift`, `saturate` and `rounding` are as in `convert`.

    `dst` is anything writable that `view` takes, and `src` anything that `asarray` takes. Or
    they are trees of the same structure: nested dicts, lists and tuples, copied leaf by leaf.

    `non_blocking=True` returns once the copy is queued on `stream`, and gives the same result:
    host memory that other code can reach is finished with first. `borrow=True` skips that, as a
    promise to leave such memory alone until the event is done.
    """
    if stream is None and non_blocking is False and borrow is False:
        if scale is None and shift is None:
            if copy_if_plain(dst, src, casting, saturate, rounding):
                return DONE
        elif type(dst) is type(src) is np.ndarray and {type(scale), type(shift)} <= _PLAIN:
            check_casting(casting, "copyto")
            options = cast_options(saturate, rounding, "copyto")
            scaling = scaling_of(scale, shift, src.dtype, dst.dtype, dst.shape, "copyto")
            copy_into(dst, src, casting, options, "copyto", scaling)
            return DONE
    api = _trees() if _is_tree(type(dst)) else _any_array()  # type: ignore[arg-type]
    job = api.job_of("copyto", casting, saturate, rounding, non_blocking, borrow)
    event: Event = api.copyto(dst, src, scale, shift, job, stream)
    return event


@functools.lru_cache(256)
def _is_tree(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


@functools.cache
def _any_array() -> Any:
    """Loaded on first use: a program with only NumPy arrays needs no tensors or devices."""
    from restride._api import any_array

    return any_array


@functools.cache
def _trees() -> Any:
    from restride._api import trees

    return trees
