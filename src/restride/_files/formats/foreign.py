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
    rb"\x89HDF": "an HDF5 file; open it with h5py, and use copy_chunked",
}
_FOREIGN_SUFFIX = (
    r"(?i)\.(json|npz|pth?|ckpt|bin|pkl|gguf|onnx|zarr|h5|hdf5|nc|nii|tiff?|mat|csv|gz|zip)$"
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
    if found := re.search(_FOREIGN_SUFFIX, path):
        raise ValueError(
            f"{path} would not hold what a {found[0]} file does; "
            "end it in .npy, .safetensors or .safetensors.index.json"
        )
