"""`convert` on a Dask array. It is imported only once the caller has handed over such an array."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride._api.factors import whole_factor
from restride._core.dtypes import DType
from restride._core.layout import Order, Shape, normalize_axes


def convert(
    convert_array: Callable[..., Any],
    x: Any,
    dtype: Any,
    axes: Sequence[int] | None,
    order: Order,
    scale: Any,
    shift: Any,
    **cast: Any,
) -> Any:
    """A lazy array that calls `convert_array` on each block of x. Bad options are refused now."""
    import dask.array as da

    stored = tuple(range(x.ndim))
    axes = stored if axes is None else normalize_axes(axes, x.ndim, "convert")
    given = {name: v for name, v in {"scale": scale, "shift": shift}.items() if v is not None}
    options: dict[str, Any] = {"axes": axes, "order": order, **cast}
    sample = da.utils.meta_from_array(x)
    # A 0-d sample holds whatever its memory did, which might not parse.
    sample = sample if x.ndim else np.zeros((), x.dtype)
    trial: dict[str, Any] = dict.fromkeys(given, 1)
    meta = convert_array(sample, dtype, **options, **trial)

    chunks = tuple(x.chunks[axis] for axis in axes)
    operands: list[Any] = []
    for name, value in given.items():
        factor = _in_blocks(value, name, chunks, meta.dtype)
        operands += [factor, axes if isinstance(factor, da.Array) else None]
    return da.blockwise(
        functools.partial(
            _convert_block,
            functools.partial(convert_array, dtype=meta.dtype, **options),
            tuple(given),
        ),
        axes,
        x,
        stored,
        *operands,
        meta=meta,
        token="restride-convert",
        align_arrays=False,
        adjust_chunks=dict(zip(axes, chunks, strict=True)),
    )


# Workers find this by its name, so they need Restride too.
def _convert_block(
    convert_array: Callable[..., Any], names: tuple[str, ...], x: Any, *factors: Any
) -> Any:
    x = np.asarray(x) if isinstance(x, np.generic) else x
    return convert_array(x, **dict(zip(names, factors, strict=True)))


def _in_blocks(value: Any, name: str, chunks: tuple[Shape, ...], target: DType) -> Any:
    """One number, or a Dask array that is cut as the result is, on the axes where it varies."""
    import dask.array as da

    shape = tuple(map(sum, chunks))
    lengths = tuple(getattr(value, "shape", None) or np.shape(value))
    lengths = (1,) * (len(shape) - len(lengths)) + lengths
    if any(n != 1 and math.isnan(n + m) for n, m in zip(lengths, shape, strict=False)):
        raise ValueError(
            f"convert: {name} varies along an axis whose length Dask does not know yet; "
            "call compute_chunk_sizes() first"
        )
    cuts = tuple((1,) if n == 1 else cut for n, cut in zip(lengths, chunks, strict=False))
    if isinstance(value, da.Array):
        stand_in = np.broadcast_to(np.ones((), value.dtype), value.shape)
        whole_factor(stand_in, name, shape, target, "convert")
        return value[(None,) * (len(shape) - value.ndim)].rechunk(cuts)
    factor = whole_factor(value, name, shape, target, "convert")
    if factor.size == 1:
        return factor.reshape(())[()]
    cuts = tuple((1,) if n == 1 else cut for n, cut in zip(factor.shape, cuts, strict=True))
    return da.from_array(factor, chunks=cuts)
