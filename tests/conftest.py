import os
import signal
import sys

import pytest
from support import cuda
from support.engines import FOREIGN_ISAS, EmulatedEngine, NativeEngine

from restride._core import _native

pytest_plugins = ["support.browser", "support.peers", "support.rerun"]

# Two devices. PoCL reads this when it is loaded, which is on the first use of OpenCL.
os.environ.setdefault("POCL_DEVICES", "pthread pthread")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the real CUDA driver and its GPUs")


def pytest_configure(config):
    if config.getoption("--gpu"):
        cuda.use_real_driver()
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    own = {"linux": {"linux", "posix"}, "win32": {"windows"}}.get(sys.platform, {"posix"})
    others = {"linux", "posix", "windows"} - own
    left_out = {item for item in items if any(map(item.get_closest_marker, others))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish(session):
    # Before any test runs: the first look for devices settles which driver the process has.
    if not cuda.is_real and any(item.get_closest_marker("cuda") for item in session.items):
        cuda.load_test_driver()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda.is_real:
        pytest.skip("it needs an NVIDIA GPU: run `make test-gpu`")


@pytest.fixture(autouse=True)
def _forget_warm_calls():
    """They hold on to the methods and traits of back ends, which tests patch."""
    if (warm := sys.modules.get("restride._copy.warm")) is not None:
        warm.forget()


@pytest.fixture(scope="session")
def native_engines():
    return [NativeEngine(isa) for isa in _native.supported_isas()]


@pytest.fixture(scope="session")
def emulated_engines():
    engines = [EmulatedEngine(isa) for isa in FOREIGN_ISAS]
    yield engines
    for engine in engines:
        engine.close()


@pytest.fixture(
    params=[
        *_native.supported_isas(),
        *(pytest.param(isa, marks=pytest.mark.foreign) for isa in FOREIGN_ISAS),
    ]
)
def engine(request):
    """The engine on each instruction set in turn."""
    where = "emulated" if request.param in FOREIGN_ISAS else "native"
    return next(e for e in request.getfixturevalue(f"{where}_engines") if e.isa == request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _forbid_skips_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skips_in_ci((yield))


def _forbid_skips_in_ci(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "absent_peer"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skips: {report.longrepr}"
    return report
