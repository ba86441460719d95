"""One function's samples, and the figures that are worked out from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, NamedTuple, TypeAlias

from restride._timing.statistics import Estimate, median_of_series, ratio_of

Stop: TypeAlias = Literal["precision", "max_time", "rounds", "give_up"]
Verdict: TypeAlias = Literal["faster", "slower", "cannot tell"]

_SMALLEST_DIFFERENCE = 1.001  # the timer's own cost is about as large


class Sample(NamedTuple):
    """Seconds for one call: the mean of a batch."""

    wall: float
    enqueue: float
    device: float | None


@dataclass(frozen=True, repr=False)
class Measurement:
    """All of a `Timing` but its printing and saving."""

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
        """The median time until the work has ended and the result has been freed."""
        return median(sample.wall for sample in self.samples)

    @property
    def enqueue(self) -> float:
        """The median time until the function has returned, with its work perhaps only queued."""
        return median(sample.enqueue for sample in self.samples)

    @property
    def device(self) -> float | None:
        """The median time on the device's own clock, or None if most samples lack one."""
        known = [sample.device for sample in self.samples if sample.device is not None]
        return median(known) if 2 * len(known) > len(self.samples) else None

    @property
    def best(self) -> float:
        """The shortest `wall` of any sample."""
        return min(sample.wall for sample in self.samples)

    @property
    def interval(self) -> Estimate:
        """`wall` as `estimate`, with the `low` and `high` ends of its 95% interval."""
        return median_of_series([sample.wall for sample in self.samples])

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second, or None if `nbytes` was not given."""
        return None if self.nbytes is None else self.nbytes / self.wall


# One function's, or those of a comparison by name, the baseline first.
Result: TypeAlias = Measurement | Mapping[str, Measurement]


def measurements_of(result: Result) -> list[Measurement]:
    return [result] if isinstance(result, Measurement) else list(result.values())


def ratio_between(a: Measurement, b: Measurement) -> Estimate:
    return ratio_of(*([sample.wall for sample in each.samples] for each in (a, b)))


def verdict_on(ratio: Estimate) -> Verdict:
    if ratio.low > _SMALLEST_DIFFERENCE:
        return "slower"
    return "faster" if ratio.high < 1 / _SMALLEST_DIFFERENCE else "cannot tell"
