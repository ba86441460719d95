"""Counts the values that a cast takes out of range, or rounds to zero."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._files.blocks import Block
from restride._files.copies import converted
from restride._files.formats.interface import FLOATS
from restride._files.loop import Watcher

_ELEMENTS_AT_ONCE = 2**18
_DOUBLE = np.dtype("f8")

Mask = NDArray[np.bool_]


class Losses:
    """How many values each array lost, by its name."""

    def __init__(self, rounds_to_nearest: bool = False) -> None:
        self.overflows: Counter[str] = Counter()
        self.underflows: Counter[str] = Counter()
        self._round = np.rint if rounds_to_nearest else np.trunc
        self._lock = threading.Lock()

    def watcher(
        self, names: Sequence[str], ends: Sequence[int] = (), *, counts_underflows: bool = True
    ) -> Watcher:
        """For one array, or for a run of them along one axis, which stop at `ends`."""

        def watch(block: Block, values: NDArray[Any], result: NDArray[Any]) -> None:
            target = _native_order(result.dtype)
            for counts, find in self._suspicions(values, result, counts_underflows):
                flat = values.ravel("K")
                for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
                    is_lost = find(flat[start : start + _ELEMENTS_AT_ONCE], target)
                    if len(names) == 1:
                        found = [int(np.count_nonzero(is_lost))]
                    else:
                        places = np.flatnonzero(is_lost) + block[0].start + start
                        found = np.bincount(np.searchsorted(ends, places, "right")).tolist()
                    with self._lock:
                        counts.update({k: n for k, n in zip(names, found, strict=False) if n})

        return watch

    def _suspicions(
        self, values: NDArray[Any], result: NDArray[Any], counts_underflows: bool
    ) -> list[tuple[Counter[str], Callable[[NDArray[Any], DType], Mask]]]:
        """The searches that a glance at the block does not rule out."""
        source, target = _limits(values.dtype), _limits(result.dtype)
        if source is None or target is None:
            return []
        if result.dtype.kind in "iu":
            fits = target[0] <= source[0] and source[1] <= target[1]
            if values.dtype.kind in "iuf" and not fits:
                fits = target[0] <= values.min().item() and values.max().item() <= target[1]
            return [] if fits else [(self.overflows, self._out_of_range)]
        searches: list[tuple[Counter[str], Callable[[NDArray[Any], DType], Mask]]] = []
        if source[1] > target[1] and _reaches_limit(result):
            searches.append((self.overflows, _overflowed))
        if counts_underflows and source[2] < target[2] and _has_zero(result):
            searches.append((self.underflows, _underflowed))
        return searches

    def _out_of_range(self, values: NDArray[Any], target: DType) -> Mask:
        """Integers that wrap or are clamped, and NaN."""
        low, high = int(np.iinfo(target).min), int(np.iinfo(target).max)
        if values.dtype.kind in "iu":
            return (values < low) | (values > high)
        with np.errstate(invalid="ignore"):
            rounded = self._round(converted(values, _DOUBLE))
            is_inside: Mask = (rounded >= low) & (rounded < float(high + 1))
        return ~is_inside


def _overflowed(values: NDArray[Any], target: DType) -> Mask:
    """The finite values that became infinity or NaN, or would have without `saturate`."""
    before, after = converted(values, _DOUBLE), converted(converted(values, target), _DOUBLE)
    is_lost: Mask = np.isfinite(before) & ~np.isfinite(after)
    return is_lost


def _underflowed(values: NDArray[Any], target: DType) -> Mask:
    return _is_zero(converted(values, target)) & ~_is_zero(values)


def _is_zero(floats: NDArray[Any]) -> Mask:
    _, unsigned, _, sign, has_one_zero = _encoding(floats.dtype)
    bits = floats.view(unsigned)
    is_zero: Mask = (bits if has_one_zero else bits & (sign - 1)) == 0
    return is_zero


def _has_zero(result: NDArray[Any]) -> bool:
    signed, unsigned, _, sign, _ = _encoding(result.dtype)
    return int(result.view(unsigned).min()) == 0 or int(result.view(signed).min()) == -sign


def _reaches_limit(result: NDArray[Any]) -> bool:
    """Read as integers, floats of one sign are in order, with infinity and NaN beyond the rest."""
    signed, unsigned, limit, sign, has_one_zero = _encoding(result.dtype)
    if int(result.view(signed).max()) >= limit or int(result.view(unsigned).max()) >= sign + limit:
        return True
    return has_one_zero and int(result.view(signed).min()) == -sign  # which is its NaN


@functools.cache
def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(_native_order(dtype)).max)  # type: ignore[no-untyped-call]


@functools.cache
def _limits(dtype: DType) -> tuple[float, float, float] | None:
    """The lowest, the highest and the smallest positive value of a real type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max, 1
    if _native_order(dtype) not in FLOATS:
        return None
    facts = ml_dtypes.finfo(_native_order(dtype))  # type: ignore[no-untyped-call]
    return -np.inf, largest(dtype), float(facts.smallest_subnormal)


@functools.cache
def _encoding(dtype: DType) -> tuple[DType, DType, int, int, bool]:
    order, size = "=" if dtype.isnative else dtype.byteorder, dtype.itemsize
    limit = int(np.array(largest(dtype), _native_order(dtype)).view(f"u{size}"))
    signed, unsigned = np.dtype(f"{order}i{size}"), np.dtype(f"{order}u{size}")
    return signed, unsigned, limit, 1 << (8 * size - 1), dtype.name.endswith("fnuz")


def _native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
