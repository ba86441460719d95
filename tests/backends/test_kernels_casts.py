"""The kernels' casts give the host engine's bits."""

import functools
import itertools

import numpy as np
import pytest
from support.kernels import Runner
from support.oracle import (
    all_values,
    assert_same_values,
    expected_cast,
    is_float,
    is_integer,
    magnitudes_and_midpoints,
    swapped,
)

import restride as rs
from restride._backends.contract import Placement
from restride._backends.kernels import plan_copy, source
from restride._core.cast import CastOptions
from restride._core.dtypes import ENGINE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

OPTIONS = [
    CastOptions(saturate, nearest) for saturate in (False, True) for nearest in (False, True)
]

# A build for each of the thousands of programs would take an hour. This kernel takes at run time
# the constants that they pass to `cast_value`.
ANY_CAST = """
typedef struct { Format to, from; int saturate, nearest; } Cast;

void cast_one(GLOBAL u8* dst, GLOBAL const u8* src, Cast cast, u32 i) {
  const u32 from = cast.from.width / 8, to = cast.to.width / 8;
  src += i * from << cast.from.is_complex;
  dst += i * to << cast.to.is_complex;
  Value value = {0, 0};
  for (u32 k = 0; k < from; ++k) {
    value.real |= (u64)src[k] << 8 * k;
    value.imaginary |= (u64)src[k + from * cast.from.is_complex] << 8 * k;
  }
  value = cast_value(value, cast.from, cast.to, cast.saturate, cast.nearest);
  for (u32 k = 0; k < to; ++k) {
    dst[k + to * cast.to.is_complex] = value.imaginary >> 8 * k;
    dst[k] = value.real >> 8 * k;
  }
}

KERNEL void any_cast(GLOBAL u8* dst, GLOBAL const u8* src, Cast cast, u32 count) {
  for (u32 i = 0; i < count; ++i) cast_one(dst, src, cast, i);
}
"""


@pytest.fixture(scope="module")
def runner():
    return Runner()


def dense_plan(count, target, origin, options, is_cpu=True):
    dst, src = (Placement(dtype, (dtype.itemsize,), 0) for dtype in (target, origin))
    return plan_copy((count,), dst, src, options, is_cpu=is_cpu, few=0)


@pytest.fixture(scope="module")
def any_cast(runner):
    """Subnormal floats are flushed, as on some devices."""
    return caster(runner, "", "-cl-denorms-are-zero")


def caster(runner, conversions, *build_options):
    """A function that casts as the planned program would."""
    byte = np.dtype("uint8")
    text = source(dense_plan(1, byte, byte, CastOptions())[0].program) + ANY_CAST
    text = text.replace("#define UNROLL", f"{conversions}\n#define UNROLL")
    kernel = runner.build(text, *build_options).any_cast

    def cast(values, target, options):
        program = dense_plan(1, target, values.dtype, options)[0].program
        constants = np.array([*program.dst, *program.src, *program.options], "int32")
        result = runner.allocate(values.size * target.itemsize)
        src = runner.upload(values)
        kernel(runner.queue, (1,), (1,), result, src, constants.tobytes(), np.uint32(values.size))
        return runner.download(result).view(target)

    return cast


@functools.cache
def samples(dtype):
    """Every value of a narrow type; of a wide one, those around every place where casts round."""
    if dtype.itemsize <= 2:
        return all_values(dtype)
    if dtype.kind == "c":
        parts = samples(np.dtype(f"f{dtype.itemsize // 2}"))[::7]
        others = np.where(np.arange(parts.size) % 3, parts[::-1], 0)
        pairs = np.concatenate([np.stack([parts, others], 1), np.stack([others, parts], 1)])
        return pairs.view(dtype).ravel()
    width = 8 * dtype.itemsize
    # A tie at every bit, after an even digit, an odd one, and a run of ones.
    ties = [(head << bit) % 2**64 for bit in range(width) for head in (1, 3, -1)]
    if dtype.kind == "f":
        digits, bias = np.finfo(dtype).nmant, np.finfo(dtype).maxexp - 1
        powers = {0, 1, 2 * bias, 2 * bias + 1, *range(max(bias - 155, 0), bias + 129)}
        edges = [power << digits | tie % 2**digits for power in powers for tie in ties]
        for small in ENGINE_DTYPES:
            if is_float(small) and small.itemsize <= 2:
                midpoints = magnitudes_and_midpoints(small)[1][::-1]
                sparse = np.concatenate([midpoints[:128], midpoints[::37]])
                edges += sparse.astype(dtype).view(f"u{dtype.itemsize}").tolist()
    else:
        edges = [1 << top | tie % 2**top for top in range(width) for tie in ties]
    bits = np.array(edges, f"u{dtype.itemsize}")
    bits = np.unique(np.concatenate([bits - 1, bits, bits + 1])).view(dtype)
    noise = np.frombuffer(np.random.default_rng(0).bytes(4096 * dtype.itemsize), dtype)
    return np.concatenate([bits, -bits, noise])


def host_cast(values, target, options):
    result = np.empty(values.shape, target)
    rounding = "nearest" if options.round_to_nearest else "trunc"
    rs.copyto(result, values, casting="unsafe", saturate=options.saturate, rounding=rounding)
    return result


@pytest.mark.parametrize("origin", ENGINE_DTYPES, ids=str)
def test_every_cast(any_cast, origin):
    values = samples(origin)
    for target in ENGINE_DTYPES:
        for options in OPTIONS:
            if options.round_to_nearest and not is_integer(target):
                continue
            expected = host_cast(values, target, options)
            assert_same_values(any_cast(values, target, options), expected, f"{target}, {options}")


@pytest.mark.parametrize("origin", ENGINE_DTYPES, ids=str)
def test_either_byte_order(any_cast, origin):
    values = np.frombuffer(np.random.default_rng(1).bytes(256 * origin.itemsize), origin)
    for target in ENGINE_DTYPES:
        expected = host_cast(values, target, CastOptions())
        for src in (values, swapped(values)) if origin.itemsize > 1 else (values,):
            for dtype in (target, target.newbyteorder()) if target.itemsize > 1 else (target,):
                result = any_cast(src, dtype, CastOptions())
                assert_same_values(result, expected, f"{src.dtype.str} to {dtype.str} ({target})")


# NVIDIA's conversions, as the manual of PTX describes them. On a GPU, test_kernels_cuda.py
# tests the instructions themselves.
CONVERSIONS = """
#define CONVERTS_HALVES 1
#define CONVERTS_FLOAT8 1

INLINE float half_to_float(u32 code) {
  const u16 low = code;
  return (low & 0x7FFF) > 0x7C00 ? float_of(0x7FFFFFFF) : vload_half(0, (const half*)&low);
}

INLINE u32 float_to_half(float x, int is_bfloat) {
  u16 code;
  vstore_half_rte(x, 0, (half*)&code);
  if (is_bfloat) code = (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16;
  return isnan(x) ? 0x7FFF : code;
}

INLINE u32 e4m3_to_half(u32 code) {
  const u32 half_code = (code & 0x80) << 8 | (code & 0x7F) << 7;
  return (code & 0x7F) == 0x7F ? 0x7FFF : float_to_half(half_to_float(half_code) * 256, 0);
}

INLINE float value_of(u32 code, int is_e5m2) {
  return half_to_float(is_e5m2 ? code << 8 : e4m3_to_half(code));
}

INLINE u32 float_to_float8(float x, int is_e5m2) {
  u32 code = 0;
  for (u32 next, step = 64; step; step /= 2) {
    next = min(code + step, is_e5m2 ? 0x7Bu : 0x7Eu);
    const float tie = (value_of(next - 1, is_e5m2) + value_of(next, is_e5m2)) / 2;
    if (fabs(x) > tie || (fabs(x) == tie && next % 2 == 0)) code = next;
  }
  return isnan(x) ? 0x7F : code | (bits_of(x) >> 31 << 7);
}
"""


@pytest.mark.slow
def test_casts_around_the_hardwares_conversions(runner):
    cast = caster(runner, CONVERSIONS)
    dtypes = list(map(np.dtype, ["float8_e4m3fn", "float8_e5m2", "bfloat16", "f2", "f4", "f8"]))
    for origin, target, options in itertools.product(dtypes, dtypes, OPTIONS[::2]):
        if origin != target or options.saturate:
            values = samples(origin)
            actual, expected = cast(values, target, options), host_cast(values, target, options)
            assert_same_values(actual, expected, f"{origin} to {target}, {options}")
            assert np.array_equal(*(x.view(f"i{x.itemsize}") < 0 for x in (actual, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(ENGINE_DTYPES)), ids=map(str, ENGINE_DTYPES))
@pytest.mark.parametrize(("distance", "is_cpu"), [(5, True), (9, False), (16, True)])
def test_the_programs_themselves(runner, index, distance, is_cpu):
    """With constant formats the compiler makes other code, so each type also takes part here."""
    origin, target = ENGINE_DTYPES[index], ENGINE_DTYPES[(index + distance) % len(ENGINE_DTYPES)]
    options = OPTIONS[(index + distance) % len(OPTIONS)]
    values = samples(origin)
    result = runner.allocate(values.size * target.itemsize)
    launches = dense_plan(values.size, target, origin, options, is_cpu)
    runner.launch(launches, result, runner.upload(values))
    rounding = "nearest" if options.round_to_nearest else "trunc"
    expected = expected_cast(values, target, options.saturate, rounding)
    assert_same_values(runner.download(result).view(target), expected, f"{target}, {options}")
