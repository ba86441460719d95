"""Draws what `restride bench` found: speed against size, or the large cases if it has no sizes.

restride bench --threads 1 --json | python benchmarks/chart.py > speed.svg
"""

import json
import math
import sys
from html import escape

from restride._cli.bench.sizes import size_text

PEERS = {
    "numpy": ("NumPy", "#4c78a8"),
    "torch": ("PyTorch", "#e45756"),
    "jax": ("JAX", "#b279a2"),
    "opencv": ("OpenCV", "#eea320"),
}
LIBRARIES = PEERS | {"restride": ("Restride", "#0a7d4f")}
TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100)
WIDTH, LEFT, RIGHT, TOP, ROW = 820, 250, 790, 84, 19
PANEL_WIDTH, PANEL_HEIGHT = 212, 170
SPEEDS, SLOWEST, FASTEST = (0.1, 0.3, 1, 3, 10, 30), 0.05, 80


def x_of(ratio: float) -> float:
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + (RIGHT - LEFT) * min(max(share, 0), 1), 1)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y + 4}" {style}>{escape(words)}</text>'


def mark(x: float, y: float, library: str) -> str:
    colour = LIBRARIES[library][1]
    if library == "restride":
        return f'<path d="M{x} {y - 6}l6 6-6 6-6-6z" fill="{colour}"/>'
    return f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}" fill-opacity="0.85"/>'


def lead(ratios: dict[str, float]) -> float:
    return min(ratios[peer] for peer in PEERS if peer in ratios) / ratios["restride"]


def page(height: int, title: str, parts: list[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            'font-family="sans-serif" font-size="12" fill="#222" stroke-linejoin="round">',
            '<rect width="100%" height="100%" fill="white"/>',
            text(12, 16, title, 'font-size="15"'),
            *parts,
            "</svg>",
        ]
    )


def threads_of(results: dict) -> str:
    return "one core" if results["threads"] == 1 else f"{results['threads']} cores"


def draw_cases(results: dict) -> str:
    means = {name: row["geometric_mean"] for name, row in results["summary"].items()}
    cases = sorted(results["cases"], key=lambda case: -lead(case["ratios"]))
    rows = [("Geometric mean", means), *((case["name"], case["ratios"]) for case in cases)]
    bottom = TOP + ROW * len(rows)
    parts = []
    for i, library in enumerate(reversed(LIBRARIES)):
        parts += [
            mark(LEFT + 100 * i, 42, library),
            text(LEFT + 100 * i + 10, 42, LIBRARIES[library][0]),
        ]
    for tick in TICKS:
        colour = "#555" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x_of(tick)} {TOP - 10}V{bottom - 8}" stroke="{colour}"/>')
        parts.append(text(x_of(tick), TOP - 20, f"{tick}x", 'text-anchor="middle"'))
    for i, (name, ratios) in enumerate(rows):
        y = TOP + ROW * i
        weight = "bold" if i == 0 else "normal"
        parts.append(text(LEFT - 14, y, name, f'text-anchor="end" font-weight="{weight}"'))
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#eee"/>')
        parts += [mark(x_of(ratios[n]), y, n) for n in LIBRARIES if n in ratios]
    title = f"Time over that of a memcpy, on {threads_of(results)} (lower is better)"
    return page(bottom + 4, title, parts)


def stroke(library: str) -> str:
    if library == "memcpy":
        return 'fill="none" stroke="#777" stroke-dasharray="4 3"'
    width = 3 if library == "restride" else 1.5
    return f'fill="none" stroke="{LIBRARIES[library][1]}" stroke-width="{width}"'


def draw_panel(left: int, top: int, cases: list[dict]) -> list[str]:
    """One operation. Both axes are logarithmic."""
    sizes = [case["size"] for case in cases]

    def x_at(size: int) -> float:
        return round(left + PANEL_WIDTH * math.log(size / sizes[0], sizes[-1] / sizes[0]), 1)

    def y_at(speed: float) -> float:
        share = math.log(speed / SLOWEST, FASTEST / SLOWEST)
        return round(top + PANEL_HEIGHT * (1 - min(max(share, 0), 1)), 1)

    bottom = top + PANEL_HEIGHT
    parts = [text(left, top - 12, cases[0]["name"], 'font-weight="bold"')]
    for speed in SPEEDS:
        parts.append(f'<path d="M{left} {y_at(speed)}h{PANEL_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(text(left - 5, y_at(speed), f"{speed}", 'text-anchor="end" font-size="10"'))
    for size in sizes[::2]:
        parts.append(f'<path d="M{x_at(size)} {top}V{bottom}" stroke="#e4e4e4"/>')
        parts.append(
            text(x_at(size), bottom + 10, size_text(size), 'text-anchor="middle" font-size="10"')
        )
    for library in ("memcpy", *LIBRARIES):
        points = [
            f"{x_at(case['size'])},{y_at(case['memcpy_bytes'] / case['seconds'][library] / 1e9)}"
            for case in cases
            if library in case["seconds"]
        ]
        if points:
            parts.append(f'<polyline points="{" ".join(points)}" {stroke(library)}/>')
    return parts


def draw_sizes(results: dict) -> str:
    parts = []
    names = {name: label for name, (label, _) in reversed(LIBRARIES.items())} | {"memcpy": "memcpy"}
    for i, (library, label) in enumerate(names.items()):
        x = 120 + 105 * i
        parts += [f'<path d="M{x} 42h22" {stroke(library)}/>', text(x + 28, 42, label)]
    operations = dict.fromkeys(case["name"] for case in results["sizes"])
    for i, name in enumerate(operations):
        left, top = 38 + i % 3 * (PANEL_WIDTH + 58), TOP + i // 3 * (PANEL_HEIGHT + 56)
        parts += draw_panel(left, top, [case for case in results["sizes"] if case["name"] == name])
    title = f"GB/s by the size of the array, on {threads_of(results)} (higher is better)"
    return page(top + PANEL_HEIGHT + 26, title, parts)


def draw(results: dict) -> str:
    return draw_sizes(results) if "sizes" in results else draw_cases(results)


if __name__ == "__main__":
    print(draw(json.load(sys.stdin)))
