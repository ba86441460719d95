"""Names the files that are mistaken for the one that was expected."""

import re

SAFETENSORS = rb"(?s).{4}\0{4}\s*\{"

# In this order: a safetensors file opens with a length, whose bytes can look like any other start.
_LOOKS = {
    SAFETENSORS: "a safetensors file; rename it",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive; unpack it, or name it .pt if it is PyTorch's",
    rb"\x80[\x02-\x05]": "a pickle, which is never run; if you trust it, load it in Python",
    rb"(?s).{,3}version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "a web page; download the file itself",
    rb"\x1f\x8b": "gzip-compressed; decompress it first",
    rb"\x89HDF": "an HDF5 file; rename it",
    rb"\x0e\x03\x13\x01": "an HDF4 file; convert it with h4toh5 first",
    rb"(?s).{128}DICM": "a DICOM file; convert its series to NIfTI first, as with dcm2niix",
    rb"GRIB": "a GRIB file; convert it to netCDF first, as with grib_to_netcdf",
    rb"\x89PNG|\xff\xd8\xff": "a PNG or JPEG image; read it with Pillow, and use save",
}
# Any other name gets a .npy file or a checkpoint.
_FOREIGN_SUFFIXES = (
    "json npz pt pth ckpt bin pkl pickle joblib gguf onnx pb tflite keras "  # models
    "nc nc4 cdf netcdf grib grib2 grb grb2 fits fit fts mat n5 raw rds sav "  # science
    "nii hdr img dcm dicom nrrd nhdr mha mhd mgz mgh mnc mrc mrcs czi nd2 lif lsm ims svs "
    "vtk vti vtu ply stl obj las laz segy sgy edf "
    "png apng jpg jpeg jp2 jxl gif bmp webp avif heic exr ppm pgm pbm pfm tga ico psd dng svg pdf "
    "wav flac mp3 ogg opus m4a aac aif aiff mp4 m4v avi mov mkv webm mpg mpeg "
    "csv tsv txt xls xlsx ods parquet feather arrow orc avro db sqlite jsonl xml yaml yml html md "
    "gz bz2 xz zst lz4 zip tar tgz 7z rar"
)


def refuse_foreign(start: bytes, name: str, expected: str) -> None:
    """For a file that is not what was `expected`. Raises if it is empty or of a well-known kind."""
    if not start:
        raise ValueError(f"{name} is empty; copy or download it again")
    for signature, what in _LOOKS.items():
        if re.match(signature, start):
            raise ValueError(f"{name} is not {expected} but {what}")


def refuse_misleading_name(path: str) -> None:
    """Raises if an output's name promises what is not written here, as config.json would."""
    if found := re.search(rf"(?i)\.({_FOREIGN_SUFFIXES.replace(' ', '|')})(?=(:\w+)?$)", path):
        raise ValueError(
            f"{path} would not hold what a {found[0]} file does; "
            "end it in .npy, .zarr, .h5 or .tif for an array, "
            "and in .safetensors or .safetensors.index.json for a checkpoint"
        )
