"""`dequantize` on a device: the host's bits, few bytes on the bus, and no races."""

from pathlib import Path

import cuda_driver
import numpy as np
import pytest
from support import stand_ins
from support.cuda import cu, cuda_devices
from support.decoding import (
    check_dense,
    check_random_case,
    on_device,
    random_quantized,
    with_parts,
)
from support.devices import drain, fail_next, gates, opencl_devices, values
from support.gpu_library import Array
from support.models import FP8, block_float8, write_model
from support.oracle import assert_same_values
from support.system import run_python

import restride as rs
from restride._backends.contract import Placement
from restride._files import filling, loading
from restride._quantize import device as decoding
from restride._quantize import kernel
from restride._quantize.schemes import OFFSET_INT4, SCHEMES
from restride._runtime.device import context_of

ON_CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])


@pytest.fixture(params=["opencl", ON_CUDA])
def device(request):
    yield (cuda_devices if request.param == "cuda" else opencl_devices)()[0]
    rs.synchronize()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def traffic(device, monkeypatch):
    """The bytes that go up to the device and come down from it."""
    backend, counts = context_of(device).backend, {"up": 0, "down": 0}
    upload, download = backend.upload, backend.download

    def up(queue, dst, offset, src):
        counts["up"] += src.nbytes
        return upload(queue, dst, offset, src)

    def down(queue, dst, src, offset):
        counts["down"] += dst.nbytes
        return download(queue, dst, src, offset)

    monkeypatch.setattr(backend, "upload", up)
    monkeypatch.setattr(backend, "download", down)
    return counts


def int8(code, scale, zero=0):
    """256 values of `(code - zero) * scale`. One build serves every test that uses it."""
    scales, zeros = np.full(8, scale, "f4"), np.full(8, zero, "f4")
    return rs.Quantized("int8", (256,), np.full(256, code, "i1"), scales, block=(32,), zeros=zeros)


def distinct(x):
    return set(values(rs.view(x)).ravel().tolist())


# Values


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_gives_the_hosts_bits(device, rng, name):
    block = None if SCHEMES[name].block else (8, 128)
    check_dense(random_quantized(rng, name, (44, 768), block), device, "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "nvfp4", "q5_0", "q6_k"])
def test_any_blocks_dtypes_strides_and_alignment(device, name):
    rng = np.random.default_rng([*name.encode(), *str(device).encode()])
    for _ in range(1 if SCHEMES[name].block else 2):
        check_random_case(rng, name, device)


@pytest.mark.slow
def test_a_transpose_is_one_launch(device, rng, monkeypatch):
    q = random_quantized(rng, "mxfp4", (3, 136, 96))
    backend, launches = context_of(device).backend, []
    launch = backend.launch
    monkeypatch.setattr(backend, "launch", lambda *given: launches.append(1) or launch(*given))
    check_dense(q, device, "float16", (0, 2, 1))
    assert len(launches) == 1


@pytest.mark.slow
def test_codes_with_an_offset_and_indices_of_64_bits(device, rng, monkeypatch):
    monkeypatch.setitem(SCHEMES, "int4", OFFSET_INT4)
    monkeypatch.setattr(kernel, "_MOST_IN_32_BITS", 0)
    q = random_quantized(rng, "int4", (5, 7, 48), (2, 3, 16), zeros="i1")
    check_dense(q, device, "float32")


def test_an_array_of_over_2_to_the_31_threads_gets_wide_indices():
    def index_for(rows):
        sides = [Placement(np.dtype(t), (65537 * s, s), 0) for t, s in (("f2", 2), ("i1", 1))]
        scales = [Placement(np.dtype("f4"), (4, 0), 0)] * 2
        arguments = SCHEMES["int8"], (rows, 65537), (1, 65537), False, False, *sides, *scales
        return dict(kernel.plan_decoding(*arguments)[0].program.constants)["INDEX"]

    assert (index_for(32765), index_for(32769)) == ("u32", "u64")


@pytest.mark.slow
def test_a_device_that_flushes_subnormals_and_has_small_groups(rng, monkeypatch):
    import pyopencl as cl

    device, build = opencl_devices()[1], cl.Program.build
    backend = context_of(device).backend
    monkeypatch.setattr(cl.Program, "build", lambda self: build(self, ["-cl-denorms-are-zero"]))
    monkeypatch.setitem(backend._arithmetic, "has_subnormals", False)
    monkeypatch.setattr(backend, "_most_threads", 48)
    check_dense(random_quantized(rng, "mxfp4", (255, 1024)), device, "float32")


@pytest.mark.slow
def test_the_real_nvrtc_needs_no_scratch_memory_for_any_scheme():
    cu()
    code = """
        import numpy as np, pytest
        from support.decoding import SCHEMES, plan_dense, random_quantized
        from restride._backends import kernels
        from restride._backends.contract import DriverError
        from restride._backends.cuda import compiler

        def build(architecture, name, axes=None, *more, **options):
            version, usual = compiler.options_for(architecture)
            assert version[1] < 999  # not the stand-in
            q = random_quantized(np.random.default_rng(0), name, (64, 256), **options)
            (launch,) = plan_dense(q, "bfloat16", axes)[1]
            strict = ["--ptxas-options=-warn-lmem-usage", "--ptxas-options=-Werror"]
            compiler.compile_image(kernels.source(launch.program), [*usual, *strict, *more])

        for name in SCHEMES:
            build(90, name)
        for architecture in (75, 90):
            build(architecture, "q5_k", (1, 0))
            build(architecture, "fp8", (1, 0), block=(1, 1), zeros="f2")
        with pytest.raises(DriverError, match="(?i)local memory"):
            build(90, "q5_k", (1, 0), "--maxrregcount=24")
    """
    path = str(Path(__file__).parents[1])
    run_python(code, **cuda_driver.environment_without_driver() | {"PYTHONPATH": path})


def test_empty_arrays(device):
    q = on_device(rs.quantize(np.empty((0, 32), "f4"), "mxfp4"), device)
    found = rs.dequantize(q, axes=(1, 0))
    assert (found.shape, found.device) == ((32, 0), device)


def test_out_may_overlap_the_parts(device):
    memory = rs.view(np.zeros(1024, "i1")).to(device)
    q = on_device(int8(0, 0.5), device)
    rs.copyto(memory[:256], (codes := np.arange(-128, 128, dtype="i1")))
    q = rs.Quantized("int8", (256,), memory[:256], q.scales, block=(32,), zeros=q.zeros)
    out = decoding.relaid(memory, (256,), None, 0, np.dtype("f4"))
    assert np.array_equal(values(rs.dequantize(q, out=out)), codes / 2)


# Bytes on the bus


def test_nothing_crosses_the_bus(device, traffic):
    q = on_device(int8(3, 2.0, 1), device)
    traffic["up"] = 0
    found = rs.dequantize(q)
    rs.synchronize()
    assert traffic == {"up": 0, "down": 0}
    assert distinct(found) == {4}


def test_parts_on_the_host_cross_as_they_are_packed(device, traffic):
    q, out = int8(3, 2.0), rs.empty(256, "f4", device=device)
    rs.dequantize(q, out=out)
    q.data[:] = q.scales[:] = 0  # the call has finished with them
    assert (distinct(out), traffic["up"]) == ({6}, q.nbytes)


@pytest.mark.slow
@pytest.mark.parametrize("most_memory", [2**24, 2**12])
def test_loading_sends_only_the_packed_bytes(device, traffic, tmp_path, monkeypatch, most_memory):
    arrays, true = block_float8((400, 320))
    write_model(tmp_path, arrays, quantization_config=FP8)
    for module in (loading, filling):
        monkeypatch.setattr(module, "MAX_MEMORY", most_memory)
    stored = sum(array.nbytes for array in arrays.values())
    loaded = rs.load(tmp_path, device=device, dequantize=True)
    assert traffic["up"] == stored
    assert_same_values(values(loaded["l.weight"]), true)
    target = {name: rs.empty(x.shape, "f4", device=device) for name, x in loaded.items()}
    rs.load_into(target, tmp_path)
    assert traffic["up"] == 2 * stored
    assert_same_values(values(target["l.weight"]), true)


@pytest.mark.slow
def test_loading_transposes_and_saturates_on_the_device(device, rng, traffic, tmp_path):
    q = random_quantized(rng, "mxfp4", (3, 136, 96))
    blocks = q.data.reshape(3, 136, 3, 16)
    write_model(tmp_path, {"e.up_blocks": blocks, "e.up_scales": q.scales.view("u1")})
    target = {"e.up": rs.empty((3, 96, 136), "f2", device=device)}
    rs.load_into(target, tmp_path)
    assert traffic["up"] == q.nbytes
    assert_same_values(values(target["e.up"]), rs.dequantize(q, "f2", axes=(0, 2, 1)))
    options = {"dtype": "f2", "saturate": True, "dequantize": True}
    found = rs.load(tmp_path, device=device, **options)["e.up"]
    assert traffic["up"] == 2 * q.nbytes
    assert_same_values(values(found), rs.load(tmp_path, kind="numpy", **options)["e.up"])


@pytest.mark.slow
def test_loading_holds_one_block_of_codes(device, tmp_path, monkeypatch):
    arrays, _ = block_float8((1280, 320))
    write_model(tmp_path, {k: arrays[k] for k in arrays if "weight" in k}, quantization_config=FP8)
    monkeypatch.setattr(filling, "MAX_MEMORY", 2**12)
    target, held, copy = (
        {"l.weight": rs.empty((1280, 320), "f4", device=device)},
        [],
        decoding.new_copy,
    )

    def watched(*arguments):
        held.append(device.memory_stats().allocated)
        return copy(*arguments)

    monkeypatch.setattr(decoding, "new_copy", watched)
    with gates():
        rs.load_into(target, tmp_path)
    assert len(held) == 20
    assert max(held) - held[0] < 2 * 128 * 320


# No races


@pytest.mark.parametrize(("part", "expected"), [("data", 10), ("scales", 15), ("zeros", -4)])
def test_it_follows_a_write_to_each_part(device, part, expected):
    q, other = on_device(int8(3, 2.0), device), rs.Stream(device)
    fives = getattr(on_device(int8(5, 5, 5), device), part)
    rs.dequantize(q)
    with gates() as gate:
        gate(other)
        rs.copyto(getattr(q, part), fives, stream=other, non_blocking=True)
        found = rs.dequantize(q)
        drain(device)
        assert not found.is_ready
        assert distinct(found) == {expected}


@pytest.mark.parametrize("part", ["data", "scales", "zeros"])
def test_a_later_write_to_each_part_follows_it(device, part):
    q, other = on_device(int8(3, 2.0), device), rs.Stream(device)
    fives = getattr(on_device(int8(5, 5, 5), device), part)
    with gates() as gate:
        gate(device)
        found = rs.dequantize(q)
        event = rs.copyto(getattr(q, part), fives, stream=other, non_blocking=True)
        drain(other)
        assert not event.is_done
        assert distinct(found) == {6}


def test_it_follows_the_reads_of_out_and_outlives_its_parts(device):
    out, other = rs.dequantize(on_device(int8(1, 1), device)), rs.Stream(device)
    q = on_device(int8(3, 2.0), device)
    with gates() as gate:
        gate(other)
        earlier = out.to(stream=other, non_blocking=True)
        rs.dequantize(q, out=out)
        del q
        third = rs.Stream(device)
        with_parts(int8(9, 9, 1), lambda x: rs.view(x).to(device, stream=third))
        assert (distinct(earlier), distinct(out)) == ({1}, {6})


def test_a_failure_spreads_to_the_result_and_ends_when_it_is_overwritten(device):
    q, good = (on_device(int8(3, 2.0), device) for _ in range(2))
    other = rs.Stream(device)
    fire = fail_next(other)
    rs.copyto(q.zeros, good.zeros, stream=other, non_blocking=True)
    fire()
    with pytest.raises(RuntimeError):
        other.synchronize()
    found = rs.dequantize(q)
    with pytest.raises(RuntimeError, match="failed"):
        values(found)
    assert distinct(rs.dequantize(good, out=found)) == {6}


@pytest.mark.cuda
@pytest.mark.slow
def test_it_is_ordered_both_ways_with_other_libraries_streams():
    def bits(number):
        return int(np.float32(number).view("i4"))

    q = on_device(int8(3, 0), cuda_devices()[0])
    scales, out = Array(bits(2), count=8), Array(bits(1))
    floats = [x.interface(typestr="<f4") for x in (scales, out)]
    q = rs.Quantized("int8", (256,), q.data, floats[0], block=(32,), zeros=q.zeros)
    rs.dequantize(q, out=floats[1])
    scales.fill(bits(100))
    scales.stream.synchronize()
    assert set(out.read_later()()) == {bits(6)}


@pytest.mark.cuda
@pytest.mark.slow
def test_a_new_result_is_the_librarys_own_and_on_its_current_stream(monkeypatch):
    cuda_devices()
    library = stand_ins.CuPy(monkeypatch)
    of_int32 = library.array_type.__cuda_array_interface__.fget
    retyped = property(lambda x: of_int32(x) | {"typestr": getattr(x, "typestr", "<f4")})
    library.array_type.__cuda_array_interface__ = retyped
    plain = int8(0, 2.0)
    with library.using(library.new_stream(0)):
        codes = library.full(0x03030303, 0)
        codes.strides, codes.typestr = (1,), "|i1"
        q = rs.Quantized("int8", (256,), codes, plain.scales, block=(32,), zeros=plain.zeros)
        found = rs.dequantize(q)
        library.fill(codes, 0)
        assert type(found) is library.array_type
        assert set(library.read_later(found)()) == {np.float32(6).view("i4")}


@pytest.mark.cuda
@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_each_library_on_a_gpu_gets_its_own_kind(rng, library):
    module = pytest.importorskip(library)
    if library == "torch" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    if library == "jax" and module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    q = random_quantized(rng, "int4", (64, 256), (1, 32))
    theirs = with_parts(q, lambda x: getattr(rs.view(x).to(cuda_devices()[0]), library)(copy=True))
    found = rs.dequantize(theirs, "float16", axes=(1, 0))
    assert type(found) is type(theirs.data)
    assert_same_values(values(rs.view(found)), rs.dequantize(q, "float16", axes=(1, 0)))
