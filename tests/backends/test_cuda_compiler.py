"""NVRTC, and the cache of what it builds."""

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
        for dst, src, options, offset, *work in cases + scaled:
            dtypes = np.dtype(dst), np.dtype(src)
            sides = [Placement(dtype, (dtype.itemsize,), offset) for dtype in dtypes]
            factors = tuple(Placement(np.dtype(each), (0,), 0) for each in work * 2)
            program = kernels.plan_copy((64,), *sides, options, factors=factors)[0].program
            image = compiler.build(kernels.source(program), {architecture})
            assert image.startswith(b"\\x7fELF")
            assert all(b"copy_" + name in image for name in (b"elements", b"packs", b"tiles"))
    """
    run_python(code, XDG_CACHE_HOME=str(tmp_path), **cuda_driver.environment_without_driver())
    assert len(list((tmp_path / "restride" / "cuda").iterdir())) == 14
