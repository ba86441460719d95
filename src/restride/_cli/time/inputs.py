"""Reads the shapes, dtypes and memory formats of a model's inputs from the flags."""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from restride._cli.terminal import CommandError
from restride._core.dtypes import SHORT_NAMES
from restride._core.layout import Shape
from restride._runtime.limits import memory_limit

# With the number of axes that each needs.
MEMORY_FORMATS = {"contiguous": None, "channels_last": 4, "channels_last_3d": 5}
_BRACKETS = r"\[([^][]*)\]|\(([^()]*)\)"

_T = TypeVar("_T")


def parse_shapes(flags: Sequence[str]) -> list[Shape]:
    """Each is as 1,3,8 or 1x3x8 or (1, 3, 8). A scalar is ()."""
    return [_shape(text) for text in _split(flags, ";")]


def _shape(text: str) -> Shape:
    bracketed = re.fullmatch(_BRACKETS, text)
    inner = (bracketed[1] or bracketed[2] or "").strip() if bracketed else text
    if bracketed and not inner:
        return ()
    lengths = re.split(r"\s*[,x\u00d7]\s*|\s+", inner.lower().removesuffix(",").strip())
    if not all(re.fullmatch(r"[0-9]{1,18}", length) and int(length) for length in lengths):
        raise CommandError(
            f"--input-dims has {text!r}, which is no shape; give lengths of 1 or more, "
            "as in 1,3,224,224"
        )
    return tuple(map(int, lengths))


def parse_dtypes(torch: Any, flags: Sequence[str]) -> list[Any]:
    """By PyTorch's names, in which `float` has 32 bits."""
    dtypes = []
    for text in _split(flags, "[;,]"):
        name = text.lower().removeprefix("torch.").removesuffix("_t")
        dtypes.append(vars(torch).get(SHORT_NAMES.get(name, name)))
        if not isinstance(dtypes[-1], torch.dtype):
            raise CommandError(
                f"--input-type has {text!r}, which is no PyTorch dtype; use a name such as "
                "float32, bfloat16, int64 or uint8"
            )
    return dtypes


def parse_formats(flags: Sequence[str]) -> list[str]:
    names = []
    for text in _split(flags, "[;,]"):
        names.append(text.lower().replace("-", "_").removeprefix("torch.").removesuffix("_format"))
        if names[-1] not in MEMORY_FORMATS:
            raise CommandError(
                f"--memory-format has {text!r}; choose from {', '.join(MEMORY_FORMATS)}"
            )
    return names


def formats_for(names: list[str], shapes: Sequence[Shape]) -> list[str]:
    """One name for several inputs is for those that it fits."""
    each = for_each(names or ["contiguous"], len(shapes), "--memory-format")
    fits = [MEMORY_FORMATS[n] in (None, len(shape)) for n, shape in zip(each, shapes, strict=True)]
    if not all(fits) and (len(names) > 1 or not any(fits)):
        misfit = fits.index(False)
        raise CommandError(
            f"{each[misfit]} needs {MEMORY_FORMATS[each[misfit]]} axes but the input has shape "
            f"{shapes[misfit]}; change --input-dims, or leave --memory-format out"
        )
    return [name if fit else "contiguous" for name, fit in zip(each, fits, strict=True)]


def check_fits(shapes: list[Shape], itemsizes: list[int]) -> None:
    """The system would grant the memory, and kill the process when it is used."""
    # Each is drawn as float32, and then cast.
    needed = sum(math.prod(s) * (4 + size) for s, size in zip(shapes, itemsizes, strict=True))
    if needed > memory_limit():
        raise CommandError(
            f"the inputs need {needed // 2**30:,} GiB and there are {memory_limit() // 2**30:,}; "
            "give smaller --input-dims"
        )


def for_each(values: list[_T], count: int, flag: str) -> list[_T]:
    if len(values) not in (1, count):
        raise CommandError(
            f"{flag} has {len(values)} values for {count} input{'s' * (count != 1)}; "
            "give one for all, or one for each"
        )
    return values * count if len(values) == 1 else values


def _split(flags: Sequence[str], separator: str) -> list[str]:
    return [part.strip() for flag in flags for part in re.split(separator, flag.rstrip("; "))]
