from pathlib import Path

import pytest
from support.cuda import run_on_test_driver
from support.devices import opencl_devices
from support.system import run_python

pytestmark = pytest.mark.slow

TESTS = str(Path(__file__).parents[1])


def test_a_short_soak_is_flat():
    opencl_devices()
    code = "import soak, sys; sys.argv[1:] = ['--seconds=5']; soak.main()"
    assert run_python(code, PYTHONPATH=TESTS).stdout.endswith("Memory is flat.\n")


@pytest.mark.cuda
def test_a_short_soak_on_cuda_is_flat():
    """This one has no library that turns the GIL on, where Python can do without."""
    code = """
        import soak, sys, sysconfig
        sys.argv[1:] = ["--seconds=5", "--devices", "cuda:0", "cuda:1"]
        soak.main()
        assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())
    """
    assert run_on_test_driver(code).stdout.endswith("Memory is flat.\n")


def test_the_soak_notices_each_kind_of_leak():
    code = """
        import ctypes, os, threading, soak, restride as rs
        kept = []
        def leak(x, here, there):
            kept.append([rs.convert(x[:1, :1].repeat(400_000, 0)), bytearray(b"x" * 2**22)])
            ctypes.CDLL(None).malloc(2**21)  # without the GIL, Python has a heap of its own
            kept.append([os.pipe(), [object() for _ in range(1000)]])
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        samples = soak.soak([rs.Device("cpu")] * 2, seconds=0, jobs=[leak])
        assert soak.growth(samples).keys() == soak.SLACK.keys(), soak.growth(samples)
    """
    run_python(code, PYTHONPATH=TESTS)
