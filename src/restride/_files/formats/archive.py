"""The members of a zip archive, as places in a file. PyTorch's files and .npz are such archives."""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from restride._files.file import File, InputFile
from restride._files.formats.interface import cut_short, damaged, shown

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORED, _DEFLATED = 0, 8
_MOST_INFLATION = 1032  # a limit of the method
_STEP_BYTES = 2**18


class Member(NamedTuple):
    file: File
    offset: int
    size: int

    def start(self, count: int) -> bytes:
        """Its first bytes."""
        data = bytearray(min(count, self.size))
        self.file.read_runs([self.offset], memoryview(data))
        return bytes(data)


def first_name(start: bytes) -> bytes:
    """That of an archive's first member, or nothing for any other file."""
    if len(start) < _LOCAL_HEADER.size or not start.startswith(b"PK\x03\x04"):
        return b""
    return start[_LOCAL_HEADER.size :][: _LOCAL_HEADER.unpack_from(start)[1]]


def members_of(file: InputFile) -> dict[str, Member]:
    import zipfile  # slow to import, and most files are not archives

    try:
        with zipfile.ZipFile(file.stream) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise cut_short(file.name, " or damaged: its list of members cannot be read") from None
    members = {}
    for entry in entries:
        name, size, packed = entry.filename, entry.file_size, entry.compress_size
        if name in members:
            raise damaged(file.name, f"it has two members called {shown(name)}")
        if entry.flag_bits & 1 or entry.compress_type not in (_STORED, _DEFLATED):
            raise ValueError(
                f"{file.name} holds {shown(name)} encrypted, or compressed in an unusual way; "
                "save it again with its own library"
            )
        offset = _data_offset(file, entry.header_offset, name)
        if offset + packed > file.size:
            raise cut_short(file.name, f" inside {shown(name)}")
        if entry.compress_type == _STORED and size == packed:
            members[name] = Member(file, offset, size)
        elif entry.compress_type == _DEFLATED and size <= packed * _MOST_INFLATION:
            members[name] = Member(
                _Inflated(Member(file, offset, packed), size, entry.CRC), 0, size
            )
        else:
            raise damaged(file.name, f"{shown(name)} cannot have {size:,} bytes")
    return members


def _data_offset(file: InputFile, at: int, name: str) -> int:
    if 0 <= at <= file.size - _LOCAL_HEADER.size:
        header = Member(file, at, _LOCAL_HEADER.size).start(_LOCAL_HEADER.size)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        if signature == b"PK\x03\x04":
            return int(at + _LOCAL_HEADER.size + name_bytes + extra_bytes)
    raise damaged(file.name, f"{shown(name)} is not where the list of members says")


class _Inflated(File):
    """A compressed member. To read an earlier place, it starts again."""

    is_seekable = False

    def __init__(self, packed: Member, size: int, checksum: int) -> None:
        super().__init__(packed.file.name, None)
        self._packed, self._size, self._checksum = packed, size, checksum
        self._restart()

    def read_runs(self, starts: Sequence[int], memory: memoryview) -> None:
        length = len(memory) // len(starts)
        for index, start in enumerate(starts):
            if start < self._position:
                self._restart()
            while self._position < start:
                self._next(start - self._position)
            rest = memory[index * length : (index + 1) * length]
            while rest:
                data = self._next(len(rest))
                rest[: len(data)], rest = data, rest[len(data) :]
        if self._position == self._size:
            if self._running_sum != self._checksum:
                raise self._damaged()
            self._restart()  # which frees the window

    def _restart(self) -> None:
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._position = self._consumed = self._running_sum = 0

    def _next(self, most: int) -> bytes:
        file, offset, size = self._packed
        step = min(most, _STEP_BYTES)
        packed = Member(file, offset + self._consumed, size - self._consumed).start(step + 1024)
        try:
            data = self._inflater.decompress(packed, step)
        except zlib.error:
            raise self._damaged() from None
        if not data and (self._inflater.eof or not packed):
            raise self._damaged()
        self._consumed += len(packed) - len(self._inflater.unconsumed_tail)
        self._position += len(data)
        self._running_sum = zlib.crc32(data, self._running_sum)
        return data

    def _damaged(self) -> ValueError:
        return ValueError(f"{self.name} has damaged compressed data; copy or download it again")
