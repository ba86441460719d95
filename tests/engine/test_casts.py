"""Every cast: from each 8- and 16-bit value, and from wider types around each boundary."""

import functools

import ml_dtypes
import numpy as np
import pytest
from support.oracle import (
    all_values,
    assert_same_values,
    expected_cast,
    is_float,
    is_integer,
    magnitudes_and_midpoints,
    swapped,
)

from restride._core.dtypes import ENGINE_DTYPES, NARROW_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

SMALL_FLOATS = [dtype for dtype in ENGINE_DTYPES if is_float(dtype) and dtype.itemsize <= 2]


def boundaries_of(target):
    """Magnitudes at which the result of a cast to `target` changes."""
    powers = 2.0 ** np.arange(-160, 130)
    common = [powers, powers - 1, powers - 0.5, np.arange(0, 300, 0.5), [0, 1e-320, 1e300, np.inf]]
    if target in SMALL_FLOATS:
        return np.concatenate([*common, *magnitudes_and_midpoints(target)])
    if is_integer(target):
        highest = min(ml_dtypes.iinfo(target).max, 65536)
        return np.concatenate([*common, np.arange(0.5, highest + 2)])
    # Too many to list: in each binade, the first, last and some random ties of both widths.
    rng = np.random.default_rng(0)
    for bits in (23, 52):
        steps = np.concatenate([[0, 1, 2**bits - 2, 2**bits - 1], rng.integers(2**bits, size=12)])
        common.append(np.outer(powers, 1 + (steps + 0.5) / 2**bits).ravel())
    subnormal_ties = (np.arange(100) + 0.5) * 2.0**-149
    return np.concatenate([*common, subnormal_ties])


def wide_boundaries():
    """Those that float64 cannot hold: the ends of binades, and its own ties."""
    steps = [
        0,
        1,
        2**52 - 2,
        2**52 - 1,
        *np.random.default_rng(0).integers(2**52, size=12).tolist(),
    ]
    found = [2**power - 1 for power in range(53, 65)]
    found += [
        2**power + (2 * step + 1) * 2 ** (power - 53) for power in range(53, 64) for step in steps
    ]
    return [*found, *(-value for value in found)]


def samples(source, target):
    if source.itemsize <= 2:
        return all_values(source)
    if source.kind == "c":
        parts = samples(np.dtype(f"f{source.itemsize // 2}"), target)
        others = np.where(np.arange(parts.size) % 3, parts[::-1], 0)
        pairs = np.concatenate([np.stack([parts, others], 1), np.stack([others, parts], 1)[::50]])
        return pairs.view(source).ravel()
    edges = boundaries_of(target)
    edges = np.concatenate([edges, -edges])
    noise = np.frombuffer(np.random.default_rng(1).bytes(4000 * source.itemsize), source)
    with np.errstate(all="ignore"):
        if source.kind == "f":
            edges = edges.astype(source)
            neighbours = [np.nextafter(edges, source.type(way)) for way in (-np.inf, np.inf)]
            return np.concatenate([edges, *neighbours, noise, np.array([np.nan], source)])
        limits = np.iinfo(source)
        whole = {*map(int, np.unique(np.trunc(edges.clip(-1e20, 1e20)))), *wide_boundaries()}
        edges = np.array(sorted({min(max(n, limits.min), limits.max) for n in whole}), source)
        return np.concatenate([edges, edges - 1, edges + 1, noise])


def options_for(source, target):
    roundings = ["trunc"]
    if source.kind not in "biu" and is_integer(target):
        roundings.append("nearest")
    return [{"saturate": s, "rounding": r} for s in (False, True) for r in roundings]


@functools.lru_cache(maxsize=1)
def cases_from(source):
    return [
        (values, options, expected_cast(values, target, **options))
        for target in ENGINE_DTYPES
        if not source.kind == target.kind == "b"  # moves as it is
        for values in [samples(source, target)]
        for options in options_for(source, target)
    ]


@pytest.mark.parametrize("source", ENGINE_DTYPES, ids=str)
@pytest.mark.parametrize("where", ["native", pytest.param("emulated", marks=pytest.mark.foreign)])
def test_every_cast(request, where, source):
    engines = request.getfixturevalue(f"{where}_engines")
    for values, options, expected in cases_from(source):
        for engine in engines:
            result = np.zeros(values.shape, expected.dtype)
            engine.copyto(result, values, **options)
            assert_same_values(result, expected, f"{engine.isa}: to {expected.dtype}, {options}")


@pytest.mark.parametrize("source", [d for d in ENGINE_DTYPES if d.itemsize > 1], ids=str)
def test_either_byte_order(engine, source):
    values = np.frombuffer(np.random.default_rng(2).bytes(333 * source.itemsize), source)
    for target in ENGINE_DTYPES:
        expected = expected_cast(values, target)
        for src in (values, swapped(values)):
            for dtype in {target, target.newbyteorder() if target.itemsize > 1 else target}:
                result = np.zeros(values.shape, dtype)
                engine.copyto(result, src)
                assert_same_values(result, expected, f"{src.dtype.str} to {dtype.str} ({target})")


@pytest.mark.parametrize("source", ["f4", "f8", "i8", "u8"])
def test_one_large_value_among_small_ones(engine, source):
    """Blocks of small values take a quicker cast, which any one value can rule out."""
    outliers = [128, 256, 2**15, 2**16, 2**31 - 128, 2**31, 2**32, 2**40 + 1, 2**62]
    outliers += [] if source == "u8" else [-1, -129, -(2**15) - 1, -(2**31)]
    outliers += [] if source == "u8" else [-(2**31) - 256, -(2**32), -(2**62)]
    outliers += [np.nan, np.inf, -np.inf, -0.5] if source[0] == "f" else []
    values = np.full((len(outliers), 64, 64), 7, source)
    values[:, range(64), range(64)] = np.array(outliers, source)[:, None]
    for target in map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4")):
        result = np.zeros(values.size, target)
        engine.copyto(result, values.ravel())
        assert_same_values(result, expected_cast(values.ravel(), target), f"to {target}")


@pytest.mark.parametrize("target", SMALL_FLOATS, ids=str)
def test_the_oracle_agrees_with_numpy_and_ml_dtypes(target):
    values = samples(np.dtype("float32"), target)
    if target == "float4_e2m1fn":  # ml_dtypes makes the sign of a zero depend on the NaN's
        values = np.where(np.isnan(values), np.float32("nan"), values)
    with np.errstate(all="ignore"):
        assert_same_values(expected_cast(values, target), values.astype(target))


@pytest.mark.parametrize("narrow", NARROW_DTYPES, ids=str)
def test_narrow_types_keep_the_values_that_ml_dtypes_gives(engine, narrow):
    codes = all_values(narrow)
    numbers = np.arange(-300, 300)
    for other in ENGINE_DTYPES:
        with np.errstate(all="ignore"):
            ways = [(codes, other), (numbers.astype(other), narrow)]
            for values, target in ways:
                if is_integer(target) and not is_integer(values.dtype):
                    limits, exact = ml_dtypes.iinfo(target), values.astype("c16").real
                    values = values[(exact >= limits.min) & (exact < limits.max)]
                values = values[~np.isnan(values.astype("c16"))]
                result = np.zeros(values.shape, target)
                engine.copyto(result, values)
                assert_same_values(result, values.astype(target), f"{values.dtype} to {target}")


@pytest.mark.parametrize(
    ("values", "source", "target", "options", "expected"),
    [
        ([1 + 2**-11 + 2**-30], "f8", "f2", {}, [1 + 2**-10]),
        ([1 + 2**-8 + 2**-40], "f8", ml_dtypes.bfloat16, {}, [1 + 2**-7]),
        ([2**60 + 2**52 + 1], "i8", ml_dtypes.bfloat16, {}, [2.0**60 + 2**53]),
        ([2**60 + 2**36 + 1], "i8", "f4", {}, [2.0**60 + 2**37]),
        ([464, 465, np.inf], "f4", ml_dtypes.float8_e4m3fn, {}, [448, np.nan, np.nan]),
        ([464, 465, np.inf], "f4", ml_dtypes.float8_e4m3fn, {"saturate": True}, [448] * 3),
        ([np.nan, np.inf, -np.inf], "f4", "i4", {}, [0, 2**31 - 1, -(2**31)]),
        ([0.5, 1.5, 2.5, -1.7], "f4", "i1", {"rounding": "nearest"}, [0, 2, 2, -2]),
        ([300, -1], "i4", "u1", {}, [44, 255]),
        ([300, -1], "i4", "u1", {"saturate": True}, [255, 0]),
        ([np.inf, np.nan], "f2", "f2", {"saturate": True}, [65504, np.nan]),
        ([9, -9.5, np.nan, 2.5], "f4", "int4", {"rounding": "nearest"}, [7, -8, 0, 2]),
        ([17, -1], "i4", "uint4", {}, [1, 15]),
        ([17, -1], "i4", "uint4", {"saturate": True}, [15, 0]),
        ([1, 2, 3], "u1", "int4", {"scale": 4, "shift": -3}, [1, 5, 7]),
        ([5 + 2**-40, 100, np.nan], "f8", "float4_e2m1fn", {}, [6, 6, -0.0]),
        ([3, 1e-300, 0, -1], "f8", "float8_e8m0fnu", {}, [4, 2.0**-127, np.nan, np.nan]),
        ([0, np.inf], "f4", "float8_e8m0fnu", {"saturate": True}, [2.0**-127, 2.0**127]),
    ],
)
def test_values_that_other_libraries_get_wrong(engine, values, source, target, options, expected):
    result = np.zeros(len(values), target)
    engine.copyto(result, np.array(values, source), **options)
    assert_same_values(result, np.array(expected, target))
