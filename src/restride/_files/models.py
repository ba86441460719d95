"""Opens what a path names: a file, or a model's folder as transformers and diffusers write it."""

import errno
import functools
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from restride._files.file import InputFile
from restride._files.formats import index, is_one_file, open_file
from restride._files.formats.interface import Contents
from restride._files.formats.json_text import parse_leniently
from restride._files.quantization_config import QuantizationConfig, read_quantization
from restride._files.scaled import Scaled, find_scaled, may_be_scaled

CONFIG = "config.json"
PIPELINE = "model_index.json"
MAX_CONFIG_BYTES = 2**26

# The names that `from_pretrained` looks for, with or without a variant such as fp16.
USUAL_NAME = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(\.\w+)?"
    r"\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)
_WEIGHTS = re.compile(r"(?i).*\.(safetensors|(safetensors|bin)\.index(\.\w+)?\.json)")
_MAYBE_WEIGHTS = re.compile(r"(?i).*\.(bin|pth?|ckpt|gguf|np[yz])")
_SHARD = re.compile(r".*-(\d+)-of-\d+(\.\w+)?\.(safetensors|bin|gguf)")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state).*")


class FolderError(IsADirectoryError, ValueError):
    """The path is a folder, but not that of one model."""


@dataclass
class Weights:
    """One set of them. In a pipeline, each component has one, and its names get a `prefix`."""

    path: str
    contents: Contents
    is_in_model: bool = False  # a folder was named, so its config.json must be sound
    prefix: str = ""

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @functools.cached_property
    def config(self) -> dict[str, Any] | None:
        """That of the folder, if these are the weights that it is about."""
        if not (self.is_in_model or is_model_file(self.path)):
            return None
        return read_config(self.folder, must_be_sound=self.is_in_model)

    @functools.cached_property
    def quantization(self) -> QuantizationConfig:
        return read_quantization(self.config)

    @functools.cached_property
    def scaled(self) -> Scaled:
        if not may_be_scaled(self.contents.arrays):
            return Scaled()
        return find_scaled(self.contents.arrays, self.quantization, self.path)


def open_weights(path: str, files: ExitStack) -> list[Weights]:
    if is_one_file(path):
        return [Weights(path, open_file(path, files))]
    found = {}
    # Weights at the top of a pipeline are a copy of its components' for other programs.
    if os.path.isfile(os.path.join(path, PIPELINE)):
        folders = (
            name for name in sorted(os.listdir(path)) if os.path.isdir(os.path.join(path, name))
        )
        found = {
            f"{name}.": _only_set(os.path.join(path, name)) for name in folders if name[0] != "."
        }
    if not any(found.values()):
        found = {"": _only_set(path)}
    opened = [
        Weights(file, open_file(file, files), True, prefix)
        for prefix, file in found.items()
        if file
    ]
    if not opened or any(weights.contents.is_one_array for weights in opened):
        raise FolderError(
            errno.EISDIR,
            "Is a directory with no model's weights; "
            "name the .npy, .safetensors or other file in it",
            path,
        )
    return opened


def is_model_file(path: str) -> bool:
    name = os.path.basename(path)
    return bool(USUAL_NAME.fullmatch(name) or _SHARD.fullmatch(name))


def is_weights_file(path: str) -> bool:
    return bool(_WEIGHTS.fullmatch(path)) or is_model_file(path)


def read_config(folder: str, *, must_be_sound: bool) -> dict[str, Any] | None:
    path = os.path.join(folder, CONFIG)
    if not os.path.lexists(path):
        return None
    try:
        with InputFile(path) as file:
            if file.size > MAX_CONFIG_BYTES:
                raise ValueError(f"it has {file.size:,} bytes")
            return parse_leniently(file.stream.read())
    except (OSError, ValueError) as error:
        if not must_be_sound:
            return None
        if isinstance(error, OSError):
            raise
        raise ValueError(f"{path} is damaged: {error}; download it again") from None


def weights_files(folder: str) -> dict[str, list[str]]:
    """Each set of weights in a folder: the file to open, and all the files that make it."""
    names = sorted(name for name in os.listdir(folder or os.curdir) if not name.startswith("."))
    names = [name for name in names if not os.path.isdir(os.path.join(folder, name))]
    sure = [name for name in names if _WEIGHTS.fullmatch(name) or USUAL_NAME.fullmatch(name)]
    # Beside a model, other files of arrays are its optimiser's state and the like.
    if not (any(map(USUAL_NAME.fullmatch, sure)) or (sure and CONFIG in names)):
        maybe = (name for name in names if _MAYBE_WEIGHTS.fullmatch(name))
        sure += [name for name in maybe if not _TRAINING_STATE.fullmatch(name)]
    sets = {name: [name] for name in sure}
    for name in sure:
        shard = _SHARD.fullmatch(name)
        if name.lower().endswith(".json"):
            sets[name] += sorted(map(os.path.normpath, index.homes_in(os.path.join(folder, name))))
        elif shard and shard[3] == "gguf" and int(shard[1]) == 1:
            stem = name[: shard.start(1)]
            sets[name] += [each for each in sure if each.startswith(stem) and each != name]
    parts = {part for name, members in sets.items() for part in members if part != name}
    return {name: members for name, members in sets.items() if name not in parts}


def _only_set(folder: str) -> str | None:
    sets = list(weights_files(folder))
    if indexes := [name for name in sets if name.lower().endswith(".json")]:
        for name in indexes:  # whose shards would look like sets of their own
            index.check_readable(os.path.join(folder, name))
    if len(sets) == 1 and not (_SHARD.fullmatch(sets[0]) and not sets[0].endswith(".gguf")):
        return os.path.join(folder, sets[0])
    if not sets:
        return None
    listed = ", ".join(sets[:4]) + ", ..." * (len(sets) > 4)
    if not indexes and all(map(_SHARD.fullmatch, sets)):
        why = f"Is a directory with shards but no index ({listed}); download the index too"
    else:
        why = (
            f"Is a directory with {len(sets)} sets of weights ({listed}); "
            "name the .npy, .safetensors, index or other file that you mean"
        )
    raise FolderError(errno.EISDIR, why, folder)
