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
        """Writes the result as JSON, with its samples and a description of the machine.

        Parameters
        ----------
        path
            The file to write. An old file is replaced only once the new one is whole.

        Raises
        ------
        OSError
            If the file cannot be written.

        Examples
        --------
        >>> rs.timeit(list, warmup=1, rounds=6).save("list.json")
        """
        from restride._timing.saved import save

        save(self, path)  # type: ignore[arg-type]


@dataclass(frozen=True, repr=False)
class Timing(_Printed, Measurement):
    """The times of one function, as `timeit` returns them.

    All times are in seconds for one call, and nothing has been subtracted from them.

    Attributes
    ----------
    name : str
        The function's name.
    first : float
        The time of the first call, which may compile or allocate. It is in no sample.
    samples : tuple
        A named tuple `(wall, enqueue, device)` for each round, in order.
    batch : int
        The number of calls in a sample.
    warmup : int
        The number of calls between the first call and the samples.
    overhead : float
        The timer's own part of `wall`: an empty call with the same waits, and the search for
        results. The table mentions it if it exceeds a tenth of `wall`.
    waited_for : tuple of str
        The devices and the kinds of result that the timer waited for.
    stopped : str
        What ended the measurement: "precision", "max_time" or "rounds".
    notes : tuple of str
        Warnings about the measurement, such as a warm-up that was too short.
    nbytes : int or None
        The option of that name.
    cold : bool
        The option of that name.
    machine : dict
        The processor, the system, Restride's threads, and the versions of the loaded libraries.

    Examples
    --------
    >>> timing = rs.timeit(list, warmup=1, rounds=6)
    >>> timing.name, timing.stopped
    ('list', 'rounds')
    >>> timing.interval.low <= timing.wall <= timing.interval.high
    True
    """

    @staticmethod
    def load(path: Path) -> "Timing":
        """Reads a result that `save` or `restride time --json` wrote.

        Parameters
        ----------
        path
            The JSON file.

        Returns
        -------
        Timing
            The result, with all its samples.

        Raises
        ------
        OSError
            If the file cannot be read.
        ValueError
            If it is damaged, is from a later release, or holds a `Comparison`.

        Examples
        --------
        >>> rs.timeit(list, warmup=1, rounds=6).save("list.json")
        >>> len(rs.Timing.load("list.json").samples)
        6
        """
        from restride._timing.saved import load

        return load(path, "Timing", Timing)[0]


class Comparison(_Printed, Mapping[str, Timing]):
    """What `compare` returns: a read-only mapping from each function's name to its `Timing`.

    Samples with the same index come from the same round.

    Examples
    --------
    >>> result = rs.compare({"list": list, "dict": dict}, warmup=1, rounds=6)
    >>> len(result["dict"].samples)
    6
    """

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
        """Gives one function's time divided by another's, worked out round by round.

        Parameters
        ----------
        a
            The name of the function to judge.
        b
            The name of the function to judge it against.

        Returns
        -------
        Estimate
            A named tuple of the ratio's `estimate`, and the `low` and `high` ends of its 95%
            interval. With fewer than six rounds, the interval runs from 0 to infinity.

        Raises
        ------
        KeyError
            If no function has one of these names.

        Examples
        --------
        >>> result = rs.compare({"list": list, "dict": dict}, warmup=1, rounds=6)
        >>> estimate, low, high = result.ratio("dict", "list")
        >>> low <= estimate <= high
        True
        """
        return ratio_between(self[a], self[b])

    def verdict(self, a: str, b: str) -> Verdict:
        """Says whether one function is faster than another.

        Each verdict stands alone, so expect a false one among twenty pairs of equal functions.

        Parameters
        ----------
        a
            The name of the function to judge.
        b
            The name of the function to judge it against.

        Returns
        -------
        str
            "faster" or "slower" if the interval of `ratio(a, b)` clears 1 by 0.1%, and otherwise
            "cannot tell".

        Raises
        ------
        KeyError
            If no function has one of these names.

        Examples
        --------
        Three rounds are too few for any verdict:

        >>> result = rs.compare({"list": list, "dict": dict}, warmup=1, rounds=3)
        >>> result.verdict("dict", "list")
        'cannot tell'
        """
        return verdict_on(self.ratio(a, b))

    @staticmethod
    def load(path: Path) -> "Comparison":
        """Reads a result that `save` or `restride time --json` wrote.

        Parameters
        ----------
        path
            The JSON file.

        Returns
        -------
        Comparison
            The result, with all its samples.

        Raises
        ------
        OSError
            If the file cannot be read.
        ValueError
            If it is damaged, is from a later release, or holds a `Timing`.

        Examples
        --------
        >>> rs.compare({"list": list, "dict": dict}, warmup=1, rounds=6).save("both.json")
        >>> list(rs.Comparison.load("both.json"))
        ['list', 'dict']
        """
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
