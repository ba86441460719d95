""".npy files, versions 1 to 3.

NumPy's own reader trusts the header's length, does not compare the shape with the file's size,
and has no public entry for version 3.
"""

import ast
import math
import os
import re
import reprlib
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from restride._core.dtypes import DType
from restride._files.atomic import Drafts
from restride._files.file import File, InputFile
from restride._files.formats.foreign import refuse_foreign
from restride._files.formats.interface import Contents, Format, NewArray, Outline, is_shape
from restride._files.stores.dense import DenseFile
from restride._files.stores.store import Store, Transposed

MAX_HEADER_BYTES = 2**18

_MAGIC = b"\x93NUMPY"
_ALIGNMENT = 64
_FLOAT8_E5M2: np.dtype[Any] = np.dtype(ml_dtypes.float8_e5m2)
# Major version: the width of the length field, and the header's encoding.
_VERSIONS = {1: (2, "latin1"), 2: (4, "latin1"), 3: (4, "utf8")}


@dataclass(frozen=True)
class Header:
    """What a file says of its array. `descr` is the dtype as the file spells it."""

    shape: tuple[int, ...]
    descr: Any
    fortran_order: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        # np.save spells float8_e5m2 this way, and np.load then refuses the file.
        if self.descr in ("<f1", ">f1", "|f1"):
            return _FLOAT8_E5M2
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return np.lib.format.descr_to_dtype(self.descr)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def encode(self) -> bytes:
        """Everything that precedes the data, in the oldest version that can hold it."""
        text = repr({"descr": self.descr, "fortran_order": self.fortran_order, "shape": self.shape})
        is_latin1, is_short = max(text) <= "\xff", len(text) < 2**16 - _ALIGNMENT
        major = 3 if not is_latin1 else 1 if is_short else 2
        width, encoding = _VERSIONS[major]
        body = text.encode(encoding)
        body += b" " * (-(len(_MAGIC) + 2 + width + len(body) + 1) % _ALIGNMENT) + b"\n"
        return _MAGIC + bytes([major, 0]) + len(body).to_bytes(width, "little") + body


def read(file: InputFile, files: ExitStack) -> Contents:
    header = read_header(file.stream, file.name)
    return Contents(
        {"": store_in(file, file.stream.tell(), header, header.dtype)},
        [file],
        fields={"npy": header},
        is_one_array=True,
    )


def create(path: str, outline: Outline, drafts: Drafts) -> dict[str, Store]:
    ((name, (shape, dtype)),) = outline.arrays.items()
    if dtype.hasobject:
        raise TypeError(
            f"a .npy file cannot hold {dtype}, which could only be pickled; "
            "choose a numeric or fixed-width dtype"
        )
    # A file's spelling can say more than the dtype does: the byte order of raw elements.
    source = outline.fields.get("npy")
    is_unchanged = isinstance(source, Header) and source.dtype == dtype and can_name(dtype)
    descr = outline.fields["npy"].descr if is_unchanged else descr_of(dtype)
    header = Header(shape, descr, outline.order == "F")
    if len(prefix := header.encode()) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header of {path} would take {len(prefix):,} bytes, and the limit is "
            f"{MAX_HEADER_BYTES:,}; save fewer fields in one file"
        )
    draft = drafts.add(path, len(prefix) + header.nbytes)
    draft.write(prefix)
    return {name: store_in(draft, len(prefix), header, dtype)}


@contextmanager
def write(new: NewArray) -> Iterator[Store]:
    new.refuse("a .npy file", "chunks", "shards", "zarr_format")
    outline = Outline({"": (new.shape, new.dtype)}, fields=new.fields, order=new.order)
    with Drafts(overwrite=new.force, is_derived=True) as drafts:
        yield create(new.path, outline, drafts)[""]
        drafts.commit()
    if new.labels.axes:
        names = ", ".join(name or "?" for name in new.labels.axes)
        new.labels.others.append(f"the names of the axes ({names})")
    new.leave_out(new.labels.attributes, ".npy has no place for")
    if not can_name(dtype := new.dtype):
        new.notes.append(
            f".npy cannot name {dtype.name}, so {new.path} holds raw bytes; read it with "
            f"np.load(...).view(ml_dtypes.{dtype.name}), or with --input-dtype {dtype.name}"
        )


FORMAT = Format("npy", r"\.npy", lambda start: start.startswith(_MAGIC), read, create, True, write)


def reinterpreted(contents: Contents, dtype: DType) -> Store:
    """The file's array with its elements taken as `dtype`, in the byte order that it states."""
    (file,), header = contents.files, contents.fields["npy"]
    byte_order = header.descr[0]
    if dtype.itemsize > 1 and byte_order in ("<", ">") and dtype.str[0] != byte_order:
        dtype = dtype.newbyteorder(byte_order)
    return store_in(file, file.size - header.nbytes, header, dtype)


def store_in(file: File, offset: int, header: Header, dtype: DType) -> Store:
    if not header.fortran_order:
        return DenseFile(file, offset, header.shape, dtype)
    axes = tuple(reversed(range(len(header.shape))))
    return Transposed(DenseFile(file, offset, header.shape[::-1], dtype), axes)


def can_name(dtype: np.dtype[Any]) -> bool:
    """False for the ml_dtypes types, which the format has no spelling for."""
    return dtype.type.__module__ == "numpy"


def is_raw(dtype: np.dtype[Any]) -> bool:
    """True for elements that are only so many bytes."""
    return dtype.type is np.void and dtype.names is None


def descr_of(dtype: np.dtype[Any]) -> Any:
    """A spelling that np.load accepts: raw bytes, if the format cannot name `dtype`."""
    if can_name(dtype):
        with warnings.catch_warnings(action="ignore"):  # of the metadata that h5py gives a dtype
            return np.lib.format.dtype_to_descr(dtype)
    return f"{dtype.str[0]}V{dtype.itemsize}"


def read_header(file: BinaryIO, name: str, size: int | None = None) -> Header:
    """Leaves `file` at the data, which is known to be all there. ValueError otherwise.

    `size` is that of the whole, if `file` has only its start.
    """
    header = _parse(_read_text(file, name), name)
    if header.dtype.hasobject:
        raise ValueError(
            f"{name} holds pickled Python objects, which are never loaded; "
            "save it with a numeric or fixed-width dtype"
        )
    found = (os.fstat(file.fileno()).st_size if size is None else size) - file.tell()
    if found < header.nbytes:
        raise ValueError(
            f"{name} is cut short: shape {header.shape} needs {header.nbytes:,} bytes of data "
            f"but it has {found:,}; copy or download it again"
        )
    if found > header.nbytes:
        # np.load would ignore the rest, but a converted file that lacks it has lost data.
        raise ValueError(
            f"{name} has {found - header.nbytes:,} more bytes than shape {header.shape} needs; "
            "if several arrays were saved into it, save each to its own file"
        )
    return header


def _read_text(file: BinaryIO, name: str) -> str:
    def read(count: int) -> bytes:
        data = file.read(count)
        if len(data) < count:
            raise ValueError(f"{name} is cut short inside its header; copy or download it again")
        return data

    start = file.read(32)
    if not (start and _MAGIC.startswith(start[: len(_MAGIC)])):
        refuse_foreign(start, name, "a .npy file")
        raise ValueError(f"{name} is not a .npy file; write the array with np.save")
    file.seek(0)
    major, minor = read(len(_MAGIC) + 2)[-2:]
    if major not in _VERSIONS or minor:
        raise ValueError(
            f"{name} has .npy version {major}.{minor}, and only 1.0, 2.0 and 3.0 are known; "
            "write it again with np.save"
        )
    width, encoding = _VERSIONS[major]
    length = int.from_bytes(read(width), "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(name, f"it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    try:
        return read(length).decode(encoding)
    except UnicodeDecodeError:
        raise _damaged(name, "it is not UTF-8") from None


def _parse(text: str, name: str) -> Header:
    # Python 2 wrote some lengths as `3L`.
    for attempt in (text, re.sub(r"(?<=\d)L(?=\s*[,)])", "", text)):
        try:
            with warnings.catch_warnings(action="ignore"):
                fields = ast.literal_eval(attempt)
            break
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            fields = None
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise _damaged(name, "it is not a dict of descr, fortran_order and shape")

    header = Header(**fields)
    if not isinstance(header.fortran_order, bool):
        raise _damaged(name, "fortran_order is neither True nor False")
    try:
        dtype = header.dtype
    except (TypeError, ValueError, LookupError, SyntaxError, OverflowError):
        dtype = None
    if dtype is None or dtype.shape:
        raise _damaged(name, f"{reprlib.repr(header.descr)} is not a dtype that NumPy can load")
    if not (isinstance(header.shape, tuple) and is_shape(header.shape, dtype.itemsize)):
        raise _damaged(name, "no array can have its shape")
    return header


def _damaged(name: str, why: str) -> ValueError:
    return ValueError(f"{name} has a damaged header: {why}; copy it again, or save it anew")
