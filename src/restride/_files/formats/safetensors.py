""".safetensors files: a length, that much JSON, and then the tensors' bytes."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import ml_dtypes
import numpy as np

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.atomic import Draft, Drafts
from restride._files.file import InputFile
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
from restride._files.formats.json_text import parse_json, parse_leniently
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
    try:
        fields, metadata = _parse(text)
    except ValueError as error:
        raise damaged(file.name, str(error)) from None
    data, arrays, spans = 8 + len(text), {}, []
    # There are many tensors, and few layouts. As keys, True and 1 would be one length.
    known: dict[tuple[Any, ...], tuple[Any, Shape, DType, int]] = {}
    has_bools = b"true" in text or b"false" in text
    for name, field in fields.items():
        try:
            start, stop = field["data_offsets"]
            make, shape, dtype, nbytes = known[(field["dtype"], *field["shape"])]
            is_checked = stop - start == nbytes and type(field["shape"]) is list and not has_bools
        except (LookupError, TypeError, ValueError):
            is_checked = False
        if not is_checked:
            code, shape, start, stop = _checked_field(field, name, file.name)
            make, dtype = _store_class(code), DTYPES[code]
            known[(code, *shape)] = make, shape, dtype, stop - start
        arrays[name] = make(file, data + start, shape, dtype)
        spans.append((start, stop, name))
    _check_spans(spans, file.size - data, file.name)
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
    fields: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    fields |= dict.fromkeys(arrays)
    # Wide elements first, so that each is aligned although the format allows no gaps.
    names, end = sorted(arrays, key=lambda name: -arrays[name][1].itemsize), 0
    for name in names:
        shape, dtype = arrays[name]
        code = code_of(dtype)
        if code is None or code in _PACKED_BITS:
            code = check_holds(shown(name), shape, dtype)
        start, end = end, end + count_bits(code, shape) // 8
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    prefix = _encode(fields)
    draft = drafts.add(path, len(prefix) + end, follows=follows)
    draft.write(prefix)
    places = {}
    for name in names:
        code, shape, (start, _) = fields[name].values()
        places[name] = _store_class(code)(draft, len(prefix) + start, shape, DTYPES[code])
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


@functools.cache
def _store_class(code: str) -> Any:
    bits = _PACKED_BITS.get(code)
    return DenseFile if bits is None else functools.partial(PackedFile, bits=bits)


def _encode(fields: dict[str, Any]) -> bytes:
    """What precedes the data."""
    try:
        text = json.dumps(
            fields, ensure_ascii=False, check_circular=False, separators=(",", ":")
        ).encode()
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


def _parse(text: bytes) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The tensors' fields, in which no number is a float, and the metadata."""
    try:
        fields = parse_leniently(text.decode(), parse_float=lambda digits: ...)
        if (
            b"\\ud" in text or b"\\uD" in text
        ):  # JSON can spell half a surrogate pair, and UTF-8 cannot
            json.dumps(fields, ensure_ascii=False, default=str).encode()
    except (UnicodeError, RecursionError):
        raise ValueError("it is not UTF-8") from None
    strings = int(METADATA in fields)
    metadata = fields.pop(METADATA, None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values())
    ):
        raise ValueError(f"{METADATA} is not a map from text to text")
    # A sound tensor takes five strings. If there are no others, no key can have been repeated.
    if text.count(b'"') != 2 * (strings + 5 * len(fields) + 2 * len(metadata or ())):
        parse_json(text.decode())
    return fields, metadata


def _checked_field(field: Any, name: str, path: str) -> tuple[str, Shape, int, int]:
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
    return code, shape, start, stop


def _check_spans(spans: list[tuple[int, int, str]], size: int, path: str) -> None:
    end = 0
    for start, stop, name in sorted(spans):
        if start != end:
            fault = "overlaps the tensor before it" if start < end else "follows a gap"
            place = f"byte {start:,}" if abs(start) < 2**63 else "no byte of a file"
            raise damaged(path, f"{shown(name)} {fault}: it starts at {place}, not {end:,}")
        end = stop
    if size < end:
        raise cut_short(path, f": its tensors need {end:,} bytes but it has {size:,}")
    if size > end:
        raise damaged(path, f"no tensor owns the file's last {size - end:,} bytes")
