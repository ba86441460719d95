"""`copy_chunked`."""

import functools
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._api.factors import whole_factor
from restride._api.tables import as_matrix
from restride._copy.description import read_cast
from restride._core.cast import Rounding, cast_options
from restride._core.layout import normalize_axes
from restride._files.copies import result_dtype
from restride._files.loop import Copy, copy_all
from restride._files.progress import progress_bar
from restride._files.stores.checks import check_is_open, check_stores, is_in_place
from restride._files.stores.memory import InMemory, Overwritten
from restride._files.stores.sliced import store_of
from restride._interop.labels import placed
from restride._interop.request import Request

_NAME = "copy_chunked"


def copy_chunked(
    dst: Any,
    src: Any,
    *,
    axes: Sequence[int] | None = None,
    max_memory: int = 2**30,
    progress: bool = False,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
) -> None:
    """Copies `src.transpose(axes)` into `dst`, cast to its dtype, in blocks that suit both.

    >>> columns = np.empty((3, 2), "float32")
    >>> copy_chunked(columns, np.ones((2, 3), "uint16"), axes=(1, 0))

    Each is a memory map, a Zarr array, an h5py dataset, or any other array. Every chunk of `dst`
    is written once, and every chunk of `src` is read once if `max_memory` bytes allow it.
    `progress` draws a bar on standard error. The other options are those of `convert`.
    """
    cast_options(saturate, rounding, _NAME)
    limit = _memory_limit(max_memory)
    if not isinstance(progress, bool | np.bool_):
        raise TypeError(f"{_NAME}: progress must be True or False, not {progress!r}")
    check_is_open(dst, "dst")
    check_is_open(src, "src")
    target = store_of(dst, Request(_NAME, "dst"), is_written=True)
    scale, shift = placed(src, axes, scale, shift, _NAME)
    src = as_matrix(src, _NAME, target.dtype, scale, shift, saturate, rounding)
    source = store_of(src, Request(_NAME, "src"))
    ndim = len(source.shape)
    axes = tuple(range(ndim)) if axes is None else normalize_axes(axes, ndim, _NAME)
    check_stores(target, source, axes)
    if is_in_place(dst, src, target, source, axes) and isinstance(source, InMemory):
        source = Overwritten(source.array, source.name)

    # Private copies, since a factor may be a part of dst.
    named = {"scale": scale, "shift": shift}.items()
    scale, shift = (v if v is None else whole_factor(v, n, target.shape, _NAME) for n, v in named)
    cast = read_cast(_NAME, None, scale, shift, saturate, rounding)
    result_dtype(source.name, source.dtype, target.dtype, cast)
    cast = cast.fitted(source.dtype, target.dtype, target.shape, _NAME)

    with ExitStack() as stack:
        report = None
        if progress:
            advance = stack.enter_context(progress_bar(counts_bytes=True, stays=True))
            report = functools.partial(advance, "")
        copy_all([Copy(target, source, axes, cast)], limit, report)


def _memory_limit(value: Any) -> int:
    try:
        limit = int(value) if isinstance(value, float) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(
            f"{_NAME}: max_memory must be a number of bytes, such as 2**30, not {value!r}"
        ) from None
    if limit < 1:
        raise ValueError(f"{_NAME}: max_memory is {value}; give a number of bytes, such as 2**30")
    return limit
