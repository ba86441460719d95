"""`convert` as the operator `restride::convert`, for compilers, tracers, `vmap` and autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from restride._core.cast import cast_options
from restride._core.dtypes import as_dtype
from restride._core.layout import memory_order, normalize_axes, order_of
from restride._interop.frameworks.dynamo import while_compiling

_NAME = "restride::convert"
# Without an `order`, the result is laid out as the permuted source is.
_SCHEMA = (
    "(Tensor x, ScalarType dtype, int[] axes, int[]? order, Tensor? scale, Tensor? shift, "
    "bool saturate, bool round_to_nearest) -> Tensor"
)


@functools.cache
def define(convert_now: Callable[..., Any]) -> None:
    """Not by `torch.library.custom_op`, whose first call takes seconds to import the compiler."""

    def run(x: Any, dtype: Any, axes: Any, order: Any, *cast: Any) -> Any:
        scale, shift, saturate, round_to_nearest = cast
        order, rounding = "K" if order is None else order, ("trunc", "nearest")[round_to_nearest]
        with torch.no_grad():
            return convert_now(x, dtype, axes, order, scale, shift, saturate, rounding)

    torch.library.define(_NAME, _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(_NAME, "default", run)
    torch.library.impl(_NAME, "Meta", _describe_result)  # `register_fake` searches all modules
    torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
    torch.library.register_vmap(_NAME, _convert_batch)


def convert(
    x: Any, dtype: Any, axes: Any, order: Any, scale: Any, shift: Any, saturate: Any, rounding: Any
) -> Any:
    """Dynamo reads this, and the operator has been defined."""
    target, axes, order, options = _read_options(x.dim(), dtype, axes, order, saturate, rounding)
    factors = _as_factor(scale, "scale"), _as_factor(shift, "shift")
    arguments = x, x.dtype if target is None else target, axes, order, *factors, *options
    if not torch.compiler.is_compiling() and _needs_function():
        return _Differentiable.apply(*arguments)
    return torch.ops.restride.convert.default(*arguments)


@while_compiling
def _read_options(
    ndim: int, dtype: Any, axes: Any, order: Any, saturate: Any, rounding: Any
) -> tuple[Any, ...]:
    if dtype is not None:
        wanted = as_dtype(dtype, "convert")
        dtype = getattr(torch, wanted.name, None)
        if not isinstance(dtype, torch.dtype) or not wanted.isnative or "int4" in wanted.name:
            raise TypeError(f"convert: PyTorch has no dtype {wanted}; cast to another dtype")
    axes = normalize_axes(range(ndim) if axes is None else axes, ndim, "convert")
    is_kept = isinstance(order, str) and order == "K"
    order = None if is_kept else memory_order(order, (1,) * ndim, (), "convert")
    return dtype, axes, order, tuple(cast_options(saturate, rounding, "convert"))


def _as_factor(value: Any, name: str) -> Any:
    if value is None or isinstance(value, torch.Tensor):
        _check_constant(value, name)
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return torch.full((), value, dtype=torch.int64, device="cpu")
    if isinstance(value, (int, float)):  # the Dynamo of 2.8 cannot read a union
        return torch.full((), float(value), dtype=torch.float64, device="cpu")
    if isinstance(value, (list, tuple)):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value)
    if isinstance(value, np.ma.MaskedArray) or (array := np.asarray(value)).dtype.kind in "cOSU":
        raise TypeError(f"convert: {name} must be real numbers without a mask; pass a tensor")
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "i" else np.float64))


def _check_constant(factor: Any, name: str) -> None:
    if factor is None:
        return
    has_tangent = (
        not torch.compiler.is_compiling()
        and torch.autograd.forward_ad.unpack_dual(factor).tangent is not None
    )
    if has_tangent or (factor.requires_grad and torch.is_grad_enabled()):
        found = "has a tangent" if has_tangent else "requires grad"
        raise ValueError(
            f"convert: {name} {found}, and only x gets a gradient; pass {name}.detach(), or "
            "apply it with PyTorch's own operators"
        )


def _describe_result(x: Any, dtype: Any, axes: Sequence[int], order: Any, *_: Any) -> Any:
    source = x.permute(axes)
    if order is None:  # not through the cache: lengths may be symbols
        order = order_of.__wrapped__(source.shape, source.stride())
    return torch.empty_permuted(source.shape, order, dtype=dtype, device=x.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, ctx.target, ctx.axes, ctx.order, scale, *_ = inputs
    ctx.source = x.dtype
    ctx.save_for_backward(scale)
    ctx.save_for_forward(scale)


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    """The reverse conversion. As in PyTorch's own casts, rounding counts as no change."""
    if any(ctx.needs_input_grad[4:6]):  # in a graph that was recorded while they needed none
        raise RuntimeError("convert: only x gets a gradient; detach scale and shift")
    back = [list(ctx.axes).index(axis) for axis in range(len(ctx.axes))]
    (scale,) = ctx.saved_tensors
    if scale is not None:
        scale = scale[(None,) * (len(back) - scale.dim())].permute(back)
    if gradient.is_complex() and not ctx.source.is_complex:
        gradient = gradient.real
    return _linear(gradient, ctx.source, back, None, scale), *[None] * 7


def _linear(x: Any, dtype: Any, axes: Any, order: Any, scale: Any) -> Any:
    is_plain = torch.compiler.is_compiling() or not _needs_function()
    operator = torch.ops.restride.convert.default if is_plain else _Differentiable.apply
    return operator(x, dtype, axes, order, scale, None, False, False)


def _needs_function() -> bool:
    """`torch.func` and forward mode cannot use the gradient that is registered for an operator."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return bool(is_dual or torch._C._are_functorch_transforms_active())


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True
    setup_context, backward = staticmethod(_remember), staticmethod(_backward)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return torch.ops.restride.convert.default(*arguments)

    @staticmethod
    def jvp(ctx: Any, tangent: Any, *_: Any) -> Any:
        if not (ctx.target.is_floating_point or ctx.target.is_complex):
            return None
        return _linear(tangent, ctx.target, ctx.axes, ctx.order, *ctx.saved_tensors)


def _convert_batch(info: Any, places: tuple[Any, ...], *arguments: Any) -> tuple[Any, int]:
    """`vmap`'s axis goes first, in the source, the factors and the result."""
    x, dtype, axes, order, scale, shift, *options = arguments
    x = x.expand(info.batch_size, *x.shape) if places[0] is None else x.movedim(places[0], 0)

    def batched(factor: Any, place: int | None) -> Any:
        if place is None:
            return factor
        return factor.movedim(place, 0)[(slice(None), *[None] * (x.dim() - factor.dim()))]

    axes, order = (
        [0, *(a + 1 for a in each)] if each is not None else None for each in (axes, order)
    )
    factors = batched(scale, places[4]), batched(shift, places[5])
    return torch.ops.restride.convert.default(x, dtype, axes, order, *factors, *options), 0
