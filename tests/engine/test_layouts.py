"""Seeded property tests of the engine against NumPy."""

import collections
import itertools

import numpy as np
import pytest
from support.engines import tuned
from support.layouts import Arena, random_shape, random_strides, random_tuning
from support.oracle import assert_same_values, expected_cast

from restride._core import _native
from restride._core.dtypes import ENGINE_DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

MOVED = [np.dtype(f"u{size}") for size in (1, 1, 1, 2, 2, 4, 4, 8)]
MOVED += [np.dtype(name) for name in ("c16", "S3", "S3", "V6", "V12", "S40", "V100")]


@pytest.fixture(scope="module")
def arenas():
    return Arena(), Arena()


def check_copy(engine, rng, arenas, shape, src_layout, dst_layout, fixed_tuning=(), **options):
    """Copies, checks the values and every other byte, and returns the plan."""
    src_bytes, src = arenas[0].place(rng, shape, *src_layout)
    dst_bytes, dst = arenas[1].place(
        rng, shape, *dst_layout, margin=int(rng.choice([0, 48, 64, 77]))
    )
    src_before, expected_bytes = src_bytes.copy(), dst_bytes.copy()
    tuning = random_tuning(rng) | dict(fixed_tuning)
    with tuned(**tuning):
        plan = _native.describe_copy(dst, src)
        engine.copyto(dst, src, **options)

    context = f"{shape} {src_layout} -> {dst_layout} {options} {tuning}: {plan}"
    raw = f"V{dst.itemsize}"
    offset = dst.ctypes.data - dst_bytes.ctypes.data
    expected = np.ndarray(shape, raw, expected_bytes, offset, dst.strides)
    if src.dtype == dst.dtype and not options.get("saturate") and "scale" not in options:
        expected[...] = src.view(raw)
    else:
        dense_src, dense_dst = (
            a.view(f"V{a.itemsize}").flatten().view(a.dtype) for a in (src, dst)
        )
        flat = {
            name: np.broadcast_to(value, shape).ravel() if isinstance(value, np.ndarray) else value
            for name, value in options.items()
        }
        wanted = expected_cast(dense_src, dst.dtype, **flat)
        if dst.dtype.kind == "b":
            dense_dst = dense_dst.view("uint8") != 0 if src.dtype.kind == "b" else dense_dst
        assert_same_values(dense_dst, wanted, context)
        expected[...] = dst.view(raw)
    assert np.array_equal(dst_bytes, expected_bytes), context
    assert np.array_equal(src_bytes, src_before), context
    return plan


def random_layout(rng, shape, dtype, may_repeat):
    return random_strides(rng, shape, dtype.itemsize, may_repeat), dtype


@pytest.mark.parametrize("seed", range(3))
def test_moves_match_numpy(engine, arenas, seed):
    rng = np.random.default_rng(seed)
    seen = collections.Counter()
    for _ in range(600):
        dtype = MOVED[rng.integers(len(MOVED))]
        shape = random_shape(rng, 150_000 // dtype.itemsize)
        layouts = [random_layout(rng, shape, dtype, may_repeat) for may_repeat in (True, False)]
        plan = check_copy(engine, rng, arenas, shape, *layouts)
        seen.update(plan.replace(";", "").split())
    # The generator must keep reaching every path. Shuffles have a test of their own.
    for word in ("dense", "small", "rows", "transpose", "gather", "staged", "streamed"):
        assert seen[word] >= 5, word


@pytest.mark.parametrize("seed", range(3))
def test_casts_match_the_rules_in_any_layout(engine, arenas, seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(300):
        dtypes = [ENGINE_DTYPES[i] for i in rng.integers(len(ENGINE_DTYPES), size=2)]
        dtypes = [d.newbyteorder() if d.itemsize > 1 and rng.random() < 0.2 else d for d in dtypes]
        shape = random_shape(rng, 20_000)
        check_copy(
            engine,
            rng,
            arenas,
            shape,
            random_layout(rng, shape, dtypes[0], may_repeat=True),
            random_layout(rng, shape, dtypes[1], may_repeat=False),
            saturate=bool(rng.random() < 0.3),
            rounding=str(rng.choice(["trunc", "nearest"])),
        )


def random_factor(rng, shape):
    """None, a number, or an array that varies along some axes."""
    if rng.random() < 0.3:
        return (None, float(rng.normal()))[rng.integers(2)]
    share = rng.choice([0.3, 0.5, 1])
    varying = [n if rng.random() < share else 1 for n in shape[rng.integers(2) :]]
    return np.asarray(rng.normal(size=varying)).astype(rng.choice(["f4", "f8", "bfloat16"]))


@pytest.mark.parametrize("seed", range(2))
def test_scales_and_shifts_match_the_rules_in_any_layout(engine, arenas, seed):
    rng = np.random.default_rng(200 + seed)
    reals = [dtype for dtype in ENGINE_DTYPES if dtype.kind != "c"] + [np.dtype("f4")] * 8
    for _ in range(300):
        dtypes = [reals[i] for i in rng.integers(len(reals), size=2)]
        dtypes = [d.newbyteorder() if d.itemsize > 1 and rng.random() < 0.1 else d for d in dtypes]
        shape = random_shape(rng, 30_000)
        scale, shift = random_factor(rng, shape), random_factor(rng, shape)
        check_copy(
            engine,
            rng,
            arenas,
            shape,
            random_layout(rng, shape, dtypes[0], may_repeat=True),
            random_layout(rng, shape, dtypes[1], may_repeat=False),
            scale=0.5 if scale is None and shift is None else scale,
            shift=shift,
            saturate=bool(rng.random() < 0.3),
            rounding=str(rng.choice(["trunc", "nearest"])),
        )


def strides_of(array):
    return array.strides, array.dtype


@pytest.mark.parametrize("columns", [3, 50, 64, 100, 777])
@pytest.mark.parametrize("step", [1, -1])
def test_streamed_casts_whose_factors_change_inside_a_line(engine, arenas, columns, step):
    rng = np.random.default_rng(13)
    shape, streaming = (
        (40, 7, columns),
        {"small_copy": 0, "cached_copy": 0, "streamed_copy": 0, "streams_long_runs": 1},
    )
    layouts = strides_of(np.empty(shape, "u1")[..., ::step]), strides_of(np.empty(shape, "f4"))
    for varying in ((40, 1, 1), (7, 1), (columns,), (40, 1, columns)):
        scale = rng.normal(size=varying)
        assert "streamed" in check_copy(
            engine, rng, arenas, shape, *layouts, streaming, scale=scale
        )


@pytest.mark.parametrize("name", ["u1", "u2", "u4", "u8"])
def test_channels(engine, arenas, name):
    """Everything that people do to pixels, for 2 to 17 channels."""
    rng = np.random.default_rng(7)
    for channels in range(2, 18):
        height, width = int(rng.integers(2, 40)), int(rng.integers(40, 300))
        image = np.empty((height, width, channels), name)
        planes = np.empty((channels, height, width), name)
        for view in (
            image.transpose(2, 0, 1),
            image[::-1, ::-1, ::-1].transpose(2, 0, 1),
            planes.transpose(1, 2, 0),
            planes[::-1, :, ::-1].transpose(1, 2, 0),
            image[:, :, ::-1],
            image[:, ::-1],
            image[:, ::2],
            image[:, :, 0],
            image[:, :, :-1],
            image[::-1].transpose(1, 0, 2),
            image[:, ::-1].transpose(1, 0, 2),
            np.broadcast_to(image[:, :, :1], image.shape),
            np.broadcast_to(image[:1, :1], image.shape),
        ):
            dense = np.empty(view.shape, name)
            check_copy(engine, rng, arenas, view.shape, strides_of(view), strides_of(dense))


@pytest.mark.parametrize("name", ["u1", "u2", "u4", "u8"])
def test_planes_that_start_on_lines(engine, name):
    """AVX-512 splits these with wider vectors than any others."""
    rng, size = np.random.default_rng(13), np.dtype(name).itemsize
    for channels, row_bytes in itertools.product(range(2, 9), (24, 56, 64, 72, 1000)):
        pixels = np.frombuffer(rng.bytes(row_bytes * channels), name).reshape(-1, channels)
        memory = np.zeros((channels + 1) * 1024, "u1")
        planes = np.ndarray(pixels.T.shape, name, memory, -memory.ctypes.data % 64, (1024, size))
        engine.copyto(planes, pixels.T)
        assert np.array_equal(planes, pixels.T)
        planes[...] = 0
        assert not memory.any()


@pytest.mark.parametrize("name", ["u1", "u2", "u4", "u8", "S3", "c16"])
def test_transposes_whose_rows_are_whole_lines_apart(engine, arenas, name):
    """Tiles then shift to start on a line, and rows crowd the cache."""
    rng = np.random.default_rng(11)
    dtype = np.dtype(name)
    for _ in range(25):
        rows, columns = int(rng.choice([16, 49, 64, 200, 256])), 64 * int(rng.integers(1, 18))
        src = np.empty((columns, rows), dtype)[:: rng.choice([1, -1]), :: rng.choice([1, 1, -1])].T
        dst = np.empty((rows, columns), dtype)[:, : columns - rng.choice([0, 0, 5])]
        check_copy(engine, rng, arenas, dst.shape, strides_of(src), strides_of(dst))


@pytest.mark.parametrize("seed", range(2))
def test_transposes_of_several_tiles(engine, arenas, seed):
    """Rows and columns of several axes, units of any size, steps, casts and scales."""
    rng = np.random.default_rng(300 + seed)
    pairs = [(name, name) for name in ("u1", "u2", "u4", "u8", "S3", "V6", "V12", "c16", "V27")]
    pairs += [*pairs[:4], ("u1", "f4"), ("f4", "f2"), ("bfloat16", "float8_e5m2"), ("i2", "f8")]
    seen = collections.Counter()
    for _ in range(150):
        source, target = map(np.dtype, pairs[rng.integers(len(pairs))])
        shape = list(rng.choice([2, 3, 5, 16, 31, 64, 150, 400, 1100], rng.integers(2, 5)))
        while np.prod(shape) * source.itemsize > 400_000:
            shape[np.argmax(shape)] //= 2
        steps = [slice(None, None, int(rng.choice([1] * 6 + [-1, 2]))) for _ in shape]
        src = np.empty(shape, source)[tuple(steps)].transpose(rng.permutation(len(shape)))
        layouts = strides_of(src), strides_of(np.empty(src.shape, target))
        streaming = {"streamed_copy": int(rng.choice([0, 1 << 30])), "small_copy": 0}
        scaled = source != target and rng.random() < 0.5
        factors = {"scale": random_factor(rng, src.shape), "shift": -2.5} if scaled else {}
        plan = check_copy(engine, rng, arenas, src.shape, *layouts, streaming, **factors)
        seen.update(plan.replace(";", "").replace(",", "").split() * plan.startswith("transpose"))
    for word in ("transpose", "staged", "streamed", "direct"):
        assert seen[word] >= 5, word


@pytest.mark.parametrize("seed", range(2))
def test_short_axes_without_a_plan(engine, arenas, seed):
    """Every kernel's shortest rows and last overlapping step, right against a guard page."""
    rng = np.random.default_rng(400 + seed)
    pairs = [(name, name) for name in ("u1", "u1", "u2", "u4", "u8", "S3", "V6")]
    pairs += [("u1", "f4"), ("f4", "u1"), ("i2", "f8"), ("f8", "f2")]
    seen = collections.Counter()
    for _ in range(400):
        source, target = map(np.dtype, pairs[rng.integers(len(pairs))])
        shape = [rng.integers(2, rng.choice([10, 20, 70])) for _ in range(rng.integers(1, 4))]
        steps = [slice(None, None, int(rng.choice([1] * 5 + [-1, -1, 2, -3]))) for _ in shape]
        src = np.empty(shape, source)[tuple(steps)].transpose(rng.permutation(len(shape)))
        if rng.random() < 0.2:
            src = np.broadcast_to(src[..., :1] if rng.random() < 0.5 else src[:1], src.shape)
        layouts = strides_of(src), strides_of(np.empty(src.shape, target))
        unplanned = {"small_copy": 1 << 30, "streamed_copy": 1 << 30}
        scaled = source != target and rng.random() < 0.5
        factors = {"scale": random_factor(rng, src.shape), "shift": -2.5} if scaled else {}
        seen.update(
            check_copy(engine, rng, arenas, src.shape, *layouts, unplanned, **factors).split()
        )
    for word in ("small", "pieces", "transpose", "shuffle", "gather"):
        assert seen[word] >= 5, word


def test_bands(engine, arenas):
    """Runs that start at one place in a line, which they may share with the run before."""
    rng = np.random.default_rng(16)
    streaming = {"streamed_copy": 0, "cached_copy": 0}
    banded = 0
    for _ in range(150):
        dtype = np.dtype(rng.choice(["u2", "u4", "u4", "u8", "c16", "V64", "V80", "V640"]))
        shape = [int(rng.choice([2, 3, 5, 17, 33, 70, 1300])) for _ in range(rng.integers(1, 4))]
        shape.append(max(4, 64 // dtype.itemsize) * int(rng.choice([2, 3, 5, 19, 67])))
        while np.prod(shape) * dtype.itemsize > 1_000_000:
            shape[np.argmax(shape[:-1])] //= 2
        order = rng.permutation(len(shape))
        src = np.empty(np.array(shape)[order], dtype).transpose(np.argsort(order))
        dst = np.empty(shape, dtype)[..., : shape[-1] - rng.choice([0, 0, 0, 1])]
        layouts = strides_of(src[..., :: rng.choice([1, 1, -1])]), strides_of(dst)
        band = {"band": int(rng.choice([64, 128, 192]))}
        banded += "bands" in check_copy(engine, rng, arenas, dst.shape, *layouts, streaming | band)
    assert banded >= 25


def test_short_axes_that_take_two_moves(engine, arenas):
    rng = np.random.default_rng(17)
    pairs = [("u1", "u1"), ("u2", "u2"), ("u1", "f4"), ("f4", "f2")]
    planned_pieces = {"small_copy": 1, "streamed_copy": 1 << 30, "piece": 16384}
    twice = 0
    for _ in range(100):
        source, target = pairs[rng.integers(len(pairs))]
        shape = rng.permutation([*rng.integers(2, 5, 4), *rng.integers(10, 50, 2)])
        src = np.empty(shape, source).transpose(rng.permutation(6))
        layouts = strides_of(src), strides_of(np.empty(src.shape, target))
        scale = random_factor(rng, src.shape) if source != target else None
        factors = {} if scale is None else {"scale": scale}
        twice += "twice" in check_copy(
            engine, rng, arenas, src.shape, *layouts, planned_pieces, **factors
        )
    assert twice >= 15


def test_one_layout_under_other_tunings_and_alignments(engine, arenas):
    """Each has its own plan in the cache."""
    rng = np.random.default_rng(15)
    layouts = strides_of(np.empty((320, 384), "u2").T), strides_of(np.empty((384, 320), "u2"))
    plans = {check_copy(engine, rng, arenas, (384, 320), *layouts) for _ in range(80)}
    assert len(plans) >= 10


def test_transposes_that_narrow_first(engine, arenas):
    rng = np.random.default_rng(12)
    pairs = [("f4", "bfloat16"), (">f4", "f2"), ("i4", "i1"), ("f2", "float8_e5m2"), ("u2", "u1")]
    long_runs = {"src_run": 4096, "largest_tile": 131072}
    plans = []
    for source, target in pairs * 12:
        batch, rows, columns = rng.integers(1, 3), rng.integers(256, 1400), rng.choice([17, 64, 99])
        src = np.empty((batch, columns, rows + rng.choice([0, 50])), source)[..., :rows].mT
        layouts = strides_of(src), strides_of(np.empty(src.shape, target))
        plans.append(check_copy(engine, rng, arenas, src.shape, *layouts, long_runs))
    assert sum("narrowed" in plan for plan in plans) >= 15


def test_scaling_in_place_touches_each_element_once(engine, arenas):
    rng = np.random.default_rng(14)
    for _ in range(150):
        dtype = np.dtype(rng.choice(["f4", "f4", "f8", "f2", "u1", "i2", "i8", ">f4"]))
        shape = random_shape(rng, 30_000)
        layout = random_layout(rng, shape, dtype, may_repeat=False)
        _, values = arenas[0].place(rng, shape, *layout)
        factors = {"scale": random_factor(rng, shape), "shift": 3.0}
        expected, tuning = np.empty(shape, dtype.newbyteorder("=")), random_tuning(rng)
        engine.copyto(expected, values, **factors)
        with tuned(**tuning):
            engine.copyto(values, values, **factors)
        assert_same_values(values.ravel(), expected.ravel(), f"{shape} {layout} {tuning}")
