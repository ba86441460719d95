"""The parts of PyTorch and CuPy that Restride uses on a GPU, for drivers that cannot run them.

tests/interop/test_gpu_libraries.py runs the same checks on the real ones.
"""

import contextlib
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from support import capsules
from support.gpu_library import Array, Import, Stream, current_context, ok, on


class Library:
    """Its arrays are one-dimensional int32, or views of that."""

    def __init__(self):
        self._current = {}

    def current(self, ordinal):
        return self._current.get(ordinal) or Stream(ordinal, 1)

    @contextlib.contextmanager
    def using(self, stream):
        self._current[stream.ordinal] = stream
        try:
            yield
        finally:
            del self._current[stream.ordinal]

    def full(self, value, ordinal):
        memory = Array(value, ordinal, stream=self.current(ordinal))
        return self.wrap(memory.address, (256,), (4,), ordinal)

    def allocate(self, shape, strides, ordinal):
        with on(ordinal) as driver:
            return self.wrap(
                int(ok(driver.cuMemAlloc(4 * math.prod(shape)))), shape, strides, ordinal
            )

    def from_dlpack(self, capsule):
        held = Import(capsule)
        struct = held.struct
        assert struct.device_type == 2
        shape, steps = struct.shape[: struct.ndim], struct.strides[: struct.ndim]
        return self.wrap(held.address, tuple(shape), tuple(4 * s for s in steps), struct.device_id)

    def wrap(self, address, shape, strides, ordinal):
        array = self.array_type()
        array.address, array.shape, array.strides = address, shape, strides
        array.device = SimpleNamespace(id=ordinal, index=ordinal)
        return array

    def fill(self, array, value):
        self.current(array.device.id).fill(array.address, value)

    def read_later(self, array):
        return self.current(array.device.id).read_later(array.address)

    def external(self, stream):
        """A stream that the library uses but does not own."""
        stream.is_external = True
        return stream

    def new_stream(self, ordinal):
        stream = self.stream_type()
        stream.ordinal = stream.device_id = ordinal
        stream.device = SimpleNamespace(index=ordinal)
        stream.handle = stream.ptr = stream.cuda_stream = Stream(ordinal).handle
        return stream


class _Works(Stream):
    __cuda_stream__ = None  # older releases have none

    def __init__(self):
        pass


class CuPy(Library):
    name = "cupy"

    def __init__(self, monkeypatch):
        super().__init__()
        library = self

        class ndarray:
            __module__ = "cupy"

            @property
            def __cuda_array_interface__(self):
                layout = {"shape": self.shape, "strides": self.strides, "typestr": "<i4"}
                return {"version": 3, "data": (self.address, False), "stream": 1, **layout}

            def transpose(self, axes):
                layout = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
                return library.wrap(self.address, *layout, self.device.id)

        def empty(shape, dtype):
            assert current_context()
            from cuda.bindings import driver

            ordinal = int(ok(driver.cuCtxGetDevice()))
            return self.allocate(shape, np.empty(shape, dtype).strides, ordinal)

        def get_current_stream(ordinal):
            stream = self.current(ordinal)
            kind = SimpleNamespace if hasattr(stream, "is_external") else Owned
            return kind(ptr=0 if stream.handle == 1 else stream.handle)

        class Owned(SimpleNamespace):
            pass

        self.array_type = ndarray
        self.stream_type = type("Stream", (_Works,), {"__module__": "cupy.cuda.stream"})
        module = SimpleNamespace(__version__="13.6.0", empty=empty, from_dlpack=self.from_dlpack)
        module.cuda = SimpleNamespace(get_current_stream=get_current_stream, Stream=Owned)
        monkeypatch.setitem(sys.modules, "cupy", module)


class PyTorch(Library):
    name = "torch"

    def __init__(self, monkeypatch):
        torch = pytest.importorskip("torch")
        super().__init__()

        class Tensor:
            __module__ = "torch"
            is_cuda, requires_grad, dtype = True, False, torch.int32
            is_conj = is_neg = staticmethod(lambda: False)

            def detach(self):
                return self

            def untyped_storage(self):
                return SimpleNamespace(nbytes=lambda: 1024)

        def to_dlpack(x):
            layout = {"shape": x.shape, "strides": [stride // 4 for stride in x.strides]}
            place = {"data": x.address, "device_type": 2, "device_id": x.device.index}
            return capsules.Handmade(capsules.Legacy, code=0, **layout, **place).capsule

        def empty_strided(shape, steps, *, dtype, device):
            assert dtype is torch.int32
            return self.allocate(shape, tuple(4 * step for step in steps), device.index)

        def current_stream(ordinal):
            stream = self.current(ordinal)
            handle = 0 if stream.handle == 1 else stream.handle
            number = handle if hasattr(stream, "is_external") else handle and 3
            return SimpleNamespace(cuda_stream=handle, stream_id=number)

        class GenericStream:
            __module__, native_handle = "torch", None

            def __init__(self, device):
                self.device, self.native_handle = device, Stream(device.index).handle

        self.array_type, self.generic_stream_type = Tensor, GenericStream
        self.stream_type = type("Stream", (_Works,), {"__module__": "torch.cuda.streams"})
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
        monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", to_dlpack)
        monkeypatch.setattr(torch.autograd.graph, "increment_version", lambda x: None)
        monkeypatch.setattr(torch, "from_dlpack", self.from_dlpack)
        monkeypatch.setattr(torch, "empty_strided", empty_strided)


class NativePyTorch(PyTorch):
    """Real tensors over the driver's memory, which Restride reads natively. They cannot compute."""

    def __init__(self, monkeypatch):
        torch = self._torch = pytest.importorskip("torch")
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            pytest.skip("this PyTorch is too old to be read natively")
        count_writes = torch.autograd.graph.increment_version
        super().__init__(monkeypatch)
        self.array_type, self._spares = torch.Tensor, []

        def empty_strided(shape, steps, *, dtype, device):
            if self._spares:
                return self._spares.pop()
            with on(device.index) as driver:
                address = int(ok(driver.cuMemAlloc(dtype.itemsize * math.prod(shape))))
            strides = [dtype.itemsize * step for step in steps]
            return self.wrap(address, shape, strides, device.index, dtype)

        def raw_stream(ordinal):
            return torch.cuda.current_stream(ordinal).cuda_stream

        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw_stream, raising=False)
        monkeypatch.setattr(torch.autograd.graph, "increment_version", count_writes)
        monkeypatch.setattr(torch, "empty_strided", empty_strided)

    def allocate_ahead(self, like, count):
        """As PyTorch's cache does, so that the next allocations do not call the driver."""
        layout, options = (like.shape, like.stride()), {"dtype": like.dtype, "device": like.device}
        self._spares = [self._torch.empty_strided(*layout, **options) for _ in range(count)]

    def wrap(self, address, shape, strides, ordinal, dtype=None):
        dtype = dtype or self._torch.int32
        made = capsules.Handmade(
            shape=shape,
            strides=[stride // dtype.itemsize for stride in strides],
            data=address,
            device_type=2,
            device_id=ordinal,
            code=2 if dtype.is_floating_point else 0,
            bits=8 * dtype.itemsize,
            deleter=capsules.Deleter(),
        )
        return self._torch._C._from_dlpack(made.capsule)

    def fill(self, array, value):
        self.current(array.device.index).fill(array.data_ptr(), value)

    def read_later(self, array):
        return self.current(array.device.index).read_later(array.data_ptr())
