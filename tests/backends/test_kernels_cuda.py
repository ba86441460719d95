"""The kernels for GPUs on CUDA. The test driver faults on any stray or misaligned access."""

import itertools

import numpy as np
import pytest
from support.cells import PATTERNS, check_pattern
from support.cuda import cuda_devices
from support.kernels import KERNELS, check_copy, permutation, random_case
from support.oracle import all_values, magnitudes_and_midpoints

from restride._backends.contract import Placement

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.fixture(scope="module")
def runner():
    cuda_devices()
    from cuda_driver.calls import Gpu
    from cuda_driver.runner import Runner

    gpu = Gpu(0)
    with gpu.current():
        runner = Runner(gpu)
        yield runner
        runner.free()
    gpu.close()


def test_random_layouts(runner):
    rng, byte = np.random.default_rng(7), np.dtype("u1")
    cases = (random_case(rng, 20000, byte, byte, margin=0) for _ in range(40))
    used = [check_copy(runner, *case, few=0) for case in cases]
    assert set().union(*used) == KERNELS[False]


def test_transposes_around_the_edges_of_tiles(runner):
    rng, dtypes = np.random.default_rng(8), (np.dtype("u1"), np.dtype("u1"))
    for shape in itertools.product([127, 128, 129, 257], [111, 112, 113, 127, 128, 129, 225]):
        assert check_copy(runner, *permutation(rng, shape, (1, 0), *dtypes, 0), few=0) == {
            "copy_tiles"
        }


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_sort_of_cell(runner, pattern):
    assert check_pattern(runner, np.random.default_rng(6), pattern, 6) != {"copy_elements"}


@pytest.mark.parametrize("small", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_casts_that_a_gpu_has_instructions_for(runner, small):
    small, single = np.dtype(small), np.dtype("f4")
    ties = magnitudes_and_midpoints(small)[1].astype(single).view("u4")
    with np.errstate(invalid="ignore"):
        exact = all_values(small).astype(single)
    near = np.concatenate([ties - 1, ties, ties + 1]).view(single)
    singles = np.concatenate([exact, near, -near, [np.inf, -np.inf, 3e38, 1e-45]], dtype=single)
    casts = [(all_values(small), single, False), (singles, small, False), (singles, small, True)]
    for values, target, saturate in casts:
        dst = np.zeros(values.size, target).view("u1"), Placement(target, (target.itemsize,), 0)
        src = values.view("u1"), Placement(values.dtype, values.strides, 0)
        check_copy(runner, values.shape, dst, src, saturate=saturate, few=np.inf)
