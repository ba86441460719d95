import pytest
from support.engines import FOREIGN_ISAS, using_isa
from support.quantizing import EmulatedKernels

from restride._core import _native
from restride._quantize import host


@pytest.fixture(scope="session")
def emulated_kernels():
    started = {}
    yield started
    for kernels in started.values():
        kernels.server.communicate()


@pytest.fixture(
    params=[
        *_native.supported_isas(),
        *(pytest.param(isa, marks=pytest.mark.foreign) for isa in FOREIGN_ISAS),
    ]
)
def isa(request, emulated_kernels, monkeypatch):
    """Makes `quantize` and `dequantize` run on each instruction set in turn."""
    name = request.param
    if name in FOREIGN_ISAS:
        if name not in emulated_kernels:
            emulated_kernels[name] = EmulatedKernels(name)
        monkeypatch.setattr(host, "_native", emulated_kernels[name])
        yield name
    else:
        with using_isa(name):
            yield name
