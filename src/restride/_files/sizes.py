"""Sizes as people write them."""

import operator
import re
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def as_size(value: Any, subject: str) -> int:
    """Bytes, from a number or from text such as "5GB" or "1.5 GiB"."""
    size = 0
    if isinstance(value, str):
        if found := _SIZE.fullmatch(value):
            power = " kmgt".index((found[2] or " ").lower())
            size = int(float(found[1][:30]) * (1024 if found[3] else 1000) ** power)
    elif not isinstance(value, bool):
        try:
            size = int(value) if isinstance(value, float) else operator.index(value)
        except (TypeError, ValueError, OverflowError):
            size = 0
    if size < 1:
        raise ValueError(f"{subject} is {value!r}; give a number of bytes, or a size such as 5GB")
    return size
