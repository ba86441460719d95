"""Runs the package's kernels on CUDA, as `support.kernels.Runner` does on OpenCL."""

import numpy as np
from cuda.bindings import driver as cu

from cuda_driver.calls import LEGACY, launch, ok
from restride._backends.kernels import pack_offsets, source


class Runner:
    def __init__(self, gpu, edit=lambda text: text):
        self.gpu, self.edit, self.kernels = gpu, edit, {}
        self.buffers = []

    def upload(self, array):
        address = ok(cu.cuMemAlloc(array.nbytes))
        ok(cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        self.buffers.append(address)
        return address

    def free(self):
        while self.buffers:
            ok(cu.cuMemFree(self.buffers.pop()))

    def download(self, address):
        result = np.empty(ok(cu.cuMemGetAddressRange(address))[1], "uint8")
        ok(cu.cuMemcpyDtoH(result.ctypes.data, address, result.nbytes))
        return result

    def launch(self, launches, *buffers, offsets):
        for program, name, walk, groups, threads in launches:
            if (program, name) not in self.kernels:
                self.kernels[program, name] = self.gpu.kernel(self.edit(source(program)), name)
            shape = {"groups": (groups, 1, 1), "threads": (threads, 1, 1)}
            values = *buffers, walk, pack_offsets(offsets)
            ok(launch(self.kernels[program, name], LEGACY, *values, **shape))
