"""`scale` and `shift` as arrays of any kind, on any device."""

from collections.abc import Callable
from typing import Any, NamedTuple

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._core.scaling import NEUTRAL, Scaling, as_array, factor_layout, working_dtype
from restride._interop.ndarray import as_tensor
from restride._interop.readers import read
from restride._interop.request import Request
from restride._runtime.event import DONE, Event


class Factors(NamedTuple):
    """Both have the result's rank, with length 1 and stride 0 where they do not vary.

    A copy reads them from a table: one private tensor in the working dtype, beside the cast.
    """

    scale: TensorBase
    shift: TensorBase
    dtype: DType  # the working one
    is_table: bool = False

    @property
    def is_uniform(self) -> bool:
        return not any(self.scale.strides + self.shift.strides)

    @property
    def written(self) -> Event:
        """For a table, the end of the copies that fill it."""
        pending = self.scale._storage.pending
        return DONE if pending is None else pending.write

    def arrays(self) -> Scaling:
        """For a table on the host. They hold their values once it is `written`."""
        return Scaling(*map(_native.unguarded_ndarray, (self.scale, self.shift)))

    def part(self, where: tuple[Any, ...]) -> "Factors":
        """Those of `result[where]`, for integers and slices on the first axes."""

        def cut(factor: Any) -> TensorBase:
            index = [
                each if stride or each is ... else slice(None) if isinstance(each, slice) else 0
                for each, stride in zip(where, factor.strides, strict=False)
            ]
            part: TensorBase = factor[tuple(index)]
            return part

        return self if self.is_uniform and int not in map(type, where) else self._map(cut)

    def transpose(self, axes: Shape) -> "Factors":
        return self._map(lambda factor: factor.transpose(axes))

    def flattened(self) -> "Factors":
        """Uniform ones, for a result with one axis."""
        return self._map(lambda factor: _relaid(factor, (1,), (0,)))

    def _map(self, function: Callable[[Any], TensorBase]) -> "Factors":
        return self._replace(scale=function(self.scale), shift=function(self.shift))


def read_factor(value: Any, name: str, operation: str) -> TensorBase:
    """One of the two, before it is checked against a result."""
    request = Request(operation, name, is_source=True, may_copy=True)
    if value is None:
        value = NEUTRAL[name]
    found = value if isinstance(value, int | str) else read(value, request)
    if isinstance(found, TensorBase):
        return found
    return as_tensor(as_array(found, name, operation), request)


def factors_of(
    scale: Any, shift: Any, source: DType, target: DType, shape: Shape, operation: str
) -> Factors | None:
    """Checks `scale` and `shift` against a result of that shape."""
    if scale is None and shift is None:
        return None
    dtype, both = working_dtype(source, target, operation), []
    for name, value in (("scale", scale), ("shift", shift)):
        factor = read_factor(value, name, operation)
        both.append(_relaid(factor, *factor_layout(factor, name, shape, operation)))
    return Factors(both[0], both[1], dtype)


def _relaid(factor: TensorBase, shape: Shape, strides: Shape) -> TensorBase:
    return _native.make_tensor(factor._storage, factor.dtype, shape, strides, factor._offset, True)


def casts_first(dst: TensorBase, src: TensorBase, factors: Factors) -> bool:
    """Whether a scaled copy casts before the bus: where that leaves fewer bytes to cross."""
    steps = [stride if n > 1 else 0 for n, stride in zip(src.shape, src.strides, strict=True)]
    steps = ([0] * dst.ndim + steps)[len(steps) :]
    for factor in (factors.scale, factors.shift):
        if any(n > 1 and not step for n, step in zip(factor.shape, steps, strict=True)):
            return False  # the source's repeats would all differ
    if dst.dtype.itemsize == src.dtype.itemsize:
        return dst._storage.is_host  # so that a device does the work
    return dst.dtype.itemsize < src.dtype.itemsize
