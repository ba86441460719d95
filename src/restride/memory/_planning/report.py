"""A plan as one self-contained web page."""

import html
import json
import re
from importlib import resources

import numpy as np

from restride.memory._formats.stored import Content
from restride.memory._formats.table import spell_gaps
from restride.memory._planning.check import live_bytes, uses_of

_PEAK_ROWS = 200


def verdict(height: int, lower_bound: int) -> str:
    if height == lower_bound:
        return "optimal"
    excess = 100 * (height - lower_bound) / lower_bound if lower_bound else 0
    share = f"{excess:.3f}%" if excess >= 0.001 else f"{height - lower_bound:,} bytes"
    return f"{share} above the lower bound of {lower_bound:,}"


def render(plan: Content, title: str, capacity: int | None) -> str:
    buffers, offsets = plan.buffers, plan.offsets
    assert offsets is not None
    height = int((offsets + buffers.size).max(initial=0))
    uses = uses_of(buffers)
    times, live = live_bytes(uses)
    peak, peak_time = (int(live.max()), int(times[live.argmax()])) if live.size else (0, 0)
    at_peak = uses.select((uses.lower <= peak_time) & (peak_time < uses.upper))
    at_peak = at_peak.select(np.argsort(at_peak.start - at_peak.stop, kind="stable"))

    # JavaScript's numbers hold 53 bits. Times count from the start, and large values go as text.
    origin = int(times[0]) if times.size else 0

    def exact(column: np.ndarray) -> list[int | str]:
        return [value if abs(value) < 2**53 else str(value) for value in column.tolist()]

    data = {
        "id": buffers.ids,
        **{name: exact(getattr(buffers, name)) for name in ("lower", "upper", "size", "alignment")},
        "offset": exact(offsets),
        "gaps": {row: spell_gaps(buffers, row) for row in buffers.gaps},
        "uses": {
            "row": uses.row.tolist(),
            "from": (uses.lower - origin).tolist(),
            "to": (uses.upper - origin).tolist(),
            "bottom": (offsets[uses.row] + uses.start).tolist(),
            "top": (offsets[uses.row] + uses.stop).tolist(),
        },
        "origin": str(origin),
        "times": (times - origin).tolist(),
        "live": live.tolist(),
        "peakTime": peak_time - origin,
        "height": height,
    }
    facts = {
        "Buffers": f"{len(buffers):,}",
        "Height": f"{height:,} bytes",
        "Peak of live bytes": f"{peak:,} at time {peak_time}",
        **({} if capacity is None else {"Capacity": f"{capacity:,} bytes"}),
        "Result": verdict(height, plan.lower_bound),
    }
    rows = []
    for row, _, _, start, stop in zip(*(c[:_PEAK_ROWS].tolist() for c in at_peak), strict=True):
        buffer = buffers[row]
        cells = [buffer.id, f"{stop - start:,}", f"{(stop - start) / peak:.1%}"]
        cells += [f"{offsets[row]:,}", f"{buffer.lower} to {buffer.upper}"]
        tags = "".join(f"<td>{html.escape(cell)}</td>" for cell in cells)
        rows.append(f'<tr data-row="{row}">{tags}</tr>')
    count = len(at_peak.row)
    parts = {
        "title": html.escape(title),
        "facts": "".join(f"<div><dt>{k}</dt><dd>{v}</dd></div>" for k, v in facts.items()),
        "count": f"the largest {_PEAK_ROWS} of {count:,}" if count > _PEAK_ROWS else f"all {count}",
        "rows": "\n".join(rows),
        # With no "<" in it, no id can end the script element.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], template)
