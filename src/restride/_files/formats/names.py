"""FILE:NAME, which picks one array of a file."""

import difflib
import os
import re

from restride._files.formats import FORMATS, format_named
from restride._files.formats.interface import Contents, listed, shown


def split_input(path: str) -> tuple[str, str | None]:
    """A file that exists is never split, so its own name may have a colon."""
    if not os.path.lexists(path):
        for colon in re.finditer(":", path[2:]):  # not that of a drive
            file, name = path[: colon.start() + 2], path[colon.end() + 2 :]
            if os.path.lexists(file) or format_named(file):
                return file, name.strip("/") or None
    return path, None


def split_output(path: str) -> tuple[str, str | None]:
    """An array of a Zarr group may be named as a folder too, as in volume.zarr/0."""
    suffixes = "|".join(each.suffix for each in FORMATS if each.is_volume)
    suffixes += r"|\.np[yz]" * (format_named(path) is None)  # which are then refused
    found = re.fullmatch(rf"(?is)(?P<file>.*?(?:{suffixes}))/?:(?P<name>.*)", path)
    if not (found or format_named(path.rstrip("/\\"))):
        found = re.fullmatch(r"(?is)(?P<file>.*\.zarr)[/\\](?P<name>.*)", path)
    if not found:
        is_zarr = path.rstrip("/\\").lower().endswith(".zarr")
        return path.rstrip("/\\") if is_zarr else path, None
    name = found["name"].replace(os.sep, "/").strip("/")
    if name and {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{shown(name)} cannot name an array; write it as group/array")
    return found["file"], name or None


def choose(contents: Contents, path: str, name: str | None) -> str:
    """The array that is meant. A file with only one needs no name."""
    names = list(contents.arrays)
    if name in contents.arrays:
        return name
    if name and (as_written := name.replace(os.sep, "/").strip("/")) in contents.arrays:
        return as_written  # `split_output` gives an array this name
    count = len(set(contents.arrays.values()))
    for link, file in contents.absent.items():
        if f"{name}/".startswith(f"{link}/") or (name is None and count < 2):
            raise ValueError(
                f"{path}:{link} is a link into {file}, which is missing or lacks it; "
                "put that file beside it, or name another array"
            )
    if name is None and count == 1:
        return names[0]
    if not names:
        raise ValueError(f"{path} holds no array; check the path")
    if contents.is_one_array:
        raise ValueError(f"{path} holds one array, which has no name; leave out :{name}")
    if name is None:
        largest = max(names, key=lambda each: contents.arrays[each].nbytes)
        raise ValueError(
            f"{path} holds {len(names):,} arrays ({listed(names)}); "
            f"name one, as in {path}:{largest}"
        )
    near = [each for each in names if each.startswith(f"{name}/")]
    near = near or difflib.get_close_matches(name, names, 3)
    others = [each for each in names if each not in near]
    raise ValueError(f"{path} has no array {shown(name)}; choose from {listed(near + others)}")
