""".safetensors files: a length, that much JSON, and then the tensors' bytes."""

import functools
import json
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._core.views import MOST_AXES
from restride._files.atomic import Draft, Drafts
from restride._files.file import File, InputFile
from restride._files.formats.foreign import SAFETENSORS, refuse_foreign
from restride._files.formats.interface import (
    Contents,
    Format,
    Outline,
    Shard,
    cut_short,
    damaged,
    is_shape,
    shown,
)
from restride._files.formats.json_text import parse_json
from restride._files.stores.dense import DenseFile
from restride._files.stores.packed import PackedFile
from restride._files.stores.store import Store

MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
METADATA = "__metadata__"

_ALIGNMENT = 64
_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
DTYPES: dict[str, DType] = {
    code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in _NAMES.items()
}
_CODES = {name: code for code, name in _NAMES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_COMPACT = re.compile(
    r'"([^"\\\0-\x1f]*)":\{("dtype":"\w+","shape":\[[0-9,]*\]),'
    r'"data_offsets":\[(0|[1-9][0-9]{0,17}),(0|[1-9][0-9]{0,17})\]\}'
)


class _Layout(NamedTuple):
    make: Callable[[File, int, Shape, DType], Store]
    shape: Shape
    dtype: DType
    nbytes: int
    text: str  # as a header spells it


class _Table(NamedTuple):
    """A header, by columns."""

    names: list[str]
    layouts: list[_Layout]
    starts: list[int]
    stops: list[int]
    metadata: dict[str, str] | None


@functools.lru_cache(256)
def code_of(dtype: DType) -> str | None:
    """How the format spells `dtype`, in either byte order."""
    return _CODES.get(dtype.name)


def count_bits(code: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * (_PACKED_BITS.get(code) or 8 * DTYPES[code].itemsize)


def check_holds(subject: object, shape: Shape, dtype: DType) -> str:
    """Returns the dtype's code."""
    if (code := code_of(dtype)) is None:
        raise TypeError(
            f"{subject} has dtype {dtype}, which safetensors lacks; cast it, or save it to .npy"
        )
    if code in _PACKED_BITS and count_bits(code, shape) % 8:
        raise ValueError(
            f"{subject} is {dtype} of shape {shape}, which would end inside a byte; pad it"
        )
    return code


def read(file: InputFile, files: ExitStack | None = None) -> Contents:
    """The tensors must cover the rest of the file exactly."""
    text = _read_text(file)
    data = 8 + len(text)
    try:
        table = _parse_compact(text.decode(), file.name) or _parse(text.decode(), file.name)
    except UnicodeError:
        raise damaged(file.name, "it is not UTF-8") from None
    names, layouts, starts, _, metadata = table
    _check_spans(table, file.size - data, file.name)
    arrays = {
        name: make(file, data + start, shape, dtype)
        for name, (make, shape, dtype, _, _), start in zip(names, layouts, starts, strict=True)
    }
    return Contents(arrays, [file], [Shard(arrays.keys(), metadata)])


def create(path: str, outline: Outline, drafts: Drafts) -> dict[str, Store]:
    return create_shard(path, outline.arrays, joined_metadata(outline.shards), drafts)[1]


FORMAT = Format("safetensors", r"\.safetensors", re.compile(SAFETENSORS).match, read, create)


def create_shard(
    path: str,
    arrays: Mapping[str, tuple[Shape, DType]],
    metadata: dict[str, str] | None,
    drafts: Drafts,
    *,
    follows: bool = True,
) -> tuple[Draft, dict[str, Store]]:
    if METADATA in arrays:
        raise ValueError(f"{path} cannot hold a tensor called {METADATA}; rename it")
    known: dict[tuple[Shape, DType], _Layout] = {}  # there are many tensors, and few layouts
    layouts = {}
    for name, wanted in arrays.items():
        if (layout := known.get(wanted)) is None:
            layout = known[wanted] = _layout(check_holds(shown(name), *wanted), wanted[0])
        layouts[name] = layout
    # Wide elements first, so that each is aligned although the format allows no gaps.
    starts, end = {}, 0
    for width in sorted({layout.dtype.itemsize for layout in known.values()}, reverse=True):
        for name, layout in layouts.items():
            if layout.dtype.itemsize == width:
                starts[name], end = end, end + layout.nbytes
    prefix = _encode(layouts, starts, metadata)
    draft = drafts.add(path, len(prefix) + end, follows=follows)
    draft.write(prefix)
    places, data = {}, len(prefix)
    for name, start in starts.items():
        make, shape, dtype, _, _ = layouts[name]
        places[name] = make(draft, data + start, shape, dtype)
    return draft, places


def joined_metadata(shards: Sequence[Shard]) -> dict[str, str] | None:
    metadata: dict[str, str] | None = None
    for shard in shards:
        if shard.metadata is not None:
            metadata = metadata or {}
            for key, value in shard.metadata.items():
                if metadata.setdefault(key, value) != value:
                    raise ValueError(
                        f"the shards disagree on the metadata {shown(key)}, so one file cannot "
                        "keep it; name a .safetensors.index.json as the output, and no shard size"
                    )
    return metadata


def _layout(code: str, shape: Shape) -> _Layout:
    bits = _PACKED_BITS.get(code)
    make = DenseFile if bits is None else functools.partial(PackedFile, bits=bits)
    text = f'"dtype":"{code}","shape":[{",".join(map(str, shape))}]'
    return _Layout(make, shape, DTYPES[code], count_bits(code, shape) // 8, text)


def _encode(
    layouts: Mapping[str, _Layout], starts: Mapping[str, int], metadata: dict[str, str] | None
) -> bytes:
    """What precedes the data."""
    quoted = json.encoder.encode_basestring
    fields = [
        f'{quoted(name)}:{{{layout.text},"data_offsets":'
        f"[{starts[name]},{starts[name] + layout.nbytes}]}}"
        for name, layout in layouts.items()
    ]
    if metadata is not None:
        pairs = ",".join(f"{quoted(key)}:{quoted(value)}" for key, value in metadata.items())
        fields.insert(0, f'"{METADATA}":{{{pairs}}}')
    try:
        text = f"{{{','.join(fields)}}}".encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"a name or the metadata holds {error.object[error.start]!a}, which UTF-8 cannot "
            "encode; take it out"
        ) from None
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header would take {len(text):,} bytes, and the limit is {MAX_HEADER_BYTES:,}; "
            "store less metadata, or fewer tensors in one file"
        )
    return len(text).to_bytes(8, "little") + text


def _read_text(file: InputFile) -> bytes:
    name, start = file.name, file.start
    if not FORMAT.recognises(start):
        refuse_foreign(start, name, "a safetensors file")
        if len(start) > 8 and start[8:9] != b"{":
            raise ValueError(
                f"{name} is not a safetensors file; check the path, or download it again"
            )
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(name, f"it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if file.size < 8 + length:
        raise cut_short(name, " inside its header")
    file.stream.seek(8)
    return file.stream.read(length)


def _parse_compact(text: str, path: str) -> _Table | None:
    """A sound header as this file and the library write it, or else None.

    It makes no dict and no list for each tensor, which is most of the time that small ones take.
    """
    first, *parts = _COMPACT.split(text)
    names, spellings, between = parts[0::5], parts[1::5], parts[4::5]
    if not (names and first.endswith(("{", "},")) and between.pop().rstrip(" ") == "}"):
        return None
    if set(between) - {","} or len({METADATA, *names}) <= len(names):
        return None
    try:
        head = _parse(f"{first.removesuffix(',')}}}", path)
        known = {}
        for spelling in set(spellings):
            code, shape = json.loads(f"{{{spelling}}}").values()
            size = count_bits(code, shape[:MOST_AXES]) // 8
            field = {"dtype": code, "shape": shape, "data_offsets": [0, size]}
            known[spelling] = _checked_field(field, "", path)[0]
    except (ValueError, LookupError):
        return None
    layouts = list(map(known.__getitem__, spellings))
    starts, stops = list(map(int, parts[2::5])), list(map(int, parts[3::5]))
    if head.names or list(map(operator.sub, stops, starts)) != [each.nbytes for each in layouts]:
        return None
    return _Table(names, layouts, starts, stops, head.metadata)


def _parse(text: str, path: str) -> _Table:
    try:
        fields = parse_json(text)
        if re.search(r"\\u[dD]", text):  # JSON can spell half a surrogate pair, and UTF-8 cannot
            json.dumps(fields, ensure_ascii=False).encode()
    except (UnicodeError, RecursionError):
        raise damaged(path, "it is not UTF-8") from None
    except ValueError as error:
        raise damaged(path, str(error)) from None
    metadata = fields.pop(METADATA, None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values())
    ):
        raise damaged(path, f"{METADATA} is not a map from text to text")
    rows = [_checked_field(field, name, path) for name, field in fields.items()]
    layouts, starts, stops = ([row[i] for row in rows] for i in range(3))
    return _Table(list(fields), layouts, starts, stops, metadata)


def _checked_field(field: Any, name: str, path: str) -> tuple[Any, ...]:
    """The tensor's layout, its start and its stop."""

    def refusal(why: str) -> ValueError:
        return damaged(path, f"{shown(name)} {why}")

    match field:
        case {"dtype": str(code), "shape": list(lengths), "data_offsets": [int(start), int(stop)]}:
            shape = tuple(lengths)
        case _:
            raise refusal("does not have a dtype, a shape and two data_offsets")
    if code not in DTYPES:
        raise ValueError(
            f"{path} gives {shown(name)} the unknown dtype {shown(code)}; "
            "upgrade Restride, or save the file with another dtype"
        )
    if not is_shape(shape, DTYPES[code].itemsize):
        raise refusal("has a shape that no array can have")
    nbytes, odd_bits = divmod(count_bits(code, shape), 8)
    if odd_bits:
        raise refusal(f"is {code} of shape {shape}, which ends inside a byte")
    if isinstance(start, bool) or isinstance(stop, bool) or not 0 <= start <= stop < 2**63:
        raise refusal("has data_offsets that no file can have")
    if stop - start != nbytes:
        raise refusal(
            f"is {code} of shape {shape}, which takes {nbytes:,} bytes, "
            f"but its offsets span {stop - start:,}"
        )
    return _layout(code, shape), start, stop


def _check_spans(table: _Table, size: int, path: str) -> None:
    if [*table.starts, size] == [0, *table.stops]:
        return
    end = 0
    for start, stop, name in sorted(zip(table.starts, table.stops, table.names, strict=True)):
        if start != end:
            fault = "overlaps the tensor before it" if start < end else "follows a gap"
            raise damaged(path, f"{shown(name)} {fault}: it starts at byte {start:,}, not {end:,}")
        end = stop
    if size < end:
        raise cut_short(path, f": its tensors need {end:,} bytes but it has {size:,}")
    if size > end:
        raise damaged(path, f"no tensor owns the file's last {size - end:,} bytes")
