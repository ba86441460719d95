"""Spares Zarr its search for empty chunks.

Zarr stores no chunk that holds only the fill value. To find them it compares every element, on the
one thread that serves all reads and writes. One element is nearly always enough to tell.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.layout import Shape


def writer_for(array: Any, values: NDArray[Any]) -> Any:
    """`array`, or a twin that stores the same for these values, which start at a chunk's corner."""
    is_plain = type(array).__module__.startswith("zarr.") and hasattr(array, "with_config")
    if not (is_plain and values.ndim and values.dtype.kind in "biufc"):
        return array
    if array.fill_value is None or _may_have_empty_chunk(values, array.chunks, array.fill_value):
        return array
    return array.with_config({"write_empty_chunks": True})


def _may_have_empty_chunk(values: NDArray[Any], chunks: Shape, fill: Any) -> bool:
    def differs(part: NDArray[Any]) -> Any:
        return (part != fill) & (part == part)  # whether a NaN is the fill value is Zarr's to say

    corners = values[tuple(slice(None, None, n) for n in chunks)]
    for index in np.argwhere(~differs(corners)):
        box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, chunks, strict=True))
        if not differs(values[box]).any():
            return True
    return False
