"""Counts the values that a cast takes out of range, or rounds to zero."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.dtypes import DType
from restride._core.locks import Lock
from restride._files.blocks import Block
from restride._files.copies import converted
from restride._files.formats.interface import FLOATS
from restride._files.loop import Watcher

_ELEMENTS_AT_ONCE = 2**19
_DOUBLE = np.dtype("f8")

Mask = NDArray[np.bool_]
Places = NDArray[np.intp]
Search = Callable[[NDArray[Any], NDArray[Any]], Places]  # in values and their cast, along one axis
Suspicion = tuple[Counter[str], Search, int | None]  # with what it will find, if that is known


class Losses:
    """How many values each array lost, by its name."""

    def __init__(self, rounds_to_nearest: bool = False) -> None:
        self.overflows: Counter[str] = Counter()
        self.underflows: Counter[str] = Counter()
        self._round = np.rint if rounds_to_nearest else np.trunc
        self._lock = Lock()

    def watcher(
        self, names: Sequence[str], ends: Sequence[int] = (), *, counts_underflows: bool = True
    ) -> Watcher:
        """For one array, or for a run of them along one axis, which stop at `ends`."""

        def watch(block: Block, values: NDArray[Any], result: NDArray[Any]) -> None:
            for counts, find, known in self._suspicions(values, result, counts_underflows):
                if known is not None and len(names) == 1:
                    self._add(counts, names, [known])
                    continue
                flat, is_alike = values.ravel("K"), values.flags.c_contiguous
                results = result.reshape(-1) if is_alike and result.flags.c_contiguous else None
                for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
                    part = slice(start, start + _ELEMENTS_AT_ONCE)
                    cast = converted(flat[part], result.dtype) if results is None else results[part]
                    places = find(flat[part], cast)
                    found = [len(places)]
                    if len(names) > 1:
                        owners = np.searchsorted(ends, places + block[0].start + start, "right")
                        found = np.bincount(owners).tolist()
                    self._add(counts, names, found)

        return watch

    def _add(self, counts: Counter[str], names: Sequence[str], found: Sequence[int]) -> None:
        with self._lock:
            counts.update({name: n for name, n in zip(names, found, strict=False) if n})

    def _suspicions(
        self, values: NDArray[Any], result: NDArray[Any], counts_underflows: bool
    ) -> list[Suspicion]:
        """The searches that a glance at the block does not rule out."""
        source, target = _limits(values.dtype), _limits(result.dtype)
        if source is None or target is None:
            return []
        if result.dtype.kind in "iu":
            fits = target[0] <= source[0] and source[1] <= target[1]
            if values.dtype.kind in "iuf" and not fits:
                fits = target[0] <= values.min().item() and values.max().item() <= target[1]
            return [] if fits else [(self.overflows, self._out_of_range, None)]
        may_overflow = source[1] > target[1]
        may_underflow = counts_underflows and source[2] < target[2]
        zeros, large = _extremes(result) if may_overflow or may_underflow else (0, 0)
        searches: list[Suspicion] = []
        if may_overflow and large:
            searches.append((self.overflows, _overflowed, None))
        if may_underflow and zeros and (lost := zeros - _extremes(values)[0]):
            searches.append((self.underflows, _underflowed, lost))
        return searches

    def _out_of_range(self, values: NDArray[Any], result: NDArray[Any]) -> Places:
        """Integers that wrap or are clamped, and NaN."""
        low, high = int(np.iinfo(result.dtype).min), int(np.iinfo(result.dtype).max)
        if values.dtype.kind in "iu":
            return np.flatnonzero((values < low) | (values > high))
        with np.errstate(invalid="ignore"):
            rounded = self._round(converted(values, _DOUBLE))
            return np.flatnonzero(~((rounded >= low) & (rounded < float(high + 1))))


def _overflowed(values: NDArray[Any], result: NDArray[Any]) -> Places:
    """The finite values that became infinity or NaN, or would have without `saturate`."""
    before, after = converted(values, _DOUBLE), converted(converted(values, result.dtype), _DOUBLE)
    return np.flatnonzero(np.isfinite(before) & ~np.isfinite(after))


def _underflowed(values: NDArray[Any], result: NDArray[Any]) -> Places:
    zeros = np.flatnonzero(_is_zero(result))
    return zeros[~_is_zero(values[zeros])]


def _is_zero(floats: NDArray[Any]) -> Mask:
    unsigned, _, sign, has_one_zero = _encoding(floats.dtype)
    bits = floats.view(unsigned)
    is_zero: Mask = (bits if has_one_zero else bits & (sign - 1)) == 0
    return is_zero


def _extremes(floats: NDArray[Any]) -> tuple[int, int]:
    """How many are zero, and how many are at the end of their range, infinite or NaN."""
    floats = floats.ravel("K")
    if not floats.dtype.isnative:
        floats = converted(floats, _native_order(floats.dtype))
    _, limit, sign, has_one_zero = _encoding(floats.dtype)
    zeros, large = _native.count_extremes(floats, sign - 1, limit)
    # Such a type spells NaN as others do minus zero.
    nans = zeros - _native.count_extremes(floats, -1, limit)[0] if has_one_zero else 0
    return zeros - nans, large + nans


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
def _encoding(dtype: DType) -> tuple[DType, int, int, bool]:
    order, size = "=" if dtype.isnative else dtype.byteorder, dtype.itemsize
    limit = int(np.array(largest(dtype), _native_order(dtype)).view(f"u{size}"))
    return np.dtype(f"{order}u{size}"), limit, 1 << (8 * size - 1), dtype.name.endswith("fnuz")


def _native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
