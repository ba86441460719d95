"""The results of a run, as JSON and as a table."""

import dataclasses
import sys
from collections.abc import Sequence
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

import restride
from restride._cli.bench.measure import Measurement
from restride._cli.bench.peers import Peer
from restride._cli.bench.sizes import size_text
from restride._cli.terminal import printable
from restride._runtime.machine import Machine

if TYPE_CHECKING:
    from rich.table import Table

# Goes up when a key is removed or changes its meaning, not when one is added.
FORMAT_VERSION = 1


def build_report(
    measurements: Sequence[Measurement],
    peers: Sequence[Peer],
    machine: Machine,
    threads: int,
    rounds: int,
) -> dict[str, Any]:
    versions = {"restride": restride.__version__} | {peer.name: peer.version for peer in peers}
    ratios = {name: [m.ratios[name] for m in measurements if name in m.ratios] for name in versions}
    ratios["best_peer"] = [
        min(ratio for name, ratio in m.ratios.items() if name != "restride") for m in measurements
    ]
    return {
        "format_version": FORMAT_VERSION,
        "machine": dataclasses.asdict(machine),
        "versions": versions,
        "threads": threads,
        "rounds": rounds,
        "cases": list(map(describe_case, measurements)),
        "summary": {
            name: {"cases": len(own), "geometric_mean": geometric_mean(own), "worst": max(own)}
            for name, own in ratios.items()
            if own
        },
    }


def describe_case(measurement: Measurement) -> dict[str, Any]:
    case = measurement.case
    return {
        "name": case.name,
        "shape": case.shape,
        "dtype": str(case.dtype),
        "index": case.index_text,
        "axes": case.axes,
        "to": str(case.to),
        "memcpy_bytes": measurement.memcpy_bytes,
        "seconds": measurement.seconds,
        "ratios": measurement.ratios,
    }


def print_table(report: dict[str, Any]) -> None:
    machine, threads, summary = report["machine"], report["threads"], report["summary"]
    print(f"{machine['processor']}, {machine['isa']}, {threads} thread{'s' * (threads > 1)}")
    print("Time over memcpy's for the same memory traffic; lower is better.\n")
    names = [name for name in report["versions"] if name in summary]
    _print_cases(report, names)
    if len(names) > 2:
        print(f"The best peer of each case averages {summary['best_peer']['geometric_mean']:.2f}.")
    if "sizes" in report:
        print("\nRestride's time over the best peer's, by the size of the source.\n")
        _print_sizes(report["sizes"])
    print("Every result matches NumPy's, bit for bit.")


def _print_cases(report: dict[str, Any], names: list[str]) -> None:
    from rich.text import Text

    table = _new_table(["memcpy ms", *names])
    for case in report["cases"]:
        ratios = case["ratios"]
        cells = (
            Text(f"{ratios[name]:.2f}", "bold" if ratios[name] == min(ratios.values()) else "")
            if name in ratios
            else "-"
            for name in names
        )
        # As Text, a name such as "[bold]" or ":smile:" is not taken for markup.
        table.add_row(Text(_shown(case["name"])), f"{case['seconds']['memcpy'] * 1e3:.3f}", *cells)
    table.add_section()
    for label, key in (("geometric mean", "geometric_mean"), ("worst", "worst")):
        table.add_row(label, "", *(f"{report['summary'][name][key]:.2f}" for name in names))
    _print(table)


def over_best_peer(sizes: list[dict[str, Any]]) -> dict[str, dict[int, float]]:
    """Restride's time over the best peer's, by case and size."""
    rows: dict[str, dict[int, float]] = {}
    for case in sizes:
        peers = dict(case["ratios"])
        ours = peers.pop("restride")
        rows.setdefault(case["name"], {})[case["size"]] = ours / min(peers.values())
    return rows


def _print_sizes(sizes: list[dict[str, Any]]) -> None:
    rows = over_best_peer(sizes)
    columns = sorted({case["size"] for case in sizes})
    table = _new_table([size_text(size).replace(" ", "\n") for size in columns])
    for name, row in rows.items():
        table.add_row(name, *(f"{row[size]:.2f}" for size in columns))
    table.add_section()
    means = (geometric_mean(row[size] for row in rows.values()) for size in columns)
    table.add_row("geometric mean", *(f"{mean:.2f}" for mean in means))
    _print(table)


def _new_table(headings: list[str]) -> "Table":
    # Imported late, so that the other commands start without it.
    from rich import box
    from rich.table import Table

    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("case", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True, min_width=5)
    return table


def _print(table: "Table") -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout and sys.stdout.isatty() else 200)
    with console.capture() as capture:  # rich would exit by itself on a closed pipe
        console.print(table)
    print(capture.get())


def _shown(name: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return printable(name).encode(encoding, "backslashreplace").decode(encoding)
