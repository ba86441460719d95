"""Axes, memory orders and broadcasting."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

Order: TypeAlias = Literal["C", "F", "K"] | Sequence[int]
Shape: TypeAlias = tuple[int, ...]


def normalize_axes(axes: Any, ndim: int, operation: str, name: str = "axes") -> tuple[int, ...]:
    """`axes` as a permutation of `range(ndim)`. Negative axes count from the end."""
    try:
        if isinstance(axes, set | frozenset):  # {1, 0} has forgotten its order
            raise TypeError
        given = tuple(map(operator.index, axes))
    except TypeError:
        raise TypeError(
            f"{operation}: {name} must be a sequence of integers, such as (1, 0), not {axes!r}"
        ) from None
    permutation = tuple([axis + ndim if axis < 0 else axis for axis in given])
    if sorted(permutation) != list(range(ndim)):
        cure = f"name each of 0 to {ndim - 1} once" if ndim else "leave it out"
        raise ValueError(f"{operation}: {name} is {given} but the array is {ndim}-d; {cure}")
    return permutation


def memory_order(order: Any, shape: Shape, strides: Shape, operation: str) -> tuple[int, ...]:
    """The axes of a new array, slowest first. "K" follows `strides`."""
    if not isinstance(order, str):
        return normalize_axes(order, len(shape), operation, "order")
    if order == "C":
        return tuple(range(len(shape)))
    if order == "F":
        return tuple(range(len(shape)))[::-1]
    if order == "K":
        return order_of(shape, strides)
    raise ValueError(
        f"{operation}: order must be 'C', 'F', 'K' or a tuple of axes, slowest first, not {order!r}"
    )


@functools.lru_cache(1024)
def order_of(shape: Shape, strides: Shape) -> Shape:
    """The axes of an array that exists, slowest first."""
    # The strides of broadcast and length-1 axes say nothing, so those keep their places.
    placed = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    by_stride = iter(sorted(placed, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in placed else axis for axis in range(len(shape)))


@functools.lru_cache(1024)
def dense_strides(shape: Shape, itemsize: int, order: Shape) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def check_broadcast(src: Shape, dst: Shape, operation: str) -> None:
    """As in NumPy's `copyto`, the source may have extra leading axes of length 1."""
    padded = (1,) * (len(src) - len(dst)) + dst
    if all(have in (1, want) for have, want in zip(src[::-1], padded[::-1], strict=False)):
        return
    is_permuted = sorted(src) == sorted(dst)
    cure = "transpose one of them" if is_permuted else "src must broadcast to dst's shape"
    raise ValueError(f"{operation}: dst has shape {dst} but src has {src}; {cure}")
