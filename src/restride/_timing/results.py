"""What `timeit` and `compare` return. Every figure is worked out from the samples."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, NamedTuple, TypeAlias

from restride._core.version import __version__
from restride._runtime.engine import get_num_threads
from restride._runtime.machine import describe_machine
from restride._timing.statistics import Estimate, median_of_series, ratio_of

Stop: TypeAlias = Literal["precision", "max_time", "rounds", "give_up"]
Verdict: TypeAlias = Literal["faster", "slower", "cannot tell"]
Path: TypeAlias = str | os.PathLike[str]

_LIBRARIES = ("numpy", "torch", "jax", "cupy", "mlx.core", "pyopencl")
_SMALLEST_DIFFERENCE = 1.001  # the timer's own cost is about as large


class Sample(NamedTuple):
    """Seconds for one call: the mean of a batch."""

    wall: float
    enqueue: float
    device: float | None


class _Printed:
    def __repr__(self) -> str:
        from restride._timing.report import as_text

        return as_text(self)  # type: ignore[arg-type]

    def _repr_html_(self) -> str:
        from restride._timing.report import as_html

        return as_html(self)  # type: ignore[arg-type]

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))

    def save(self, path: Path) -> None:
        """Writes JSON with the samples and the machine. The file appears whole or not at all."""
        from restride._timing.saved import save

        save(self, path)  # type: ignore[arg-type]


@dataclass(frozen=True, repr=False)
class Timing(_Printed):
    """The times of one function, in seconds for a call. Nothing has been subtracted."""

    name: str
    samples: tuple[Sample, ...]
    first: float  # the first call, which is in no sample
    batch: int  # calls in a sample
    warmup: int  # calls between the first and the samples
    overhead: float  # the timer's own part of `wall`
    waited_for: tuple[str, ...]
    stopped: Stop
    notes: tuple[str, ...]
    nbytes: int | None
    cold: bool
    machine: Mapping[str, Any]

    @property
    def wall(self) -> float:
        """The median time until the work has ended."""
        return median(sample.wall for sample in self.samples)

    @property
    def enqueue(self) -> float:
        """The median time until the function has returned."""
        return median(sample.enqueue for sample in self.samples)

    @property
    def device(self) -> float | None:
        """The median time on the device's own clock, if events gave it for most samples."""
        known = [sample.device for sample in self.samples if sample.device is not None]
        return median(known) if 2 * len(known) > len(self.samples) else None

    @property
    def best(self) -> float:
        """The shortest `wall` of any sample."""
        return min(sample.wall for sample in self.samples)

    @property
    def interval(self) -> Estimate:
        """`wall` as `estimate`, with `low` and `high` at 95%."""
        return median_of_series([sample.wall for sample in self.samples])

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second, if `nbytes` was given."""
        return None if self.nbytes is None else self.nbytes / self.wall

    @staticmethod
    def load(path: Path) -> "Timing":
        """Reads what `save` or `restride time --json` wrote."""
        from restride._timing.saved import load

        return load(path, Timing)


class Comparison(_Printed, Mapping[str, Timing]):
    """Each function's `Timing`, by name. Samples with the same index are from the same round."""

    def __init__(self, timings: Mapping[str, Timing]) -> None:
        self._timings = dict(timings)

    def __getitem__(self, name: str) -> Timing:
        if name not in self._timings:
            raise KeyError(f"{name!r} was not timed; choose from {', '.join(map(repr, self))}")
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def ratio(self, a: str, b: str) -> Estimate:
        """a's time over b's: round by round, with `low` and `high` at 95%."""
        return ratio_of(*([sample.wall for sample in self[name].samples] for name in (a, b)))

    def verdict(self, a: str, b: str) -> Verdict:
        """Whether a is "faster" or "slower" than b, or "cannot tell"."""
        ratio = self.ratio(a, b)
        if ratio.low > _SMALLEST_DIFFERENCE:
            return "slower"
        return "faster" if ratio.high < 1 / _SMALLEST_DIFFERENCE else "cannot tell"

    @staticmethod
    def load(path: Path) -> "Comparison":
        """Reads what `save` or `restride time --json` wrote."""
        from restride._timing.saved import load

        return load(path, Comparison)


def this_machine() -> dict[str, Any]:
    loaded = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {
        name.partition(".")[0]: str(module.__version__)
        for name, module in loaded.items()
        if module is not None and hasattr(module, "__version__")
    }
    return dataclasses.asdict(describe_machine()) | {
        "threads": get_num_threads(),
        "versions": {"restride": __version__} | versions,
    }
