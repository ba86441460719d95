"""`quantize`, `dequantize` and `Quantized`: kinds of array, devices, and bad input."""

import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from support.engines import tuned
from support.oracle import assert_same_values
from support.quantizing import (
    ENCODED,
    F32,
    assert_same_parts,
    expected_parts,
    expected_values,
    weights,
)

import restride as rs

X = weights(np.random.default_rng(0), (6, 64), "bfloat16")
CODES, SCALES = np.ones((4, 64), "int8"), np.ones((4, 2), F32)


def maker(kind):
    if kind in ("torch", "jax"):
        pytest.importorskip(kind)
        return lambda array: getattr(rs.view(array), kind)(copy=True)
    return rs.view if kind == "tensor" else np.array


def on_host(array):
    return None if array is None else rs.view(array).to("cpu").numpy()


def check_round_trip(x, scheme):
    block = (4, 24) if scheme in ("fp8", "int8", "int4") else None
    q, plain = rs.quantize(x, scheme, block=block), rs.quantize(X, scheme, block=block)
    values = rs.dequantize(q, "float16", axes=(1, 0))
    for array in (q.data, q.scales, q.global_scale, values):
        if array is not None:
            assert (type(array), rs.view(array).device) == (type(x), rs.view(x).device)
    parts = [on_host(part) for part in (q.data, q.scales, q.global_scale)]
    assert_same_parts(plain, parts)
    assert_same_parts(plain, expected_parts(X, scheme, block))
    assert q.nbytes == sum(part.nbytes for part in parts if part is not None)
    assert rs.view(values).is_contiguous
    assert_same_values(on_host(values), expected_values(plain, "float16").T)
    return q, plain


@pytest.mark.parametrize("scheme", ENCODED)
@pytest.mark.parametrize("kind", ["numpy", "tensor", "torch", "jax"])
def test_each_kind_gives_its_own(kind, scheme):
    check_round_trip(maker(kind)(X), scheme)


@pytest.mark.slow  # it builds kernels; test_device.py has the everyday tests
@pytest.mark.parametrize("place", ["opencl:0", pytest.param("cuda:0", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "q8_0"])
def test_device_arrays_stay_on_their_device(place, scheme):
    pytest.importorskip("pyopencl" if place == "opencl:0" else "cuda.bindings")
    q, plain = check_round_trip(rs.view(X).to(place, non_blocking=True), scheme)
    for source in (q, plain):
        wide = rs.view(np.zeros((6, 100), F32)).to(place)
        for out in (wide[:, 10:74], np.empty((6, 64), F32)):
            assert rs.dequantize(source, out=out) is out
            assert_same_values(on_host(out), expected_values(plain))
        assert not on_host(wide)[:, 74:].any()


@pytest.mark.parametrize("kind", ["numpy", "tensor", "torch"])
def test_out_has_its_own_dtype_and_strides(kind):
    q = rs.quantize(X.reshape(2, 3, 64), "mxfp4")
    memory = maker(kind)(np.zeros((128, 2, 3), "bfloat16"))
    out = memory[::2]
    assert rs.dequantize(q, axes=(2, 0, 1), out=out) is out
    assert_same_values(on_host(out), expected_values(q, "bfloat16").transpose(2, 0, 1))
    assert not on_host(memory[1::2]).any()


def test_out_may_overlap_the_parts():
    q = rs.quantize(np.tile(X, 200), "int8", block=(1, 32))
    out = np.empty(q.shape, F32)
    data = out.reshape(-1).view("int8")[-q.data.size :].reshape(q.shape)
    scales = out.reshape(-1)[: q.scales.size].reshape(q.scales.shape)
    data[...], scales[...] = q.data, q.scales
    rs.dequantize(rs.Quantized("int8", q.shape, data, scales, block=(1, 32)), out=out)
    assert_same_values(out, expected_values(q))


def test_parts_as_pytorch_checkpoints_hold_them():
    torch = pytest.importorskip("torch")
    q = rs.quantize(torch.nn.Parameter(rs.view(X).torch()), "nvfp4")
    pairs, raw = q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.uint8)
    other = rs.Quantized(
        "nvfp4", torch.Size(q.shape), pairs, raw, global_scale=q.global_scale.item()
    )
    assert other.data is pairs
    assert torch.equal(rs.dequantize(other), rs.dequantize(q))


def test_autograd_is_not_deceived():
    torch = pytest.importorskip("torch")
    scales = torch.ones(4, 2, requires_grad=True)
    q = rs.Quantized("int8", (4, 64), torch.from_numpy(CODES), scales, block=(1, 32))
    with pytest.raises(ValueError, match="scales requires grad"):
        rs.dequantize(q)
    saved = torch.zeros(4, 64)
    loss = (saved * scales[0, 0]).sum()
    with torch.no_grad():
        rs.dequantize(q, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_describing_parts_breaks_a_compiled_graph_and_refuses_a_trace(kind):
    torch = pytest.importorskip("torch")
    codes = torch.from_numpy(CODES) if kind == "torch" else CODES

    def step(scales):
        q = rs.Quantized("int8", (4, 64), codes, scales * 2, block=(1, 32))
        return torch.as_tensor(rs.dequantize(q)) + 1

    compiled = torch.compile(step, backend="eager")
    for value in (1.0, 3.0):
        assert compiled(torch.full((4, 2), value)).unique().tolist() == [2 * value + 1]
    with pytest.raises(TypeError, match="being traced"):
        torch.jit.trace(step, torch.ones(4, 2))


def test_quantized_describes_and_copies_nothing():
    zeros = np.zeros(4, "int8")
    q = rs.Quantized("int8", [4, 64], CODES, SCALES[:, 0], block=[1, -1], zeros=zeros)
    assert (q.scheme, q.shape, q.block, q.global_scale) == ("int8", (4, 64), (1, -1), None)
    assert (q.data is CODES, q.zeros is zeros, q.nbytes) == (True, True, 256 + 16 + 4)
    with pytest.raises(AttributeError):
        q.shape = (64, 4)
    assert rs.dequantize(rs.Quantized("int8", (4, 64), CODES, 0.5)).sum() == 128


@pytest.mark.parametrize("scheme", ENCODED)
def test_pickles_and_copies(scheme):
    q = rs.quantize(X, scheme)
    assert b"_quantize" not in pickle.dumps(q)
    for other in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert repr(other) == repr(q)
        assert_same_values(rs.dequantize(other), rs.dequantize(q))


@pytest.mark.parametrize("scheme", ENCODED)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,)])
def test_empty_arrays(scheme, shape):
    q = rs.quantize(np.empty(shape, F32), scheme)
    again = rs.Quantized(scheme, shape, q.data, q.scales, global_scale=q.global_scale)
    assert rs.dequantize(again).shape == shape


def test_a_number_and_a_list():
    assert rs.dequantize(rs.quantize(448.0, "fp8")) == 448
    assert rs.dequantize(rs.quantize([[448.0, -2.0]], "FP8", block=(1, -1))).tolist() == [[448, -2]]


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.linux
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("scheme", "block"), [("fp8", None), ("int8", (1, -1)), ("int4", (1, 32)), ("nvfp4", None)]
)
def test_no_temporary_the_size_of_the_array(scheme, block):
    x = np.ones((2**18, 64), "float32").T
    with tuned(threads=2):
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident("VmRSS")
        q = rs.quantize(x, scheme, block=block)
        rs.dequantize(q, out=x)
    assert resident("VmHWM") - before < q.nbytes + x.nbytes // 5
    assert np.allclose(x[:, ::1001], 1, atol=0.07)


@pytest.mark.parametrize(
    ("x", "scheme", "block", "error", "message"),
    [
        (X, "fp6", None, ValueError, "no scheme 'fp6'; choose from fp8, int8"),
        (X, np.int8, None, TypeError, "scheme must be a name"),
        (X, "q4_k", None, ValueError, "can only be dequantised"),
        (CODES, "int8", None, TypeError, "x must be a real float.*not int8"),
        (X.astype("c8"), "fp8", None, TypeError, "x must be a real float"),
        (np.ma.array([1.0], mask=[1]), "fp8", None, TypeError, "masked array"),
        (X[:, :48], "mxfp4", None, ValueError, r"multiple of 32, but the shape is \(6, 48\)"),
        (X[:, :8], "nvfp4", None, ValueError, "multiple of 16"),
        (X[:, :3], "int4", None, ValueError, "multiple of 2"),
        (1.0, "q8_0", None, ValueError, "multiple of 32"),
        (X, "mxfp8", (1, 16), ValueError, r"always has blocks of \(1, 32\)"),
        (X, "int4", 128, TypeError, "block must have an integer for each axis"),
        (X, "int4", (1, 2.0), TypeError, "block must have an integer for each axis"),
        (X, "int4", (128,), ValueError, r"block is \(128,\) but the shape is \(6, 64\)"),
        (X, "fp8", (1, 0), ValueError, "positive length, or -1"),
        (X, "fp8", (1, -2), ValueError, "positive length, or -1"),
        ([1.0, 1e300], "fp8", None, ValueError, r"at \(1,\) is 1e\+300, which is too large"),
        ([np.nan, 1, np.inf], "fp8", (1,), ValueError, r"at \(2,\) is inf"),
    ],
)
def test_quantize_refuses(x, scheme, block, error, message):
    with pytest.raises(error, match=f"^quantize: .*{message}"):
        rs.quantize(x, scheme, block=block)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scheme": "gptq"}, ValueError, "no scheme 'gptq'"),
        ({"shape": (4, -1)}, ValueError, "no length can be negative"),
        ({"shape": 256}, TypeError, "shape must have an integer for each axis"),
        ({"shape": (64, 4)}, ValueError, r"need data of shape \(64, 4\), but it has \(4, 64\)"),
        ({"scheme": "int4"}, ValueError, r"need data of shape \(4, 32\)"),
        ({"scheme": "int4", "data": CODES.astype("int4")}, TypeError, "two codes in each byte"),
        ({"scheme": "fp8"}, TypeError, "must be float8_e4m3fn, not int8"),
        ({"data": CODES.view("uint8")}, TypeError, "must be int8, not uint8"),
        ({"data": object()}, TypeError, "data must be an array"),
        ({"scales": None}, ValueError, "int8 needs scales"),
        ({"scales": SCALES.T}, ValueError, r"scales of shape \(4, 2\), but they have \(2, 4\)"),
        ({"scales": SCALES[:, :1].T, "block": (1, -1)}, ValueError, r"of shape \(4, 1\)"),
        ({"block": None}, ValueError, "pass the block that they were made with"),
        ({"scales": SCALES.astype("uint8")}, TypeError, "scales must be floats"),
        ({"scales": np.ma.array(SCALES)}, TypeError, "scales is a masked array"),
        ({"zeros": SCALES[:2]}, ValueError, r"zeros of shape \(4, 2\)"),
        ({"zeros": SCALES.astype("c8")}, TypeError, "zeros must be integers or floats"),
        ({"global_scale": 2.0}, ValueError, "int8 has no global_scale"),
        ({"scheme": "mxfp8", "zeros": SCALES}, ValueError, "mxfp8 has no zeros"),
        ({"scheme": "q8_0"}, ValueError, "q8_0 has no scales beside its data"),
        ({"scheme": "q4_k", "scales": None}, ValueError, "multiple of 256"),
    ],
)
def test_quantized_refuses(changes, error, message):
    good = {"scheme": "int8", "shape": (4, 64), "data": CODES, "scales": SCALES, "block": (1, 32)}
    with pytest.raises(error, match=f"^Quantized: .*{message}"):
        rs.Quantized(**good | changes)


def test_a_global_scale_is_one_number():
    q = rs.quantize(X, "nvfp4")
    for number, error in ((SCALES, ValueError), ("1", TypeError)):
        with pytest.raises(error, match="global_scale must be"):
            rs.Quantized("nvfp4", q.shape, q.data, q.scales, global_scale=number)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int32"}, TypeError, "dtype must be a real float"),
        ({"axes": (0, 0)}, ValueError, "name each of 0 to 1 once"),
        ({"out": np.zeros((64, 6), F32)}, ValueError, "pass axes to transpose them"),
        ({"out": np.zeros((6, 64), "i4")}, TypeError, "out must be a real float"),
        ({"out": np.zeros((6, 64), F32), "dtype": "f2"}, TypeError, "dtype is float16 but out has"),
        ({"out": np.broadcast_to(F32.type(0), (6, 64))}, ValueError, "out is read-only"),
        ({"out": np.ndarray((6, 64), F32, np.zeros(70, F32), 0, (4, 4))}, ValueError, "overlap"),
        ({"out": [[0.0] * 64] * 6}, BufferError, "out must be an array"),
    ],
)
def test_dequantize_refuses_before_it_writes(options, error, message):
    with pytest.raises(error, match=f"^dequantize: .*{message}"):
        rs.dequantize(rs.quantize(X, "fp8"), **options)
    assert not np.any(options.get("out", 0))


def test_dequantize_looks_at_the_parts_again():
    with pytest.raises(TypeError, match="q must be a Quantized, not ndarray"):
        rs.dequantize(CODES)
    q = rs.quantize(X, "int8")
    q.data.shape = (64, 6)
    with pytest.raises(ValueError, match=r"dequantize: .* need data of shape \(6, 64\)"):
        rs.dequantize(q)


def test_a_dtype_of_none_is_the_default():
    q = rs.quantize(X, "fp8")
    assert rs.dequantize(q, None).dtype == F32
    assert rs.dequantize(q, None, out=np.empty(X.shape, "f2")).dtype == "f2"
