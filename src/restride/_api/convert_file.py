"""`convert_file`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from restride._core.cast import Rounding, cast_options
from restride._core.dtypes import as_dtype
from restride._core.patterns import Patterns, read_patterns
from restride._files.conversion.convert import convert
from restride._files.conversion.flags import as_crop, as_factor, as_lengths
from restride._files.conversion.options import Options, Report
from restride._files.conversion.quantizing import LAYOUTS
from restride._files.file import as_path
from restride._files.progress import progress_bar
from restride._files.sizes import as_size
from restride._files.staging import as_folder

_NAME = "convert_file"


def convert_file(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    dtype: Any = None,
    *,
    force: bool = False,
    progress: bool = False,
    saturate: bool = False,
    axes: Sequence[int] | None = None,
    order: Literal["C", "F"] = "C",
    rounding: Rounding = "trunc",
    input_dtype: Any = None,
    keep: Patterns = (),
    only: Patterns = (),
    rename: Mapping[str, str] | str | Iterable[str] = (),
    shard_size: int | str | None = None,
    dequantize: bool = False,
    quantize: Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"] | None = None,
    crop: str | slice | Sequence[slice | int] | None = None,
    scale: Any = None,
    shift: Any = None,
    chunks: int | str | Sequence[int] | None = None,
    shards: int | str | Sequence[int] | None = None,
    zarr_format: Literal[2, 3] | None = None,
    input_shape: int | str | Sequence[int] | None = None,
    max_memory: int | str | None = None,
    temp_dir: str | os.PathLike[str] | None = None,
) -> Report:
    """Converts one array, a checkpoint or a model's folder, from file to file and of any size.

    This is `restride convert`, with each flag as a keyword, and messages spell them as flags. The
    output appears whole or not at all.

    Parameters
    ----------
    src
        The input. An array is read from .npy, .npz, Zarr, HDF5, TIFF, NIfTI, netCDF or raw bytes,
        and "FILE:NAME" picks one of several. A checkpoint is anything that `load` reads.
    dst
        The output, whose name gives its format: .npy, .zarr, .h5 or .tif for an array, and
        .safetensors, .safetensors.index.json or a folder for a checkpoint. "FILE:NAME" writes an
        array into a Zarr group or an HDF5 file, which may exist and hold others.
    dtype
        The dtype to cast to. In a checkpoint it applies to the floating tensors only.
    force
        Whether to replace the output if it exists.
    progress
        Whether to draw a bar on standard error.
    saturate
        Whether to clamp values to the finite range of the dtype.
    axes
        The new order of an array's axes, as in `np.transpose`.
    order
        Whether a .npy output is in C or Fortran order.
    rounding
        How floats become integers: "trunc" or "nearest".
    input_dtype
        The dtype of raw bytes, or of a .npy file that holds bfloat16 or float8.
    keep
        Shell patterns for the tensors of a checkpoint that are not to be cast or quantised.
    only
        Shell patterns for the tensors of a checkpoint that are to be written.
    rename
        Text to replace in the tensors' names: a dict from old to new, or rules such as "old=new".
    shard_size
        The most bytes in each shard of a checkpoint, or a size such as "2GB".
    dequantize
        Whether to apply the scales of quantised weights.
    quantize
        The scheme in which to quantise a model's linear layers.
    crop
        The part of the array to take, in the axes of the input: slices and integers, or text such
        as "10:20,:,::2". An integer drops its axis.
    scale, shift
        Each value becomes `value * scale + shift` before the cast. Arrays broadcast against the
        output.
    chunks
        The shape of the chunks of a Zarr or HDF5 output. One length stands for every axis, and -1
        for a whole axis. The default is the input's chunks, where it has any.
    shards
        The shape of the shards of a Zarr output, given in the same way.
    zarr_format
        The version of a Zarr output. The default is that of its group or of the input, or else 3.
    input_shape
        Reads the input as raw bytes in C order, with this shape. One length may be -1.
    max_memory
        The most memory to use for the data, in bytes or as text such as "2GB". If you give none,
        it is 512 MiB, or what one chunk of the input and one of the output need if that is more.
    temp_dir
        The folder for the temporary file that some changes of chunks need. The default is that
        of the output.

    Returns
    -------
    Report
        Its `overflows` and `underflows` count the values lost, by array. Its `errors` has the
        relative error of each quantised tensor, and its `notes` say what was not carried over.

    Raises
    ------
    ValueError
        If the input is damaged, holds several arrays and none is named, or does not suit a keyword.
    TypeError
        If the cast is not possible, or the output's format cannot hold the dtype.
    OSError
        If a file cannot be read or written, the output exists, or a disk has too little space.
    ImportError
        If the format's library is not installed. The message names the extra that brings it.

    Examples
    --------
    >>> np.save("counts.npy", np.array([[1, 2], [3, 400]]))
    >>> report = rs.convert_file("counts.npy", "small.npy", "uint8", axes=(1, 0), saturate=True)
    >>> np.load("small.npy").tolist(), report.overflows
    ([[1, 3], [2, 255]], {'': 1})
    """
    source, target = as_path(src, _NAME, "src"), as_path(dst, _NAME, "dst")
    cast_options(saturate, rounding, _NAME)
    for name, value in {"force": force, "progress": progress, "dequantize": dequantize}.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{_NAME}: {name} must be True or False, not {value!r}")
    if not (isinstance(order, str) and order in ("C", "F")):
        raise ValueError(f"{_NAME}: order must be 'C' or 'F', not {order!r}")
    if not (quantize is None or (isinstance(quantize, str) and quantize in LAYOUTS)):
        raise ValueError(f"{_NAME}: quantize is {quantize!r}; choose from {', '.join(LAYOUTS)}")
    if zarr_format not in (None, 2, 3):
        raise ValueError(f"{_NAME}: zarr_format must be 2 or 3, not {zarr_format!r}")
    options = Options(
        dtype=None if dtype is None else as_dtype(dtype, "--dtype"),
        spelling=dtype if isinstance(dtype, str) else None,
        force=bool(force),
        saturate=bool(saturate),
        axes=axes,
        order=order,
        rounding=rounding,
        input_dtype=None if input_dtype is None else as_dtype(input_dtype, "--input-dtype"),
        keep=_listed(keep, "keep"),
        only=_listed(only, "only"),
        rename=_rules(rename),
        dequantize=bool(dequantize),
        quantize=quantize,
        shard_size=None if shard_size is None else as_size(shard_size, "--shard-size"),
        crop=as_crop(crop),
        scale=as_factor(scale, "--scale"),
        shift=as_factor(shift, "--shift"),
        chunks=as_lengths(chunks, "--chunks"),
        shards=as_lengths(shards, "--shards"),
        zarr_format=zarr_format,
        input_shape=as_lengths(input_shape, "--input-shape"),
        input_spelling=input_dtype if isinstance(input_dtype, str) else None,
        max_memory=None if max_memory is None else as_size(max_memory, "--max-memory"),
        temp_dir=as_folder(temp_dir, "--temp-dir"),
    )
    if not progress:
        return convert(source, target, options)
    label = os.path.basename(target.rstrip(os.sep))
    with progress_bar(counts_bytes=True, stays=not (sys.stderr and sys.stderr.isatty())) as advance:
        return convert(
            source,
            target,
            options,
            lambda done, total: advance(label if done < total else "flushing", done, total),
        )


def _listed(texts: Any, name: str) -> tuple[str, ...]:
    listed = (
        tuple(texts)
        if isinstance(texts, Iterable) and not isinstance(texts, str | bytes)
        else (texts,)
    )
    read_patterns(listed, name, _NAME)
    return listed


def _rules(rename: Any) -> tuple[tuple[str, str], ...]:
    rules: list[Any]
    if isinstance(rename, Mapping):
        rules = list(rename.items())
    else:
        rules = [text.split("=", 1) for text in _listed(rename, "rename")]
    for rule in rules:
        if len(rule) != 2 or not rule[0] or not all(isinstance(text, str) for text in rule):
            raise ValueError(
                f"--rename takes OLD=NEW, not {'='.join(map(str, rule))!r}; "
                "write 'module.=' to take text out, or '^=model.' to put some in front"
            )
    return tuple((old, new) for old, new in rules)
