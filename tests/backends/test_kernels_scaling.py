"""Scale and shift in the kernels give the host's bits, whatever arithmetic the device has."""

import numpy as np
import pytest
from support.cells import Pattern, Side, check_pattern
from support.kernels import KERNELS, Runner, check_scaled, permutation, random_case
from support.oracle import assert_same_values

from restride._backends.contract import Placement
from restride._backends.kernels import plan_copy, source
from restride._core.cast import CastOptions

either_device = pytest.mark.parametrize("is_cpu", [False, True], ids=["gpu", "cpu"])
BYTE, SINGLE = np.dtype("uint8"), np.dtype("float32")


@pytest.fixture(scope="module")
def runner():
    return Runner()


@pytest.mark.parametrize("is_cpu", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_random_layouts_and_factors(runner, is_cpu):
    rng = np.random.default_rng(0)
    used = set()
    for _ in range(150):
        case = random_case(rng, 20000, SINGLE, BYTE, is_aligned=True)
        used |= check_scaled(runner, rng, *case, is_cpu=is_cpu)
    for order in () if is_cpu else ("hwc", "whc"):
        used |= check_pattern(runner, rng, Pattern(Side("u1", order), Side("f4"), factors="hw"))
    assert used == KERNELS[is_cpu]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("origin", "target", "is_cpu", "options"),
    [
        ("float8_e4m3fn", "bfloat16", False, {}),
        (">f4", "float8_e4m3fn", True, {"saturate": True}),
        ("i4", ">i2", False, {"rounding": "nearest"}),
        ("bool", "f8", True, {}),
    ],
)
def test_other_types_at_any_alignment(runner, origin, target, is_cpu, options):
    rng = np.random.default_rng(1)
    for _ in range(40):
        case = random_case(rng, 5000, np.dtype(target), np.dtype(origin))
        check_scaled(runner, rng, *case, is_cpu=is_cpu, **options)


def test_more_axes_than_one_launch_takes(runner):
    rng = np.random.default_rng(2)
    case = permutation(rng, (2,) * 20, range(20)[::-1], SINGLE, BYTE)
    check_scaled(runner, rng, *case, is_cpu=False)


@either_device
def test_factors_are_arguments_that_fit_every_driver(is_cpu):
    programs = set()
    for shape in [(5,), (70, 300), (2,) * 22]:
        strides = tuple(4 * 3**axis for axis in range(len(shape)))
        side = Placement(SINGLE, strides, 0)
        factors = (side._replace(strides=strides[::-1]), side._replace(offset=64))
        for launch in plan_copy(shape, side, side, CastOptions(), is_cpu=is_cpu, factors=factors):
            programs.add(launch.program._replace(cell=None))
            assert len(launch.walk) + 7 * 8 <= 1024
    assert len(programs) == 1


ARITHMETIC = """
KERNEL void arithmetic(GLOBAL WORK* out, GLOBAL const WORK* in, u32 count) {
  for (u32 i = 0; i < count; ++i) {
    const WORK a = in[i], b = in[count + i], c = in[2 * count + i];
    out[i] = product(a, b);
    out[count + i] = sum(a, c);
    out[2 * count + i] = sum(product(a, b), c);
  }
}
"""


def hard_operands(dtype, count=60000):
    """Few digits make ties, and near exponents make sums cancel and products underflow."""
    rng, info, bits = np.random.default_rng(3), np.finfo(dtype), f"u{dtype.itemsize}"
    noise = np.frombuffer(rng.bytes(3 * count * dtype.itemsize), bits).reshape(3, count)
    dropped = rng.integers(info.nmant + 1, size=noise.shape).astype(bits)
    a, b, c = (noise >> dropped << dropped).view(dtype)
    edges = [0, np.inf, np.nan, 1, 0.5, info.max, info.tiny, info.smallest_subnormal, 1 - info.eps]
    edges = np.array(edges + [-edge for edge in edges], dtype)
    near = np.ldexp(np.frexp(c)[0], np.frexp(a)[1] + rng.integers(-60, 3, count, "i4"))
    tiny = np.ldexp(
        np.frexp(b)[0], info.minexp - np.frexp(a)[1] - rng.integers(-3, 60, count, "i4")
    )
    subnormal = (noise >> (info.nexp + dropped // 2)).view(dtype) * rng.choice(
        edges[[3, 12]], count
    )
    sets = [
        (a, b, c),
        (a, tiny, near),
        (a, b, -(a * b)),
        subnormal,
        (subnormal[0], b, -subnormal[1]),
    ]
    return np.concatenate([*sets, np.reshape(np.meshgrid(edges, edges, edges), (3, -1))], 1)


@pytest.mark.parametrize(
    ("dtype", "lacks", "options"),
    [
        ("f4", {"has_subnormals": False}, ["-cl-denorms-are-zero"]),
        ("f8", {"has_float64": False}, []),
        pytest.param("f4", {}, [], marks=pytest.mark.slow),
        pytest.param("f8", {}, [], marks=pytest.mark.slow),
    ],
)
def test_arithmetic_is_the_hosts(runner, dtype, lacks, options):
    dtype = np.dtype(dtype)
    side = Placement(dtype, (), 0)
    (launch,) = plan_copy((), side, side, CastOptions(), is_cpu=True, factors=(side, side))
    text = source(launch.program, **lacks) + ARITHMETIC
    if "has_float64" in lacks:  # this driver has it, so make its use an error
        text = "#undef as_double\n#define as_double no_float64\n" + text
    kernel = runner.build(text, *options).arithmetic
    with np.errstate(all="ignore"):
        a, b, c = operands = hard_operands(dtype)
        expected = np.concatenate([a * b, a + c, a * b + c])
    result = runner.allocate(expected.nbytes)
    kernel(runner.queue, (1,), (1,), result, runner.upload(operands), np.uint32(a.size))
    assert_same_values(runner.download(result).view(dtype), expected)
