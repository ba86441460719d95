"""What other vendors' compilers and smaller GPUs need of the kernels."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from support.cells import PATTERNS, case_of
from support.devices import opencl_devices, values
from support.kernels import KERNELS, Runner, check_copy, permutation, plan_case
from support.system import require_program, run_python

import restride as rs
from restride._backends.contract import Placement
from restride._backends.kernels import plan_copy, source
from restride._core.cast import CastOptions
from restride._runtime.device import context_of

# In place of AMD's device library, whose functions would stay calls.
AMD_BUILTINS = """
#define get_group_id(axis) __builtin_amdgcn_workgroup_id_x()
#define get_local_id(axis) __builtin_amdgcn_workitem_id_x()
#define barrier(flags) __builtin_amdgcn_s_barrier()
#define clz(x) (sizeof(x) == 8 ? __builtin_clzl(x) : __builtin_clz(x))
#define mul_hi(a, b) ((a) * (b))
"""


def text_of(*, is_scaled, is_cpu=False):
    dst, src = (Placement(np.dtype(name), (size,), 0) for name, size in (("f4", 4), ("f2", 2)))
    factors = (dst, dst) if is_scaled else ()
    return source(
        plan_copy((9,), dst, src, CastOptions(), is_cpu=is_cpu, factors=factors)[0].program
    )


def text_for(pattern):
    (shape, (_, dst), (_, src)), factors = case_of(np.random.default_rng(0), PATTERNS[pattern])
    return source(plan_case(shape, dst, src, CastOptions(), factors, few=0)[0][0].program)


def clang(text, *options):
    newest = next(filter(shutil.which, (f"clang-{n}" for n in range(30, 14, -1))), None)
    command = [newest or require_program("clang", "clang"), "-x", "cl", "-cl-std=CL1.2", *options]
    command.append("-D__OPENCL_VERSION__=120")  # a driver would define it
    return subprocess.run([*command, "-"], input=text, capture_output=True, text=True, check=False)


@pytest.mark.linux
@pytest.mark.parametrize("is_cpu", [False, True])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_source_is_strict_opencl_c_1_2(is_scaled, is_cpu):
    strictly = "--target=spir64", "-pedantic-errors", "-fsyntax-only"
    text = text_of(is_scaled=is_scaled, is_cpu=is_cpu)
    assert clang(text, *strictly).stderr == ""
    assert "variadic" in clang(f"#define ALL(...) __VA_ARGS__\n{text}", *strictly).stderr


@pytest.mark.linux
@pytest.mark.parametrize("pattern", ["odd planes", "with gaps"])
def test_so_is_that_of_cells(pattern):
    strictly = "--target=spir64", "-pedantic-errors", "-fsyntax-only"
    assert clang(text_for(pattern), *strictly).stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("is_scaled", [False, True])
def test_no_thread_of_an_amd_gpu_needs_scratch_memory(is_scaled):
    def scratch_bytes(text):
        target = "--target=amdgcn-amd-amdhsa", "-mcpu=gfx906", "-nogpulib"
        result = clang(AMD_BUILTINS + text, *target, "-O2", "-S", "-o", "-")
        assert not result.returncode, result.stderr
        return list(map(int, re.findall(r"private_segment_fixed_size: (\d+)", result.stdout)))

    text = text_of(is_scaled=is_scaled)
    cells = ("odd planes", "with gaps") if is_scaled else ("crop", "odd transpose")
    assert [size for each in (text, *map(text_for, cells)) for size in scratch_bytes(each)] == [
        0
    ] * 3
    by_value = (
        text.replace("__constant Type* restrict", "const Type")
        .replace(") (large_parameter)", ") (&large_parameter)")
        .replace("CONSTANT __constant", "CONSTANT const")
    )
    assert max(scratch_bytes(by_value)) >= 848


@pytest.mark.slow
@pytest.mark.parametrize("most_threads", [6, 48, 128])
def test_the_kernels_are_right_in_smaller_groups(most_threads):
    rng, runner, used = np.random.default_rng(0), Runner(), set()
    for shape, order in [
        ((70, 131), (1, 0)),
        ((700, 3), (1, 0)),
        ((3, 700), (1, 0)),
        ((1043,), (0,)),
    ]:
        case = permutation(rng, shape, order, np.dtype("f4"), np.dtype("u1"))
        used |= check_copy(runner, *case, is_cpu=False, most_threads=most_threads, few=0)
    assert used == KERNELS[False]


@pytest.mark.slow
def test_a_device_that_allows_groups_of_128():
    opencl_devices()
    code = """
        import numpy as np, restride as rs
        from restride._runtime.device import context_of

        backend = context_of(rs.Device("opencl:0")).backend
        assert backend.context.devices[0].max_work_group_size == 128
        backend._tunes_for_cpu = False
        data = np.arange(70000, dtype="i4").reshape(700, 100)
        result = rs.asarray(data, device="opencl:0").to(axes=(1, 0))
        assert (result.to("cpu").numpy() == data.T).all()
    """
    run_python(code, POCL_MAX_WORK_GROUP_SIZE="128")


@pytest.mark.slow
def test_a_kernel_that_allows_smaller_groups_than_its_device(monkeypatch):
    device = opencl_devices()[0]
    backend, programs = context_of(device).backend, []
    launch = backend.launch
    monkeypatch.setattr(backend, "_tunes_for_cpu", False)
    monkeypatch.setattr(backend, "_kernels", {})
    monkeypatch.setattr(backend, "_most_threads_of", lambda kernel: 96)
    monkeypatch.setattr(backend, "launch", lambda *all: programs.append(all[1]) or launch(*all))
    data = np.arange(701 * 103, dtype="i4").reshape(701, 103)
    assert np.array_equal(values(rs.asarray(data, device=device).to(axes=(1, 0))), data.T)
    assert {group_size for program in programs for *_, group_size in program} == {(64,)}
