"""A checkpoint in shards: a JSON index, and the files that it names."""

import errno
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from restride import _platform
from restride._files.atomic import Drafts
from restride._files.file import InputFile
from restride._files.formats import interface, pytorch, safetensors
from restride._files.formats.foreign import refuse_foreign
from restride._files.formats.interface import Contents, Format, Outline, Shard, shown
from restride._files.formats.json_text import encode_json, parse_json
from restride._files.links import places_of_parts
from restride._files.stores.store import Store

MAX_INDEX_BYTES = 2**26

# With a variant, as in model.safetensors.index.fp16.json.
_SUFFIX = r"\.index(\.[^./]+)?\.json"
_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff\0)?(\s\0?)*\{")
_NOT_A_FILE = (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_SHARD_FORMATS = (safetensors.FORMAT, pytorch.FORMAT)


def read(file: InputFile, files: ExitStack) -> Contents:
    """Opens and checks every shard before any data is read."""
    index = _read_index(file)
    file.close()  # or Windows could not replace it
    normal = {home: posixpath.normpath(home) for home in set(index["weight_map"].values())}
    places, most_open = places_of_parts(file.name), _platform.spare_descriptors() // 8
    shards: dict[str, Contents] = {}
    found = None
    for home in sorted(set(normal.values())):
        shard = files.enter_context(_open_shard(file.name, home, places))
        found = next((each for each in _SHARD_FORMATS if each.recognises(shard.start)), None)
        found = found or _SHARD_FORMATS[home.endswith(".bin")]
        shards[home] = found.read(shard, files)
        if len(shards) > most_open:
            shard.close()
    homes = {name: normal[home] for name, home in index["weight_map"].items()}
    _reconcile(homes, shards, file.name)
    names: dict[str, list[str]] = {home: [] for home in shards}
    for name, home in homes.items():
        names[home].append(name)
    return Contents(
        {name: shards[home].arrays[name] for name, home in homes.items()},
        [shard.files[0] for shard in shards.values()],
        [Shard(names[home], shard.shards[0].metadata) for home, shard in shards.items()],
        {"index": index},
        format=(found or safetensors.FORMAT).name,
    )


def create(path: str, outline: Outline, drafts: Drafts) -> dict[str, Store]:
    """Never leaves an index with a mix of old and new shards, wherever a crash falls."""
    folder, stem, shards = os.path.dirname(path), stem_of(path), shards_of(outline)
    homes = [f"{stem}-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]

    def add_index(homes: Sequence[str], stage: int) -> None:
        text = _encode(path, outline, shards, homes)
        # A link is replaced and not followed: it may lead into a cache that others share.
        draft = drafts.add(path, len(text), follows=False)
        draft.write(text)
        draft.stage = stage

    add_index(homes, 1)  # after the shards: without it there is no checkpoint
    places: dict[str, Store] = {}
    files = []
    for shard, home in zip(shards, homes, strict=True):
        arrays = {name: outline.arrays[name] for name in shard.names}
        target = os.path.join(folder, home)
        draft, more = safetensors.create_shard(
            target, arrays, shard.metadata, drafts, follows=False
        )
        places |= more
        files.append(draft)
    if os.path.lexists(path) and any(os.path.lexists(draft.target) for draft in files):
        # An interim index names the new shards by spare names, while they take their true ones.
        # Without hard links, a crash just then leaves an index whose shards are missing.
        ending = f".new-{os.urandom(4).hex()}"
        for draft in files:
            draft.spare = draft.target + ending
        add_index([home + ending for home in homes], -1)
    drafts.obsolete += [os.path.join(folder, home) for home in shards_named_by(path) - set(homes)]
    return places


FORMAT = Format("index", _SUFFIX, _START.match, read, create)


def stem_of(path: str) -> str:
    """What the names of an index's shards begin with."""
    return re.sub(rf"(?i)(\.safetensors|\.bin)?{_SUFFIX}$", r"\2", os.path.basename(path))


def shards_of(outline: Outline) -> list[Shard]:
    """The shards that there were, or else new ones. A very large tensor gets one to itself."""
    if outline.shard_size is None and "index" in outline.fields and outline.arrays:
        return [shard for shard in outline.shards if shard.names]
    limit, metadata = (
        outline.shard_size or interface.SHARD_BYTES,
        safetensors.joined_metadata(outline.shards),
    )
    groups: list[list[str]] = [[]]
    size = 0
    for name in outline.arrays:
        nbytes = _nbytes(name, outline)
        if size and size + nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += nbytes
    return [Shard(names, metadata) for names in groups]


def homes_in(index: str) -> set[str]:
    """The files that an index names. There are none if it cannot be read."""
    try:
        return check_readable(index)
    except (OSError, ValueError):
        return set()


def check_readable(index: str) -> set[str]:
    """Returns the files that it names."""
    with InputFile(index) as file:
        return set(_read_index(file)["weight_map"].values())


def shards_named_by(index: str) -> set[str]:
    """Those of a checkpoint that is about to be replaced, if they are named as ours are."""
    ours = re.compile(rf"{re.escape(stem_of(index))}-\d+-of-\d+\.safetensors(\.new-[0-9a-f]+)?")
    return set(filter(ours.fullmatch, homes_in(index)))


def _nbytes(name: str, outline: Outline) -> int:
    shape, dtype = outline.arrays[name]
    code = safetensors.code_of(dtype) or safetensors.check_holds(shown(name), shape, dtype)
    return safetensors.count_bits(code, shape) // 8


def _encode(path: str, outline: Outline, shards: Sequence[Shard], homes: Sequence[str]) -> bytes:
    fields = outline.fields.get("index", {})
    metadata = fields.get("metadata")
    size = sum(_nbytes(name, outline) for name in outline.arrays)
    index = {
        **fields,
        "metadata": {**(metadata if isinstance(metadata, dict) else {}), "total_size": size},
        "weight_map": {
            name: home for shard, home in zip(shards, homes, strict=True) for name in shard.names
        },
    }
    if len(text := encode_json(index, path)) > MAX_INDEX_BYTES:
        raise ValueError(
            f"{path} would take {len(text):,} bytes, and the limit is {MAX_INDEX_BYTES:,}; "
            "save fewer tensors in one checkpoint"
        )
    return text


def _read_index(file: InputFile) -> dict[str, Any]:
    if not _START.match(file.start):
        refuse_foreign(file.start, file.name, "an index of shards")
    try:
        if file.size > MAX_INDEX_BYTES:
            raise ValueError(f"it has {file.size:,} bytes, and the limit is {MAX_INDEX_BYTES:,}")
        index = parse_json(file.stream.read(file.size))
        homes = index.get("weight_map")
        if not (isinstance(homes, dict) and all(isinstance(h, str) and h for h in homes.values())):
            raise ValueError("it has no weight_map from tensors to files")
    except ValueError as error:
        raise ValueError(
            f"{file.name} is not an index of shards: {error}; "
            "name the model's .safetensors.index.json, or download it again"
        ) from None
    return index


def _reconcile(homes: dict[str, str], shards: Mapping[str, Contents], index: str) -> None:
    """Checks the index against the shards, and adds the tensors that it leaves out."""
    for name, home in homes.items():
        if name not in shards[home].arrays:
            raise ValueError(
                f"{index} puts {shown(name)} in {shards[home].files[0].name}, which does not have "
                "it; "
                "download the index and its shards again"
            )
    listed = set(homes)
    for home, shard in shards.items():
        for name in shard.arrays:
            if name not in listed and homes.setdefault(name, home) != home:
                raise ValueError(
                    f"{index} leaves out {shown(name)}, which is in both {homes[name]} "
                    f"and {home}; add the right one to its weight_map"
                )


def _open_shard(index: str, name: str, places: Sequence[Path]) -> InputFile:
    """An index comes from a stranger, and must not make us read files from elsewhere."""
    if re.search(r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|[\\\0\ud800-\udfff]", name):
        raise ValueError(
            f"{index} names the shard {shown(name)}, which is not a path inside its folder; "
            "put the shards beside the index, and name them there"
        )
    path = os.path.join(os.path.dirname(index), name)
    target = Path(os.path.realpath(path))
    if not any(map(target.is_relative_to, places)):
        raise ValueError(
            f"{index} names the shard {shown(name)}, a link that leaves its folder for {target}; "
            "copy the shard there, or load it by its own path"
        )
    try:
        return InputFile(path)
    except FileNotFoundError:
        message = f"{index} names a shard that is missing; download it to that folder"
        raise FileNotFoundError(errno.ENOENT, message, path) from None
    except OSError as error:
        if error.errno not in _NOT_A_FILE:
            raise
        raise ValueError(
            f"{index} names the shard {shown(name)}, which cannot be a file "
            f"({error.strerror}); put the shards beside the index, and name them there"
        ) from None
