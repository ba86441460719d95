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


def table(headings: list[str], rows: dict[str, list[float | str | None]]) -> str:
    def cell(ratio: float | str | None) -> str:
        if isinstance(ratio, str):
            return ratio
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
    counts = [one["summary"][name]["cases"] for name in NAMES]
    counts += [two["summary"][name]["cases"] for name in ("restride", "best_peer")]
    rows["**Cases**"] = list(map(str, counts))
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

    fill_in("README.md", "copies", headline(one))


def headline(report: dict) -> str:
    """Each peer beside Restride, on just the cases that this peer can do."""
    cases = [case["ratios"] for case in report["cases"]]
    rows = {}
    for name, (label, *_) in PEERS.items():
        own = [ratios for ratios in cases if name in ratios]
        means = [geometric_mean(ratios[each] for ratios in own) for each in (name, "restride")]
        rows[label] = [f"{len(own)} of {len(cases)}", *means]
    caption = (
        f"Time over that of a memcpy, as a geometric mean over {len(cases)} large transposes and "
        f"casts, on one core of an {report['machine']['processor']}. The results go into memory "
        "that is already in use."
    )
    headings = ["Library", "Cases that it can do", "Its time", "Restride's, on those cases"]
    return f"{textwrap.fill(caption, 100)}\n\n{table(headings, rows)}"


def calls() -> None:
    fill_in("docs/performance.md", "calls", output_of("benchmarks/call_overhead.py"))


def first() -> None:
    printed = output_of("benchmarks/first_call.py", "--threads=2")
    fill_in("docs/performance.md", "first", printed)
    fill_in("README.md", "first", first_headline(printed))


def first_headline(printed: str) -> str:
    times = {
        row.split("|")[1].strip(): [int(ms) for ms in re.findall(r"(\d+) ms", row)]
        for row in printed.splitlines()[2:]
    }
    first, idle, second = times["Restride"]
    peer = [ms for name, own in times.items() if name.startswith("PyTorch") for ms in own]
    sentences = (
        "A first run also pays for its page faults. On two threads, transposing 474 MiB of weights "
        f"to bfloat16 takes {second} ms once warm, and {first} ms in a new process, or {idle} ms "
        f"if the machine has been idle. PyTorch takes {min(peer)} to {max(peer)} ms."
    )
    return textwrap.fill(sentences, 100)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (copies, calls, first)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
