"""Raw bytes: the elements in C order and nothing else. Only the caller can say what they are."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from restride._core.dtypes import DType
from restride._files.file import InputFile
from restride._files.formats.interface import Contents, is_shape
from restride._files.stores.dense import DenseFile


def read(path: str, shape: Sequence[int], dtype: DType | None, files: ExitStack) -> Contents:
    """One length may be -1, for as many as the file has."""
    if dtype is None or dtype.hasobject or not dtype.itemsize:
        raise TypeError(
            f"--input-shape reads {path} as raw bytes, whose dtype must be given; "
            "add --input-dtype, such as uint16, or '>u2' for big-endian data"
        )
    file = files.enter_context(InputFile(path))
    known = math.prod(n for n in shape if n != -1) * dtype.itemsize
    full = tuple(file.size // max(known, 1) if n == -1 else n for n in shape)
    if not is_shape(full, dtype.itemsize) or math.prod(full) * dtype.itemsize != file.size:
        raise ValueError(
            f"{path} has {file.size:,} bytes, but shape {tuple(shape)} of {dtype} needs "
            f"{'a multiple of ' * (-1 in shape)}{known:,}; check --input-shape and --input-dtype, "
            "and that the file is whole and has no header"
        )
    return Contents({"": DenseFile(file, 0, full, dtype)}, [file], is_one_array=True, format="raw")
