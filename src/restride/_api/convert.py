"""`convert` and `copyto`."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from restride._core._native import (
    convert_if_plain,
    copy_if_plain,
    copy_tensor_if_plain,
    copy_tree_if_plain,
)
from restride._core.cast import Casting, Rounding, check_casting
from restride._core.layout import Order
from restride._interop.frameworks import dynamo
from restride._runtime.event import DONE, Event

if TYPE_CHECKING:
    from restride._runtime.stream import Stream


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
    api = _trees() if general.is_container(dst) else general
    event: Event = api.copyto(dst, src, cast, casting, call)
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
