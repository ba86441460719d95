"""`convert` and `copyto`."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from restride._core._native import (
    call_if_warm,
    convert_if_plain,
    copy_if_plain,
    copy_tensor_if_plain,
    copy_tree_if_plain,
    warm_calls,
)
from restride._core.cast import Casting, Rounding, check_casting
from restride._core.layout import Order
from restride._interop.frameworks import dynamo
from restride._runtime.event import DONE, Event

if TYPE_CHECKING:
    import jax
    import torch
    from numpy.typing import NDArray

    from restride._api.hints import FromJax, FromTorch
    from restride._runtime.stream import Stream
    from restride._tensor import Tensor


class _Keywords(TypedDict, total=False):
    axes: Sequence[int] | None
    order: Order
    scale: Any
    shift: Any
    saturate: bool
    rounding: Rounding


@overload
def convert(
    x: "NDArray[Any]", dtype: Any = None, **options: Unpack[_Keywords]
) -> "NDArray[Any]": ...
@overload
def convert(x: "Tensor", dtype: Any = None, **options: Unpack[_Keywords]) -> "Tensor": ...
@overload
def convert(x: "FromTorch", dtype: Any = None, **options: Unpack[_Keywords]) -> "torch.Tensor": ...
@overload
def convert(x: "FromJax", dtype: Any = None, **options: Unpack[_Keywords]) -> "jax.Array": ...
@overload
def convert(x: Any, dtype: Any = None, **options: Unpack[_Keywords]) -> Any: ...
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
    """Copies an array to a new layout and dtype in one pass, on the device where it is.

    The result is a dense `x.transpose(axes)`, scaled, shifted and cast. On a device the copy is
    queued and the call returns; whatever reads the result waits for it. To move an array to
    another device, use `to`.

    Parameters
    ----------
    x
        An array of any library, a table, or anything else that `asarray` takes.
    dtype
        The result's dtype: a name such as "bfloat16", or NumPy's or PyTorch's dtype object. By
        default it is that of `x`.
    axes
        The axes of `x` in their new order. By default they stay as they are.
    order
        The result's layout in memory: "C", "F", "K" (as in `x`), or its axes from the slowest to
        the fastest.
    scale
        A number, or an array that broadcasts against the result. The values are multiplied by it
        before the cast.
    shift
        Like `scale`, and added after it.
    saturate
        Clamp to the finite range of `dtype`. Otherwise floats overflow to infinity, and integers
        wrap.
    rounding
        How floats become integers: "trunc" (towards zero) or "nearest" (ties to even).

    Returns
    -------
    array
        A new array that shares no memory with `x`. A PyTorch, JAX, CuPy or Dask array or a
        `Tensor` gives its own kind. Any other array gives a NumPy array, or a `Tensor` if it is
        on a GPU.

    Raises
    ------
    TypeError
        If `x` is not an array, has a mask that would be lost, or cannot be cast to `dtype`, or if
        its library lacks `dtype`.
    ValueError
        If `axes` or `order` does not name each axis once, or a factor does not broadcast.

    Examples
    --------
    >>> image = np.full((480, 640, 3), 51, "uint8")
    >>> planes = rs.convert(image, "float32", axes=(2, 0, 1), scale=1 / 255)
    >>> planes.shape, round(float(planes[0, 0, 0]), 3)
    ((3, 480, 640), 0.2)
    >>> rs.convert([-3.5, 2.5, 300.0], "uint8", rounding="nearest")
    array([  0,   2, 255], dtype=uint8)
    """
    if warm_calls:
        warm = dtype, axes, order, scale, shift, saturate, rounding
        if (result := call_if_warm(None, x, warm, None)) is not None:
            return result
    result = convert_if_plain(x, dtype, axes, order, scale, shift, saturate, rounding)
    if result is not None:
        return result
    if dynamo.is_compiling():
        options = {"scale": scale, "shift": shift, "saturate": saturate, "rounding": rounding}
        return dynamo.run_eagerly(convert, x, dtype, axes=axes, order=order, **options)
    if isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ())):
        from restride._api import dask

        return dask.convert(
            convert, x, dtype, axes, order, scale, shift, saturate=saturate, rounding=rounding
        )
    arguments = x, dtype, axes, order, scale, shift, saturate, rounding
    return _any_array().convert(_convert_unwatched, *arguments)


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
    """Writes `src`, broadcast and cast, into `dst`. The two may be on any devices.

    This is `numpy.copyto` for the arrays of any library. If the two overlap, the result is that
    of copying `src` first. If the call refuses its arguments, `dst` is untouched.

    Parameters
    ----------
    dst
        A writable array that `view` takes, or a tree of them: nested dicts, lists and tuples.
    src
        Anything that `asarray` takes, or a tree with the structure of `dst`.
    casting
        Which casts are allowed, as in NumPy: "no", "equiv", "safe", "same_kind" or "unsafe".
    scale
        A number, or an array that broadcasts against `dst`. The values are multiplied by it before
        the cast.
    shift
        Like `scale`, and added after it.
    saturate
        Clamp to the finite range of the dtype of `dst`.
    rounding
        How floats become integers: "trunc" (towards zero) or "nearest" (ties to even).
    stream
        The stream to run on: a `Stream`, or a CUDA stream of PyTorch or CuPy. By default it is the
        device's default stream.
    non_blocking
        Return once the copy is queued. The result is the same: host memory that other code can
        reach is finished with before the call returns.
    borrow
        With `non_blocking`, a promise to leave both arrays alone until the event is done. The
        copy may then use them after the call has returned.

    Returns
    -------
    Event
        The end of the copy. After a blocking call it is done already.

    Raises
    ------
    TypeError
        If an argument is not an array, or `casting` forbids the cast.
    ValueError
        If `dst` is read-only or overlaps itself, the shapes or the trees do not match, or `stream`
        belongs to another device.
    RuntimeError
        If a device refuses the copy, or the copy that wrote `src` has failed.

    Examples
    --------
    >>> columns = np.empty((3, 2), "float16")
    >>> rs.copyto(columns, np.arange(6.0).reshape(2, 3).T).is_done
    True
    >>> columns[1]
    array([1., 4.], dtype=float16)
    """
    if warm_calls:
        warm = casting, scale, shift, saturate, rounding, non_blocking, borrow
        queued: Event | None = call_if_warm(dst, src, warm, stream)
        if queued is not None:
            if not non_blocking:
                queued.wait()
            return queued
    # Without `borrow`, even a non-blocking call has finished with such arrays when it returns.
    if stream is None and type(non_blocking) is bool and borrow is False:
        if copy_if_plain(dst, src, casting, saturate, rounding, scale, shift):
            return DONE
        if not non_blocking and copy_tensor_if_plain(
            dst, src, casting, saturate, rounding, scale, shift
        ):
            return DONE
        if copy_tree_if_plain(dst, src, casting, saturate, rounding, scale, shift):
            return DONE
    if dynamo.is_compiling():
        options = {"scale": scale, "shift": shift, "saturate": saturate, "rounding": rounding}
        options |= {"stream": stream, "non_blocking": non_blocking, "borrow": borrow}
        done: Event = dynamo.run_eagerly(copyto, dst, src, casting=casting, **options)
        return done
    general = _any_array()
    check_casting(casting, "copyto")
    scale, shift = general.placed(src, None, scale, shift, "copyto")
    is_blocking = stream is None and type(non_blocking) is bool and borrow is False
    if is_blocking and general.tables.copyto(dst, src, casting, scale, shift, saturate, rounding):
        return DONE
    cast = general.read_cast("copyto", None, scale, shift, saturate, rounding)
    call = general.read_call("copyto", stream, non_blocking, borrow)
    if general.is_container(dst):
        event: Event = _trees().copyto(dst, src, cast, casting, call)
    else:
        given = casting, scale, shift, saturate, rounding, non_blocking, borrow
        event = general.copyto(dst, src, cast, casting, call, given)
    return event


def convert_in_graph(
    x: Any,
    dtype: Any = None,
    *,
    axes: Any = None,
    order: Any = "C",
    scale: Any = None,
    shift: Any = None,
    saturate: Any = False,
    rounding: Any = "trunc",
) -> Any:
    """What `torch.compile` reads in place of `convert`. None for all but its own tensors."""
    if not dynamo.is_tensor(x):
        return None
    define_operator()
    from restride._interop.frameworks import pytorch_operator

    return pytorch_operator.convert(x, dtype, axes, order, scale, shift, saturate, rounding)


def _convert_unwatched(*arguments: Any) -> Any:
    result = convert_if_plain(*arguments)
    return _any_array().convert_now(*arguments) if result is None else result


@dynamo.while_compiling
def define_operator() -> None:
    from restride._interop.frameworks import pytorch_operator

    pytorch_operator.define(_convert_unwatched)


dynamo.shield(convert, convert_in_graph)
dynamo.shield(copyto)
if hasattr(getattr(sys.modules.get("torch"), "library", None), "register_vmap"):
    define_operator()  # so that a saved graph which has it can be loaded


@functools.cache
def _any_array() -> Any:
    """Loaded on first use: a program with only NumPy arrays needs no tensors or devices."""
    from restride._api import any_array

    return any_array


@functools.cache
def _trees() -> Any:
    from restride._api import trees

    return trees
