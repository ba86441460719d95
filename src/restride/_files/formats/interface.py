"""What a format offers. Each is one file with a `FORMAT`, which `__init__.py` lists."""

import errno
import math
import os
import reprlib
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from restride._core.dtypes import ENGINE_DTYPES, NARROW_DTYPES, DType
from restride._core.layout import Shape
from restride._core.views import MOST_AXES
from restride._files.atomic import Drafts
from restride._files.file import InputFile
from restride._files.formats.labels import Labels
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
    labels: Callable[[str], Labels] = lambda name: Labels()  # of an array, by its name
    unopened: Collection[str] = ()  # the names of other arrays beside the one that was asked for
    absent: Mapping[str, str] = field(default_factory=dict)  # broken links, and the file of each

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def close(self) -> None:
        """Before the files are replaced, which Windows refuses while they are open."""
        for file in self.files:
            file.close()


@dataclass
class Outline:
    """What a new file is to hold."""

    arrays: Mapping[str, tuple[Shape, DType]]
    shards: Sequence[Shard] = ()  # where the arrays were, and the metadata to keep
    shard_size: int | None = None  # if given, those shards are cut anew
    fields: Mapping[str, Any] = field(default_factory=dict)
    order: Literal["C", "F"] = "C"


@dataclass
class NewArray:
    """One array that is to be written, as `name` in the file or the folder `path`."""

    path: str
    name: str | None
    shape: Shape
    dtype: DType
    labels: Labels
    force: bool
    # The flags that only some formats take
    order: Literal["C", "F"]
    chunks: Shape | None
    shards: Shape | None
    zarr_format: int | None
    # Of the source, for what a format may keep as it was
    old_name: str
    old_chunks: Shape | None  # in the new axes
    moved: Callable[[Shape], Shape]  # takes lengths from the source's axes to the new ones
    keeps_values: bool
    fields: Mapping[str, Any]
    notes: list[str]  # for the report

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def refuse(self, title: str, *flags: str) -> None:
        """Raises if one of these was given. A format that refuses chunks has no names either."""
        for flag in flags:
            if getattr(self, flag) not in (None, "C"):
                homes = {"order": ".npy", "chunks": ".zarr or .h5"}.get(flag, ".zarr")
                raise ValueError(
                    f"{self.path} is {title}, and --{flag.replace('_', '-')} is for {homes}; "
                    "leave it out, or change the output's name"
                )
        if self.name and "chunks" in flags:
            raise ValueError(f"{self.path} holds one array, with no name; leave out :{self.name}")

    def check_dtype(self, title: str, kinds: str, instead: str = "float32") -> None:
        dtype = self.dtype
        is_long = dtype.type in (np.longdouble, np.clongdouble)
        if (
            dtype.kind not in kinds
            or dtype.type.__module__ != "numpy"
            or dtype.hasobject
            or is_long
        ):
            cure = f"pass --dtype {instead}, or " * bool(np.can_cast(dtype, "g"))
            raise TypeError(f"{title} cannot hold {dtype}; {cure}write .npy instead")

    def leave_out(self, names: Collection[str], why: str) -> None:
        if names:
            what = f"the attribute{'s' * (len(names) > 1)} {listed(sorted(names))}"
            self.labels.others.append(f"{what}, which {why}")


class Format(NamedTuple):
    name: str
    suffix: str  # an expression for the end of a file's name
    recognises: Callable[[bytes], object]  # by the first bytes
    # Whatever else it opens, it closes through the stack.
    read: Callable[[InputFile, ExitStack], Contents]
    # Writes the headers, and returns where each array goes, in the order that is best to write.
    create: Callable[[str, Outline, Drafts], dict[str, Store]] | None = None
    holds_one_array: bool = False
    # Yields the place of one array, which appears if the block succeeds.
    write: Callable[[NewArray], AbstractContextManager[Store]] | None = None
    is_volume: bool = False  # its arrays are converted one at a time, with their labels


def is_shape(shape: Sequence[object], itemsize: int) -> bool:
    """Whether an array can have the shape that a header claims."""
    lengths = [n for n in shape[:MOST_AXES] if type(n) is int and 0 <= n < 2**63]
    return len(lengths) == len(shape) and math.prod(n for n in (*lengths, itemsize) if n) < 2**63


def listed(names: Collection[str], most: int = 20) -> str:
    shown_names = [name[:200] for name in list(names)[:most]]
    return ", ".join(shown_names) + f" and {len(names) - most:,} more" * (len(names) > most)


def check_space(path: str, nbytes: int) -> None:
    """For a file that a library writes, and whose space therefore cannot be reserved."""
    if (free := shutil.disk_usage(os.path.dirname(path) or os.curdir).free) < nbytes:
        raise OSError(errno.ENOSPC, f"it needs {nbytes:,} bytes, and the disk has {free:,} free")


def refuse_to_delete(path: str, names: Collection[str], *, can_join: bool = True) -> None:
    """`--force` replaces one array, and never a whole file of them."""
    if len(names) > 1:
        cure = "add :NAME to the output to write one array into it"
        raise ValueError(
            f"{path} holds {len(names):,} arrays ({listed(names, 4)}), which --force would delete; "
            f"{cure if can_join else 'choose another name'}, or delete it first"
        )


def damaged(name: str, why: str) -> ValueError:
    return ValueError(f"{name} has a damaged header: {why}; download it again, or save it anew")


def cut_short(name: str, why: str) -> ValueError:
    return ValueError(f"{name} is cut short{why}; copy or download it again")
