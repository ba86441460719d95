"""What a caller wants of a foreign array."""

from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from restride._core._native import TensorBase
from restride._core.cast import Cast
from restride._core.errors import CopyNeededError

# What a reader gives. A NumPy array may have dtypes that a tensor cannot, such as object.
ArrayOrTensor: TypeAlias = TensorBase | NDArray[Any]


class Request(NamedTuple):
    """Prints as the subject of an error message: "copyto: src"."""

    operation: str
    name: str
    is_source: bool = False  # the values matter, not the identity, so `__array__` will do
    may_copy: bool = False  # the array's own library may make a copy for us
    cast: Cast | None = None  # what follows, which a table's copy can do column by column
    casting: str = "unsafe"
    nulls: list[str] | None = None  # collects the names of those parts whose nulls became NaN

    def __str__(self) -> str:
        return f"{self.operation}: {self.name}"

    def allow_copy(self, reason: str, cure: str = "call asarray, which copies it") -> None:
        if not self.may_copy:
            raise CopyNeededError(f"{self} {reason}, so it cannot be shared; {self.advise(cure)}")

    def advise(self, way_to_copy: str) -> str:
        """A copy is no cure for a destination: the write would land in it and be lost."""
        return "write into a new array, and store that" if self.name == "dst" else way_to_copy
