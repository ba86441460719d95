"""What the fuzzers of checkpoints' formats share."""

import functools
import io
import math
import tempfile
import zipfile
from pathlib import Path

import restride as rs
from fuzz.driver import check_refusal

_MOST_ELEMENTS = 2**16


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def zipped(members, is_deflated):
    with zipfile.ZipFile(whole := io.BytesIO(), "w", zipfile.ZIP_DEFLATED * is_deflated) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, archive.compression)
    return whole.getvalue()


def check_file(name, content):
    path = Path(scratch().name, name)
    path.unlink(missing_ok=True)  # it may still be mapped
    path.write_bytes(content)
    return check_path(path)


def check_path(path):
    """It is refused clearly, or else it loads, and converts to a file with the same values."""
    try:
        arrays = rs.inspect(path).arrays
        if sum(math.prod(array.shape) for array in arrays.values()) > _MOST_ELEMENTS:
            return True  # a broadcast view, which would only take long
        loaded = rs.load(path, kind="numpy", dequantize=True)
    except (ValueError, FileNotFoundError) as error:
        check_refusal(error, scratch().name)
        return False
    copy = Path(scratch().name, "copy.safetensors" if isinstance(loaded, dict) else "copy.npy")
    try:
        rs.convert_file(path, copy, dequantize=isinstance(loaded, dict))
    except (TypeError, ValueError) as error:  # safetensors lacks some dtypes, and one name
        check_refusal(error, "")
        return True
    found = _contents(rs.load(copy, kind="numpy"))  # Windows deletes no file that is mapped
    copy.unlink()
    assert found == _contents(loaded)
    return True


def _contents(x):
    if isinstance(x, dict):
        return {name: _contents(array) for name, array in x.items()}
    return x.shape, (x if x.dtype.isnative else x.byteswap()).tobytes()
