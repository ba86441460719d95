"""What a conversion is asked to do, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from restride._core.cast import Rounding
from restride._core.dtypes import DType

MAX_MEMORY = 2**29


@dataclass(frozen=True)
class Options:
    """The flags of `restride convert`, once they have been read."""

    dtype: DType | None = None
    spelling: str | None = None  # of the dtype, if it was given as text
    force: bool = False
    saturate: bool = False
    max_memory: int | None = None
    temp_dir: str | None = None
    # For one array
    axes: Sequence[int] | None = None
    order: Literal["C", "F"] = "C"
    rounding: Rounding = "trunc"
    input_dtype: DType | None = None
    input_spelling: str | None = None
    input_shape: tuple[int, ...] | None = None
    crop: tuple[slice | int, ...] | None = None
    scale: Any = None
    shift: Any = None
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None
    zarr_format: int | None = None
    # For a checkpoint
    keep: Sequence[str] = ()
    only: Sequence[str] = ()
    rename: Sequence[tuple[str, str]] = ()
    shard_size: int | None = None
    dequantize: bool = False
    quantize: str | None = None

    def first_given(self, *names: str) -> str | None:
        """The first of these flags that does not have its default."""
        given = (
            name for name in names if not _is_same(getattr(self, name), getattr(Options, name))
        )
        return next((f"--{name.replace('_', '-')}" for name in given), None)


def _is_same(value: object, default: object) -> bool:
    return value is None if default is None else value == default  # None equals float64


@dataclass
class Report:
    """What a conversion lost. Each dict has only the arrays that lost something, by their names.

    `overflows` counts the values that were out of the new dtype's range, and `underflows` those
    that were not zero and now are. `errors` has the relative error of each quantised tensor.
    `notes` says in words what else is worth knowing, such as what was left out.
    """

    overflows: dict[str, int] = field(default_factory=dict)
    underflows: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _dtype: DType | None = field(default=None, init=False, repr=False, compare=False)  # one array's
