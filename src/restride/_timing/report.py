"""Results for people: one table and a few lines, as text or as HTML."""

import html
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rich.cells import cell_len

from restride._timing.measurement import (
    Measurement,
    Result,
    measurements_of,
    ratio_between,
    verdict_on,
)
from restride._timing.statistics import FEWEST_SAMPLES, Estimate

_UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
_NOTABLE_OVERHEAD = 0.1
_LONGEST_NAME = 48
_STOPS = {
    "precision": "until the interval was narrow",
    "max_time": "until max_time",
    "rounds": "as asked",
    "give_up": "until it was far behind",
}


class _Report(NamedTuple):
    rows: list[list[str]]  # the headings come first
    lines: list[str]


def as_text(result: Result) -> str:
    rows, lines = _report(result)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    table = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        table.append("  ".join([row[0] + gaps[0], *cells]).rstrip())
    return "\n".join([*table, "", *lines])


def as_html(result: Result) -> str:
    (headings, *rows), lines = _report(result)

    def row(tag: str, cells: list[str]) -> str:
        name, *figures = map(html.escape, cells)
        rest = "".join(f'<{tag} style="text-align:right">{figure}</{tag}>' for figure in figures)
        return f'<tr><th style="text-align:left"><code>{name}</code></th>{rest}</tr>'

    body = "".join(row("td", cells) for cells in rows)
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # or two dollar signs make a formula
        f"<table><thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"
        f"<p>{'<br>'.join(map(html.escape, lines))}</p></div>"
    )


def duration(seconds: float) -> str:
    unit, size = _unit(seconds)
    return f"{_digits(seconds / size)} {unit}"


def _unit(seconds: float) -> tuple[str, float]:
    return next(((u, size) for u, size in _UNITS if seconds >= 0.9995 * size), _UNITS[-1])


def _digits(value: float) -> str:
    whole = math.floor(math.log10(value / 0.9995)) + 1 if value > 0 else 1  # once rounded
    return f"{value:.{max(0, 3 - whole)}f}"


def _report(result: Result) -> _Report:
    timings = measurements_of(result)
    names = labels([timing.name for timing in timings])
    columns: dict[str, Callable[[Measurement], str | None]] = {
        "": lambda t: names[t.name],
        "wall": lambda t: duration(t.wall),
        "95% interval": lambda t: _interval(t.interval),
        "best": lambda t: duration(t.best),
        "enqueue": lambda t: duration(t.enqueue),
        "device": lambda t: None if t.device is None else duration(t.device),
        "first call": lambda t: duration(t.first),
        "GB/s": lambda t: None if t.bandwidth is None else _digits(t.bandwidth / 1e9),
    }
    cells = {heading: list(map(cell, timings)) for heading, cell in columns.items()}
    shown = [[heading, *(c or "-" for c in own)] for heading, own in cells.items() if any(own)]
    lines = [] if isinstance(result, Measurement) else [*_verdicts(result, names), ""]
    # What holds for all is said once.
    remarks = [list(_remarks(timing)) for timing in timings]
    for remark in dict.fromkeys(remark for own in remarks for remark in own):
        whose = [names[t.name] for t, own in zip(timings, remarks, strict=True) if remark in own]
        is_common = len(whose) == len(timings)
        lines.append(
            f"{remark[:1].upper()}{remark[1:]}." if is_common else f"{', '.join(whose)}: {remark}."
        )
    return _Report([list(row) for row in zip(*shown, strict=True)], list(map(_printable, lines)))


def labels(names: list[str]) -> dict[str, str]:
    """Long names lose their middle, unless they would then look alike."""
    full, half = [_printable(name) or "''" for name in names], _LONGEST_NAME // 2 - 2
    short = [n if len(n) <= _LONGEST_NAME else f"{n[:half]}...{n[-half:]}" for n in full]
    return dict(zip(names, short if len(set(short)) == len(short) else full, strict=True))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _interval(interval: Estimate) -> str:
    if interval.high == math.inf:
        return "unknown"
    unit, size = _unit(interval.estimate)
    return f"{_digits(interval.low / size)} to {_digits(interval.high / size)} {unit}"


def _verdicts(comparison: Mapping[str, Measurement], names: dict[str, str]) -> Iterator[str]:
    baseline, *others = comparison
    for name in others:
        ratio = ratio_between(comparison[name], comparison[baseline])
        interval = (
            "too few rounds"
            if ratio.high == math.inf
            else f"{_factor(ratio.low)} to {_factor(ratio.high)}"
        )
        quotient = f"{names[name]} / {names[baseline]}"
        yield f"{quotient} = {_factor(ratio.estimate)} ({interval}): {verdict_on(ratio)}"


def _factor(ratio: float) -> str:
    return f"{ratio:.3f}" if 0.1 <= ratio < 10 else _digits(ratio)


def _remarks(timing: Measurement) -> Iterator[str]:
    count = len(timing.samples)
    yield (
        f"{_some(count, 'sample')} of {_some(timing.batch, 'call')}"
        f"{' on cold caches' * timing.cold}, {_STOPS[timing.stopped]}"
    )
    yield (
        f"waited for {', '.join(timing.waited_for)}" if timing.waited_for else "nothing to wait for"
    )
    if timing.overhead > _NOTABLE_OVERHEAD * timing.wall:
        yield f"about {duration(timing.overhead)} is the timer's own, and is not subtracted"
    if count < FEWEST_SAMPLES:
        cure = "; raise max_time" * (timing.stopped == "max_time")
        yield f"an interval needs {FEWEST_SAMPLES} samples{cure}"
    yield from timing.notes


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
