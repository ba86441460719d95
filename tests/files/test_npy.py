import gzip
import io
import pickle

import ml_dtypes
import numpy as np
import pytest

from restride._files.formats import npy


def saved(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def with_header(text, data=b""):
    body = text.encode("latin1") + b"\n"
    return b"\x93NUMPY\x02\x00" + len(body).to_bytes(4, "little") + body + data


def with_fields(descr="'<f4'", order="False", shape="(1,)", data=bytes(4)):
    return with_header(f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}", data)


def zipped():
    buffer = io.BytesIO()
    np.savez(buffer, np.ones(3))
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "x.npy"
        path.write_bytes(content)
        with path.open("rb") as file:
            return npy.read_header(file, "x.npy"), file.read()

    return read


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_reads_every_version(read, version):
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    header, data = read(saved(array, version))
    assert header == npy.Header((2, 3), ">i2", True)
    assert data == array.tobytes("F")


def test_reads_lengths_written_by_python_2(read):
    header, _ = read(with_fields(shape="(1L, 1L)"))
    assert header.shape == (1, 1)


def test_reads_the_float8_that_numpy_saves_but_cannot_load(read):
    header, _ = read(with_fields(descr="'<f1'", shape="(4,)"))
    assert header.dtype == ml_dtypes.float8_e5m2


@pytest.mark.parametrize(
    ("dtype", "major"),
    [
        ("<f4", 1),
        ([("é", "u1"), ("b", ">f8", (2,))], 1),
        ([(f"field_number_{i}", "u1") for i in range(3000)], 2),
        ([("温度", "f4")], 3),
    ],
)
def test_numpy_loads_what_is_encoded(dtype, major):
    array = np.ones((2, 3), dtype)
    prefix = npy.Header(array.shape, npy.descr_of(array.dtype), False).encode()
    assert prefix[6] == major
    assert len(prefix) % 64 == 0
    loaded = np.load(io.BytesIO(prefix + array.tobytes()), max_header_size=npy.MAX_HEADER_BYTES)
    np.testing.assert_array_equal(loaded, array, strict=True)


GOOD = saved(np.ones(3))
BAD_FILES = {
    "empty": (b"", "is empty"),
    "text": (b"1,2,3\n", "not a .npy file"),
    "npz": (zipped(), "zip archive"),
    "pickle": (pickle.dumps(np.ones(3)), "a pickle"),
    "gzip": (gzip.compress(GOOD), "gzip"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "safetensors": (b'\x0a\0\0\0\0\0\0\0{"a":{}}  ', "safetensors"),
    "objects": (saved(np.array([{}, None])), "pickled Python objects"),
    "object field": (saved(np.zeros(2, [("a", "O")])), "pickled Python objects"),
    "future": (GOOD[:6] + b"\x04" + GOOD[7:], "version 4.0"),
    "two arrays": (GOOD + GOOD, "152 more bytes"),
    "lying shape": (with_fields(shape=f"({2**50},)"), "cut short"),
    "huge header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "limit is 262,144"),
    "not utf-8": (b"\x93NUMPY\x03\x00\x01\0\0\0\xff", "not UTF-8"),
    "code": (with_header("__import__('os').getcwd()"), "not a dict"),
    "deep": (with_header("[" * 50_000), "not a dict"),
    "long chain": (with_header("-" * 50_000 + "1"), "not a dict"),
    "missing key": (with_header("{'descr': '<f4'}"), "not a dict"),
    "order": (with_fields(order="'yes'"), "fortran_order"),
    "dtype": (with_fields(descr="'<q9'"), "not a dtype"),
    "dtype number": (with_fields(descr="7"), "not a dtype"),
    "subarray": (with_fields(descr="('<i2', (2,))"), "not a dtype"),
    "negative": (with_fields(shape="(-1, -1)"), "its shape"),
    "float length": (with_fields(shape="(1.0,)"), "its shape"),
    "rank": (with_fields(shape=repr((1,) * 65)), "its shape"),
    "overflow": (with_fields(shape=f"(0, {2**62}, {2**62})", data=b""), "its shape"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_refusal_names_the_file_the_cause_and_a_cure(read, kind):
    content, cause = BAD_FILES[kind]
    with pytest.raises(ValueError, match=rf"^x\.npy .*{cause}") as refusal:
        read(content)
    assert "; " in str(refusal.value)


def test_a_file_cut_anywhere_is_refused(read):
    for length in range(1, len(GOOD)):
        with pytest.raises(ValueError, match="cut short"):
            read(GOOD[:length])
