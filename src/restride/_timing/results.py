"""What `timeit` and `compare` return."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from restride._core.version import __version__
from restride._runtime.engine import get_num_threads
from restride._runtime.machine import describe_machine
from restride._timing.measurement import Measurement, Verdict, ratio_between, verdict_on
from restride._timing.measurement import Sample as Sample  # pickles look for it here
from restride._timing.statistics import Estimate

Path: TypeAlias = str | os.PathLike[str]

_LIBRARIES = ("numpy", "torch", "jax", "cupy", "mlx.core", "pyopencl")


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
class Timing(_Printed, Measurement):
    """The times of one function, in seconds for a call. Nothing has been subtracted."""

    @staticmethod
    def load(path: Path) -> "Timing":
        """Reads what `save` or `restride time --json` wrote."""
        from restride._timing.saved import load

        return load(path, "Timing", Timing)[0]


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
        return ratio_between(self[a], self[b])

    def verdict(self, a: str, b: str) -> Verdict:
        """Whether a is "faster" or "slower" than b, or "cannot tell"."""
        return verdict_on(self.ratio(a, b))

    @staticmethod
    def load(path: Path) -> "Comparison":
        """Reads what `save` or `restride time --json` wrote."""
        from restride._timing.saved import load

        return Comparison({timing.name: timing for timing in load(path, "Comparison", Timing)})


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
