"""Benchmark cases, and the CSV files that people type them into."""

import codecs
import csv
import difflib
import io
import math
import re
import warnings
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from restride._core.dtypes import as_dtype
from restride._core.layout import normalize_axes
from restride._files.formats.npy import can_name

COLUMNS = ("name", "shape", "dtype", "index", "axes", "to")

_MAX_FILE_BYTES = 2**22
_MAX_RANK = 64


@dataclass(frozen=True)
class Case:
    """A copy of `base[index].transpose(axes)` to a C-ordered array of dtype `to`."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    index: tuple[slice, ...]
    axes: tuple[int, ...]
    to: np.dtype[Any]

    @property
    def index_text(self) -> str:
        def spell(part: slice) -> str:
            fields = ("" if n is None else str(n) for n in (part.start, part.stop, part.step))
            return ":".join(fields).removesuffix(":")

        return " ".join(map(spell, self.index))


def builtin_cases() -> list[Case]:
    text = resources.files(__package__).joinpath("cases.csv").read_text("utf-8")
    return parse_cases(text, "cases.csv")


def read_cases(path: str) -> list[Case]:
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    text = _decode(data)
    if len(data) > _MAX_FILE_BYTES or "\0" in text:
        raise ValueError(f"{path} is not CSV text of at most 4 MiB; export the sheet as CSV")
    return parse_cases(text, path)


def parse_cases(text: str, source: str) -> list[Case]:
    """ValueError names the line that is wrong."""
    header, rows = _table(text, source)
    _check_header(header, source)
    cases = []
    for line, cells in rows:
        if _headings(cells) == header:  # two files, joined
            continue
        try:
            if any(cells[len(header) :]):
                raise ValueError(
                    f"found {len(cells)} cells under {len(header)} columns; "
                    "separate the numbers in a cell with spaces"
                )
            cases.append(_case(dict(zip(header, cells, strict=False))))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}, line {line}: {error}") from None
    if not cases:
        raise ValueError(f"{source} has no cases; add a row under the header")
    return cases


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # Excel's plain "CSV"; only names can suffer


def _table(text: str, source: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, which is the first row with a `shape` cell, and the numbered rows below it."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise ValueError(
                f"{source}, line {reader.line_num}: {error}; check its quotes"
            ) from None
        rows = [(line, cells) for line, cells in rows if any(cells) and not _is_comment(cells)]
        for position, (_, cells) in enumerate(rows):
            if "shape" in _headings(cells):
                return _headings(cells), rows[position + 1 :]
    raise ValueError(f"{source} has no `shape` column; start it with the line {','.join(COLUMNS)}")


def _is_comment(cells: list[str]) -> bool:
    # "#1" and "# of" start names and headings too.
    return cells[0].startswith("#") and not any(cells[1:])


def _headings(cells: list[str]) -> list[str]:
    headings = [cell.lstrip("\ufeff").lower() for cell in cells]
    while headings and not headings[-1]:
        headings.pop()
    return headings


def _check_header(header: list[str], source: str) -> None:
    for heading in filter(None, header):
        if heading in COLUMNS:
            if header.count(heading) > 1:
                raise ValueError(f"{source} has two `{heading}` columns; remove one")
            continue
        # Ignoring a misspelt column would time another copy than the one that was meant.
        missing = [column for column in COLUMNS if column not in header]
        if meant := difflib.get_close_matches(heading, missing, n=1, cutoff=0.7):
            raise ValueError(f"{source} has a column `{heading}`; did you mean `{meant[0]}`?")
        warnings.warn(
            f"{source}: ignoring the column `{heading}`; the known ones are {', '.join(COLUMNS)}",
            stacklevel=2,
        )


def _case(row: dict[str, str]) -> Case:
    axes = _integers(row.get("axes", ""), "axes", "2 0 1")
    shape = _shape(row.get("shape", ""), len(axes))
    axes = normalize_axes(axes, len(shape), "axes") if axes else tuple(range(len(shape)))
    dtype = _dtype(row.get("dtype") or "float32", "dtype")
    to = _dtype(row["to"], "to") if row.get("to") else dtype
    if dtype.kind == "c" and to.kind != "c":
        raise ValueError(f"{dtype} to {to} would drop the imaginary part; choose a complex dtype")
    name = " ".join(row.get("name", "").split())
    name = name or f"{'x'.join(map(str, shape))} -> {','.join(map(str, axes))}"
    return Case(name, shape, dtype, _index(row.get("index", ""), shape), axes, to)


def _integers(text: str, column: str, example: str) -> tuple[int, ...]:
    parts = re.findall(r"[^ \t\r\n,x*\xd7]+", text.lower().strip("()[]"))
    # No leading zeros: "1 000 000" is more likely a million than three numbers.
    if not all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", part) for part in parts):
        raise ValueError(f"{column} is {text!r}; write plain integers, such as {example}")
    return tuple(map(int, parts))


def _shape(text: str, axes_given: int) -> tuple[int, ...]:
    shape = _integers(text, "shape", "1080 1920 3")
    if not 0 < len(shape) <= _MAX_RANK or min(shape) < 1 or math.prod(shape) >= 2**56:
        raise ValueError(f"shape is {text!r}; write the lengths of an array, such as 1080 1920 3")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text) and axes_given != len(shape):
        raise ValueError(
            f"shape {text!r} could be one length or several; "
            f"write {text.replace(',', '')} or {text.replace(',', ' ')}"
        )
    return shape


def _dtype(text: str, column: str) -> np.dtype[Any]:
    # Case matters only in short codes: U2 is not u2.
    dtype = as_dtype(text.lower() if len(text) > 3 else text, column)
    if dtype.kind not in "biufc" and can_name(dtype):
        raise ValueError(f"{column} is {text!r}; choose a numeric dtype, such as float32")
    return dtype


def _index(text: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
    parts = text.strip("[]").replace(",", " ").split()
    bound = r"(-?[0-9]{1,18})?"
    matches = [m for part in parts if (m := re.fullmatch(f"{bound}:{bound}(?::{bound})?", part))]
    if len(matches) < len(parts) or len(parts) > len(shape):
        raise ValueError(f"index is {text!r}; write at most one slice an axis, such as : ::-1")
    index = tuple(slice(*(int(n) if n else None for n in match.groups())) for match in matches)
    if any(part.step == 0 or not range(n)[part] for part, n in zip(index, shape, strict=False)):
        raise ValueError(f"index {text!r} selects nothing from shape {shape}; widen it")
    return index
