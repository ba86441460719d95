"""NIfTI-1 and NIfTI-2, as .nii, .nii.gz or a pair of .hdr and .img. nibabel reads the header."""

import io
import re
import zlib
from contextlib import ExitStack, suppress
from typing import Any

from restride._files.file import InputFile
from restride._files.formats.interface import Contents, Format, cut_short, damaged, is_shape
from restride._files.formats.labels import Labels
from restride._files.formats.libraries import library, reading
from restride._files.stores.nifti import GZIP, Gzipped, voxels_in

# The version, and the bytes of its header.
_SIGNATURES = {
    rb"(?s)(\x5c\x01\0\0|\0\0\x01\x5c).{340}n[i+]1\0": (1, 348),
    rb"(?s).{4}n[i+]2\0": (2, 540),
}
_OME_UNITS = {"sec": "s", "msec": "ms", "usec": "µs"}
_AXES = ("x", "y", "z", "t", "u", "v", "w")


def _version(start: bytes) -> tuple[int, int] | None:
    if start.startswith(GZIP):
        with suppress(zlib.error):
            start = zlib.decompressobj(31).decompress(start, 1024)
    return next((found for look, found in _SIGNATURES.items() if re.match(look, start)), None)


def read(file: InputFile, files: ExitStack) -> Contents:
    nibabel = library("nibabel", "nifti", file.name)
    source = Gzipped(file) if file.start.startswith(GZIP) else file
    if source is file and file.size < 348:
        raise cut_short(file.name, " inside its header")
    source.read_runs([0], memoryview(start := bytearray(348)))
    if (found := _version(bytes(start))) is None:
        raise ValueError(f"{file.name} is not a NIfTI file; check the path")
    if source is file and file.size < found[1]:
        raise cut_short(file.name, " inside its header")
    source.read_runs([0], memoryview(start := bytearray(found[1])))
    with reading(file.name):
        # Extensions follow the header, and are not read.
        stream = io.BytesIO(start + bytes(4))
        header = getattr(nibabel, f"Nifti{found[0]}Header").from_fileobj(stream, check=False)
        shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
        offset, scaling, labels = (
            header.get_data_offset(),
            header.get_slope_inter(),
            _labels(header),
        )
    if not (is_shape(shape, dtype.itemsize) and dtype.itemsize and offset >= 0):
        raise damaged(file.name, "no array can have its shape and its dtype")
    data = file
    if header["magic"].item().startswith(b"ni"):
        if (image := _image_beside(file.name)) == file.name:
            raise ValueError(
                f"{file.name} is the header of a pair of files; "
                "end its name in .hdr, and put its .img beside it"
            )
        data = files.enter_context(InputFile(image))
    elif offset < found[1]:
        raise damaged(file.name, "its voxels would start inside it")
    elif offset > found[1] + 4:
        labels.others.append("the header's extensions")
    store = voxels_in(data, offset, shape, dtype, *scaling)
    return Contents({"": store}, [file, data], is_one_array=True, labels=lambda name: labels)


def _image_beside(path: str) -> str:
    return re.sub(r"(?i)hdr(?=(\.gz)?$)", lambda end: "IMG" if end[0].isupper() else "img", path)


def _labels(header: Any) -> Labels:
    ndim = len(header.get_data_shape())
    attributes = {"affine": header.get_best_affine()}
    with suppress(KeyError):  # a code that the standard lacks
        space, time = header.get_xyzt_units()
        time = _OME_UNITS.get(time, time)
        attributes |= {"affine_unit": space, "TimeIncrementUnit": time if ndim > 3 else ""}
    if ndim > 3:
        attributes["TimeIncrement"] = float(header.get_zooms()[3])
    attributes["descrip"] = header["descrip"].item().partition(b"\0")[0].decode("latin1")
    unset = [name for name, v in attributes.items() if isinstance(v, str) and v in ("", "unknown")]
    return Labels(_AXES[:ndim], attributes).without(*unset)


FORMAT = Format("nifti", r"\.nii(\.gz)?", _version, read, is_volume=True)
