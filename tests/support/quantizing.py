"""Each scheme's arithmetic in plain NumPy, weights that strain it, and the emulated kernels."""

import ctypes
import itertools

import numpy as np

import restride as rs
from restride._core import _native
from restride._core.dtypes import SCALAR_OF_TYPE_NUMBER
from restride._quantize.schemes import SCHEMES
from support.engines import start_emulated
from support.oracle import assert_same_values, expected_cast
from support.peers import Peer

gguf = Peer("gguf")

F32 = np.dtype("float32")
ENCODED = [name for name, scheme in SCHEMES.items() if scheme.rule is not None]
GGML = [name for name, scheme in SCHEMES.items() if scheme.scale_dtype is None]
ANY_BLOCK = {"fp8": 448, "int8": 127.5, "int4": 7.5}
ELEMENTS = {"fp8": "float8_e4m3fn", "int8": "int8", "int4": "int4"}
ELEMENTS |= {"mxfp8": "float8_e4m3fn", "mxfp4": "float4_e2m1fn", "nvfp4": "float4_e2m1fn"}


def weights(rng, shape, dtype, lowest=-12, highest=12):
    """Runs of many sizes, with outliers, zeros of both signs, and many ties."""
    count = int(np.prod(shape))
    run = int(rng.choice([8, 32, 100, 1000]))
    values = rng.standard_normal((count // run + 1, run), F32)
    coarse = rng.random(len(values)) < 0.3
    values[coarse] = np.round(values[coarse] * 4) / 4
    values[rng.random(len(values)) < 0.1] *= 0
    values[rng.random(values.shape) < 0.002] *= 64
    values *= np.exp2(rng.integers(lowest, highest, (len(values), 1))).astype(F32)
    return expected_cast(values.ravel()[:count], np.dtype(dtype), saturate=True).reshape(shape)


def _lengths(shape, block):
    return [n if length == -1 else length for n, length in zip(shape, block or shape, strict=True)]


def spread(factors, shape, block):
    """One factor for each value."""
    index = [
        np.arange(n) // length for n, length in zip(shape, _lengths(shape, block), strict=True)
    ]
    return factors.reshape([i[-1] + 1 for i in index])[np.ix_(*index)]


def ggml_type(scheme):
    return gguf.GGMLQuantizationType[scheme.upper()]


def expected_parts(x, scheme, block=None):
    """`data`, `scales` and `global_scale`, as the manual states them."""
    x = expected_cast(x, F32)
    with np.errstate(all="ignore"):
        if scheme in GGML:
            return gguf.quantize(x, ggml_type(scheme)), None, None
        if scheme not in ANY_BLOCK:
            block = (1,) * (x.ndim - 1) + (SCHEMES[scheme].block,)
        largest, global_scale = np.abs(x), None
        for axis, length in enumerate(_lengths(x.shape, block)):
            largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], length), axis)
        if scheme in ANY_BLOCK:
            scales = largest / F32.type(ANY_BLOCK[scheme])
            scales = np.where(scales == 0, F32.type(2**-23), scales)
            scaled = x / spread(scales, x.shape, block)
        elif scheme == "nvfp4":
            global_scale = np.array(max(largest.max() / F32.type(448 * 6), 2**-120), F32)
            scales = np.clip(largest / 6 / global_scale, 2**-6, 448).astype("float8_e4m3fn")
            scaled = x * spread(1 / global_scale / scales.astype(F32), x.shape, block)
        else:
            powers = np.floor(np.log2(largest.astype("f8"))) - (8 if scheme == "mxfp8" else 2)
            scales = np.exp2(np.maximum(powers, -127)).astype("float8_e8m0fnu")
            scaled = x / spread(scales.astype("f8"), x.shape, block)
    data = expected_cast(np.asarray(scaled), np.dtype(ELEMENTS[scheme]), True, "nearest")
    if scheme.endswith("4"):
        data = data.view("uint8")[..., ::2] | data.view("uint8")[..., 1::2] << 4
    return data, scales.reshape(() if block is None else scales.shape), global_scale


def expected_values(q, dtype=F32):
    with np.errstate(all="ignore"):
        if q.scheme in GGML:
            values = gguf.dequantize(np.ascontiguousarray(q.data), ggml_type(q.scheme))
            return expected_cast(values, np.dtype(dtype))
        codes = q.data
        if q.scheme.endswith("4"):
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(q.shape)
        values = codes.view(ELEMENTS[q.scheme]).astype(F32)
        if q.zeros is not None:
            values = values - spread(expected_cast(q.zeros, F32), q.shape, q.block)
        scales = expected_cast(q.scales, F32)
        if q.global_scale is not None:
            scales = scales * F32.type(q.global_scale)
        values = np.asarray(values * spread(np.asarray(scales), q.shape, q.block))
        return expected_cast(values, np.dtype(dtype))


def assert_same_parts(q, expected, context=""):
    for name, wanted in zip(
        ("scales", "global_scale", "data"), (*expected[1:], expected[0]), strict=True
    ):
        if wanted is None:
            assert getattr(q, name) is None, context
        else:
            assert_same_values(getattr(q, name), wanted, f"{context}: {name}")


class EmulatedKernels:
    """Stands in for `_native`, and talks to tests/native/quantize_server.cpp."""

    empty = staticmethod(_native.empty)

    def __init__(self, isa):
        self.server = start_emulated("quantize_server", isa)
        self.ends = itertools.cycle([1, 1, 0])  # which end of a part is against a guard page

    def dequantize_if_plain(self, *arguments):
        return None

    def largest_magnitude(self, values):
        return self._call(0, (values, None, None, None), [], (1,) * values.ndim)

    def encode_blocks(self, values, codes, block, data, scales, global_scale, rule, largest):
        parts, largest = (values, data, scales, None), -1 if largest is None else largest
        return int(self._call(1, parts, [data, scales], block, codes, rule, global_scale, largest))

    def decode_blocks(self, values, codes, block, data, scales, global_scale, zeros):
        self._call(2, (values, data, scales, zeros), [values], block, codes, 0, global_scale)

    def _call(self, call, parts, written, block, codes=0, rule=0, global_scale=1, largest=-1):
        rank = len(block)
        numbers = [rs.get_num_threads(), *_native.tuning().values(), call, codes, rule, rank]
        strides = [part.strides if np.ndim(part) else (0,) * rank for part in parts]
        numbers += itertools.chain(*zip(parts[0].shape, block, *strides, strict=True))
        request = (
            np.array(numbers, "i8").tobytes() + np.array([global_scale, largest], F32).tobytes()
        )
        for part in parts:
            if part is None:
                request += bytes(6 * 8)
                continue
            low, high = np.lib.array_utils.byte_bounds(part)
            numbers = [
                SCALAR_OF_TYPE_NUMBER[part.dtype.num],
                part.itemsize,
                not part.dtype.isnative,
            ]
            numbers += [part.ctypes.data - low, high - low, next(self.ends)]
            request += np.array(numbers, "i8").tobytes() + ctypes.string_at(low, high - low)
        self.server.stdin.write(request)
        self.server.stdin.flush()
        for part in written:
            if part is not None:
                low, high = np.lib.array_utils.byte_bounds(part)
                ctypes.memmove(low, self._read(high - low), high - low)
        return float(np.frombuffer(self._read(4), F32)[0])

    def _read(self, size):
        reply = self.server.stdout.read(size)
        assert len(reply) == size, f"the server died with {self.server.wait()}"
        return reply
