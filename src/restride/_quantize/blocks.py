"""The shapes of a quantised array's parts."""

import functools
import operator
from typing import Any, NamedTuple

from restride._core.layout import Shape
from restride._quantize.schemes import Scheme


class Blocking(NamedTuple):
    scheme: Scheme
    shape: Shape
    block: Shape | None  # as the caller gave it, or as the scheme fixes it
    lengths: Shape  # of a whole block, each from 1 to its axis's length
    grid: Shape  # blocks along each axis
    data_shape: Shape

    @property
    def scales_shape(self) -> Shape:
        return () if self.block is None else self.grid


def blocking_of(scheme: Scheme, shape: Shape, block: Any, operation: str) -> Blocking:
    """Refuses a shape or a block that the scheme cannot hold."""
    lengths = None if block is None else as_integers(block, "block", operation)
    return _blocking_of(scheme, shape, lengths, operation)


@functools.lru_cache(256)
def _blocking_of(scheme: Scheme, shape: Shape, block: Shape | None, operation: str) -> Blocking:
    values, size = scheme.piece
    multiple = scheme.block or values
    if (shape[-1] if shape else 1) % multiple:
        raise ValueError(
            f"{operation}: {scheme.name} needs a last axis that is a multiple of {multiple}, but "
            f"the shape is {shape}; pad or reshape the array, or use 'fp8' or 'int8'"
        )
    if block is not None:
        _check_block(block, shape, operation)
    if scheme.block is not None:
        fixed = (1,) * (len(shape) - 1) + (scheme.block,)
        if block not in (None, fixed):
            raise ValueError(
                f"{operation}: {scheme.name} always has blocks of {fixed}, not {block}; "
                "leave block out"
            )
        block = fixed
    if block is None:
        lengths, grid = tuple([n or 1 for n in shape]), (1,) * len(shape)
    else:
        pairs = zip(shape, block, strict=True)
        lengths = tuple([length if 0 < length < n else n or 1 for n, length in pairs])
        grid = tuple([-(-n // length) for n, length in zip(shape, lengths, strict=True)])
    data_shape = (*shape[:-1], shape[-1] // values * size) if shape else ()
    return Blocking(scheme, shape, block, lengths, grid, data_shape)


def as_integers(given: Any, name: str, operation: str) -> Shape:
    try:
        if isinstance(given, set | frozenset):  # it has forgotten its order
            raise TypeError
        return tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(
            f"{operation}: {name} must have an integer for each axis, such as (1, 128), "
            f"not {given!r}"
        ) from None


def _check_block(block: Shape, shape: Shape, operation: str) -> None:
    if len(block) != len(shape) or any(length < 1 and length != -1 for length in block):
        raise ValueError(
            f"{operation}: block is {block} but the shape is {shape}; give each axis a positive "
            "length, or -1 for the whole axis"
        )
