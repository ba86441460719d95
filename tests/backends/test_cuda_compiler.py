"""NVRTC, and the cache of what it builds."""

from pathlib import Path

import cuda_driver
import pytest
from support.cuda import cu, cuda_devices
from support.system import run_python

from restride._backends.contract import DriverError

pytestmark = pytest.mark.cuda

SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture
def compiler():
    cuda_devices()
    from restride._backends.cuda import compiler

    return compiler


@pytest.fixture
def builds(compiler, monkeypatch, tmp_path):
    """The sources that were compiled, each to an image that names its options."""
    sources = []

    def compile_image(source, options):
        sources.append(source)
        return repr((source, options)).encode()

    monkeypatch.setattr(compiler, "compile_image", compile_image)
    monkeypatch.setattr(compiler, "_folder", lambda: tmp_path / "cache")
    return sources


def test_the_cache_is_keyed_on_all_that_matters(compiler, builds, monkeypatch):
    first = compiler.build("a", 80)
    assert (compiler.build("a", 80), builds) == (first, ["a"])
    assert len({first, compiler.build("a", 90), compiler.build("b", 80)}) == 3
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (0, 99, 0))
    compiler.build("a", 80)
    assert builds == ["a", "a", "b", "a"]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_is_replaced(compiler, builds, tmp_path, damage):
    image = compiler.build("a", 80)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compiler.build("a", 80) for _ in range(2)] == [image] * 2
    assert (len(builds), list((tmp_path / "cache").iterdir())) == (2, [file])


def test_a_cache_that_cannot_be_written(compiler, builds, tmp_path):
    (tmp_path / "cache").write_text("a file, which stops even root")
    assert compiler.build("a", 80) == compiler.build("a", 80)
    assert len(builds) == 2


def test_gpus_that_nvrtc_does_not_know(compiler):
    assert "=compute_" in compiler.options_for(9990)[1][0]
    with pytest.raises(DriverError, match=r"no longer compiles for sm_20.*cuda12"):
        compiler.options_for(20)


def test_a_missing_nvrtc_is_named(compiler, monkeypatch):
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: open("libnvrtc.so"))  # noqa: SIM115
    with pytest.raises(DriverError, match=r"NVRTC did not load.*pip install.*nvidia-cuda-nvrtc"):
        compiler.build(SOURCE, 80)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_real_nvrtc_compiles_every_kernel(architecture, tmp_path):
    cu()
    code = f"""
        import numpy as np, ml_dtypes
        from restride._backends import kernels
        from restride._backends.contract import Placement
        from restride._backends.cuda import compiler
        from restride._core.cast import CastOptions

        assert compiler.options_for({architecture})[0][1] < 999  # not the stand-in
        plain, strict = CastOptions(), CastOptions(True, True)
        # Every width of word, and every branch of the casts.
        cases = [(f"V{{size}}", f"V{{size}}", plain, 0) for size in (1, 2, 4, 8, 16)] + [
            ("bfloat16", "f4", plain, 0),
            ("f4", "u1", plain, 0),
            ("float8_e4m3fn", "f8", strict, 0),
            ("i8", ">f2", strict, 1),
            ("c16", "i8", plain, 0),
            ("?", "c8", plain, 0),
            ("u2", "i4", strict, 0),
        ]
        scaled = [("f4", "u1", plain, 0, "f4"), ("i4", "bfloat16", strict, 1, "f8")]
        kinds = [((512, 512), "copy_tiles"), ((512, 512), "copy_packs"), ((8, 8), "copy_elements")]
        seen = []
        for dst, src, options, offset, *work in cases + scaled:
            dtypes = np.dtype(dst), np.dtype(src)
            sides = [Placement(d, (d.itemsize, 512 * d.itemsize), offset) for d in dtypes]
            factors = tuple(Placement(np.dtype(each), (0, 0), 0) for each in work * 2)
            shape, name = kinds[len(seen) % 3]
            if name == "copy_tiles":
                sides[1] = sides[1]._replace(strides=sides[1].strides[::-1])
            (launch,) = kernels.plan_copy(shape, *sides, options, factors=factors)
            seen.append(image := compiler.build(kernels.source(launch.program), {architecture}))
            assert image.startswith(b"\\x7fELF")
            assert launch.kernel == name and name.encode() in image
    """
    run_python(code, XDG_CACHE_HOME=str(tmp_path), **cuda_driver.environment_without_driver())
    assert len(list((tmp_path / "restride" / "cuda").iterdir())) == 14


@pytest.mark.slow
def test_the_tightest_ceilings_hold_and_the_counts_can_fail():
    cu()
    code = """
        import inspect, re, sys
        import gpu_ceilings as ceilings

        lines = ["/*00*/ MOV R0, R1 ;", ".L_x_0:", "/*10*/ FADD R0, R0, R0 ;"]
        lines += ["/*20*/ @P0 BRA `(.L_x_0) ;", ".L_x_1:", "/*30*/ BRA `(.L_x_1);", "/*40*/ NOP;"]
        text = "\\n".join(line if line[0] == "." else " " + line for line in lines)
        kernel = ceilings.Kernel(".section\\t.text\\n" + text, 0)
        assert kernel.opcodes(5) == {"MOV": 1, "FADD": 5, "BRA": 5}

        class Indexed:
            def source(self, **_):
                body = "int a[1024]; a[p[0]] = 1; a[p[1]] = 2; p[2] = a[p[3]];"
                return f'extern "C" __global__ void indexed(int* p) {{ {body} }}'

        kernel = ceilings.compiled(Indexed())
        assert kernel.scratch_bytes >= 4096 and kernel.opcodes(None)["STL"]

        bench = inspect.getsource(sys.modules["restride._cli.bench.gpu"])
        timed = set(re.findall(r'_permute[(]\\s*"(.*?)"', bench))
        assert timed and timed <= {case.name for case in ceilings.cases()}

        sys.argv[1:] = ["--only", "matrix u8 odd|crop frame|bf16 to e4m3fn"]
        assert ceilings.main() == 0
        ceilings.COPY_BYTES *= 4
        assert ceilings.main() == 1
    """
    benchmarks = str(Path(__file__).parents[2] / "benchmarks")
    run_python(code, **cuda_driver.environment_without_driver() | {"PYTHONPATH": benchmarks})
