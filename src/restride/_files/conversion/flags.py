"""Reads the flags of one array's conversion, as text from a shell or as Python values."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import numpy as np


def as_lengths(value: Any, flag: str) -> tuple[int, ...] | None:
    """From 64, (64, 64), "64,64" or "64x64". A length of -1 is left to the caller."""
    if value is None:
        return None
    try:
        if isinstance(value, str):
            lengths = tuple(map(int, re.findall(r"[^\s,xX]+", value.strip("()[] "))))
        else:
            lengths = tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except (TypeError, ValueError):
        lengths = ()
    if not lengths or not all(0 < n < 2**63 or n == -1 for n in lengths):
        raise ValueError(f"{flag} is {value!r}; give positive lengths, such as 64,64,64")
    if flag == "--input-shape" and lengths.count(-1) > 1:
        raise ValueError(f"{flag} is {value!r}; give -1 for one length at most")
    return lengths


def as_crop(value: Any) -> tuple[slice | int, ...] | None:
    if value is None:
        return None
    try:
        if isinstance(value, str):
            parts = [_parse_part(text) for text in value.strip("()[] ").split(",")]
        else:
            parts = list(value) if isinstance(value, Iterable) else [value]
        if all(range(1)[part].step > 0 for part in parts if isinstance(part, slice)):
            return tuple(p if isinstance(p, slice) else operator.index(p) for p in parts)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"--crop is {value!r}; give an index or START:STOP for each axis, with a positive :STEP "
        "if you need one, such as 10:20,:,::2"
    )


def _parse_part(text: str) -> slice | int:
    if ":" not in text:
        return int(text)
    return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))


def as_factor(value: Any, flag: str) -> Any:
    """Text is a number, a fraction such as 1/255, or a list of them for the last axis."""
    if not isinstance(value, str):
        return value
    try:
        ratios = [part.partition("/") for part in value.strip("()[] ").split(",")]
        numbers = [float(top) / float(bottom or 1) for top, _, bottom in ratios]
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError(f"{flag} is {value!r}; give a number, such as 0.001 or 1/255") from None
    return numbers[0] if len(numbers) == 1 else np.array(numbers)
