"""`restride inspect`."""

import argparse
import json
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import restride
from restride._cli.terminal import printable, refusing

if TYPE_CHECKING:
    from restride._files.inspection import FileInfo

SUMMARY = "list the arrays and the metadata of a file or a model's folder"

_WIDEST_VALUE = 80


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "List what PATH holds. Only its headers are read."
    examples = ("scan.h5", "scan.h5:entry/counts", "model/", "model.gguf --json")
    parser.epilog = "examples:\n" + "".join(f"  restride inspect {each}\n" for each in examples)
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a file, FILE:NAME for one array and its attributes, or a model's folder",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> None:
    with refusing():
        info = restride.inspect(args.path)
    if args.json:
        arrays = {name: a._asdict() | {"dtype": str(a.dtype)} for name, a in info.arrays.items()}
        metadata = _without_nan(info.metadata)
        print(json.dumps({"format": info.format, "metadata": metadata, "arrays": arrays}, indent=2))
    else:
        print("\n".join(_lines(info)))


def _lines(info: "FileInfo") -> list[str]:
    rows: list[tuple[str, ...]] = [("Name", "Shape", "Dtype", "Scheme", "Chunks")]
    for name, array in info.arrays.items():
        shape, chunks = (" x ".join(map(str, each or ())) for each in (array.shape, array.chunks))
        cells = name or "-", shape or "scalar", str(array.dtype), array.scheme or "", chunks
        rows.append(tuple(map(printable, cells)))
    unused = [index for index in (3, 4) if not any(row[index] for row in rows[1:])]
    rows = [tuple(cell for index, cell in enumerate(row) if index not in unused) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_VALUE) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    elements: Counter[str] = Counter()
    for array in info.arrays.values():
        elements[array.scheme or array.dtype.name] += math.prod(array.shape)
    count = len(info.arrays)
    lines += ["", f"{info.format}, {count:,} array{'s' * (count != 1)}"]
    lines += [f"  {n:,} elements of {printable(kind)}" for kind, n in elements.most_common()]
    if info.metadata:
        lines += ["", "Metadata"]
    for key, value in info.metadata.items():
        text = printable(str(value[:20] if isinstance(value, list) else value)[: _WIDEST_VALUE + 1])
        is_cut = len(text) > _WIDEST_VALUE or (isinstance(value, list) and len(value) > 20)
        text = text if len(text) <= _WIDEST_VALUE else f"{text[: _WIDEST_VALUE - 3]}..."
        lines.append(
            f"  {printable(key)}: {text}"
            + (f" ({len(value):,} items)" if isinstance(value, list) and is_cut else "")
        )
    return lines


def _without_nan(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they go as text."""
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
