import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import read_metadata, read_raw
from support.devices import opencl_devices, values
from support.models import write_gguf

import restride as rs
from restride._files import loading, loop

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.usefixtures("here")

SCHEMES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
PLAIN = {"norm": np.arange(5, dtype="f4"), "half": np.ones((2, 3), "f2"), "ids": np.int32([7])}


def blocks(scheme, shape=(2, 3, 512)):
    """Random bytes, in which no float16 is infinite. The library can write only some schemes."""
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[scheme]]
    data = np.random.default_rng(0).integers(
        256, size=(*shape[:-1], shape[-1] // count * size), dtype="u1"
    )
    data[..., 1::2] &= 0xBF
    return data, scheme


def test_every_scheme_is_dequantised_as_the_library_does(monkeypatch):
    monkeypatch.setattr(loop, "PIECE_BYTES", 5000)
    monkeypatch.setattr(loading, "MAX_MEMORY", 9000)
    write_gguf("m.gguf", {scheme: blocks(scheme) for scheme in SCHEMES} | PLAIN)
    rs.convert_file("m.gguf", "m.safetensors", dequantize=True)
    converted, raw = read_raw("m.safetensors"), rs.load("m.gguf", kind="numpy")
    halves = rs.load("m.gguf", dtype="bf16", kind="numpy")
    for tensor in gguf.GGUFReader("m.gguf").tensors[: len(SCHEMES)]:
        name, expected = tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)
        assert converted[name] == ("F32", expected.shape, expected.tobytes())
        assert (raw[name].scheme, raw[name].shape) == (name.lower(), expected.shape)
        assert np.array_equal(rs.dequantize(raw[name]), expected)
        assert np.array_equal(halves[name], expected.astype(ml_dtypes.bfloat16))
    for name, array in PLAIN.items():
        np.testing.assert_array_equal(raw[name], array, strict=True)
    assert read_metadata("m.safetensors")["tokenizer.ggml.tokens"] == '["a", "naïve"]'


@pytest.mark.slow  # a kernel is built for each scheme
def test_every_scheme_is_dequantised_on_a_device_as_the_library_does(monkeypatch):
    monkeypatch.setattr(loading, "MAX_MEMORY", 9000)
    write_gguf("m.gguf", {scheme: blocks(scheme) for scheme in SCHEMES} | PLAIN)
    on_device = rs.load("m.gguf", dequantize=True, device=opencl_devices()[0])
    for tensor in gguf.GGUFReader("m.gguf").tensors[: len(SCHEMES)]:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(values(on_device[tensor.name]), expected)


def test_inspect():
    write_gguf("m.gguf", {"w": blocks("Q4_K"), "odd": blocks("IQ4_NL")})
    info = rs.inspect("m.gguf")
    assert (info.format, info.metadata["epsilon"]) == ("gguf", 0.5)
    assert info.metadata["tokenizer.ggml.tokens"] == ["a", "naïve"]
    found = {name: (array.shape, array.scheme) for name, array in info.arrays.items()}
    assert found == {"w": ((2, 3, 512), "q4_k"), "odd": ((2, 3, 512), "iq4_nl")}


def test_other_schemes_are_refused_by_name_and_can_be_skipped():
    write_gguf("m.gguf", {"w": blocks("Q8_0"), "odd": blocks("IQ2_XS")})
    for options in ({}, {"dtype": "bf16"}, {"dequantize": True, "keep": "odd"}):
        with pytest.raises(ValueError, match=r"'odd' of m\.gguf is quantised as iq2_xs"):
            rs.load("m.gguf", **options)
    assert list(rs.load("m.gguf", names="w")) == ["w"]
    with pytest.raises(ValueError, match=r"q8_0, which safetensors lacks; pass --dequantize"):
        rs.convert_file("m.gguf", "m.safetensors", only="w")


def test_a_split_model_is_read_whole():
    write_gguf("m.gguf", PLAIN, split_max_tensors=2)
    for path in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "."):
        assert {k: a.tolist() for k, a in rs.load(path, kind="numpy").items()} == {
            k: a.tolist() for k, a in PLAIN.items()
        }
    second = Path("m-00002-of-00002.gguf")
    second.write_bytes(second.read_bytes().replace(b"\3\0\0\0\1", b"\3\0\0\0\0", 1))
    with pytest.raises(ValueError, match="as many tensors as they say"):
        rs.load("m-00001-of-00002.gguf")
    os.unlink("m-00002-of-00002.gguf")
    with pytest.raises(FileNotFoundError, match="m-00002"):
        rs.load("m-00001-of-00002.gguf")


def test_a_file_cut_anywhere_is_refused():
    write_gguf("whole.gguf", {"w": np.ones(8, "f4")})
    whole = Path("whole.gguf").read_bytes()
    for length in range(1, len(whole)):
        Path("m.gguf").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            rs.load("m.gguf")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"GGUF\3", b"GGUF\1", "version 1"),
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "big-endian"),
        (b"\0" + struct.pack("<QQ", 2, 3), b"\0" + struct.pack("<QQ", 2**60, 3), "cut short"),
        (struct.pack("<IIQ", 9, 8, 2), struct.pack("<IIQ", 9, 8, 2**50), "cut short"),
        (struct.pack("<IIQ", 9, 8, 2), struct.pack("<IIQ", 77, 8, 2), "no known type"),
        (struct.pack("<IQ", 1, 64), struct.pack("<IQ", 1, 63), "not whole blocks"),
        (struct.pack("<IQ", 1, 64), struct.pack("<IQ", 1, 2**63), "no array can have"),
        (struct.pack("<IQ", 0, 96), struct.pack("<IQ", 0, 32), "overlaps"),
        (b"second", b"first!", "twice"),
    ],
    ids=range(9),
)
def test_a_lying_file_leaves_no_output(old, new, cause):
    write_gguf("m.gguf", {"first!": blocks("Q8_0", (64,)), "second": np.ones(8, "f4")})
    Path("m.gguf").write_bytes(Path("m.gguf").read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=rf"^m\.gguf .*{cause}.*; "):
        rs.convert_file("m.gguf", "m.safetensors", "bf16")
    assert os.listdir() == ["m.gguf"]


def test_a_count_of_tensors_that_is_too_low_does_not_shift_the_data():
    write_gguf("m.gguf", PLAIN | {"a" * 40: np.ones(3, "f4")})
    data = bytearray(Path("m.gguf").read_bytes())
    for count in range(1, 4):
        data[8] = count
        Path("m.gguf").write_bytes(data)
        with pytest.raises(ValueError, match="more tensors than it counts"):
            rs.load("m.gguf")


def test_a_config_beside_a_gguf_file_does_not_make_it_a_model_of_transformers():
    write_gguf("m.gguf", PLAIN)
    Path("config.json").write_text("{}")
    assert "ggml's names" in rs.convert_file(".", "out").notes[0]
