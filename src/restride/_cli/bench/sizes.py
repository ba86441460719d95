"""A few cases at many sizes, from where the call is all the cost to where memory is."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from restride._cli.bench.cases import Case, parse_cases

SIZES = tuple(1024 << 2 * step for step in range(9))  # of the source: 1 KiB to 64 MiB
QUICK_SIZES = SIZES[:7:2]

# Axes of `_SHORT` or fewer elements keep their lengths. The others keep their proportions.
_SHORT = 4
_CASES = """\
name,shape,dtype,index,axes,to
transpose f32,110 90,float32,,1 0,float32
permute f16,12 10 9 11,float16,,2 0 3 1,float16
image to float planes,90 120 3,uint8,,2 0 1,float32
BGR to RGB,90 120 3,uint8,: : ::-1,,uint8
f32 to bf16,100,float32,,,bfloat16
f64 to f32,100,float64,,,float32
"""


def sized_cases(sizes: Sequence[int]) -> Iterator[tuple[int, Case]]:
    for case in parse_cases(_CASES, __name__):
        for size in sizes:
            yield size, _resized(case, size)


def _resized(case: Case, size: int) -> Case:
    shape = list(case.shape)
    free = [axis for axis, length in enumerate(shape) if length > _SHORT]
    for done, axis in enumerate(free):  # each makes up for the rounding of those before it
        growth = size / (math.prod(shape) * case.dtype.itemsize)
        shape[axis] = round(shape[axis] * growth ** (1 / (len(free) - done)))
    return dataclasses.replace(case, shape=tuple(shape))


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
