"""`copy_chunked`."""

import functools
import operator
import os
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
from restride._files.loop import Copy
from restride._files.progress import progress_bar
from restride._files.sizes import as_size
from restride._files.staging import Room, as_folder, copy_array
from restride._files.stores.checks import check_is_open, check_stores, is_in_place, is_mapped
from restride._files.stores.memory import InMemory, Overwritten
from restride._files.stores.opened import destination_of, source_of
from restride._interop.labels import placed
from restride._interop.request import Request

_NAME = "copy_chunked"
_USUAL_MEMORY = 2**30


def copy_chunked(
    dst: Any,
    src: Any,
    *,
    axes: Sequence[int] | None = None,
    max_memory: int | str = _USUAL_MEMORY,
    progress: bool = False,
    scale: Any = None,
    shift: Any = None,
    saturate: bool = False,
    rounding: Rounding = "trunc",
    temp_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Copies one array into another a block at a time, so both may be larger than memory.

    It writes `src.transpose(axes)` into `dst`, cast to its dtype. Every chunk of `dst` is written
    once. If the two are chunked so differently that `src` would be read many times, the data goes
    by way of a temporary file instead, and `src` is read once. The copy is not atomic: after a
    failure, `dst` holds some of the blocks.

    Parameters
    ----------
    dst
        An open array to write to: a Zarr or tensorstore array, an h5py dataset, a netCDF4
        variable, a memory map, or an array of any library on any device.
    src
        Any of those, or anything else with a `shape`, a `dtype` and slicing, such as nibabel's
        `dataobj` or an xarray `DataArray`. Once transposed, it must have the shape of `dst`.
    axes
        The new order of the axes of `src`, as in `np.transpose`.
    max_memory
        The most memory to use, in bytes or as text such as "2GB". If you give none, it is 1 GiB,
        or what one chunk of each array needs if that is more.
    progress
        Whether to draw a bar on standard error.
    scale, shift
        Each value becomes `value * scale + shift` before the cast. Arrays broadcast against `dst`.
    saturate
        Whether to clamp values to the finite range of the dtype of `dst`.
    rounding
        How floats become integers: "trunc" or "nearest".
    temp_dir
        The folder for the temporary file, which is as large as the array without compression. The
        default is the system's. If that lacks the space, the copy warns and does without.

    Returns
    -------
    None

    Raises
    ------
    ValueError
        If the shapes differ, `dst` is read-only or shares its storage with `src`, a value of `src`
        is masked, or one chunk of each array does not fit in `max_memory`.
    TypeError
        If an argument is not an open array, or the cast is not possible.
    OSError
        If `temp_dir` has too little space.

    Examples
    --------
    >>> columns = np.empty((3, 2), "float32")
    >>> rs.copy_chunked(columns, np.arange(6).reshape(2, 3), axes=(1, 0), max_memory="100MB")
    >>> columns.tolist()
    [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]
    """
    cast_options(saturate, rounding, _NAME)
    limit, folder = _memory_limit(max_memory), as_folder(temp_dir, f"{_NAME}: temp_dir")
    room = Room(limit, max_memory is not _USUAL_MEMORY, folder, ("max_memory", "temp_dir"))
    if not isinstance(progress, bool | np.bool_):
        raise TypeError(f"{_NAME}: progress must be True or False, not {progress!r}")
    check_is_open(dst, "dst")
    check_is_open(src, "src")
    target = destination_of(dst, Request(_NAME, "dst"))
    scale, shift = placed(src, axes, scale, shift, _NAME)
    src = as_matrix(src, _NAME, target.dtype, scale, shift, saturate, rounding)
    source = source_of(src, Request(_NAME, "src"))
    ndim = len(source.shape)
    axes = tuple(range(ndim)) if axes is None else normalize_axes(axes, ndim, _NAME)
    check_stores(target, source, axes)
    if is_in_place(dst, src, target, source, axes) and isinstance(source, InMemory):
        source = Overwritten(source.array, source.name)

    for x, store, other in ((dst, target, source), (src, source, target)):
        store.is_paged |= other.chunks is not None and is_mapped(x, store)

    # Private copies, since a factor may be a part of dst.
    named = {"scale": scale, "shift": shift}.items()
    scale, shift = (
        v if v is None else whole_factor(v, n, target.shape, target.dtype, _NAME) for n, v in named
    )
    cast = read_cast(_NAME, None, scale, shift, saturate, rounding)
    result_dtype(source.name, source.dtype, target.dtype, cast)
    cast = cast.fitted(source.dtype, target.dtype, target.shape, _NAME)

    with ExitStack() as stack:
        report = None
        if progress:
            advance = stack.enter_context(progress_bar(counts_bytes=True, stays=True))
            report = functools.partial(advance, "")
        copy_array(Copy(target, source, axes, cast), room, report)


def _memory_limit(value: Any) -> int:
    if isinstance(value, str):
        return as_size(value, f"{_NAME}: max_memory")
    try:
        limit = int(value) if isinstance(value, float) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(
            f"{_NAME}: max_memory must be a number of bytes, such as 2**30, not {value!r}"
        ) from None
    if limit < 1:
        raise ValueError(f"{_NAME}: max_memory is {value}; give a number of bytes, such as 2**30")
    return limit
