"""PyTorch, CuPy, JAX and Numba on a GPU. Numba and two stand-ins run without one."""

import contextlib
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
from support import capsules, cuda, stand_ins
from support.cuda import cuda_devices, run_on_cuda
from support.devices import distinct, filled, values
from support.gpu_library import Array, Import, Stream, current_context, on

import restride as rs

pytestmark = pytest.mark.cuda


class RealPyTorch:
    name = "torch"

    def __init__(self, monkeypatch):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        self.array_type = self.torch.Tensor
        self.new_stream, self.using = self.torch.cuda.Stream, self.torch.cuda.stream
        self.generic_stream_type = self.torch.Stream

    def external(self, stream):
        return self.torch.cuda.ExternalStream(stream.handle, stream.ordinal)

    def _dawdle(self, device):
        with self.torch.cuda.device(device):
            self.torch.cuda._sleep(50_000_000)

    def full(self, value, ordinal):
        array = self.torch.zeros(256, dtype=self.torch.int32, device=ordinal)
        self.fill(array, value)
        return array

    def fill(self, array, value):
        self._dawdle(array.device)
        array.fill_(value)

    def read_later(self, array):
        self._dawdle(array.device)
        twin, stream = array.clone(), self.torch.cuda.current_stream(array.device)
        return lambda: stream.synchronize() or twin.tolist()


class RealCuPy:
    name = "cupy"

    def __init__(self, monkeypatch):
        self.cupy = pytest.importorskip("cupy")
        self.array_type = self.cupy.ndarray

    def new_stream(self, ordinal):
        with self.cupy.cuda.Device(ordinal):
            return self.cupy.cuda.Stream(non_blocking=True)

    def external(self, stream):
        return self.cupy.cuda.ExternalStream(stream.handle, stream.ordinal)

    @contextlib.contextmanager
    def using(self, stream):
        with self.cupy.cuda.Device(stream.device_id), stream:
            yield

    def _current(self, array):
        return Stream(array.device.id, self.cupy.cuda.get_current_stream(array.device.id).ptr or 1)

    def full(self, value, ordinal):
        with self.cupy.cuda.Device(ordinal):
            array = self.cupy.empty(256, "int32")
        self.fill(array, value)
        return array

    def fill(self, array, value):
        self._current(array).fill(array.data.ptr, value)

    def read_later(self, array):
        return self._current(array).read_later(array.data.ptr)


@pytest.fixture(
    params=[
        stand_ins.PyTorch,
        stand_ins.NativePyTorch,
        stand_ins.CuPy,
        pytest.param(RealPyTorch, marks=pytest.mark.gpu),
        pytest.param(RealCuPy, marks=pytest.mark.gpu),
    ],
    ids=lambda kind: kind.__name__,
)
def library(request, monkeypatch):
    yield request.param(monkeypatch)
    rs.synchronize()


@pytest.fixture
def device():
    return cuda_devices()[-1]


@pytest.fixture
def ordinal():
    return len(cuda_devices()) - 1


@pytest.fixture(params=["default stream", "side stream"])
def working(request, library, ordinal):
    is_side = request.param == "side stream"
    with library.using(library.new_stream(ordinal)) if is_side else contextlib.nullcontext():
        yield


def test_an_array_is_read_while_another_gpu_is_current(library, device, ordinal, working):
    array = library.full(7, ordinal)
    with on(0):
        before = current_context()
        tensor = rs.view(array)
        assert (tensor.device, distinct(tensor), current_context()) == (device, {7}, before)


def test_a_view_follows_the_librarys_current_stream(library, ordinal):
    array = library.full(1, ordinal)
    tensor = rs.view(array)
    assert distinct(tensor) == {1}
    with library.using(library.new_stream(ordinal)):
        library.fill(array, 2)
        result = tensor.to(non_blocking=True)
        rs.copyto(tensor, np.int32(3), non_blocking=True)
        assert set(library.read_later(array)()) == {3}
    assert distinct(result) == {2}


def test_an_external_stream_may_be_destroyed_after_an_exchange(library, device, ordinal):
    stream, tensor = Stream(ordinal), filled(device, 1)
    with library.using(library.external(stream)):
        array = getattr(tensor, library.name)()
        view = rs.view(array)
        library.fill(array, 2)
    stream.destroy()
    assert (distinct(view), distinct(tensor)) == ({2}, {2})


def test_an_export_is_ordered_both_ways(library, device, working):
    tensor = filled(device, 0)
    rs.copyto(tensor, np.int32(1), non_blocking=True)
    array = getattr(tensor, library.name)()
    first = library.read_later(array)
    rs.copyto(tensor, np.int32(2), non_blocking=True)
    second = library.read_later(array)
    library.fill(array, 3)
    assert (distinct(tensor), set(first()), set(second())) == ({3}, {1}, {2})
    assert isinstance(tensor.like(array), library.array_type)


def test_an_export_that_copies(library, device, working):
    tensor = filled(device, 1)
    array = getattr(tensor, library.name)(copy=True)
    rs.copyto(tensor, 2)
    assert set(library.read_later(array)()) == {1}


def test_convert_works_as_the_librarys_own_operations(library, device, ordinal, working):
    array, before = library.full(7, ordinal), device.memory_stats()
    result = rs.convert(array)
    library.fill(array, 8)
    assert isinstance(result, library.array_type)
    assert set(library.read_later(result)()) == {7}
    assert device.memory_stats().allocated <= before.allocated


def test_the_librarys_arrays_as_factors(library, ordinal, working):
    array, scale = library.full(7, ordinal), library.full(3, ordinal)
    result = rs.convert(array, scale=scale, shift=1)
    library.fill(scale, 0)
    assert set(library.read_later(result)()) == {22}


def test_the_librarys_arrays_in_trees_stacks_and_prefetch(library, device, ordinal, working):
    arrays = [library.full(value, ordinal) for value in (1, 2, 3)]
    parked, stacked = rs.to(arrays, "cpu", non_blocking=True), rs.stack(arrays, non_blocking=True)
    rs.copyto(arrays, parked[::-1], non_blocking=True)
    assert [set(library.read_later(array)()) for array in arrays] == [{3}, {2}, {1}]
    assert values(stacked)[:, 0].tolist() == [1, 2, 3]
    (batch,) = rs.prefetch([parked], device, kind=library.name)
    assert [set(library.read_later(array)()) for array in batch] == [{1}, {2}, {3}]


@pytest.mark.parametrize("way", ["to", "stack", "load"])
def test_results_of_a_kind_come_from_its_allocator(library, device, working, way, tmp_path):
    data, before = np.full(256, 7, "i4"), device.memory_stats()
    options = {"device": device, "kind": library.name}
    if way == "load":
        np.save(tmp_path / "x.npy", data)
        result = rs.load(tmp_path / "x.npy", **options)
    else:
        result = getattr(rs, way)(
            list(data) if way == "stack" else data, non_blocking=True, **options
        )
    assert isinstance(result, library.array_type)
    assert set(library.read_later(result)()) == {7}
    assert device.memory_stats().allocated <= before.allocated


def test_such_a_result_follows_the_last_use_of_its_block(device, ordinal, monkeypatch):
    library = stand_ins.NativePyTorch(monkeypatch)
    with library.using(library.new_stream(ordinal)):
        library._spares.append(dropped := library.full(1, ordinal))  # its fill is still queued
        result = rs.to(np.full(256, 7, "i4"), device, kind="torch")
        assert result is dropped
        assert set(library.read_later(result)()) == {7}


def test_tied_results_share_pytorchs_block(device, monkeypatch):
    library = stand_ins.NativePyTorch(monkeypatch)
    data = np.arange(512, dtype="i4")
    whole, half = rs.to([data, data[256:]], device, kind="torch", non_blocking=True)
    assert half.data_ptr() == whole.data_ptr() + 1024
    assert library.read_later(half)() == list(range(256, 512))


def test_a_jax_array_can_be_donated_as_soon_as_convert_returns(device, ordinal, monkeypatch):
    jax, memory, exports = pytest.importorskip("jax"), Array(7, ordinal), []

    def export(_, *, stream, **options):
        Stream(ordinal, stream).follow(memory.stream)
        place = {"data": memory.address, "device_type": 2, "device_id": ordinal}
        exports.append(capsules.Handmade(capsules.Legacy, shape=(256,), code=0, **place))
        return exports[-1].capsule

    members = {"__module__": "jax", "__dlpack__": export, "dtype": np.dtype("i4")}
    members |= {"__dlpack_device__": lambda _: (2, ordinal), "is_deleted": lambda _: False}
    array = type("Array", (), members | {"sharding": SimpleNamespace(device_set={0})})()
    stream = Stream(ordinal)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [])
    monkeypatch.setattr(jax.numpy, "from_dlpack", lambda x: x.__dlpack__(stream=stream.handle))
    result = rs.convert(array)
    assert [each.deletions for each in exports] == [1]
    assert stream.distinct(Import(result).address) == {7}


def test_convert_permutes(library, device):
    data = np.arange(24, dtype="i4").reshape(2, 3, 4)
    array = getattr(rs.asarray(data, device=device), library.name)()
    result = rs.view(rs.convert(array, axes=(2, 0, 1), order=(1, 2, 0)))
    assert (result.strides, values(result).tolist()) == (
        (4, 48, 16),
        data.transpose(2, 0, 1).tolist(),
    )


def test_the_librarys_streams_are_taken(library, device, ordinal):
    stream, tensor = library.new_stream(ordinal), filled(device, 1)
    raw = Stream(ordinal, getattr(stream, "cuda_stream", None) or stream.ptr)
    rs.copyto(tensor, np.int32(2), stream=stream, non_blocking=True)
    assert raw.distinct(tensor._storage.address) == {2}
    if ordinal:
        with pytest.raises(ValueError, match="the stream is on cuda:0"):
            tensor.to(stream=library.new_stream(0))


@pytest.mark.parametrize(
    "kind", [stand_ins.PyTorch, pytest.param(RealPyTorch, marks=pytest.mark.gpu)]
)
def test_pytorchs_generic_streams(kind, device, ordinal, monkeypatch):
    torch, generic = pytest.importorskip("torch"), kind(monkeypatch).generic_stream_type
    if not hasattr(generic, "native_handle"):
        pytest.skip("this PyTorch is too old to give their handles")
    stream, tensor = generic(torch.device("cuda", ordinal)), filled(device, 1)
    rs.copyto(tensor, np.int32(2), stream=stream, non_blocking=True)
    assert Stream(ordinal, stream.native_handle).distinct(tensor._storage.address) == {2}
    with pytest.raises(TypeError, match="a CUDA stream object"):
        tensor.to(stream=torch.Stream("cpu"))


def test_what_cupy_is_refused(device, monkeypatch):
    stand_ins.CuPy(monkeypatch)
    with pytest.raises(BufferError, match=r"on cpu.*to\('cuda:0'\)"):
        rs.asarray([1]).cupy()
    with pytest.raises(TypeError, match="CuPy has no dtype float8_e5m2"):
        rs.empty(1, "float8_e5m2", device=device).cupy()
    tensor = filled(device, 1)[::-1]
    assert tensor.cupy(copy=False).strides == (-4,)


def test_jax_is_given_a_copy_that_is_safe_on_its_stream(device, ordinal, monkeypatch):
    jax = pytest.importorskip("jax")
    stream = Stream(ordinal)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [])
    monkeypatch.setattr(jax.numpy, "from_dlpack", lambda x: x.__dlpack__(stream=stream.handle))
    tensor = filled(device, 0)
    rs.copyto(tensor, np.int32(7), non_blocking=True)
    held = Import(tensor.jax())
    assert stream.distinct(held.address) == {7}
    assert held.address != Import(tensor.jax(copy=False)).address == tensor.data_ptr


@pytest.mark.parametrize(("name", "cure"), [("torch", "without CUDA"), ("jax", "CUDA plugin")])
def test_a_library_without_cuda_says_so(device, monkeypatch, name, cure):
    jax, torch = map(pytest.importorskip, ("jax", "torch"))

    def no_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(torch.version, "cuda", None)
    if cuda.is_real:
        monkeypatch.setattr(jax, "local_devices", no_backend)
    with pytest.raises(RuntimeError, match=cure):
        getattr(filled(device, 1), name)()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int64", "bool"])
def test_pytorch_dtypes_and_its_own_importers(device, ordinal, dtype):
    torch = RealPyTorch(None).torch
    source = torch.rand(65, 33, 3, device=ordinal) * 100
    expected = source.permute(2, 0, 1).to(getattr(torch, dtype)).contiguous()
    result = rs.convert(source, dtype, axes=(2, 0, 1))
    assert torch.equal(result.view(torch.uint8), expected.view(torch.uint8))
    tensor = rs.view(source).to(dtype=dtype, axes=(2, 0, 1), non_blocking=True)
    assert torch.equal(torch.from_dlpack(tensor).view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.gpu
def test_pytorch_on_the_last_gpu_opens_no_other(ordinal):
    RealPyTorch(None)
    code = f"""
        import torch, restride as rs
        from support.gpu_library import has_context

        x = torch.ones(64, 64, device={ordinal})
        opened = [has_context(i) for i in range({ordinal})]
        assert rs.view(rs.convert(x.T, "float16")).to("cpu", non_blocking=True).numpy().all()
        assert rs.view(x).to().torch().device == x.device
        assert opened == [has_context(i) for i in range({ordinal})]
    """
    run_on_cuda(code)


@pytest.mark.gpu
def test_a_pytorch_graph_capture_is_refused():
    torch = RealPyTorch(None).torch
    x = torch.ones(8, device=0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(RuntimeError, match="capturing a CUDA graph"):
            rs.convert(x, "float16")


@pytest.mark.gpu
def test_cupys_own_importers_and_managed_memory():
    cupy, device = pytest.importorskip("cupy"), cuda_devices()[0]
    for take in (cupy.asarray, cupy.from_dlpack):
        tensor = rs.view(np.arange(256, dtype="i4")).to(device, non_blocking=True)
        assert take(tensor).get().tolist() == list(range(256))
    managed = cupy.ndarray(256, "i4", cupy.cuda.malloc_managed(1024))
    managed.fill(7)
    assert distinct(rs.view(managed)) == {7}


@pytest.mark.gpu
def test_jax(device, ordinal):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    ones = jax.device_put(np.ones((2048, 2048), "f4"), jax.devices()[ordinal])
    product = ones @ ones
    result = rs.convert(product, "float16", axes=(1, 0))
    assert (result.devices(), result.dtype) == (ones.devices(), np.float16)
    assert (np.asarray(result) == 2048).all()
    tensor = rs.view(product)
    assert (tensor.device, tensor.readonly, tensor[5, 7].item()) == (device, True, 2048)
    assert tensor.jax().unsafe_buffer_pointer() == product.unsafe_buffer_pointer()
    assert rs.view(np.full(9, 3, "f4")).to(device, non_blocking=True).jax().sum() == 27


@pytest.mark.slow
def test_numba():
    """The real one, on the test driver too: its copies need only the driver."""
    if importlib.util.find_spec("numba") is None:
        pytest.skip("Numba is missing: pip install numba")
    cuda_devices()
    code = """
        import numpy as np, restride as rs
        from numba import cuda

        def fetch(array):
            result = array.copy_to_host()  # on the array's own stream
            array.stream.synchronize()
            return result

        data = np.arange(1 << 16, dtype="f4")
        array = cuda.to_device(data, stream=cuda.stream())
        assert (rs.view(array).to("cpu").numpy() == data).all()
        rs.copyto(array, data[::-1], non_blocking=True)
        assert (fetch(array) == data[::-1]).all()
        tensor = rs.view(data).to("cuda:0", non_blocking=True)
        assert (fetch(cuda.as_cuda_array(tensor)) == data).all()
    """
    run_on_cuda(code)
