"""GGUF files, versions 2 and 3: typed metadata, a list of tensors, and then their bytes.

The gguf library's reader makes several NumPy arrays of each word in the vocabulary, which takes
seconds, and it believes the counts of a damaged file.
"""

import math
import re
import struct
from contextlib import ExitStack
from typing import Any

import ml_dtypes
import numpy as np

from restride._files.file import InputFile
from restride._files.formats.foreign import refuse_foreign
from restride._files.formats.interface import (
    Contents,
    Format,
    Shard,
    cut_short,
    damaged,
    is_shape,
    shown,
)
from restride._files.stores.dense import DenseFile
from restride._files.stores.quantized import Decoder, Undecodable
from restride._files.stores.store import Store
from restride._quantize.blocks import blocking_of
from restride._quantize.schemes import BYTE, SCHEMES

MAX_HEADER_BYTES = 2**27

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT, _LIST = 8, 9
_PLAIN = {
    0: "f4",
    1: "f2",
    24: "i1",
    25: "i2",
    26: "i4",
    27: "i8",
    28: "f8",
    30: ml_dtypes.bfloat16,
}
_BLOCKS = {
    2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k",
}  # fmt: skip
_UNDECODED = {
    9: "q8_1", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl",
    21: "iq3_s", 22: "iq2_s", 23: "iq4_xs", 29: "iq1_m", 34: "tq1_0", 35: "tq2_0",
    39: "ggml's mxfp4", 40: "ggml's nvfp4", 41: "q1_0",
}  # fmt: skip
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def read(file: InputFile, files: ExitStack) -> Contents:
    """Any part of a model that is split stands for all of them."""
    contents = _read_part(file)
    count = (contents.shards[0].metadata or {}).get("split.count", 1)
    if type(count) is not int or count < 2:
        return contents
    found = _PART.search(file.name)
    if found is None or int(found[2]) != count:
        raise ValueError(
            f"{file.name} is one of {count:,} parts, but is not named as such; "
            "name them as in model-00001-of-00002.gguf"
        )
    whole = Contents({}, [])
    metadata: dict[str, Any] = {}
    for number in range(1, count + 1):
        with InputFile(f"{file.name[: found.start()]}-{number:05}-of-{count:05}.gguf") as each:
            part = _read_part(each)
        if twice := whole.arrays.keys() & part.arrays.keys():
            raise damaged(each.name, f"{shown(min(twice))} is in an earlier part too")
        whole.arrays |= part.arrays
        whole.files.append(each)
        metadata |= part.shards[0].metadata or {}
    if metadata.get("split.tensors.count", len(whole.arrays)) != len(whole.arrays):
        raise damaged(file.name, "its parts do not have as many tensors as they say")
    whole.shards = [Shard(whole.arrays.keys(), metadata)]
    return whole


FORMAT = Format("gguf", r"\.gguf", lambda start: start.startswith(b"GGUF"), read)


def _read_part(file: InputFile) -> Contents:
    if not b"GGUF".startswith(file.start[:4]) or not file.start:
        refuse_foreign(file.start, file.name, "a GGUF file")
        raise ValueError(f"{file.name} is not a GGUF file; check the path, or download it again")
    header = _Header(file)
    _, version, tensors, fields = header.unpack("4sIQQ")
    if version not in (2, 3):
        what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
        raise ValueError(
            f"{file.name} {what}, and only little-endian GGUF 2 and 3 are read; "
            "convert the model again"
        )
    header.expect(tensors * 24 + fields * 13)
    metadata: dict[str, Any] = {}
    for _ in range(fields):
        if (key := header.text()) in metadata:
            raise damaged(file.name, f"it names {shown(key)} twice")
        metadata[key] = header.value(*header.unpack("I"))
    listed = {}
    for _ in range(tensors):
        name, (rank,) = header.text(), header.unpack("I")
        if name in listed or rank > 8:
            raise damaged(file.name, f"{shown(name)} is there twice, or has {rank:,} axes")
        listed[name] = header.unpack(f"{rank}QIQ")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(file.name, f"its alignment is {shown(alignment)}")
    data = -(-header.position // alignment) * alignment
    # With too low a count, the rest of the list would be taken for data. Padding is all zeros.
    if listed and any(header.take(min(data, file.size, header.position + 8) - header.position)):
        raise damaged(file.name, "it lists more tensors than it counts")
    arrays, spans = {}, []
    for name, (*lengths, code, offset) in listed.items():
        arrays[name], size = _store(file, name, tuple(lengths[::-1]), code, data + offset)
        spans.append((data + offset, size, name))
    end = 0
    for start, size, name in sorted(spans):
        if start < end or start % alignment:
            raise damaged(file.name, f"{shown(name)} overlaps another tensor, or is not aligned")
        if (end := start + size) > file.size:
            raise cut_short(file.name, f": {shown(name)} ends at byte {end:,} of {file.size:,}")
    return Contents(arrays, [file], [Shard(arrays.keys(), metadata)])


def _store(
    file: InputFile, name: str, shape: tuple[int, ...], code: int, offset: int
) -> tuple[Store, int]:
    """Also the bytes that it is known to take."""
    if not is_shape(shape, 8):
        raise damaged(file.name, f"{shown(name)} has a shape that no array can have")
    if code in _PLAIN:
        store = DenseFile(file, offset, shape, np.dtype(_PLAIN[code]))
        return store, store.nbytes
    if code not in _BLOCKS:
        scheme = _UNDECODED.get(code, f"ggml's type {code}")
        return Undecodable(f"{shown(name)} of {file.name}", shape, scheme), 0
    try:
        blocking = blocking_of(SCHEMES[_BLOCKS[code]], shape, None, "load")
    except ValueError:
        raise damaged(file.name, f"{shown(name)} has rows that are not whole blocks") from None
    data = DenseFile(file, offset, blocking.data_shape, BYTE)
    return Decoder(blocking, data), math.prod(data.shape)


class _Header:
    """Reads values in turn, and never believes a length that the file has no room for."""

    def __init__(self, file: InputFile) -> None:
        self._file, self.position = file, 0

    def expect(self, count: int) -> None:
        if self.position + count > self._file.size:
            raise cut_short(self._file.name, " inside its header, or that is damaged")
        if self.position + count > MAX_HEADER_BYTES:
            raise damaged(self._file.name, f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")

    def take(self, count: int) -> bytes:
        self.expect(count)
        self.position += count
        if len(data := self._file.stream.read(count)) < count:
            raise cut_short(self._file.name, " inside its header")
        return data

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self.take(struct.calcsize(f"<{fields}")))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.unpack(_NUMBERS[kind])[0]
        if kind == _TEXT:
            return self.text()
        if kind != _LIST or depth > 8:
            raise damaged(self._file.name, "a value of its metadata has no known type")
        kind, count = self.unpack("IQ")
        self.expect(count if kind in _NUMBERS else 8 * count)
        if kind in _NUMBERS:
            return list(self.unpack(f"{count}{_NUMBERS[kind]}"))
        return [self.value(kind, depth + 1) for _ in range(count)]
