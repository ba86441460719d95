"""Seeded property tests: any shape, block, dtype and strides, against pages that fault."""

import math
import types

import numpy as np
import pytest
from support.engines import tuned
from support.layouts import Arena, random_shape, random_strides, random_tuning
from support.oracle import all_values, assert_same_values, expected_cast, swapped
from support.quantizing import (
    ANY_BLOCK,
    ENCODED,
    F32,
    GGML,
    assert_same_parts,
    expected_parts,
    expected_values,
    weights,
)

import restride as rs
from restride._quantize import host
from restride._quantize.blocks import blocking_of
from restride._quantize.quantized import Quantized
from restride._quantize.schemes import OFFSET_INT4, SCHEMES

FLOATS = [*["f4", "f2", "bfloat16"] * 4, "f8", ">f4", ">f2", "float8_e4m3fn", "float8_e5m2"]
BLOCKS = [1, 1, -1, -1, 2, 3, 8, 16, 24, 32, 48, 64, 100, 128, 256, 1000, 5000]
ROUNDS = pytest.mark.parametrize("rounds", [10, pytest.param(40, marks=pytest.mark.slow)])


@pytest.fixture(scope="module")
def arenas():
    return [Arena(16 << 20) for _ in range(4)]


def encode(x, scheme, block=None, **options):
    return host.encode(x, SCHEMES[scheme], block, "quantize", **options)


def decode(q, dtype=F32):
    out = np.empty(q.shape, dtype)
    host.decode(q, out)
    return out


def random_blocking(rng, scheme):
    entry = SCHEMES[scheme]
    shape = random_shape(rng, 25_000)
    if (multiple := entry.block or entry.piece[0]) > 1:
        shape = shape or (1,)
        while math.prod(shape[:-1]) * multiple > 25_000:
            shape = shape[1:]
        shape = (*shape[:-1], -(-shape[-1] // multiple) * multiple)
    block = None
    if scheme in ANY_BLOCK and rng.random() < 0.9:
        is_by_rows = rng.random() < 0.4
        block = [1 if is_by_rows else int(rng.choice(BLOCKS)) for _ in shape[1:]]
        block += [int(rng.choice(BLOCKS)) for _ in shape[:1]]
    return blocking_of(entry, shape, block, "test")


def place(rng, arena, shape, dtype, *, is_dense=False, may_repeat=True, margin=0):
    dtype = np.dtype(dtype)
    strides = np.empty(shape, dtype).strides
    if not is_dense and rng.random() < 0.5:
        strides = random_strides(rng, shape, dtype.itemsize, may_repeat)
    return arena.place(rng, shape, strides, dtype, margin)


def fill(array, values):
    raw = f"V{array.itemsize}"
    array.view(raw)[...] = (values if array.dtype.isnative else swapped(values)).view(raw)


@pytest.mark.parametrize("scheme", ENCODED)
@ROUNDS
def test_quantising_in_any_layout(isa, arenas, monkeypatch, scheme, rounds):
    rng = np.random.default_rng([rounds, ENCODED.index(scheme)])
    kernels, spare = host._native, []
    guarded = types.SimpleNamespace(
        empty=lambda shape, dtype, _: place(rng, spare.pop(), shape, dtype, is_dense=True)[1],
        encode_blocks=kernels.encode_blocks,
        largest_magnitude=kernels.largest_magnitude,
    )
    monkeypatch.setattr(host, "_native", guarded)
    for _ in range(rounds * (4 if scheme in ANY_BLOCK else 1)):
        spare[:] = arenas[1:]
        _, shape, block, *_ = random_blocking(rng, scheme)
        dtype = np.dtype(rng.choice(FLOATS))
        x = place(rng, arenas[0], shape, dtype, may_repeat=False)[1]
        fill(x, weights(rng, shape, dtype.newbyteorder("="), highest=9))
        if x.ndim > 1 and rng.random() < 0.1:
            x = np.broadcast_to(x[:1], shape)
        tuning = random_tuning(rng)
        with tuned(**tuning):
            q = encode(x, scheme, block)
        context = f"{shape} {x.strides} {dtype} {block} {tuning}"
        assert_same_parts(q, expected_parts(x, scheme, block), context)


def random_parts(rng, arenas, blocking):
    """Any bits at all, so with NaNs, infinities and subnormals among the scales."""
    scheme = blocking.scheme
    parts = {"data": place(rng, arenas[1], blocking.data_shape, scheme.data_dtype)[1]}
    if scheme.scale_dtype is not None:
        dtype = rng.choice(FLOATS) if scheme.name in ANY_BLOCK else scheme.scale_dtype
        parts["scales"] = place(rng, arenas[2], blocking.scales_shape, dtype)[1]
    if scheme.name in ANY_BLOCK and rng.random() < 0.5:
        dtype = rng.choice(["int8", "int8", "uint8", "int4", "int32", "f2", "f4"])
        parts["zeros"] = place(rng, arenas[3], blocking.scales_shape, dtype)[1]
    if scheme.name == "nvfp4" and rng.random() < 0.8:
        parts["global_scale"] = F32.type(rng.lognormal(0, 5))
    return parts


@pytest.mark.parametrize("scheme", SCHEMES)
@ROUNDS
def test_dequantising_in_any_layout(isa, arenas, scheme, rounds):
    rng = np.random.default_rng([rounds, 100 + list(SCHEMES).index(scheme)])
    for _ in range(rounds * (4 if scheme in ANY_BLOCK else 1)):
        blocking = random_blocking(rng, scheme)
        shape, parts = blocking.shape, random_parts(rng, arenas, blocking)
        q = Quantized(scheme, shape, block=blocking.block, **parts)
        dtype, margin = np.dtype(rng.choice(FLOATS)), int(rng.choice([0, 0, 48, 64, 77]))
        memory, out = place(rng, arenas[0], shape, dtype, may_repeat=False, margin=margin)
        expected_memory, tuning = memory.copy(), random_tuning(rng)
        with tuned(**tuning):
            host.decode(q, out)
        layouts = {name: (part.dtype, part.strides) for name, part in parts.items()}
        context = f"{q} {layouts} -> {dtype} {out.strides} {tuning}"
        raw, expected = f"V{dtype.itemsize}", expected_values(q, dtype)
        assert_same_values(out.view(raw).copy().view(dtype), expected, context)
        axes = tuple(rng.permutation(len(shape)).tolist())
        with tuned(**tuning):
            fresh = rs.dequantize(q, dtype, axes=axes)
        assert_same_values(fresh, expected.transpose(axes), f"{context} {axes}")
        offset = out.ctypes.data - memory.ctypes.data
        np.ndarray(shape, raw, expected_memory, offset, out.strides)[...] = out.view(raw)
        assert np.array_equal(memory, expected_memory), context


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", ENCODED)
def test_every_size_of_value(isa, scheme, dtype):
    """Each 16-bit value, in blocks of its neighbours and in blocks of a wide range."""
    rng = np.random.default_rng(7)
    values = all_values(np.dtype("float16" if dtype == "float16" else "bfloat16"))
    if dtype == "float32":
        noise = rng.integers(2**16, size=values.size, dtype="u4")
        values = (values.astype(F32).view("u4") | noise).view(F32)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values.astype(F32))
        # ggml's own codes are undefined where the inverse of the scale overflows.
        fits = (sizes < 500_000) & (sizes > 1e-36) if scheme in GGML else np.isfinite(sizes)
    values = values[fits][: fits.sum() // 64 * 64]
    nearby = values[np.argsort(np.arange(values.size) + rng.normal(0, 400, values.size))]
    block = (32,) if scheme in ANY_BLOCK else None
    for x in (values, nearby, nearby[:2048], values.reshape(2, -1).T.ravel()):
        assert_same_parts(encode(x, scheme, block), expected_parts(x, scheme, block))


@pytest.mark.parametrize("scheme", ENCODED)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-44, -1e-38])
def test_zeros_and_the_tiniest_values_come_back_near_zero(isa, scheme, value):
    x = np.full((2, 2048), value, F32)
    result = decode(encode(x, scheme))
    assert np.all(np.abs(result) <= 1.5 * abs(value))


@pytest.mark.parametrize("scheme", ["fp8", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_nan_takes_its_own_block_and_no_other(isa, scheme, dtype):
    x = weights(np.random.default_rng(8), (70, 32), dtype, highest=5)
    clean = decode(encode(x, scheme, (1, 32)))
    x[[3, 69], [31, 0]] = np.nan, -np.nan
    clean[[3, 69]] = np.nan
    assert_same_values(decode(encode(x, scheme, (1, 32))), clean)


@pytest.mark.parametrize("scheme", ENCODED)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_value_with_no_code_is_refused_wherever_it_is(isa, scheme, dtype):
    rng = np.random.default_rng(9)
    keeps_nan = scheme in ("fp8", "mxfp8", "mxfp4")
    for value in [np.inf, -np.inf, *([] if keeps_nan else [np.nan, -np.nan])] * 3:
        x = np.ones((70, 96), dtype)
        row, column = map(int, rng.integers(x.shape))
        x[row, column] = value
        blocks = [None, (1, 32), (-1, 1), (16, 20)] if scheme in ANY_BLOCK else [None]
        refusal = rf"value at \({row}, {column}\) is -?(inf|nan), which has no code in {scheme}"
        with tuned(**random_tuning(rng)), pytest.raises(ValueError, match=refusal):
            encode(x, scheme, blocks[rng.integers(len(blocks))])


@pytest.mark.parametrize(("scheme", "limit"), [("q8_0", 65520 * 127), ("q4_0", 65520 * 8)])
def test_a_scale_that_float16_cannot_hold_is_refused(isa, scheme, limit):
    x = np.ones((3, 32), F32)
    x[1, 5] = limit * 0.9999
    assert np.isfinite(decode(encode(x, scheme))).all()
    x[1, 5] = limit
    with pytest.raises(ValueError, match=r"at \(1, 5\) is .* too large for the scales"):
        encode(x, scheme)


@pytest.mark.parametrize("scheme", [*ANY_BLOCK, "nvfp4"])
def test_pieces_of_an_array_share_its_one_scale(isa, scheme):
    x = weights(np.random.default_rng(10), (6, 320), "bfloat16")
    whole, largest = encode(x, scheme), host.largest_magnitude(x)
    pieces = [decode(encode(piece, scheme, largest=largest)) for piece in (x[:1], x[1:])]
    assert_same_values(np.concatenate(pieces), decode(whole))


def test_offset_int4_is_int4_plus_eight(isa):
    x = weights(np.random.default_rng(11), (5, 300), "bfloat16")
    plain, offset = encode(x, "int4", (1, 64)), host.encode(x, OFFSET_INT4, (1, 64), "quantize")
    assert np.array_equal(offset.data, plain.data ^ 0x88)
    assert_same_values(decode(offset), decode(plain))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_result_is_the_cast_of_the_float32_one(isa, dtype):
    codes = np.tile(np.arange(-128, 128, dtype="int8"), (4096, 1))
    scales = all_values(np.dtype("bfloat16"))[::16].reshape(-1, 1)
    q = Quantized("int8", codes.shape, codes, scales, block=(1, -1))
    assert_same_values(decode(q, dtype), expected_cast(decode(q), np.dtype(dtype)))
