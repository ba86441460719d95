"""The formats, and how a file's is found. `interface.py` says what a format offers."""

import re
from contextlib import ExitStack

from restride._files.file import InputFile
from restride._files.formats import gguf, index, npy, npz, pytorch, safetensors
from restride._files.formats.foreign import refuse_foreign, refuse_misleading_name
from restride._files.formats.interface import Contents, Format

# In this order: a safetensors file opens with a length, whose bytes can look like any other start.
FORMATS = (npy.FORMAT, safetensors.FORMAT, index.FORMAT, gguf.FORMAT, pytorch.FORMAT, npz.FORMAT)


def open_file(path: str, files: ExitStack) -> Contents:
    """The content decides, since a cache's files have no suffix. The name explains damage."""
    file = files.enter_context(InputFile(path))
    found = next((each for each in FORMATS if each.recognises(file.start)), None)
    if (found := found or format_named(path)) is None:
        expected = "a .npy file, a .safetensors file or any other that Restride reads"
        refuse_foreign(file.start, path, expected)
        raise ValueError(f"{path} is not {expected}; check the path")
    contents = found.read(file, files)
    contents.format = contents.format or found.name
    return contents


def format_named(path: str) -> Format | None:
    return next((each for each in FORMATS if re.search(f"(?i)({each.suffix})$", path)), None)


def output_format(path: str) -> Format | None:
    """The format that a new file's name asks for, if it asks for one."""
    found = format_named(path)
    if found is None or found.create is None:
        refuse_misleading_name(path)
        return None
    return found
