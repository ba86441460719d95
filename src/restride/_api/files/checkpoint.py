"""Reads a checkpoint: one .safetensors file, or an index and the shards that it names."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from restride._api.files.dense_file import DenseFile
from restride._api.files.formats import refuse_foreign
from restride._api.files.input_file import InputFile, open_input
from restride._api.files.safetensors import Entry, Header, parse_json, read_header, shown
from restride._core.dtypes import ENGINE_DTYPES, NARROW_DTYPES, DType

MAX_INDEX_BYTES = 2**26

_NOT_A_FILE = (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

# Those that Restride casts. F4, F6 and F8_E8M0 only mean something together with other tensors.
FLOATS = [dtype for dtype in ENGINE_DTYPES if "float" in dtype.name and dtype not in NARROW_DTYPES]


@dataclass(frozen=True)
class Shard:
    file: InputFile
    header: Header

    def store(self, name: str) -> DenseFile:
        layout = self.header.entries[name].stored_as
        return DenseFile(self.file.name, self.file.fd, self.header.offsets[name], *layout)


@dataclass(frozen=True)
class Checkpoint:
    shards: list[Shard]
    homes: dict[str, Shard]  # of every tensor, in the order of the index or the header
    index: dict[str, Any] | None

    def entry(self, name: str) -> Entry:
        return self.homes[name].header.entries[name]

    def check_unchanged(self) -> None:
        for shard in self.shards:
            shard.file.check_unchanged()


@contextmanager
def open_checkpoint(file: InputFile) -> Iterator[Checkpoint]:
    """Opens and checks every shard before any data is read."""
    if file.find_format() != "index":
        shard = Shard(file, read_header(file))
        yield Checkpoint([shard], dict.fromkeys(shard.header.entries, shard), None)
        return
    index = read_index(file)
    weight_map = {name: os.path.normpath(home) for name, home in index["weight_map"].items()}
    with ExitStack() as files:
        shards = {}
        for home in sorted(set(weight_map.values())):
            path = _shard_path(file.name, home)
            try:
                opened = files.enter_context(open_input(path))
            except FileNotFoundError:
                message = f"{file.name} names a shard that is missing; download it to that folder"
                raise FileNotFoundError(errno.ENOENT, message, path) from None
            except OSError as error:
                if error.errno not in _NOT_A_FILE:
                    raise
                raise ValueError(
                    f"{file.name} names the shard {shown(home)}, which cannot be a file "
                    f"({error.strerror}); put the shards beside the index, and name them there"
                ) from None
            shards[home] = Shard(opened, read_header(opened))
        homes = {name: shards[home] for name, home in weight_map.items()}
        _reconcile(homes, list(shards.values()), file.name)
        yield Checkpoint(list(shards.values()), homes, index)


def read_index(file: InputFile) -> dict[str, Any]:
    refuse_foreign(file.start, file.name, "an index of shards")
    try:
        if (size := file.status.st_size) > MAX_INDEX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_INDEX_BYTES:,}")
        index = parse_json(file.stream.read(size))
        homes = index.get("weight_map")
        if not (isinstance(homes, dict) and all(isinstance(h, str) and h for h in homes.values())):
            raise ValueError("it has no weight_map from tensors to files")
    except ValueError as error:
        raise ValueError(
            f"{file.name} is not an index of shards: {error}; "
            "name the model's .safetensors.index.json, or download it again"
        ) from None
    return index


def check_float(dtype: DType, subject: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(
            f"{subject} casts a checkpoint's floating tensors, and cannot make them {dtype}; "
            f"choose from {', '.join(dtype.name for dtype in FLOATS)}"
        )


def dtype_after(entry: Entry, dtype: DType | None) -> DType:
    return dtype if dtype is not None and entry.dtype in FLOATS else entry.dtype


def _reconcile(homes: dict[str, Shard], shards: list[Shard], index: str) -> None:
    """Checks the index against the shards, and adds the tensors that it leaves out."""
    for name, shard in homes.items():
        if name not in shard.header.entries:
            raise ValueError(
                f"{index} puts {shown(name)} in {shard.file.name}, which does not have it; "
                "download the index and its shards again"
            )
    listed = set(homes)
    for shard in shards:
        for name in shard.header.entries:
            if name not in listed and homes.setdefault(name, shard) is not shard:
                raise ValueError(
                    f"{index} leaves out {shown(name)}, which is in both {homes[name].file.name} "
                    f"and {shard.file.name}; add the right one to its weight_map"
                )


def _shard_path(index: str, name: str) -> str:
    """An index comes from a stranger, and must not make us read files from elsewhere."""
    folder = os.path.dirname(index)
    if re.search(r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|[\\\0\ud800-\udfff]", name):
        raise ValueError(
            f"{index} names the shard {shown(name)}, which is not a path inside its folder; "
            "put the shards beside the index, and name them there"
        )
    path = os.path.join(folder, name)
    target = Path(os.path.realpath(path))
    if not any(map(target.is_relative_to, _places_for_shards(Path(os.path.realpath(folder))))):
        raise ValueError(
            f"{index} names the shard {shown(name)}, a link that leaves its folder for {target}; "
            "copy the shard there, or load it by its own path"
        )
    return path


def _places_for_shards(folder: Path) -> Iterator[Path]:
    yield folder
    # In Hugging Face's cache, CACHE/models--X/snapshots/REVISION/FILE is a link into
    # CACHE/models--X/blobs, and from there maybe into CACHE/blobs.
    for above in folder.parents:
        if above.name == "snapshots" and re.match(r"\w+s--", above.parent.name):
            yield from (Path(os.path.realpath(at / "blobs")) for at in list(above.parents)[:2])
