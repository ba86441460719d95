"""The two array interfaces and the buffer protocol."""

import array as arrays
import ctypes
import hashlib
import io
import mmap

import ml_dtypes
import numpy as np
import pytest
from support.exchange import Offers, aligned, read_only
from support.peers import Peer

import restride as rs
from restride._backends.cuda import sharing

torch = Peer("torch")

MISSING = object()
UNMAPPED = 0x1000  # reading it would end the test run
HOST, CUDA = "__array_interface__", "__cuda_array_interface__"


def described(protocol, **changes):
    fields = {"shape": (2, 3), "typestr": "<f4", "data": (UNMAPPED, False), "version": 3} | changes
    return Offers(**{protocol: {k: v for k, v in fields.items() if v is not MISSING}})


@pytest.mark.parametrize("protocol", [HOST, CUDA])
@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("shape", [MISSING, None, 6, "23", (2.0,), (True,), (-1,), (2**63,), (10**5000,)]),
        ("shape", [(2**40, 2**40), (1,) * 65]),
        ("typestr", [MISSING, b"<f4", "f4", "<f3", "|O8", "|V0", "<f4,<f4", "<M8[x]", "<f1"]),
        ("strides", [4, (4,), (12, 4, 4), ("a", 4), (2**63, 4), (2**62, 2**62), (-(2**40), 4)]),
        ("data", [MISSING, 7, (UNMAPPED,), ("0x1", False), (-1, False), (2**64, False)]),
        ("data", [(0, False), (None, False), (UNMAPPED, "no"), (2**64 - 4, False)]),
        ("version", [MISSING, "3", -1]),
        ("mask", [np.ones((2, 3), bool)]),
    ],
)
def test_a_malformed_description_is_refused_by_field(protocol, field, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^view: x.{protocol}.*`{field}`"):
            rs.view(described(protocol, **{field: value}))


@pytest.mark.parametrize("protocol", [HOST, CUDA])
def test_bad_dicts_and_records(protocol):
    with pytest.raises(TypeError, match="must be a dict"):
        rs.view(Offers(**{protocol: [1]}))
    for descr in (7, [("a",)], [("a", "<f4")], [("a", "|O")], [("a", "nothing")]):
        with pytest.raises(ValueError, match="`descr`"):
            rs.view(described(protocol, typestr="|V8", descr=descr))


def test_data_may_be_a_buffer_and_is_then_bounded():
    data = np.arange(8, dtype="<f4").tobytes()
    tensor = rs.view(described(HOST, data=data, offset=8, version=4))
    assert (tensor.numpy().tolist(), tensor.readonly) == ([[2, 3, 4], [5, 6, 7]], True)
    for changes in ({"offset": 12}, {"offset": 99}, {"strides": (-12, 4)}, {"shape": (3, 3)}):
        with pytest.raises(ValueError, match="`offset`"):
            rs.view(described(HOST, data=data, **changes))

    class Pixels(bytearray):
        __array_interface__ = property(lambda _: {"shape": (2,), "typestr": "<u2", "version": 3})

    pixels = Pixels(4)
    rs.copyto(pixels, 258)
    assert pixels == b"\2\1\2\1"


def test_records_cross_the_array_interface():
    records = np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "<f8")], align=True))
    found = rs.view(Offers(__array_interface__=records.__array_interface__))
    assert (found.dtype, found.item()) == (records.dtype, (1, 2.5))


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, [("w", ml_dtypes.bfloat16)]]
)
def test_no_interface_is_offered_that_would_lose_the_dtype(dtype):
    array = np.ones(3, dtype)
    assert not hasattr(rs.view(array), "__array_interface__")
    back = np.asarray(rs.view(array))
    assert back.dtype == array.dtype
    assert np.shares_memory(back, array)


@pytest.mark.parametrize("dtype", ["V3", "S2", "<U2", "m8[ms]", "u1,>f4", "g"])
def test_numpy_reads_other_dtypes_back(dtype):
    assert np.asarray(rs.view(np.zeros(2, dtype))).dtype == np.dtype(dtype)


def test_array_method():
    array = aligned(dtype=ml_dtypes.bfloat16)
    tensor = rs.view(array)
    assert not np.shares_memory(np.array(tensor), array)
    assert np.asarray(tensor, "float32")[1, 0] == 7
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, "float32", copy=False)


# Buffers


@pytest.mark.parametrize(
    ("x", "dtype", "values", "is_readonly"),
    [
        (b"ab", "u1", [97, 98], True),
        (b"", "u1", [], True),
        (bytearray(b"a"), "u1", [97], False),
        (memoryview(b"abcd")[::-2], "u1", [100, 98], True),
        (arrays.array("h", [-1, 2]), "i2", [-1, 2], False),
        ((ctypes.c_double * 2 * 1)((1, 2)), "f8", [[1, 2]], False),
        ((ctypes.c_int32.__ctype_be__ * 1)(5), ">i4", [5], False),
    ],
)
def test_reads_buffers(x, dtype, values, is_readonly):
    tensor = rs.view(x)
    assert (tensor.dtype, tensor.readonly) == (np.dtype(dtype), is_readonly)
    assert tensor.numpy().tolist() == rs.convert(x).tolist() == values


def test_bytes_are_one_string_for_an_array_of_strings():
    words = np.zeros(2, "S3")
    rs.copyto(words, b"abc")
    assert words.tolist() == [b"abc", b"abc"]


def test_a_mapping_stays_open_while_it_is_viewed():
    pytest.importorskip("torch")
    mapping = mmap.mmap(-1, 4)
    rs.copyto(mapping, b"data")
    exported = rs.view(mapping).torch()
    with pytest.raises(BufferError):
        mapping.close()
    assert bytes(exported.tolist()) == b"data"
    del exported
    mapping.close()
    with pytest.raises(BufferError, match="closed"):
        rs.view(mapping)


def test_buffers_of_pointers_are_refused():
    with pytest.raises(BufferError, match="`format`"):
        rs.view((ctypes.POINTER(ctypes.c_int) * 2)())
    with pytest.raises(TypeError, match="dtype object"):
        rs.view(memoryview(np.array([None])))


def test_the_offered_buffer_meets_the_request_or_refuses():
    array = aligned()
    memory = memoryview(rs.view(array)[::-1, ::2])
    assert (memory.format, memory.strides, memory.readonly) == ("f", (-24, 8), False)
    assert hashlib.sha1(rs.view(array)).digest() == hashlib.sha1(array).digest()
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha1(rs.view(array.T))
    assert io.BytesIO(bytes(8)).readinto(rs.view(array)) == 8
    assert array[0, :3].tolist() == [0, 0, 3]
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(bytes(8)).readinto(rs.view(read_only(array)))


# CUDA


@pytest.mark.parametrize("version", range(4))
@pytest.mark.parametrize("strides", [MISSING, None, [12, 4]])
def test_cuda_layout_needs_no_driver(version, strides):
    tensor = rs.view(described(CUDA, version=version, strides=strides, data=(UNMAPPED, True)))
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((2, 3), (12, 4), np.float32)
    assert (tensor.readonly, tensor.is_contiguous, tensor.nbytes) == (True, True, 24)
    assert tensor.transpose()[1:].data_ptr == UNMAPPED + 4
    assert repr(tensor) == "<restride.Tensor (2, 3) float32 on cuda, read-only>"


@pytest.mark.parametrize("pointer", [0, None, UNMAPPED])
def test_an_empty_cuda_array_never_asks_the_driver(pointer, monkeypatch):
    monkeypatch.delattr(sharing, "locate")
    tensor = rs.view(described(CUDA, shape=(0, 3), data=(pointer, False)))
    assert (tensor.shape, tensor.data_ptr, str(tensor.device)[:5]) == ((0, 3), 0, "cuda:")
    assert tensor.to("cpu", non_blocking=True).numpy().shape == (0, 3)


def test_cuda_streams_and_versions():
    for stream in (MISSING, None, 1, 2, 0x7F00_0000_0000):
        external_streams = rs.view(described(CUDA, stream=stream))._storage.external_streams
        assert (external_streams and external_streams.streams[0].handle) == (
            None if stream is MISSING else stream
        )
    for field, value in (("stream", 0), ("stream", "1"), ("stream", -1), ("version", 4)):
        with pytest.raises((TypeError, ValueError), match=f"`{field}`"):
            rs.view(described(CUDA, **{field: value}))


def test_the_producers_dtype_tells_bfloat16_from_bytes():
    x = described(CUDA, typestr="<V2")
    assert rs.view(x).dtype == "V2"
    x.dtype = torch.bfloat16
    assert rs.view(x).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    "touch", [rs.Tensor.numpy, np.asarray, memoryview, lambda t: t.like(np.ones(1))]
)
def test_the_host_never_touches_device_memory(touch):
    tensor = rs.view(described(CUDA))
    assert not hasattr(tensor, "__array_interface__")
    with pytest.raises(BufferError, match="host"):
        touch(tensor)
