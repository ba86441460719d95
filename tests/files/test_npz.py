import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import read_raw

import restride as rs
from restride._files import loading

pytestmark = pytest.mark.usefixtures("here")

CUBE = np.random.default_rng(0).standard_normal((30, 40, 50))
NUMBERS = {
    "c": CUBE,
    "f/é": CUBE.T,
    "swapped": CUBE[0].astype(">f4"),
    "0-d": np.array(7),
    "none": CUBE[:0],
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_what_numpy_saves(save, monkeypatch):
    monkeypatch.setattr(loading, "MAX_MEMORY", 2**16)
    arrays = NUMBERS | {"text": np.array(["βγ"]), "wide": np.ones(2, "f4," * 99)}
    save("x.npz", **arrays)
    found, cast = rs.load("x.npz", kind="numpy"), rs.load("x.npz", kind="numpy", dtype="fp16")
    assert list(found) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        expected = array.astype("f2") if array.dtype.kind == "f" else array
        np.testing.assert_array_equal(cast[name], expected, strict=True)
    with pytest.raises(TypeError, match=r"'text' has dtype <U2, which safetensors lacks"):
        rs.convert_file("x.npz", "x.safetensors")
    rs.convert_file("x.npz", "x.safetensors", only=list(NUMBERS))
    for name, (_, shape, data) in read_raw("x.safetensors").items():
        little = NUMBERS[name].astype(NUMBERS[name].dtype.newbyteorder("<"))
        assert (shape, data) == (little.shape, little.tobytes())


def test_an_empty_archive():
    np.savez("x.npz")
    assert rs.load("x.npz") == {}


def with_member(name, data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile("x.npz", "w", method) as archive:
        archive.writestr(name, data)


def with_flipped_bit():
    np.savez_compressed("x.npz", a=CUBE)
    content = bytearray(Path("x.npz").read_bytes())
    content[-1000] ^= 1
    Path("x.npz").write_bytes(content)


def with_short_member():
    np.save("a.npy", CUBE)
    with_member("a.npy", Path("a.npy").read_bytes()[:-8], zipfile.ZIP_DEFLATED)
    os.unlink("a.npy")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: np.savez("x.npz", a=np.array([{}])), "pickled Python objects"),
        (lambda: with_member("notes.txt", b"text"), "is not a .npy file"),
        (lambda: with_member("a.npy", b"", zipfile.ZIP_BZIP2), "unusual way"),
        (lambda: (np.savez("x.npz", a=CUBE), os.truncate("x.npz", 9000)), "cut short"),
        (with_short_member, "cut short"),
        (with_flipped_bit, "damaged compressed data"),
    ],
)
def test_bad_files_leave_no_output(make, cause):
    make()
    with pytest.raises(ValueError, match=rf"^x\.npz.*{cause}.*; "):
        rs.convert_file("x.npz", "x.safetensors")
    assert os.listdir() == ["x.npz"]
