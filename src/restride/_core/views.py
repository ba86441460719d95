"""Indexing and reshaping as arithmetic on layouts, so that they serve any device."""

import math
import operator
from typing import Any

import numpy as np

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._core.layout import Shape

MOST_AXES = 64


def relaid(
    tensor: TensorBase,
    shape: Shape,
    strides: Shape | None,
    offset: int = 0,
    dtype: DType | None = None,
) -> TensorBase:
    """Another layout over the same storage, `offset` bytes on. No strides mean C order."""
    dtype, offset = tensor.dtype if dtype is None else dtype, tensor._offset + offset
    return _native.make_tensor(tensor._storage, dtype, shape, strides, offset, tensor.readonly)


def part_of(tensor: TensorBase, index: Any) -> TensorBase:
    return relaid(tensor, *indexed(tensor.shape, tensor.strides, index))


def transposed(tensor: TensorBase, axes: Shape) -> TensorBase:
    shape, strides = tensor.shape, tensor.strides
    return relaid(tensor, tuple([shape[a] for a in axes]), tuple([strides[a] for a in axes]))


def as_shape(shape: Any, operation: str) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(
            f"{operation}: shape must be integers, such as (3, 4), not {shape!r}"
        ) from None
    if len(lengths) > MOST_AXES:
        raise ValueError(f"{operation}: shape has {len(lengths)} axes; use at most {MOST_AXES}")
    return lengths


def is_dense(shape: Shape, strides: Shape, itemsize: int, order: tuple[int, ...]) -> bool:
    """Whether the elements lie without gaps, with the axes in `order`, slowest first."""
    step = itemsize
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step:
            return 0 in shape
        step *= shape[axis]
    return True


def indexed(shape: Shape, strides: Shape, index: Any) -> tuple[Shape, Shape, int]:
    """The shape, strides and byte offset after a basic index, as in NumPy."""
    parts = index if isinstance(index, tuple) else (index,)
    ellipses = sum([part is ... for part in parts])
    if ellipses > 1:
        raise IndexError(f"index: there are {ellipses} ellipses; use at most one")
    named = sum([part is not None for part in parts]) - ellipses
    if named > len(shape):
        raise IndexError(f"index: the tensor is {len(shape)}-d but {named} axes were indexed")
    lengths: list[int] = []
    steps: list[int] = []
    axis = offset = 0
    for part in parts if ellipses else (*parts, ...):
        if part is None:
            lengths.append(1)
            steps.append(0)
        elif part is ...:
            skipped = slice(axis, axis + len(shape) - named)
            lengths += shape[skipped]
            steps += strides[skipped]
            axis = skipped.stop
        elif isinstance(part, slice):
            kept = range(shape[axis])[part]
            lengths.append(len(kept))
            steps.append(strides[axis] * (kept.step if len(kept) > 1 else 1))
            offset += strides[axis] * (kept.start if kept else 0)
            axis += 1
        else:
            offset += strides[axis] * _position(part, axis, shape[axis])
            axis += 1
    if len(lengths) > MOST_AXES:
        raise IndexError(f"index: the result would have {len(lengths)} axes, not up to {MOST_AXES}")
    return tuple(lengths), tuple(steps), 0 if 0 in shape else offset


def _position(part: Any, axis: int, length: int) -> int:
    try:
        # NumPy reads a bool as a mask.
        position = None if isinstance(part, bool | np.bool_) else operator.index(part)
    except TypeError:
        position = None
    if position is None:
        raise IndexError(
            f"index: expected integers, slices, ... or None, not {type(part).__name__}; "
            "other indices copy, so apply them to numpy()"
        )
    if not -length <= position < length:
        raise IndexError(f"index: {position} is out of range for axis {axis}, of length {length}")
    return position % length


def reshaped(
    shape: Shape, strides: Shape, itemsize: int, wanted: Any
) -> tuple[Shape, Shape | None]:
    """The shape and strides (None for C order) that read the same elements as `wanted`."""
    target = _resolved(as_shape(wanted, "reshape"), shape)
    if 0 in shape:
        return target, None
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    steps = []
    # New axes are cut from the fast end of a run of evenly spaced elements.
    run, step = 1, itemsize
    for length in reversed(target):
        while run % length:
            next_length, next_step = axes.pop()
            if run == 1:
                step = next_step
            elif next_step != run * step:
                raise ValueError(
                    f"reshape: shape {shape} with strides {strides} cannot be viewed as {target}; "
                    "make it dense first, with to()"
                )
            run *= next_length
        steps.append(step)
        run, step = run // length, step * length
    return target, tuple(reversed(steps))


def _resolved(target: Shape, shape: Shape) -> Shape:
    size, lengths = math.prod(shape), target
    if target.count(-1) == 1 and (known := -math.prod(target)) > 0:
        lengths = tuple(size // known if length == -1 else length for length in target)
    if math.prod(lengths) != size or min(lengths, default=0) < 0:
        raise ValueError(
            f"reshape: shape {shape} has {size} elements, which do not fill {target}; "
            "give lengths with that product, of which one may be -1"
        )
    return lengths
