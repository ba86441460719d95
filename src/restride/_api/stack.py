"""`stack`: many arrays, or trees of them, into one batch."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from restride._api.samples import Column, columns_of, is_leaf
from restride._api.stacker import Options, Stacker, allocate_shared, request_for
from restride._api.trees import is_float
from restride._copy.description import read_call
from restride._core._native import collate_if_plain, stack_if_plain
from restride._core.cast import Rounding
from restride._core.dtypes import as_dtype
from restride._core.layout import normalize_axes
from restride._core.tree import flatten
from restride._interop.containers import open_node
from restride._interop.frameworks import dynamo
from restride._interop.frameworks.pytorch import is_in_worker
from restride._interop.frameworks.registry import Kind, check_kind
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import DeviceLike, usable_device
from restride._runtime.stream import Stream, blocks_on_host
from restride._tensor import Tensor

if TYPE_CHECKING:
    import jax
    import torch

    from restride._api.hints import Array


class _Keywords(TypedDict, total=False):
    """For the overloads, which differ in the other arguments."""

    device: DeviceLike
    axes: Sequence[int] | None
    scale: Any
    shift: Any
    saturate: bool
    rounding: Rounding
    stream: Stream | object | None
    non_blocking: bool
    borrow: bool
    pad: float | None


@overload
def stack(
    arrays: Iterable["Array"],
    dtype: Any = None,
    *,
    kind: Literal["numpy"],
    **options: Unpack[_Keywords],
) -> NDArray[Any]: ...
@overload
def stack(
    arrays: Iterable["Array"],
    dtype: Any = None,
    *,
    kind: Literal["torch"],
    **options: Unpack[_Keywords],
) -> "torch.Tensor": ...
@overload
def stack(
    arrays: Iterable["Array"],
    dtype: Any = None,
    *,
    kind: Literal["jax"],
    **options: Unpack[_Keywords],
) -> "jax.Array": ...
@overload
def stack(
    arrays: Iterable["Array"],
    dtype: Any = None,
    *,
    kind: Literal["tensor"] | None = None,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def stack(
    arrays: Iterable[Any], dtype: Any = None, *, kind: Kind = None, **options: Unpack[_Keywords]
) -> Any: ...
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
    pad: float | None = None,
) -> Any:
    """Makes one batch of many arrays, or of many samples that hold arrays.

    For arrays this is `np.stack(arrays).transpose(axes)` and a cast, in one pass over memory.
    Samples that are dicts, tuples or dataclasses give one such container of batches, so `stack`
    can be the `collate_fn` of a PyTorch `DataLoader`. In a loader's worker, the batch is written
    straight into shared memory.

    Parameters
    ----------
    arrays
        The arrays, of any kinds, strides and devices, or samples with one structure. In a sample,
        numbers and lists of numbers become arrays too. Text and other objects are put in a list.
    dtype
        The dtype of the result. The default is NumPy's common dtype of the arrays. In samples with
        several leaves, this and the other options of the cast apply to the arrays of floats and
        of 8-bit or 16-bit integers, and with `axes` only to those with that many axes.
    device
        Where the result goes. The default is the device of the arrays.
    axes
        The order of the result's axes, where 0 is the new one. `(0, 3, 1, 2)` turns images with
        their channels last into a batch with its channels first.
    scale
        A number or an array by which the values are multiplied before the cast. It broadcasts
        against the result.
    shift
        A number or an array that is added after `scale`.
    saturate
        Clamp values to the finite range of `dtype`, instead of letting them overflow or wrap.
    rounding
        How floats become integers: "trunc" toward zero, or "nearest" with ties to even.
    stream
        The stream on which a device's copies run. The default is the device's own.
    non_blocking
        Return as soon as the copies are queued. Whatever reads the result waits for them.
    borrow
        With `non_blocking`, your promise not to change the arrays until the copies are done.
    kind
        The framework of the result: "numpy", "torch", "jax", "cupy" or "tensor". None gives
        Tensors too, but takes a sample such as `(1, 2)` for one array, as NumPy does.
    pad
        A number with which shorter arrays are filled up to the longest, at the end of each axis.
        It is not scaled. Without it, the arrays must have one shape.

    Returns
    -------
    array or container
        A new dense array in C order, or a container like the samples with such an array for each
        of their arrays. No gradient flows through it.

    Raises
    ------
    ValueError
        If `arrays` is empty, if the samples differ in structure, if the shapes differ and there is
        no `pad`, or if the dtype cannot hold `pad`. The message names the sample and the path.
    TypeError
        If the arrays have no common dtype, or the framework lacks the result's.

    Examples
    --------
    >>> image = np.zeros((256, 256, 3), "uint8")
    >>> crops = [image[:224, :224], image[32:, 32:]]
    >>> rs.stack(crops, "float32", axes=(0, 3, 1, 2), scale=1 / 255).shape
    (2, 3, 224, 224)

    >>> samples = [{"ids": [5, 6], "name": "a"}, {"ids": [7], "name": "b"}]
    >>> rs.stack(samples, kind="numpy", pad=0)
    {'ids': array([[5, 6],
           [7, 0]]), 'name': ['a', 'b']}
    """
    if dynamo.is_compiling():
        given = Options(dtype, axes, scale, shift, saturate, rounding)._asdict()
        given |= {"stream": stream, "non_blocking": non_blocking, "borrow": borrow}
        return dynamo.run_eagerly(stack, arrays, device=device, kind=kind, pad=pad, **given)
    is_plain, is_shared = blocks_on_host(device, stream, non_blocking, borrow), is_in_worker()
    if is_plain and not is_shared:
        stacked = stack_if_plain(arrays, dtype, axes, scale, shift, saturate, rounding, kind, pad)
        if stacked is not None:
            return stacked
    is_uncast = saturate is False and type(rounding) is str and rounding == "trunc"
    if is_plain and is_uncast and dtype is axes is scale is shift is None:
        allocate = functools.partial(allocate_shared, kind) if is_shared else None
        if (stacked := collate_if_plain(arrays, kind, pad, allocate)) is not None:
            return stacked
    options = Options(dtype, axes, scale, shift, saturate, rounding)
    call = read_call("stack", stream, non_blocking, borrow)
    to = None if device is None else usable_device(device, "stack")
    framework, samples = check_kind(kind, to, "stack"), _listed(arrays)
    if pad is not None and not isinstance(pad, numbers.Number | np.generic):
        raise TypeError(
            f"stack: pad must be a number, such as 0, not {pad!r}; "
            "stack a field that needs another in a call of its own"
        )
    stacker = Stacker(to, framework, pad, call, is_plain, is_shared and is_plain)
    if kind is None and pad is None and _is_one_array(samples[0], dtype):
        return stacker.stack([(Column((), samples, "arrays"), options)])[0]
    columns, build = columns_of(samples)
    return build(iter(stacker.stack(_with_options(columns, options))))


def _listed(arrays: Any) -> list[Any]:
    is_unordered = type(arrays) is not list and isinstance(arrays, str | bytes | Mapping | set)
    if is_unordered or not hasattr(type(arrays), "__iter__"):
        raise TypeError(
            f"stack: arrays must be a sequence of arrays, not {type(arrays).__name__}; pass a list"
        )
    if not (samples := list(arrays)):
        raise ValueError("stack: arrays is empty, so the result has no shape; pass at least one")
    return samples


def _is_one_array(sample: Any, dtype: Any) -> bool:
    """Without `kind` and `pad`, whatever NumPy makes one array of is one: text, or a pair."""
    if is_leaf(sample):
        return True
    if not isinstance(sample, list | tuple):
        return False
    leaves = [leaf for _, leaf in flatten(sample, "stack", _open_sequence)[0]]
    parts = [part for part in sample if hasattr(part, "shape") or np.isscalar(part)]
    if any((leaf is None and dtype is None) or not is_leaf(leaf) for leaf in leaves):
        return False
    if len({tuple(getattr(part, "shape", ())) for part in parts}) > 1:  # as an image and its label
        return False
    try:
        read(sample, request_for((), 0))
    except ValueError:
        return False
    return True


def _open_sequence(node: Any) -> Any:
    return open_node(node) if isinstance(node, list | tuple) else None


def _example_of(column: Column) -> ArrayOrTensor:
    """An item with the column's sort of dtype. An empty one has none; 0 beside 0.5 is a float."""
    path, items, holds = column
    if holds == "numbers":
        numbers: Any = read(list(items), request_for(path, 0))
        return numbers[0, ...]  # type: ignore[no-any-return]
    found = (read(item, request_for(path, index)) for index, item in enumerate(items))
    if (first := next(found)).nbytes and type(items[0]) is not list:
        return first
    filled = [item for item in (first, *found) if item.nbytes] or [first]
    return next((item for item in filled if is_float(item.dtype)), filled[0])


def _with_options(columns: list[Column], options: Options) -> list[tuple[Column, Options]]:
    """In a tree, the options are for the measurements, and not for labels, tokens and masks."""
    axes, is_scaled = options.axes, options.scale is not None or options.shift is not None
    casts = is_scaled or options.dtype is not None or options.saturate is not False
    if len(columns) == 1 and columns[0].holds != "other":
        return [(columns[0], options)]
    if not casts and axes is None:
        return [(column, options) for column in columns]
    is_integral = options.dtype is not None and as_dtype(options.dtype, "stack").kind in "iu"
    rank = None if axes is None else len(normalize_axes(axes, len(axes), "stack")) - 1

    def options_for(column: Column) -> Options:
        if column.holds == "other":
            return Options()
        first = _example_of(column)
        if rank not in (None, first.ndim):
            return Options()
        is_integer, is_measured = first.dtype.kind in "iu", is_float(first.dtype)
        is_measured |= is_integer and first.dtype.itemsize <= 2 and first.ndim > 0
        if is_scaled:
            is_cast = is_measured and first.ndim > 0
        else:
            is_cast = is_integer if is_integral else is_measured
        return options if is_cast else Options(axes=axes)

    chosen = [options_for(column) for column in columns]
    if not any(each is options if casts else each.axes is not None for each in chosen):
        hint = "" if axes is None else "count the batch as axis 0, as in axes=(0, 3, 1, 2), or "
        raise ValueError(
            "stack: no array in the samples is one that dtype, axes, scale and shift apply to; "
            f"{hint}leave them out, and convert the arrays that you mean"
        )
    return list(zip(columns, chosen, strict=True))
