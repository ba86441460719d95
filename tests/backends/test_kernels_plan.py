"""What the planner promises, without a device."""

import math

import numpy as np
import pytest
from support.cells import PATTERNS, case_of
from support.kernels import dense_strides, plan_case

from restride._backends.contract import Placement
from restride._backends.kernels import plan_copy
from restride._backends.kernels.cell import SHIFTED, STRIDED, WHOLE, Cell
from restride._backends.kernels.plan import FEW_ELEMENTS
from restride._core.cast import CastOptions

either_device = pytest.mark.parametrize("is_cpu", [False, True], ids=["gpu", "cpu"])


def plan(shape, order, origin="f2", target="f4", is_cpu=False, few=FEW_ELEMENTS, **options):
    origin, target = np.dtype(origin), np.dtype(target)
    dst = Placement(target, dense_strides(shape, target.itemsize, range(len(shape))), 0)
    src = Placement(origin, dense_strides(shape, origin.itemsize, order), 0)
    return plan_copy(shape, dst, src, CastOptions(**options), is_cpu=is_cpu, few=few)


@either_device
def test_nothing_to_copy_needs_no_launch(is_cpu):
    assert plan((3, 0), (0, 1), is_cpu=is_cpu) == ()
    assert plan((3,), (0,), "V0", "V0", is_cpu) == ()


@either_device
@pytest.mark.parametrize(("origin", "target"), [("u1", "u1"), ("f2", "f4"), ("S12", "S12")])
def test_a_new_shape_needs_no_new_program(origin, target, is_cpu):
    """On a GPU, that holds for small copies. Large ones have a program for each sort of cell."""
    rng = np.random.default_rng(0)
    programs = set()
    for rank in rng.integers(6, size=200):
        shape = tuple(rng.integers(1, 70, rank).tolist())
        launches = plan(shape, rng.permutation(rank), origin, target, is_cpu)
        if is_cpu or math.prod(shape) * np.dtype(target).itemsize < FEW_ELEMENTS:
            programs |= {launch.program for launch in launches}
    assert len(programs) == 1


@pytest.mark.parametrize(
    ("channels", "order", "most"),
    [(1, (0, 1, 2, 3), 2), (3, (0, 2, 3, 1), 3), (1, (0, 1, 3, 2), 16)],
)
def test_large_arrays_of_any_size_share_a_few_programs(channels, order, most):
    rng, programs = np.random.default_rng(0), set()
    for _ in range(200):
        shape = (int(rng.integers(1, 65)), channels, *rng.integers(300, 3000, 2).tolist())
        programs |= {launch.program for launch in plan(shape, order, "u1", "f2")}
    assert len(programs) <= most


def test_casts_that_do_the_same_share_a_program():
    def program(*types, **options):
        return plan((), (), *types, **options)[0].program

    assert program("f4", "f4") == program("i4", "u4") == program("S12", "S12")
    assert program("u1", "f4") == program("u1", "f4", saturate=True, round_to_nearest=True)
    assert program("f4", "f4") != program("f4", "f4", saturate=True)


@pytest.mark.parametrize(
    ("shape", "order", "kernels"),
    [
        ((64, 64), (0, 1), ["copy_packs"]),
        ((1001,), (0,), ["copy_packs", "copy_elements"]),
        ((500, 700), (1, 0), ["copy_tiles"]),
        ((8, 3, 224, 224), (0, 2, 3, 1), ["copy_packs"]),
        ((8, 64, 56, 56), (0, 2, 3, 1), ["copy_tiles"]),
        ((8, 224, 224, 3), (0, 3, 1, 2), ["copy_packs"]),
        ((1000, 3, 3), (0, 2, 1), ["copy_elements"]),
    ],
)
def test_the_kernels_for_a_gpu(shape, order, kernels):
    assert [launch.kernel for launch in plan(shape, order, few=0)] == kernels


def test_the_patterns_reach_every_sort_of_cell():
    rng, cells = np.random.default_rng(0), []
    for pattern in PATTERNS.values():
        (shape, (_, dst), (_, src)), factors = case_of(rng, pattern)
        launches, _ = plan_case(shape, dst, src, CastOptions(), factors, few=0)
        cells.append(launches[0].program.cell)
    packs, tiles = ([cell for cell in cells if bool(cell.x_cells) == t] for t in (False, True))
    for name in Cell._fields:
        assert len({getattr(cell, name) for cell in cells}) > 1, name
    assert {cell.src_access for cell in packs} == {WHOLE, SHIFTED, STRIDED}
    assert {cell.dst_access for cell in packs} == {WHOLE, SHIFTED}
    assert {cell.src_access for cell in tiles} == {WHOLE, SHIFTED, STRIDED}
    assert {cell.dst_access for cell in tiles} == {WHOLE, SHIFTED, STRIDED}


@either_device
@pytest.mark.parametrize("shape", [(2**35 + 3,), (70000, 70001), (2,) * 33, (3,) * 21], ids=len)
def test_huge_copies_stay_within_the_limits_of_drivers(shape, is_cpu):
    launches = plan(shape, range(len(shape))[::-1], "u1", "u1", is_cpu)
    assert 1 < len(launches) <= 4 * math.prod(shape) / 2**30
    for launch in launches:
        assert 0 < launch.groups * launch.group_size < 2**31
        assert len(launch.walk) + 4 * 8 <= 1024


@pytest.mark.parametrize(("origin", "target"), [("O", "O"), ("S4", "S8"), ("M8[s]", "i8")])
def test_other_casts_are_refused(origin, target):
    with pytest.raises(TypeError, match="convert it on the host"):
        plan((3,), (0,), origin, target)
