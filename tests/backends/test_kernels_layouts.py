"""Any layout on either side, with the kernels for GPUs and those for CPUs."""

import itertools
import math
import mmap

import numpy as np
import pytest
from support.cells import PATTERNS, Pattern, Side, check_pattern
from support.kernels import (
    KERNELS,
    Runner,
    check_copy,
    cl,
    permutation,
    random_case,
    view,
)

from restride._backends.contract import Placement
from restride._backends.kernels import plan_copy, source, walk
from restride._core.cast import CastOptions

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
either_device = pytest.mark.parametrize("is_cpu", [False, True], ids=["gpu", "cpu"])
slow_on_gpu = pytest.mark.parametrize(
    "is_cpu", [pytest.param(False, marks=pytest.mark.slow), True], ids=["gpu", "cpu"]
)

# The everyday tests share one pair, since each new one costs seconds of building.
HALF, SINGLE = np.dtype("float16"), np.dtype("float32")


@pytest.fixture(scope="module")
def runner():
    return Runner()


@either_device
def test_random_layouts(runner, is_cpu):
    rng = np.random.default_rng(0)
    used = set()
    for _ in range(200):
        case = random_case(rng, 30000, SINGLE, HALF, is_aligned=True)
        used |= check_copy(runner, *case, is_cpu=is_cpu)
    for pattern in () if is_cpu else ("cast", "transpose"):  # each of a GPU's cells is a build
        used |= check_pattern(runner, rng, pattern)
    assert used == KERNELS[is_cpu]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_sort_of_cell(runner, pattern):
    assert check_pattern(runner, np.random.default_rng(6), pattern, 12) != {"copy_elements"}


@pytest.mark.parametrize("channels", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_planes_whose_gaps_are_as_wide_as_pixels(runner, channels):
    pattern = Pattern(Side("u1"), Side("u1", "chw", step=channels), channels)
    check_pattern(runner, np.random.default_rng(7), pattern)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_sorts_of_cell(runner, seed):
    """Other random layouts are too small for any kernel with cells."""
    rng = np.random.default_rng(seed)

    def side():
        dtype, order = rng.choice(["u1", "f2", "f4"]), "".join(rng.permutation(list("hwc")))
        backwards = "".join(axis for axis in "hwc" if rng.random() < 0.25)
        step = int(rng.choice([1, 1, 2, 3]))
        return Side(str(dtype), order, backwards, step, rng.choice([0, None]))

    channels, is_ragged = int(rng.integers(1, 5)), rng.random() < 0.5
    check_pattern(runner, rng, Pattern(side(), side(), channels, is_ragged))


@pytest.mark.slow
@either_device
@pytest.mark.parametrize(
    ("origin", "target", "options"),
    [
        ("u1", "f4", {}),
        (">f4", "i2", {"rounding": "nearest"}),
        ("c16", ">c8", {"saturate": True}),
        ("S48", "S48", {}),
        ("c16", "c16", {}),
        ("u1,<f4,S2", "u1,<f4,S2", {}),
    ],
)
def test_random_layouts_at_any_alignment(runner, origin, target, options, is_cpu):
    rng = np.random.default_rng(1)
    for _ in range(150):
        case = random_case(rng, 30000, np.dtype(target), np.dtype(origin))
        check_copy(runner, *case, is_cpu=is_cpu, **options)


@slow_on_gpu
def test_transposes_around_the_edges_of_blocks(runner, is_cpu):
    rng = np.random.default_rng(2)
    for narrow, wide in itertools.product([2, 3, 4, 5, 17, 63, 64, 65], [2, 64, 257, 2049]):
        for shape in ((narrow, wide), (wide, narrow)):
            check_copy(runner, *permutation(rng, shape, (1, 0), SINGLE, HALF), is_cpu=is_cpu)


@either_device
@pytest.mark.parametrize("shape", [(), (1,) * 64, (2, 1, 1, 1) * 16], ids=len)
def test_least_and_greatest_rank(runner, shape, is_cpu):
    rng = np.random.default_rng(3)
    order = range(len(shape))[::-1]
    check_copy(runner, *permutation(rng, shape, order, SINGLE, HALF), is_cpu=is_cpu)


@either_device
def test_a_copy_too_large_for_one_launch(runner, monkeypatch, is_cpu):
    monkeypatch.setattr(walk, "MOST_ELEMENTS", 1000)
    monkeypatch.setattr("support.kernels.plan_copy", plan_copy.__wrapped__)
    rng = np.random.default_rng(4)
    for _ in range(30):
        check_copy(runner, *random_case(rng, 20000, SINGLE, HALF, is_aligned=True), is_cpu=is_cpu)


@slow_on_gpu
def test_offsets_and_strides_past_4_gib(runner, is_cpu):
    # Drivers limit a buffer's size. PoCL works in the host's memory itself, so a short buffer at
    # the start of a sparse mapping reaches all of it.
    far, shape = 2**32, (2, 60, 70)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memories = [
        np.frombuffer(mmap.mmap(-1, 2 * far + 2**20, mmap.MAP_PRIVATE | no_reserve), "uint8")
        for _ in range(2)
    ]
    flags = cl.mem_flags.USE_HOST_PTR
    buffers = [cl.Buffer(runner.context, flags, hostbuf=memory[:4096]) for memory in memories]
    dst = Placement(SINGLE, (far, 288, 4), far + 64)
    used = set()
    layouts = itertools.product([(-far, 144, 2), (-far, 2, 120)], [0, math.inf])
    for seed, (strides, few) in enumerate(layouts):
        src = Placement(HALF, strides, 2 * far + 128)
        values = view(memories[1], shape, src)
        values[...] = np.random.default_rng(seed).random(shape)
        launches = plan_copy(shape, dst, src, CastOptions(), is_cpu=is_cpu, few=few)
        runner.launch(launches, *buffers)
        runner.queue.finish()
        assert np.array_equal(view(memories[0], shape, dst), values)
        used |= {launch.kernel for launch in launches}
    assert used == KERNELS[is_cpu]


LOCATE = """
KERNEL void locate_blocks(GLOBAL i64* numbers, CONSTANT Walk* walk) {
  const Offsets offsets = {0, 0};
  numbers[GROUP_ID] = locate(walk, offsets, (u32)numbers[GROUP_ID]).src;
}
"""


@pytest.mark.slow
def test_division_is_exact_up_to_the_largest_launch(runner):
    byte = Placement(np.dtype("uint8"), (), 0)
    program = plan_copy((), byte, byte, CastOptions())[0].program
    kernel = runner.build(source(program) + LOCATE).locate_blocks
    rng = np.random.default_rng(5)
    for extent in (1, 2, 3, 7, 641, 2**15 + 1, 2**20 - 1, 2**29 - 1, 2**29 + 1, 2**30):
        rows = walk.MOST_ELEMENTS // extent
        region = walk.Region((walk.Axis(extent, 0, 1), walk.Axis(rows, 0, 2**32)), 0, 0)
        starts = np.append(rng.integers(rows, size=499), rows - 1) * extent
        numbers = np.concatenate([starts, starts + extent - 1])
        buffer = runner.upload(numbers)
        packed = runner.upload(np.frombuffer(walk.Walk(region).pack(1), "uint8"))
        kernel(runner.queue, numbers.shape, (1,), buffer, packed)
        expected = (numbers // extent << 32) + numbers % extent
        assert np.array_equal(runner.download(buffer).view("int64"), expected), extent
