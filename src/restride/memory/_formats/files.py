"""Tells files apart by what they hold, and writes them whole or not at all."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from restride._files.atomic import atomic_output
from restride.memory._formats import stored, table, torch_traces
from restride.memory._formats.stored import Content

MAX_FILE_BYTES = 2**31  # also after unpacking

_GZIP, _PICKLE = b"\x1f\x8b", b"\x80"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read(
    path: str | os.PathLike[str], *, device: str | None = None, as_plan: bool = False
) -> Content:
    """OSError if the file cannot be read, and ValueError that names it if it makes no sense."""
    name = os.fspath(path)
    with _naming(name):
        content = _parse(_unpacked(name), device, as_plan)
        if as_plan and content.offsets is None:
            raise ValueError("it holds a trace, not a plan; solve it first")
    return content


def write(path: str | os.PathLike[str], content: Content) -> None:
    is_table = os.fsdecode(path).lower().removesuffix(".gz").endswith(".csv")
    write_text(path, spell(content, as_table=is_table))


def spell(content: Content, *, as_table: bool) -> str:
    if as_table:
        return table.write_table(content.buffers, content.offsets)
    return stored.encode(content)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    name, data = os.fsdecode(path), text.encode(errors="backslashreplace")
    if name.lower().endswith(".gz"):
        data = gzip.compress(data, 6, mtime=0)
    with (
        atomic_output(name, len(data), overwrite=True) as fd,
        open(fd, "wb", closefd=False) as file,
    ):
        file.write(data)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None


def _unpacked(name: str) -> bytes:
    with open(name, "rb") as file:
        _check_size(os.fstat(file.fileno()).st_size)
        data = _read_all(file)
    if not data.startswith(_GZIP):
        return data
    try:
        with gzip.open(io.BytesIO(data)) as packed:
            return _read_all(packed)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"its gzip data is damaged ({error}); copy or export it again") from None


def _read_all(file: IO[bytes] | gzip.GzipFile) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(2**20):
        _check_size(data.tell() + len(chunk))
        data.write(chunk)
    return data.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError("it holds more than 2 GiB, which is the limit; record a shorter step")


def _parse(data: bytes, device: str | None, as_plan: bool) -> Content:
    if data.startswith(_PICKLE):
        return Content(torch_traces.read_snapshot(data, device), {})
    if data.startswith(_WORKBOOKS):
        raise ValueError("it is a workbook or an archive; save the sheet as CSV, or unpack it")
    text = table.decode_text(data)
    if not text or text.isspace():
        raise ValueError("it is empty; give a CSV with the header id,lower,upper,size")

    if re.match(r"\s*(\{|\[\s*[{\]])", text):
        document = _parse_json(text)
        if not isinstance(document, dict) or document.get("format") not in stored.FORMATS:
            events = document.get("traceEvents") if isinstance(document, dict) else document
            if not isinstance(events, list):
                raise ValueError(
                    "it is JSON without traceEvents; write it with the profiler's "
                    "export_chrome_trace, or with Trace.save"
                )
            return Content(torch_traces.read_profile(events, device), {})
        content = stored.decode(document)
    else:
        buffers = table.read_table(text, needs_offsets=as_plan)
        content = (
            Content(buffers.unpinned(), {}, buffers.offset) if as_plan else Content(buffers, {})
        )
    if device is not None:
        raise ValueError("it names no devices, unlike PyTorch's traces; leave out the device")
    return content


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, strict=False)  # the profiler leaves control characters in names
    except json.JSONDecodeError as error:
        if (events := torch_traces.find_memory_events(text)) is not None:
            return events
        raise ValueError(
            f"line {error.lineno}: the JSON is damaged or cut short ({error.msg}); export it again"
        ) from None
    except ValueError:
        raise ValueError("the JSON has a number of thousands of digits; check the file") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply to be a trace; check the file") from None
