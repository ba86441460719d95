"""What a format offers. Each is one file with a `FORMAT`, which `__init__.py` lists."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from restride._core.dtypes import ENGINE_DTYPES, NARROW_DTYPES, DType
from restride._core.layout import Shape
from restride._core.views import MOST_AXES
from restride._files.atomic import Drafts
from restride._files.file import InputFile
from restride._files.stores.store import Store

SHARD_BYTES = 5 * 10**9
# Those that a checkpoint's `dtype` casts. F4, F6 and F8_E8M0 mean nothing by themselves.
FLOATS = [dtype for dtype in ENGINE_DTYPES if "float" in dtype.name and dtype not in NARROW_DTYPES]

_short = reprlib.Repr()
_short.maxstring = 200
shown = _short.repr  # a name in a message: quoted, on one line, and of a bounded length


class Shard(NamedTuple):
    """The arrays that share a file, and its metadata."""

    names: Collection[str]
    metadata: dict[str, Any] | None


@dataclass
class Contents:
    """What a file holds. Only its headers have been read, and they have been checked."""

    arrays: dict[str, Store]
    files: list[InputFile]
    shards: list[Shard] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # for its own writer, under its own name
    is_one_array: bool = False  # whose name is ""
    format: str = ""  # `open_file` fills it in

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()


@dataclass
class Outline:
    """What a new file is to hold."""

    arrays: Mapping[str, tuple[Shape, DType]]
    shards: Sequence[Shard] = ()  # where the arrays were, and the metadata to keep
    shard_size: int | None = None  # if given, those shards are cut anew
    fields: Mapping[str, Any] = field(default_factory=dict)
    order: Literal["C", "F"] = "C"


class Format(NamedTuple):
    name: str
    suffix: str  # an expression for the end of a file's name
    recognises: Callable[[bytes], object]  # by the first bytes
    # Whatever else it opens, it closes through the stack.
    read: Callable[[InputFile, ExitStack], Contents]
    # Writes the headers, and returns where each array goes, in the order that is best to write.
    create: Callable[[str, Outline, Drafts], dict[str, Store]] | None = None
    holds_one_array: bool = False


def is_shape(shape: Sequence[object], itemsize: int) -> bool:
    """Whether an array can have the shape that a header claims."""
    lengths = [n for n in shape[:MOST_AXES] if type(n) is int and 0 <= n < 2**63]
    return len(lengths) == len(shape) and math.prod(n for n in (*lengths, itemsize) if n) < 2**63


def damaged(name: str, why: str) -> ValueError:
    return ValueError(f"{name} has a damaged header: {why}; download it again, or save it anew")


def cut_short(name: str, why: str) -> ValueError:
    return ValueError(f"{name} is cut short{why}; copy or download it again")
