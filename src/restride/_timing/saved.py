"""Results as JSON. Every later release must read what this one writes."""

import json
import math
import os
from typing import Any, TypeVar, get_args

from restride._files.atomic import atomic_output
from restride._timing.measurement import (
    Measurement,
    Result,
    Sample,
    Stop,
    measurements_of,
    ratio_between,
    verdict_on,
)
from restride._timing.statistics import Estimate

FORMAT = "restride-timing"
# Goes up when a key is removed or changes its meaning, not when one is added.
FORMAT_VERSION = 1
_SHORTEST_SAMPLE = 1e-30  # ratios divide by it

_Timing = TypeVar("_Timing", bound=Measurement)


def as_json(result: Result, **more: object) -> str:
    timings = measurements_of(result)
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "machine": dict(timings[0].machine),
        **more,
        "timings": list(map(_describe, timings)),
    }
    if not isinstance(result, Measurement):
        baseline, *others = result
        ratios = {name: ratio_between(result[name], result[baseline]) for name in others}
        document["ratios"] = [
            {"name": name, "over": baseline, "verdict": verdict_on(ratio)}
            | _describe_estimate(ratio)
            for name, ratio in ratios.items()
        ]
    return json.dumps(document, indent=2, allow_nan=False)


def _describe(timing: Measurement) -> dict[str, Any]:
    figures = ("name", "wall", "enqueue", "device", "best", "first", "overhead", "bandwidth")
    facts = ("nbytes", "cold", "batch", "warmup", "stopped", "waited_for", "notes")
    return {key: getattr(timing, key) for key in figures + facts} | {
        "interval": _describe_estimate(timing.interval),
        "samples": dict(zip(Sample._fields, zip(*timing.samples, strict=True), strict=True)),
    }


def _describe_estimate(estimate: Estimate) -> dict[str, Any]:
    return {key: None if x == math.inf else x for key, x in estimate._asdict().items()}


def save(result: Result, path: str | os.PathLike[str]) -> None:
    content = f"{as_json(result)}\n".encode()
    with (
        atomic_output(os.fsdecode(path), len(content), overwrite=True) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        file.write(content)


def load(path: str | os.PathLike[str], wanted: str, timing_type: type[_Timing]) -> list[_Timing]:
    """The timings of a file, which must hold what is `wanted`: a "Timing" or a "Comparison"."""
    opening = f"{wanted}.load: {os.fsdecode(path)}"
    cure = "pass a file from save() or `restride time --json`"
    with open(path, "rb") as file:
        try:
            document = json.loads(file.read())  # as bytes, it may have a BOM or be UTF-16
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{opening} is not JSON ({error}); {cure}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{opening} holds no timings; {cure}")
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{opening} has format version {version!r} and this release reads {FORMAT_VERSION}; "
            "upgrade Restride"
        )
    try:
        if version != FORMAT_VERSION:
            raise ValueError(f"'format_version' is {version!r:.40}")
        machine = _field(document, "machine", dict)
        timings = [
            _read(entry, machine, timing_type) for entry in _field(document, "timings", list)
        ]
        if not timings or len({timing.name for timing in timings}) < len(timings):
            raise ValueError("'timings' is empty or repeats a name")
    except ValueError as error:
        raise ValueError(f"{opening} is damaged: {error}; {cure}") from None
    if (found := "Timing" if len(timings) == 1 else "Comparison") != wanted:
        raise ValueError(f"{opening} holds a {found}; call {found}.load")
    return timings


def _read(entry: object, machine: dict[str, Any], timing_type: type[_Timing]) -> _Timing:
    columns = [_field(_field(entry, "samples", dict), key, list) for key in Sample._fields]
    if not columns[0] or len(set(map(len, columns))) > 1:
        raise ValueError("the lists of samples are empty or differ in length")
    samples = tuple(map(Sample, *columns))
    for wall, enqueue, device in samples:
        times = wall, enqueue, 0 if device is None else device
        if not all(map(_is_seconds, times)) or wall < _SHORTEST_SAMPLE:
            raise ValueError(f"a sample is {[wall, enqueue, device]}")
    if (stopped := _field(entry, "stopped", str)) not in get_args(Stop):
        raise ValueError(f"'stopped' is {stopped!r}")
    return timing_type(
        name=_field(entry, "name", str),
        samples=samples,
        first=_field(entry, "first", int, float),
        batch=_field(entry, "batch", int),
        warmup=_field(entry, "warmup", int),
        overhead=_field(entry, "overhead", int, float),
        waited_for=tuple(map(str, _field(entry, "waited_for", list))),
        stopped=stopped,
        notes=tuple(map(str, _field(entry, "notes", list))),
        nbytes=_field(entry, "nbytes", int, type(None)),
        cold=_field(entry, "cold", bool),
        machine=machine,
    )


def _field(parent: object, key: str, *kinds: type) -> Any:
    if not isinstance(parent, dict) or key not in parent:
        raise ValueError(f"{key!r} is missing")
    value = parent[key]
    if int in kinds and float not in kinds and type(value) is float and value.is_integer():
        value = int(value)  # some tools rewrite 1 as 1.0
    is_wild = not _is_seconds(value) if float in kinds else _is_wild_count(value)
    if type(value) not in kinds or is_wild:
        raise ValueError(f"{key!r} is {value!r:.40}")
    return value


def _is_wild_count(value: Any) -> bool:
    return type(value) is int and not 0 <= value < 1e100


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e12
