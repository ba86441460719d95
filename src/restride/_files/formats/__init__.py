"""The formats, and how a file's is found. `interface.py` says what a format offers."""

import os
import re
from contextlib import ExitStack

from restride._files.file import InputFile
from restride._files.formats import (
    gguf,
    hdf5,
    index,
    netcdf,
    nifti,
    npy,
    npz,
    pytorch,
    safetensors,
    tiff,
    zarr,
)
from restride._files.formats.foreign import refuse_foreign, refuse_misleading_name
from restride._files.formats.interface import Contents, Format
from restride._files.stores.nifti import GZIP

# In this order: a safetensors file opens with a length, whose bytes can look like any other start.
FORMATS = (
    *(npy.FORMAT, safetensors.FORMAT, index.FORMAT, gguf.FORMAT, pytorch.FORMAT, npz.FORMAT),
    *(hdf5.FORMAT, netcdf.FORMAT, tiff.FORMAT, nifti.FORMAT, zarr.FORMAT),
)


def is_one_file(path: str) -> bool:
    """Whether `open_file` takes it. A Zarr store is a folder, but not a model's."""
    is_zarr = path.rstrip("/\\").lower().endswith(".zarr") or zarr.is_node(path)
    return is_zarr or not os.path.isdir(path)


def open_file(path: str, files: ExitStack, only: str | None = None) -> Contents:
    """The content decides, since a cache's files have no suffix. The name explains damage.

    If `only` one array is wanted, the others may be left unopened.
    """
    if os.path.isdir(path) and is_one_file(path):
        return zarr.read_folder(path, only)
    file = files.enter_context(InputFile(path))
    found = next((each for each in FORMATS if each.recognises(file.start)), None)
    named = format_named(path) if found in (None, hdf5.FORMAT) else None
    if found is None and (named is None or named.is_volume):
        expected = "a .npy file, a .safetensors file or any other that Restride reads"
        if not (named is nifti.FORMAT and file.start.startswith(GZIP)):
            refuse_foreign(file.start, path, f"a {named.name} file" if named else expected)
        if named is None:
            raise ValueError(
                f"{path} is not {expected}; check the path, or if it is raw bytes, "
                "convert it with --input-shape and --input-dtype"
            )
    if found is None or named is netcdf.FORMAT:  # netCDF 4 is a kind of HDF5
        found = named
    assert found is not None
    contents = found.read(file, files)
    contents.format = contents.format or found.name
    return contents


def format_named(path: str) -> Format | None:
    return next((each for each in FORMATS if re.search(f"(?i)({each.suffix})$", path)), None)


def output_format(path: str) -> Format | None:
    """The format that a new file's name asks for, if it asks for one."""
    found = format_named(path)
    if found is None or not (found.create or found.write):
        refuse_misleading_name(path)
        return None
    return found
