"""Measures the figures of the README and docs/performance.md again, and redraws their charts.

    python benchmarks/figures.py [copies] [calls] [first]

It rewrites what stands between `<!-- figures: NAME -->` and `<!-- end of figures -->`. It needs all
four peers and a calm machine, and takes about eight minutes.
"""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from statistics import geometric_mean

from chart import LIBRARIES, PEERS, draw_cases, draw_sizes

from restride._cli.bench.report import over_best_peer
from restride._cli.bench.sizes import size_text

ROOT = Path(__file__).parents[1]
BUSY = "Other programs were running during this measurement, so it is rough."
NAMES = ["restride", *PEERS]


def output_of(*arguments: str) -> str:
    print("python", *arguments, flush=True)
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, encoding="utf-8")


def fill_in(page: str, name: str, text: str) -> None:
    if os.getloadavg()[0] > (os.cpu_count() or 1) + 0.5:
        text = f"{text.strip()}\n\n{BUSY}"
    path, pattern = ROOT / page, rf"(?s)(<!-- figures: {name} -->\n).*?(<!-- end of figures -->)"
    filled, count = re.subn(
        pattern, lambda found: f"{found[1]}\n{text.strip()}\n\n{found[2]}", path.read_text("utf-8")
    )
    if count != 1:
        sys.exit(f"{page} must have one place for the figures `{name}`, and has {count}")
    path.write_text(filled, "utf-8")


def table(headings: list[str], rows: dict[str, list[float | None]]) -> str:
    def cell(ratio: float | None) -> str:
        return "-" if ratio is None else f"{ratio:.{2 if ratio < 10 else 0}f}"

    lines = ["| " + " | ".join(headings) + " |", "|---|" + "--:|" * (len(headings) - 1)]
    lines += [f"| {name} | {' | '.join(map(cell, row))} |" for name, row in rows.items()]
    return "\n".join(lines)


def cases_table(one: dict, two: dict) -> str:
    rows = {}
    for first, second in zip(one["cases"], two["cases"], strict=True):
        peers = dict(second["ratios"])
        rows[first["name"]] = [*map(first["ratios"].get, NAMES), peers.pop("restride")]
        rows[first["name"]].append(min(peers.values()))
    for label, key in (("**Geometric mean**", "geometric_mean"), ("**Worst**", "worst")):
        rows[label] = [one["summary"][name][key] for name in NAMES]
        rows[label] += [two["summary"][name][key] for name in ("restride", "best_peer")]
    labels = [LIBRARIES[name][0] for name in NAMES]
    return table(["Case", *labels, "Restride, 2 threads", "Best peer, 2 threads"], rows)


def copies() -> None:
    one, two = (
        json.loads(output_of("-m", "restride", "bench", f"--threads={n}", "--json")) for n in (1, 2)
    )
    if missing := set(PEERS) - set(one["summary"]):
        sys.exit(f"install {', '.join(sorted(missing))} first: the pages name every peer")
    (ROOT / "docs/speed.svg").write_text(draw_sizes(one) + "\n")
    (ROOT / "docs/cases.svg").write_text(draw_cases(one) + "\n")
    fill_in("docs/performance.md", "cases", cases_table(one, two))

    by_name = over_best_peer(one["sizes"])
    sizes = sorted({case["size"] for case in one["sizes"]})
    rows = {name: [row[size] for size in sizes] for name, row in by_name.items()}
    means = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    headings = ["Case", *map(size_text, sizes)]
    fill_in("docs/performance.md", "sizes", table(headings, rows | {"**Geometric mean**": means}))

    large = {name: one["summary"][name]["geometric_mean"] for name in NAMES}
    peers = [f"{PEERS[name][0]} {large[name]:.1f}" for name in sorted(PEERS, key=large.get)]
    summary = (
        f"On one core of an {one['machine']['processor']}, Restride takes {min(means):.2f} to "
        f"{max(means):.2f} of the time of the fastest of these libraries, as a mean over the six "
        f"operations at each size. On {len(one['cases'])} large transposes and casts it takes "
        f"{large['restride']:.1f} times a memcpy on average, against {', '.join(peers[:-1])} and "
        f"{peers[-1]}."
    )
    fill_in("README.md", "copies", textwrap.fill(summary, 100))


def calls() -> None:
    fill_in("docs/performance.md", "calls", output_of("benchmarks/call_overhead.py"))


def first() -> None:
    fill_in("docs/performance.md", "first", output_of("benchmarks/first_call.py", "--threads=2"))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (copies, calls, first)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
