"""Dtypes as number.cl sees them."""

from typing import NamedTuple

import numpy as np

from restride._core.dtypes import DType

# The enumerations of number.cl.
BOOL, SIGNED, UNSIGNED, FLOAT = range(4)
IEEE, FINITE, UNSIGNED_ZERO, NO_SPECIALS, POWER_OF_TWO = range(5)

# Fraction bits, exponent bias and special values.
_FLOATS = {
    "float16": (10, 15, IEEE),
    "float32": (23, 127, IEEE),
    "float64": (52, 1023, IEEE),
    "complex64": (23, 127, IEEE),
    "complex128": (52, 1023, IEEE),
    "bfloat16": (7, 127, IEEE),
    "float8_e4m3fn": (3, 7, FINITE),
    "float8_e4m3fnuz": (3, 8, UNSIGNED_ZERO),
    "float8_e5m2": (2, 15, IEEE),
    "float8_e5m2fnuz": (2, 16, UNSIGNED_ZERO),
    "float8_e8m0fnu": (0, 127, POWER_OF_TWO),
}


class Format(NamedTuple):
    kind: int
    width: int  # bits in one part
    fraction: int = 0
    bias: int = 0
    specials: int = IEEE
    is_complex: bool = False
    is_swapped: bool = False  # big-endian: devices are little-endian
    padding: int = 0  # high bits of the width that hold nothing

    @property
    def parts(self) -> int:
        return 2 if self.is_complex else 1

    @property
    def part_size(self) -> int:
        return self.width // 8

    @property
    def size(self) -> int:
        return self.parts * self.part_size

    @property
    def is_integer(self) -> bool:
        return self.kind in (SIGNED, UNSIGNED)


_NIBBLES = {
    "int4": Format(SIGNED, 8, padding=4),
    "uint4": Format(UNSIGNED, 8, padding=4),
    "float4_e2m1fn": Format(FLOAT, 8, 1, 1, NO_SPECIALS, padding=4),
}


def format_of(dtype: DType) -> Format:
    """For an engine dtype."""
    if dtype.kind == "V" and dtype.type.__name__ in _NIBBLES:
        return _NIBBLES[dtype.type.__name__]
    is_complex = dtype.kind == "c"
    width = dtype.itemsize * (4 if is_complex else 8)
    is_swapped = width > 8 and not dtype.isnative
    if dtype.kind in "biu":
        kind = {"b": BOOL, "i": SIGNED, "u": UNSIGNED}[dtype.kind]
        return Format(kind, width, is_swapped=is_swapped)
    return Format(FLOAT, width, *_FLOATS[np.dtype(dtype.type).name], is_complex, is_swapped)


def word_format(size: int) -> Format:
    """For moving 1, 2, 4, 8 or 16 bytes as they are."""
    return Format(UNSIGNED, 8 * min(size, 8), is_complex=size == 16)
