"""`scale` and `shift` for a result that is made a block at a time."""

from typing import Any

from numpy.typing import NDArray

from restride._copy.description import Call, read_cast
from restride._copy.single import new_copy
from restride._core.cast import NO_CAST
from restride._core.dtypes import DType
from restride._core.factors import fitted_factor
from restride._core.layout import Shape
from restride._runtime.device import CPU


def whole_factor(
    value: Any, name: str, shape: Shape, target: DType, operation: str
) -> NDArray[Any]:
    """A copy on the host, with as many axes as the result, which has `shape` and `target`."""
    cast = read_cast(operation, **{name: value})
    cast.check_nulls(target, operation)
    factor = fitted_factor(cast.factors[name == "shift"], name, shape, operation)
    array: NDArray[Any] = new_copy(factor, CPU, NO_CAST, "C", Call(operation))._storage.owner
    return array
