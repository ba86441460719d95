"""minimalloc's CSV, also as spreadsheets save it."""

import codecs
import csv
import io
import itertools
import operator
import re
from array import array
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from restride._core.errors import warn_caller
from restride.memory._buffers import (
    MAX_BUFFERS,
    MAX_VALUE,
    NONE,
    Buffers,
    Column,
    check_count,
    optional_offset,
)

_REQUIRED = ("id", "lower", "upper", "size")
_OPTIONAL = ("alignment", "offset", "gaps", "hint")
_ALIASES = {"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"}
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30

_GAP = re.compile(r"(-?\d{1,19})-(-?\d{1,19})(?:@(\d{1,19}):(\d{1,19}))?")
# The lookahead leaves out "1.000", which is one to some people and a thousand to others.
_WHOLE = re.compile(r"(?![+-]?[1-9]\d{0,2}[.,]000$)([+-]?\d{1,30})[.,]0*")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}(\W)\d{3}(?:\2\d{3}){0,8})(?:(?!\2)[.,]0+)?")
_SCIENTIFIC = re.compile(r"[+-]?\d+([.,]\d+)?e\+?\d{1,2}", re.IGNORECASE)
_TOTAL = r"(?i:(grand )?(total|sum)\W*)"
# A spreadsheet would run an id that starts so, or we might take it for a row of totals. An
# apostrophe before it keeps it an id.
_MISLEADING = re.compile(rf"'*((?!-\d+\Z)[=+\-@]|{_TOTAL}\Z)")


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # Excel's plain "CSV"


def read_table(text: str, *, needs_offsets: bool = False) -> Buffers:
    if text.count("\n") > MAX_BUFFERS:  # refused before the slow parsing
        filled = re.finditer(r'(?m)^[\s,;|"]{0,64}[^\s,;|"]', text)
        check_count(sum(1 for _ in itertools.islice(filled, 2 * MAX_BUFFERS)) - _TITLE_LINES)
    lines = io.StringIO(text, newline="")
    header_line, separator, header = _find_header(lines)
    places = _places(header, header_line, (*_REQUIRED, "offset") if needs_offsets else _REQUIRED)
    cells, numbers = _read_cells(lines, header_line, separator, header, places)

    if _ends_with_totals(cells):
        warn_caller(f"line {numbers[-1]} is a row of totals, so it was left out", UserWarning)
        cells = {name: column[:-1] for name, column in cells.items()}

    def where(row: int) -> str:
        return f"line {numbers[row]}"

    def integers(name: str, default: int | None = None) -> Any:
        return _integers(cells[name], name, default, where) if name in cells else default

    ids = [cell.strip() for cell in cells["id"]]
    if "" in ids:
        raise ValueError(f"{where(ids.index(''))}: the id is empty; give each buffer its own")
    # `end` is the last moment, not the one after it, for gaps as for lifetimes.
    end_shift = int(header[places["upper"]] == "end")
    offset = integers("offset", NONE)
    if needs_offsets and NONE in offset:
        raise ValueError(
            f"{where(list(offset).index(NONE))}: the offset is empty; a plan gives every buffer one"
        )
    return Buffers(
        integers("lower"),
        np.add(integers("upper"), end_shift, dtype=np.int64, casting="unsafe"),
        integers("size"),
        ids=[name[1:] if name[0] == "'" and _MISLEADING.match(name) else name for name in ids],
        alignment=integers("alignment", 1),
        offset=offset,
        gaps={
            row: _gaps(cell, end_shift, where(row))
            for row, cell in enumerate(cells.get("gaps", ()))
            if cell
        },
        hint=integers("hint", NONE),
        where=where,
    )


def write_table(buffers: Buffers, offsets: Column | None) -> str:
    columns: dict[str, Any] = {"id": [f"'{i}" if _MISLEADING.match(i) else i for i in buffers.ids]}
    columns |= {name: getattr(buffers, name).tolist() for name in _REQUIRED[1:]}
    if (buffers.alignment != 1).any():
        columns["alignment"] = buffers.alignment.tolist()
    if buffers.gaps:
        gaps = (spell_gaps(buffers, row) for row in range(len(buffers)))
        columns["gaps"] = [f"'{text}" if text.startswith("-") else text for text in gaps]
    for name, column in {"hint": buffers.hint, "offset": buffers.offset}.items():
        if (column != NONE).any():
            columns[name] = [None if value == NONE else value for value in column.tolist()]
    if offsets is not None:
        columns["offset"] = offsets.tolist()
    text = io.StringIO()
    # The module would leave these bare, and a spreadsheet might start a cell, so a formula, there.
    may_split = re.search(r"[\r;\t]", "".join(buffers.ids))
    quoting: Any = csv.QUOTE_ALL if may_split else csv.QUOTE_MINIMAL
    writer = csv.writer(text, lineterminator="\n", quoting=quoting)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue()


def spell_gaps(buffers: Buffers, row: int) -> str:
    return " ".join(
        f"{gap.lower}-{gap.upper}" + (f"@{gap.start}:{gap.stop}" if gap.stop else "")
        for gap in buffers.gaps.get(row, ())
    )


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most known names. A title may come before it."""
    most, best = 0, None
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(" \t\r\n,;"))
    for number, line in itertools.islice(filled, _TITLE_LINES):
        for separator in _SEPARATORS + " ":
            cells = next(csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True))
            names = [_header_name(cell) for cell in cells]
            known = len({_ALIASES.get(name, name) for name in names}.intersection(_REQUIRED))
            if known == len(_REQUIRED):
                return number, separator, names
            if known > most:
                most, best = known, (number, separator, names)
    if best is None:
        raise ValueError(
            "line 1: expected the header id,lower,upper,size but found none; add it, or give a "
            "PyTorch profiler trace or a CUDA memory snapshot"
        )
    return best


def _header_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip(" \t\xa0\ufeff#").lower())


def _places(header: list[str], line: int, required: tuple[str, ...]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, given in enumerate(header):
        name = _ALIASES.get(given, given)
        if name in _REQUIRED + _OPTIONAL and places.setdefault(name, place) != place:
            raise ValueError(
                f"line {line}: the columns {header[places[name]]!r} and {given!r} both give "
                f"{name}; remove one"
            )
    for name in required:
        if name not in places:
            raise ValueError(
                f"line {line}: the column {name!r} is missing; "
                f"the header needs {','.join(required)}"
            )
    return places


def _read_cells(
    lines: Iterator[str], skipped: int, separator: str, header: list[str], places: dict[str, int]
) -> tuple[dict[str, list[str]], "array[int]"]:
    """The known columns, and the line on which each row starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    width, id_place = len(header), places["id"]
    # Only the known cells are kept: a spreadsheet may add thousands of empty columns.
    known, reach = operator.itemgetter(*places.values()), max(places.values()) + 1
    flat: list[str] = []  # a million small lists would keep the garbage collector busy
    numbers = array("q")
    next_line = skipped + 1
    try:
        for row in reader:
            line, next_line = next_line, skipped + reader.line_num + 1
            if len(row) != width or not row[id_place].strip():
                is_comment = row and row[0].startswith("#") and len(row) < len(_REQUIRED)
                if is_comment or not "".join(row).strip():
                    continue
                if "".join(row[width:]).strip():
                    raise ValueError(
                        f"line {line}: expected {width} cells but found {len(row)}; "
                        f"put quotes around a cell that holds {separator!r}"
                    )
            if len(row) < reach:
                flat += [row[place] if place < len(row) else "" for place in places.values()]
            else:
                flat += known(row)
            numbers.append(line)
            if len(numbers) > MAX_BUFFERS:
                check_count(len(numbers))
    except csv.Error as error:
        raise ValueError(f"line {next_line}: {error}; look for a stray quote") from None
    return {name: flat[index :: len(places)] for index, name in enumerate(places)}, numbers


def _ends_with_totals(cells: dict[str, list[str]]) -> bool:
    """A buffer may be called "sum" too, so the numbers must agree."""
    if len(cells["id"]) < 3 or not re.fullmatch(_TOTAL, cells["id"][-1].strip()):
        return False
    try:
        names = ["size", *(name for name in ("lower", "upper") if cells[name][-1].strip())]
        sums = [_integers(cells[name], name, None, str) for name in names]
    except ValueError:
        return False
    return all(column[-1] == sum(column[:-1]) for column in sums)


def _integers(cells: list[str], name: str, default: int | None, where: Callable[[int], str]) -> Any:
    try:
        plain = np.fromiter(map(int, cells), np.int64, len(cells))
        if plain.min(initial=0) >= 0 and plain.max(initial=0) <= MAX_VALUE:
            return plain
    except (ValueError, OverflowError):
        pass
    values = []
    for row, cell in enumerate(cells):
        text = cell.strip()
        try:
            if not text and default is not None:
                values.append(default)
            elif default == NONE:
                value = _integer(text)  # minimalloc spells a missing hint as -1
                values.append(value if name == "hint" else optional_offset(value))
            else:
                values.append(_integer(text))
        except ValueError as error:
            found = repr(text[:40]) if text else "an empty cell"
            raise ValueError(
                f"{where(row)}: expected an integer for {name} but found {found}; {error}"
            ) from None
    return values


def _integer(text: str) -> int:
    """Reads what a spreadsheet makes of an integer, unless it could be another number."""
    text = text.replace("\N{MINUS SIGN}", "-").removeprefix("'")
    if re.fullmatch(r"[+-]?\d{1,30}", text):
        value = int(text)
    elif re.fullmatch(r"0[xX][0-9a-fA-F]+", text):
        value = int(text, 16)
    elif match := _WHOLE.fullmatch(text):
        value = int(match[1])
    elif (match := _GROUPED.fullmatch(text)) and (match[2].isspace() or match[2] in ",.'\u2019"):
        # Bytes and ticks are whole, so 1,024 is no fraction. A time of 1.024 might be one.
        if text.count(".") == 1 and "," not in text and match[2] == ".":
            raise ValueError("it may be a fraction or thousands, so write it with digits only")
        value = int(match[1].replace(match[2], ""))
    elif _SCIENTIFIC.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number.as_tuple().exponent != 0:
            raise ValueError("it may have been rounded, so save the column with all its digits")
        value = int(number)
    else:
        raise ValueError("write it with digits only")
    if abs(value) > MAX_VALUE:
        raise ValueError("keep it under 2**62")
    return value


def _gaps(cell: str, end_shift: int, where: str) -> list[tuple[int, ...]]:
    gaps: list[tuple[int, ...]] = []
    for text in cell.lstrip().removeprefix("'").split():
        match = _GAP.fullmatch(text)
        if match is None:
            raise ValueError(
                f"{where}: expected gaps such as 3-5 or 3-5@0:64 but found {text[:40]!r}; "
                "in a spreadsheet, format the column as text"
            )
        lower, upper, start, stop = map(int, match.groups("0"))
        gaps.append((lower, upper + end_shift, start, stop))
    return gaps
