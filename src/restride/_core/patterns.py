"""Shell patterns that pick arrays by name, as `keep` does."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Patterns: TypeAlias = str | Iterable[str]


def read_patterns(patterns: Any, name: str, operation: str) -> Callable[[str], bool] | None:
    """A test of whether a whole name matches one of `patterns`. None if there are none."""
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes)
    listed: list[Any] = list(patterns) if is_several else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{operation}: {name} must be a pattern such as '*norm*', or a list of them, "
                f"not {pattern!r}"
            )
    if not listed:
        return None
    expression = re.compile("|".join(map(fnmatch.translate, listed)))
    return lambda text: expression.match(text) is not None
