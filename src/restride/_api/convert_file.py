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
from restride._files.conversion.options import Options, Report
from restride._files.conversion.quantizing import LAYOUTS
from restride._files.file import as_path
from restride._files.progress import progress_bar
from restride._files.sizes import as_size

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
) -> Report:
    """`restride convert`, with each flag as a keyword. Messages spell them as flags.

    `rename` is a dict from old text to new, or rules such as "old=new". The output appears whole or
    not at all, and replaces nothing without `force`. The report counts the values lost, by array.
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
