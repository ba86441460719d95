"""Files for `load`: .npy, .safetensors and an index of shards.

The first byte picks how the rest becomes a file, so that most inputs get past the length field.
What is accepted must also convert to a file that loads with the same values.
"""

import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np

import restride as rs
from fuzz.driver import Choices, check_refusal
from restride._files.formats.safetensors import DTYPES

WORDS = [
    word.encode()
    for word in (
        *DTYPES,
        *[
            "null",
            "true",
            "None",
            "True",
            "NaN",
            "1e999",
            "-1",
            "0,",
            "[0]",
            "(0,)",
            "[]",
            "{}",
            "()",
            "''",
            '""',
        ],
        *["\\ud800", "\\u0000", "\\n", "../", "__metadata__", "weight_map", "a.safetensors"],
        *["'O'", "'V0'", "'S0'", "'U0'", "'T'", "'M8'", "[s]", "'<f1'", "'>f2'", "bfloat16", "3L"],
        *(str(2**bits + step) for bits in (31, 32, 62, 63, 64) for step in (-1, 0)),
    )
]


def _npy(text, data, major=1):
    return (
        b"\x93NUMPY%c\0" % major
        + len(text).to_bytes(2 if major == 1 else 4, "little")
        + text
        + data
    )


def _safetensors(text, data):
    return len(text).to_bytes(8, "little") + text + data


FRAMES = [
    ("x.npy", _npy),
    ("x.npy", functools.partial(_npy, major=3)),
    ("x.safetensors", _safetensors),
    *((name, lambda text, data: text) for name in ("x.json", "x.npy", "x.safetensors", "x")),
]


def _tensors(**codes):
    """A header of tensors that take 24 bytes each."""
    fields = {"__metadata__": {"format": "pt"}}
    for i, (name, (code, shape)) in enumerate(codes.items()):
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": [24 * i, 24 * i + 24]}
    return json.dumps(fields).encode()


def seeds():
    record = [("a", "<i2", (2,)), (("title", "b"), [("c", ">f4")]), ("", "|V4")]
    for descr, shape in [("<f4", (2, 3)), (">M8[s]", (3,)), ("<U6", ()), (record, (2,))]:
        for frame in (0, 1):
            fields = {"descr": descr, "fortran_order": bool(frame), "shape": shape}
            yield bytes([frame, 24]) + repr(fields).encode()
    yield b"\0\0{'descr': '<f8', 'fortran_order': False, 'shape': (0, 5)}"
    yield b"\2\x30" + _tensors(a=("F32", [2, 3]), b=("BF16", [12]))
    yield b"\2\x30" + _tensors(a=("F4", [6, 8]), b=("F6_E2M3", [32]))
    yield b'\2\0{"a":{"dtype":"F4","shape":[0,7],"data_offsets":[0,0]}}'
    homes = {"a": "a.safetensors", "b": "./b.safetensors"}
    yield b"\3\0" + json.dumps({"metadata": {"total_size": 48}, "weight_map": homes}).encode()
    np.save(whole := io.BytesIO(), np.arange(3))
    yield b"\4\0" + whole.getvalue()
    yield b"\6\0" + _safetensors(_tensors(a=("I64", [3])), bytes(24))


@functools.cache
def _scratch():
    folder = tempfile.TemporaryDirectory()
    for name in "ab":
        shard = _safetensors(_tensors(**{name: ("F32", [6])}), bytes(24))
        Path(folder.name, f"{name}.safetensors").write_bytes(shard)
    return folder


def check(data):
    choose = Choices(data)
    name, frame = choose.of(*FRAMES)
    payload = bytes(range(choose.below(256)))
    path = Path(_scratch().name, name)
    path.unlink(missing_ok=True)  # it may still be mapped
    path.write_bytes(frame(choose.take(2**15), payload))
    try:
        loaded = rs.load(path, kind="numpy")
    except (ValueError, FileNotFoundError) as error:
        check_refusal(error, str(path.parent))
        return False
    copy = path.with_name("copy.safetensors" if isinstance(loaded, dict) else "copy.npy")
    rs.convert_file(path, copy, force=True)
    assert _contents(rs.load(copy, kind="numpy")) == _contents(loaded)
    Path(copy).unlink()
    return True


def _contents(x):
    if isinstance(x, dict):
        return {name: _contents(array) for name, array in x.items()}
    if x.dtype.names:  # padding is not copied
        return x.shape, x.nbytes and [_contents(x[name]) for name in x.dtype.names]
    return x.shape, x.itemsize, x.nbytes and x.tobytes()
