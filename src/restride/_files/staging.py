"""Copies one array, by way of a temporary file where that reads less.

From planes to columns, a block of whole columns needs every plane, so a direct copy reads the
source once for each block. In two stages, slabs of planes are cut into tiles in a temporary file,
and each slab of columns is then put together from its own tiles. Every byte is read twice.
"""

import errno
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from restride._core.cast import NO_CAST
from restride._core.errors import warn_caller
from restride._files.file import File
from restride._files.loop import Copy, Progress, Watcher, copy_all, untransposed
from restride._files.planning import Planner
from restride._files.stores.store import Store
from restride._files.stores.tiled import TiledFile

_WORTH_A_FILE = 2**16
# Slabs are large enough for tiles of this size, as far as memory allows. Larger ones gain nothing.
_AMPLE_TILE_BYTES = 2**20
_AMPLE_SLAB_BYTES = 2**25


class NoTemporarySpaceError(OSError):
    pass


class Room(NamedTuple):
    """What a copy may use. `spelling` has the caller's names for the memory and the folder."""

    max_memory: int
    is_firm: bool  # or else it rises to what one chunk of each side needs
    temp_dir: str | None
    spelling: tuple[str, str]


def as_folder(path: object, subject: str) -> str | None:
    if path is None:
        return None
    if not (isinstance(path, str | bytes | os.PathLike) and os.path.isdir(path)):
        raise ValueError(f"{subject} is {path!r}, which is not a folder; name one that exists")
    return os.fsdecode(path)


def copy_array(copy: Copy, room: Room, progress: Progress | None = None) -> None:
    """Without a `temp_dir`, it tries the system's folder, and warns if it has to do without."""
    copy = untransposed(copy)
    dst, src = copy.dst, copy.src
    if not (dst.nbytes and (src.chunks or dst.chunks or src.is_sequential)):
        copy_all([copy], room.max_memory, progress)
        return
    planner = Planner(dst, src, copy.axes, room.max_memory)
    if room.is_firm and planner.least_memory > room.max_memory:
        raise ValueError(
            f"{src.name} has chunks {src.chunks} and the target {dst.chunks}, which take "
            f"{planner.least_memory:,} bytes to move, but the limit is {room.max_memory:,}; "
            f"raise {room.spelling[0]}, or use smaller chunks"
        )
    plan = planner.best({})
    # The file has the narrower dtype.
    casts_first = dst.dtype.itemsize <= src.dtype.itemsize or not src.knows_dtype
    tiles = TiledFile(dst.shape, dst.dtype if casts_first else src.dtype)
    direct, staged = planner.traffic(plan), src.nbytes + tiles.nbytes + dst.nbytes
    if direct - staged > _WORTH_A_FILE:
        folder = room.temp_dir or tempfile.gettempdir()
        if (free := shutil.disk_usage(folder).free) >= tiles.nbytes:
            with _temporary_file(folder, room) as tiles.file:
                _copy_in_stages(copy, tiles, casts_first, room.max_memory, progress)
            return
        lack = _no_space(f"{folder} has {free:,} bytes free, and it needs {tiles.nbytes:,}", room)
        if room.temp_dir is not None:
            raise lack
        passes = (direct - dst.nbytes) / src.nbytes
        warn_caller(f"{src.name} takes {passes:.0f} passes: {lack.strerror}", UserWarning)
    copy_all([copy._replace(plan=plan)], room.max_memory, progress)


def _copy_in_stages(
    copy: Copy, tiles: TiledFile, casts_first: bool, max_memory: int, progress: Progress | None
) -> None:
    dst, src, axes = copy.dst, copy.src, copy.axes
    slab_bytes = max(math.isqrt(tiles.nbytes * _AMPLE_TILE_BYTES), _AMPLE_SLAB_BYTES)
    elements = slab_bytes // tiles.dtype.itemsize
    # The first stage moves no axis, so that its blocks come in the order of the source.
    unmoved = tuple(range(len(src.shape)))
    back = unmoved if axes is None else tuple(map(axes.index, unmoved))
    tiles.shape = src.shape
    planner = Planner(tiles, src, None, max_memory)
    cutting = planner.slabs(planner.read, elements)
    tiles.chunks = cutting.extents
    planner = Planner(dst, tiles, axes, max_memory)
    joining = planner.slabs(planner.written, elements)
    tiles.cut(cutting.extents, tuple(joining.extents[axis] for axis in back))

    watcher = copy.watcher
    if watcher and axes and not copy.cast.is_uniform:  # it looks up factors by the output's axes
        watcher = _turned(watcher, axes)
    first = Copy(tiles, src, None, copy.cast.transposed(back), watcher, cutting)
    second = copy._replace(src=tiles, plan=joining)
    if casts_first:
        second = second._replace(cast=NO_CAST, watcher=None)
    else:
        first = first._replace(cast=NO_CAST, watcher=None)
    for stage, each in enumerate((first, second)):
        copy_all([each], max_memory, progress and _as_half(progress, stage, dst))


def _turned(watch: Watcher, axes: Sequence[int]) -> Watcher:
    return lambda block, values, result: watch(
        tuple(block[axis] for axis in axes), values.transpose(axes), result.transpose(axes)
    )


def _as_half(progress: Progress, stage: int, dst: Store) -> Progress:
    size = dst.nbytes
    return lambda done, total: progress((stage * size + done * size // total) // 2, size)


@contextmanager
def _temporary_file(folder: str, room: Room) -> Iterator[File]:
    """The system removes it, however the process ends."""
    name = os.path.join(folder, "(temporary file)")
    try:
        try:
            stream = tempfile.TemporaryFile(buffering=0, prefix=".restride-", dir=folder)  # noqa: SIM115
        except OSError as error:
            error.filename = name
            raise
        with stream:
            yield File(name, stream.fileno())
    except OSError as error:
        if error.filename != name:
            raise
        raise _no_space(f"{folder} failed ({error.strerror})", room, error.errno) from error


def _no_space(why: str, room: Room, number: int | None = errno.ENOSPC) -> OSError:
    memory, folder = room.spelling
    return NoTemporarySpaceError(
        number,
        f"cannot rechunk through a temporary file, because {why}; "
        f"give {folder} a folder with room, or raise {memory}",
    )
