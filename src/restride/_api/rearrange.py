"""`rearrange`: an einops pattern and a cast, in one pass."""

import functools
import math
import operator
import re
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from restride._api import any_array
from restride._api.convert import convert, convert_in_graph
from restride._api.stack import stack
from restride._copy.description import as_operand, read_cast
from restride._core._native import TensorBase, convert_if_plain
from restride._core.cast import Rounding
from restride._core.layout import Shape
from restride._core.views import MOST_AXES, relaid, reshaped, transposed
from restride._interop.frameworks import dynamo
from restride._interop.frameworks.registry import NUMPY, framework_of, table_adapter_of
from restride._interop.labels import check_unlabelled
from restride._interop.readers import is_array, read_for
from restride._interop.request import Request
from restride._tensor import Tensor

if TYPE_CHECKING:
    import jax
    import torch

    from restride._api.hints import FromJax, FromTorch

_X = Request("rearrange", "x", is_source=True, may_copy=True)
_NUMBERS = (type(None), int, float)
_OPTIONS = re.compile(r"\b(dtype|scale|shift|saturate|rounding)\b")


@overload
def rearrange(
    x: NDArray[Any], /, pattern: str, dtype: Any = None, **options: Any
) -> NDArray[Any]: ...
@overload
def rearrange(x: Tensor, /, pattern: str, dtype: Any = None, **options: Any) -> Tensor: ...
@overload
def rearrange(
    x: "FromTorch", /, pattern: str, dtype: Any = None, **options: Any
) -> "torch.Tensor": ...
@overload
def rearrange(x: "FromJax", /, pattern: str, dtype: Any = None, **options: Any) -> "jax.Array": ...
@overload
def rearrange(x: Any, /, pattern: str, dtype: Any = None, **options: Any) -> Any: ...
def rearrange(
    x: Any,
    /,
    pattern: str,
    dtype: Any = None,
    *,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
    **lengths: int,
) -> Any:
    """Splits, permutes and merges axes by an einops pattern, and casts in the same pass.

    On a PyTorch tensor it passes the gradient on and works under `torch.compile`. On a JAX array
    it works under `jit`, `grad` and `vmap`.

    Parameters
    ----------
    x
        Any array that `convert` takes. A list of arrays is stacked first, as in einops.
    pattern
        The axes of x, an arrow, and the axes of the result, as in "b h w c -> b c h w". Names in
        parentheses make one axis, and "..." stands for any number of axes.
    dtype
        The dtype of the result. The default is x's.
    scale
        A number or an array by which the values are multiplied before the cast. It broadcasts
        against the result.
    shift
        A number or an array that is added after `scale`.
    saturate
        Clamp values to the finite range of `dtype`, instead of letting them overflow or wrap.
    rounding
        How floats become integers: "trunc" toward zero, or "nearest" with ties to even.
    **lengths
        The lengths of the named axes that x's shape leaves open, such as `p=16`.

    Returns
    -------
    array
        A new dense array in C order, even where einops would give a view. A PyTorch, JAX or CuPy
        array or a Tensor gives its own kind, and anything else a NumPy array.

    Raises
    ------
    ValueError
        If the pattern is malformed or does not fit x. The message names the axis.
    TypeError
        If x is not an array, or its framework lacks `dtype`.

    Examples
    --------
    >>> rs.rearrange(np.arange(6), "(h w) -> w h", h=2)
    array([[0, 3],
           [1, 4],
           [2, 5]])

    >>> images = np.zeros((8, 32, 32, 3), "uint8")
    >>> rs.rearrange(images, "b (h p) (w q) c -> b (h w) (p q c)", "float32", p=16, q=16).shape
    (8, 4, 768)
    """
    if dynamo.is_compiling():
        options = {"scale": scale, "shift": shift, "saturate": saturate, "rounding": rounding}
        return dynamo.run_eagerly(rearrange, x, pattern, dtype, **options, **lengths)
    view = x
    if type(x) is not np.ndarray:
        if scale is not None or shift is not None:
            check_unlabelled(x, scale, shift, "rearrange")
        is_list = isinstance(x, list | tuple) and bool(x) and is_array(x[0])
        if any(map(_is_watched, x)) if is_list else (framework := framework_of(x)).is_watched(x):
            options = {"scale": scale, "shift": shift, "saturate": saturate, "rounding": rounding}
            return convert(_by_einops(x, pattern, lengths), dtype, **options)
        if is_list and any(map(table_adapter_of, set(map(type, x)))):
            framework = NUMPY  # they are read below, where the cast that their nulls meet is known
        elif is_list:
            x = stack(x, kind=(framework := framework_of(x[0])).kind)  # type: ignore[call-overload]
        view = framework.native_view(x)
    if view is not None and type(scale) in _NUMBERS and type(shift) in _NUMBERS:
        # To split an axis is always a view, and so is any shape of the dense result.
        split, axes, shape = _plan_for(view.shape, pattern, lengths)
        parts = view if split is None else view.reshape(split)
        result = convert_if_plain(parts, dtype, axes, "C", scale, shift, saturate, rounding)
        if result is not None:
            result = result if shape is None else result.reshape(shape)
            if view is x:
                return result
            framework.check_dtype(result.dtype, "rearrange")
            return framework.wrap_new(result, "rearrange", x)

    cast = read_cast("rearrange", dtype, scale, shift, saturate, rounding)
    any_array.check_no_gradients(x, scale, shift, "rearrange")
    source = as_operand(read_for(x, _X, cast))
    split, axes, shape = _plan_for(source.shape, pattern, lengths)
    if split is not None:
        source = _reshaped(source, split)
    source = source if axes is None else transposed(source, axes)
    if shape is None:
        return any_array.converted_like(x, source, cast, "C", "rearrange")
    cast = cast.fitted(source.dtype, cast.target_for(source.dtype), shape, "rearrange")
    factors = tuple(_spread(factor, shape, source.shape) for factor in cast.factors)
    cast = cast._replace(factors=factors)
    return any_array.converted_like(x, source, cast, "C", "rearrange", shape)


def _is_watched(x: Any) -> bool:
    return framework_of(x).is_watched(x)


def _rearrange_in_graph(x: Any, /, pattern: str, dtype: Any = None, **given: Any) -> Any:
    if not dynamo.is_tensor(x[0] if isinstance(x, (list, tuple)) and x else x):
        return None
    options = {n: given.pop(n) for n in ("scale", "shift", "saturate", "rounding") if n in given}
    return convert_in_graph(_by_einops(x, pattern, given), dtype, **options)


dynamo.shield(rearrange, _rearrange_in_graph)


def _by_einops(x: Any, pattern: str, lengths: dict[str, int]) -> Any:
    """In the framework's own operations, whose lengths may be symbols."""
    import einops

    _check_pattern(pattern)
    x = list(x) if isinstance(x, tuple) else x
    try:
        return einops.rearrange(x, pattern, **lengths)
    except einops.EinopsError as error:
        shape = (len(x), *x[0].shape) if isinstance(x, list) else tuple(x.shape)
        raise _explain(error, shape, pattern, lengths) from None


def _reshaped(x: TensorBase, shape: Shape) -> TensorBase:
    return relaid(x, *reshaped(x.shape, x.strides, x.dtype.itemsize, shape))


def _spread(factor: TensorBase, shape: Shape, parts: Shape) -> TensorBase:
    """A factor of the result, for the axes that are merged into the result's."""
    return _reshaped(relaid(factor, shape, factor.strides), parts)


class _Plan(NamedTuple):
    """None for a step that is not needed."""

    split: Shape | None
    axes: Shape | None
    shape: Shape | None


def _plan_for(shape: Any, pattern: str, lengths: dict[str, Any]) -> _Plan:
    try:
        return _plan(shape, pattern, **lengths)
    except TypeError:  # of the cache, if an argument has no hash
        return _plan.__wrapped__(shape, pattern, **lengths)


@functools.lru_cache(1024, typed=True)
def _plan(shape: Shape, pattern: str, /, **lengths: Any) -> _Plan:
    from einops import EinopsError, array_api

    _check_pattern(pattern)
    for name, length in lengths.items():
        if not hasattr(length, "__index__") or operator.index(length) < 0:
            raise ValueError(
                f"rearrange: the axis {name!r} has length {length!r}; give an integer, 0 or more"
            )
    shape, lengths = tuple(shape), {name: operator.index(n) for name, n in lengths.items()}
    try:
        steps: _Steps = array_api.rearrange(_Steps(shape), pattern, **lengths)
    except (EinopsError, ZeroDivisionError) as error:
        raise _explain(error, shape, pattern, lengths) from None
    if max(len(steps.split), steps.ndim) > MOST_AXES:
        raise ValueError(f"rearrange: {pattern!r} has over {MOST_AXES} axes; use fewer")
    permuted = steps.split if steps.axes is None else tuple(steps.split[i] for i in steps.axes)
    return _Plan(
        None if steps.split == shape else steps.split,
        steps.axes,
        None if steps.shape == permuted else steps.shape,
    )


class _Steps:
    """An array of the array API standard without values, which notes what einops does to it."""

    def __init__(self, shape: Shape) -> None:
        self.split = self.shape = shape
        self.axes: Shape | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array_namespace__(self) -> type["_Steps"]:
        return _Steps

    def reshape(self, shape: list[int]) -> "_Steps":
        if self.axes is None and self.shape == self.split and _only_splits(self.shape, shape):
            self.split = tuple(shape)
        self.shape = tuple(shape)
        return self

    def permute_dims(self, axes: list[int]) -> "_Steps":
        self.split, self.axes = self.shape, tuple(axes)
        self.shape = tuple(self.shape[axis] for axis in axes)
        return self


def _only_splits(before: Shape, after: list[int]) -> bool:
    """Whether every boundary between axes is still one."""
    starts = {math.prod(after[:count]) for count in range(len(after) + 1)}
    return all(math.prod(before[:count]) in starts for count in range(len(before)))


def _check_pattern(pattern: Any) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"rearrange: pattern must be text, such as 'h w -> w h', not {pattern!r}")
    if pattern.count("->") != 1:
        raise ValueError(f"rearrange: {pattern!r} needs one '->'; write it as in 'h w -> w h'")
    if found := _OPTIONS.search(pattern):
        raise ValueError(f"rearrange: the axis {found[0]!r} has the name of an option; rename it")


def _explain(error: Exception, shape: Shape, pattern: str, lengths: dict[str, int]) -> ValueError:
    """einops gives the lengths that do not fit, but not the axis."""
    opening = f"rearrange: {pattern!r} does not fit x of shape {shape}"
    groups = re.findall(r"\([^()]*\)|[^\s()]+", pattern.partition("->")[0])
    if "..." in groups:
        at = groups.index("...")
        groups[at : at + 1] = ["..."] * (len(shape) - len(groups) + 1)
    reason = str(error).rpartition("\n")[2].strip().rstrip(".")
    if len(groups) == len(shape) and (reason.startswith("Shape") or "zero" in reason):
        for axis, (group, length) in enumerate(zip(groups, shape, strict=True)):
            names = group.strip("()").split()
            given = {name: lengths[name] for name in names if name in lengths}
            product, is_open = math.prod(given.values()), bool({*names} - {*given, "1"})
            if (not product or length % product) if is_open else length != product:
                listed = ", ".join(f"{name}={n}" for name, n in given.items()) or "length 1"
                return ValueError(
                    f"{opening}: axis {axis}, {group}, has length {length}, which does not suit "
                    f"{listed}; change the lengths, or crop x"
                )
    return ValueError(f"{opening}: {reason}; change the pattern or its lengths")
