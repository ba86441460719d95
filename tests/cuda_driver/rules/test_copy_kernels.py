"""The package's kernels, with nothing of its CUDA back end in between."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda_driver.runner import Runner
from support.kernels import KERNELS, check_copy, permutation, random_case

from restride._backends.contract import Placement
from restride._backends.kernels import plan_copy
from restride._core.cast import CastOptions


@pytest.mark.parametrize(("target", "origin"), [("u1", "u1"), ("f2", "f4")])
def test_copies_are_right_and_stay_in_range(gpu, target, origin):
    rng, runner, dtypes = (
        np.random.default_rng(5),
        Runner(gpu),
        (np.dtype(target), np.dtype(origin)),
    )
    cases = [permutation(rng, (70, 131), order, *dtypes, margin=0) for order in ([0, 1], [1, 0])]
    cases += [random_case(rng, 3000, *dtypes, margin=0, is_aligned=True) for _ in range(30)]
    ran = [check_copy(runner, *case, is_cpu=False, few=0) for case in cases[:2]]
    ran += [check_copy(runner, *case, is_cpu=False) for case in cases]
    assert set().union(*ran) == KERNELS[False]


@pytest.mark.test_driver_only
@pytest.mark.parametrize("offsets", [(4, 0), (0, 8)])
def test_a_misaligned_chunk_is_a_fault(gpu, offsets):
    runner, side = Runner(gpu), Placement(np.dtype("u1"), (1,), 0)
    buffers = [runner.upload(np.zeros(80, "u1")) for _ in offsets]
    runner.launch(plan_copy((64,), side, side, CastOptions(), few=0), *buffers, offsets=offsets)
    assert cu.cuCtxSynchronize()[0].name == "CUDA_ERROR_MISALIGNED_ADDRESS"


@pytest.mark.test_driver_only
def test_a_missing_barrier_shows(gpu):
    runner = Runner(gpu, lambda text: text.replace("  BARRIER();", ""))
    case = permutation(np.random.default_rng(5), (70, 131), [1, 0], np.dtype("u1"), np.dtype("u1"))
    with pytest.raises(AssertionError, match=r"\(70, 131\)"):
        check_copy(runner, *case, is_cpu=False, few=0)
