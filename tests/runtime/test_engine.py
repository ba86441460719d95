import numpy as np
import pytest
from support.system import run_python

import restride as rs
from restride._core import _native

SHOW = "from restride._core import _native as n; print(n.isa(), n.threads())"


def test_the_environment_chooses_the_instruction_set_and_threads():
    isa = _native.supported_isas()[0]
    result = run_python(SHOW, RESTRIDE_ISA=isa.upper(), RESTRIDE_NUM_THREADS=" 5")
    assert (result.stdout, result.stderr) == (f"{isa} 5\n", "")


def test_bad_settings_warn_and_leave_the_defaults():
    result = run_python(SHOW, RESTRIDE_ISA="mmx", RESTRIDE_NUM_THREADS="many")
    assert result.stdout.split()[0] == _native.supported_isas()[-1]
    assert "RESTRIDE_ISA='mmx' is ignored; on this machine set it to one of" in result.stderr
    assert "RESTRIDE_NUM_THREADS='many' is ignored" in result.stderr


def test_import_loads_nothing_heavy():
    modules = run_python("import sys, restride; print(*sys.modules)").stdout.split()
    assert not {"asyncio", "jax", "pyopencl", "restride._tensor", "rich", "torch"} & set(modules)


@pytest.mark.posix
def test_every_public_name_loads_first():
    run_python("""
    import os, restride
    assert [name for name in dir(restride) if name[0] != "_"] == restride.__all__
    for name in restride.__all__:
        if os.fork() == 0:
            os._exit(getattr(restride, name).__name__.removeprefix("restride.") != name)
        assert os.wait()[1] == 0, name
    """)


def test_subnormals_survive_another_library_s_flush_to_zero():
    torch = pytest.importorskip("torch")
    tiny = np.array([1, 2, 3], "uint32").view("float32")
    assert torch.set_flush_denormal(True)
    try:
        result = rs.convert(tiny, "float64")
        is_still_flushing = not (tiny * np.float32(2)).view("uint32").any()
    finally:
        torch.set_flush_denormal(False)
    assert result.tolist() == [n * 2.0**-149 for n in (1, 2, 3)]
    assert is_still_flushing
