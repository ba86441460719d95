"""The package's kernels, with nothing of its CUDA back end in between."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda_driver.calls import LEGACY, launch, ok
from support.kernels import KERNELS, check_copy, permutation, random_case

from restride._backends.kernels import pack_offsets, source


class Runner:
    def __init__(self, gpu, edit=lambda text: text):
        self.gpu, self.edit, self.kernels = gpu, edit, {}

    def upload(self, array):
        address = ok(cu.cuMemAlloc(array.nbytes))
        ok(cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        return address

    def download(self, address):
        result = np.empty(ok(cu.cuMemGetAddressRange(address))[1], "uint8")
        ok(cu.cuMemcpyDtoH(result.ctypes.data, address, result.nbytes))
        return result

    def launch(self, launches, dst, src, offsets):
        for program, name, walk, groups, threads in launches:
            if (program, name) not in self.kernels:
                self.kernels[program, name] = self.gpu.kernel(self.edit(source(program)), name)
            shape = {"groups": (groups, 1, 1), "threads": (threads, 1, 1)}
            values = dst, src, walk, pack_offsets(offsets)
            ok(launch(self.kernels[program, name], LEGACY, *values, **shape))


@pytest.mark.parametrize(("target", "origin"), [("u1", "u1"), ("f2", "f4")])
def test_copies_are_right_and_stay_in_range(gpu, target, origin):
    rng, runner, dtypes = (
        np.random.default_rng(5),
        Runner(gpu),
        (np.dtype(target), np.dtype(origin)),
    )
    cases = [permutation(rng, (70, 131), order, *dtypes, margin=0) for order in ([0, 1], [1, 0])]
    cases += [random_case(rng, 3000, *dtypes, margin=0, is_aligned=True) for _ in range(30)]
    ran = [check_copy(runner, *case, is_cpu=False) for case in cases]
    assert set().union(*ran) == KERNELS[False]


@pytest.mark.test_driver_only
def test_a_missing_barrier_shows(gpu):
    runner = Runner(gpu, lambda text: text.replace("  BARRIER();", ""))
    case = permutation(np.random.default_rng(5), (70, 131), [1, 0], np.dtype("u1"), np.dtype("u1"))
    with pytest.raises(AssertionError, match=r"\(70, 131\)"):
        check_copy(runner, *case, is_cpu=False)
