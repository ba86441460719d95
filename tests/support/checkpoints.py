"""Checkpoints, sound and broken, written without Restride."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 548105171\n"


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def field(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def write(path, arrays, metadata=None):
    pytest.importorskip("safetensors.numpy").save_file(arrays, path, metadata)
    return path


def read_raw(path):
    """The dtype, shape and bytes of each tensor, as the safetensors library sees them."""
    found = pytest.importorskip("safetensors").deserialize(Path(path).read_bytes())
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in found}


def read_metadata(path):
    with pytest.importorskip("safetensors").safe_open(path, "np") as file:
        return file.metadata()


def write_index(folder, weight_map, **fields):
    path = Path(folder, INDEX)
    path.write_text(json.dumps({"metadata": {"total_size": 0}, **fields, "weight_map": weight_map}))
    return path


def write_shards(folder):
    """Returns the index, and what the checkpoint holds."""
    arrays = {"b": np.arange(3, dtype="f4"), "a": np.arange(4), "c": np.ones((2, 2), "f8")}
    Path(folder).mkdir(parents=True, exist_ok=True)
    write(Path(folder, "one.safetensors"), {k: arrays[k] for k in "bc"}, {"format": "pt"})
    write(Path(folder, "two.safetensors"), {"a": arrays["a"]}, {"format": "pt", "part": "2"})
    homes = {"b": "one.safetensors", "a": "two.safetensors", "c": "one.safetensors"}
    return write_index(folder, homes, metadata={"total_size": 76, "total_parameters": 11}), arrays


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


_ONE = json.dumps(field()).encode()
BROKEN = {
    "empty": (b"", "is empty"),
    "text": (b"404: Not ArrayOrTensor", "not a safetensors file"),
    "lfs": (LFS_POINTER, "git lfs pull"),
    "lfs with a BOM": (b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), "git lfs pull"),
    "web page": (b"\n<!DOCTYPE html><html>", "web page"),
    "pickle": (pickle.dumps({"w": np.ones(3)}), "a pickle"),
    "zip": (b"PK\x03\x04" + bytes(40), "PyTorch"),
    "zeros": (bytes(64), "not a safetensors file"),
    "huge header": (b"\xff" * 8 + b"{}", "limit is 100,000,000"),
    "header past the end": (b"\x00\x01" + bytes(6) + b"{}", "cut short inside its header"),
    "not utf-8": (raw(b'{"\xff":1}'), "not UTF-8"),
    "not json": (raw(b"{'a': 1}"), "line 1, column 2"),
    "deep": (raw(b'{"a":' + b"[" * 10**5), "not JSON"),
    "endless number": (raw(b'{"a":' + b"9" * 10**5 + b"}"), "not JSON"),
    "twice": (raw(b'{"a":%b,"a":%b}' % (_ONE, _ONE), bytes(4)), "names 'a' twice"),
    "metadata": (raw({"__metadata__": {"step": 1}}), "text to text"),
    "no fields": (raw({"a": 1}), "'a' does not have a dtype"),
    "dtype": (raw({"a": field("F7")}, bytes(4)), "unknown dtype 'F7'"),
    "negative length": (raw({"a": field(shape=(-2, -2))}, bytes(4)), "no array can have"),
    "float length": (raw({"a": field(shape=(4.0,))}, bytes(4)), "no array can have"),
    "rank": (raw({"a": field(shape=(4, *(1,) * 64))}, bytes(4)), "no array can have"),
    "wrapping size": (raw({"a": field(shape=(2**62, 4), offsets=(0, 0))}), "no array can have"),
    "wrong size": (raw({"a": field("F32")}, bytes(4)), "takes 16 bytes, but its offsets span 4"),
    "half a byte": (raw({"a": field("F4", (9,))}, bytes(4)), "ends inside a byte"),
    "before the data": (raw({"a": field(offsets=(-4, 0))}), "no file can have"),
    "backwards": (raw({"a": field(offsets=(4, 0))}, bytes(4)), "no file can have"),
    "overlap": (raw({"a": field(), "b": field(offsets=(2, 6))}, bytes(6)), "'b' overlaps"),
    "gap": (raw({"a": field(offsets=(4, 8))}, bytes(8)), "'a' follows a gap"),
    "past the end": (raw({"a": field(shape=(2**50,), offsets=(0, 2**50))}), "cut short"),
    "tail": (raw({"a": field()}, bytes(9)), "last 5 bytes"),
}
