"""What a copy does to the values, and which casts are allowed."""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from restride._core._native import TensorBase
from restride._core.dtypes import DType, check_holds_nulls, is_engine_dtype, may_be_infinite
from restride._core.factors import fitted_factor, working_dtype
from restride._core.layout import Shape
from restride._core.views import part_of, relaid, transposed

Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
Rounding: TypeAlias = Literal["trunc", "nearest"]
_CASTINGS = get_args(Casting)


class CastOptions(NamedTuple):
    saturate: bool = False
    round_to_nearest: bool = False


class Cast(NamedTuple):
    """`x * scale + shift`, and then the cast to `dtype`. There are both factors, or neither."""

    dtype: DType | None = None  # None keeps the source's, or takes that of a given destination
    options: CastOptions = CastOptions()
    factors: tuple[TensorBase, ...] = ()  # scale and shift, on any devices
    is_table: bool = False  # they lie in one private array, in the working dtype
    null: str = ""  # the name of a factor whose nulls became NaN, if any

    def target_for(self, source: DType) -> DType:
        return source if self.dtype is None else self.dtype

    def fitted(self, source: DType, target: DType, shape: Shape, operation: str) -> "Cast":
        """Checks the factors against a result, and gives them its rank, as the methods below need.

        They get length 1 and stride 0 where they do not vary.
        """
        if not self.factors:
            return self
        working_dtype(source, target, operation)
        self.check_nulls(target, operation)
        named = zip(self.factors, ("scale", "shift"), strict=True)
        return self._replace(factors=tuple(fitted_factor(*f, shape, operation) for f in named))

    def check_nulls(self, target: DType, operation: str) -> None:
        if self.null:
            check_holds_nulls(target, f"{operation}: {self.null}")

    @property
    def is_uniform(self) -> bool:
        return not any(any(factor.strides) for factor in self.factors)

    def part(self, where: tuple[Any, ...]) -> "Cast":
        """The cast of `result[where]`, for integers and slices on the first axes."""

        def cut(factor: TensorBase) -> TensorBase:
            index = [
                each if stride else slice(None) if isinstance(each, slice) else 0
                for each, stride in zip(where, factor.strides, strict=False)
            ]
            return part_of(factor, tuple(index))

        return self._replace(factors=tuple(map(cut, self.factors))) if self.factors else self

    def transposed(self, axes: Shape) -> "Cast":
        return self._replace(factors=tuple(transposed(factor, axes) for factor in self.factors))

    def flattened(self) -> "Cast":
        """A uniform one, for a result with one axis."""
        return self._replace(factors=tuple(relaid(factor, (1,), (0,)) for factor in self.factors))


NO_CAST = Cast()


def cast_options(saturate: object, rounding: object, operation: str) -> CastOptions:
    if saturate is False and type(rounding) is str and rounding == "trunc":
        return NO_CAST.options
    if not isinstance(saturate, bool | np.bool_):
        raise TypeError(f"{operation}: saturate must be True or False, not {saturate!r}")
    _check_choice("rounding", rounding, ("trunc", "nearest"), operation)
    return CastOptions(bool(saturate), rounding == "nearest")


def check_casting(casting: object, operation: str) -> None:
    _check_choice("casting", casting, _CASTINGS, operation)


def check_cast(source: DType, target: DType, casting: Any, operation: str) -> None:
    # Before 0.7, ml_dtypes tells NumPy of no casts between some of its own types.
    is_known = is_engine_dtype(source) and is_engine_dtype(target)
    if (is_known and casting == "unsafe") or np.can_cast(source, target, casting):
        return
    if is_known or np.can_cast(source, target, "unsafe"):
        raise TypeError(
            f"{operation}: casting={casting!r} forbids a cast from {source} to {target}; "
            "pass casting='unsafe' to allow it"
        )
    raise TypeError(f"{operation}: there is no cast from {source} to {target}; use another dtype")


def check_can_saturate(dtype: DType, options: CastOptions, operation: str) -> None:
    """Even without a cast, `saturate` promises that no infinity is left."""
    if options.saturate and not is_engine_dtype(dtype) and may_be_infinite(dtype):
        raise TypeError(
            f"{operation}: {dtype} is copied as it is, so saturate would leave its infinities; "
            "leave saturate out, or convert to float64 first"
        )


def drops_imaginary_part(source: DType, target: DType) -> bool:
    source, target = source.base, target.base
    if source.names is None and target.names is None:
        keeps_all = target.kind in "cbOSUT" or target.type is np.void
        return source.kind == "c" and not keeps_all
    # Fields pair up by position, and a dtype without fields stands for each of them.
    count = min(len(names) for names in (source.names, target.names) if names is not None)
    return any(drops_imaginary_part(_field(source, i), _field(target, i)) for i in range(count))


def _field(dtype: DType, position: int) -> DType:
    return dtype if dtype.names is None else dtype[position]


def _check_choice(name: str, value: object, choices: tuple[str, ...], operation: str) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{operation}: {name} must be one of {listed}, not {value!r}")
