"""A pytest plugin for environments that hold few of the libraries that the tests run against.

With `--without-peers`, a test that asks for a peer which is not installed counts as left out, and
neither skips nor fails. A test asks by importing the peer itself, or with `pytest.importorskip`.
Restride's own imports never count, so a call that needs a peer by mistake still fails.
"""

import functools
import importlib
import re
import traceback
from collections import Counter

import pytest

PEERS = {
    *("tifffile", "imagecodecs", "nibabel", "netCDF4", "tensorstore"),
    *("torch", "torchao", "torchvision", "transformers", "compressed_tensors", "huggingface_hub"),
    *("jax", "mlx", "numba", "onnx", "onnxruntime", "pyopencl", "cuda"),
    *("dask", "distributed", "pandas", "polars", "pyarrow", "xarray", "scipy", "PIL", "cv2"),
    *("gguf", "h5py", "safetensors", "zarr", "selenium", "astropy", "griffe"),
}

_LEFT_OUT = "left out"


class Peer:
    """The module, or else a false stand-in, which only stops the tests that use it."""

    def __new__(cls, name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            return super().__new__(cls)

    def __init__(self, name):
        self.__name = name

    def __bool__(self):
        return False

    def __getattr__(self, attribute):
        if attribute.startswith("__"):  # pytest asks each global whether it is a test or a fixture
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self.__name), attribute)


def needing(peer, function):
    """`function`, for a list of cases in which only it needs `peer`."""

    @functools.wraps(function)
    def call(*arguments):
        pytest.importorskip(peer)
        return function(*arguments)

    return call


def pytest_addoption(parser):
    parser.addoption(
        "--without-peers",
        action="store_true",
        help="leave out the tests that need a library which is not installed",
    )


def pytest_configure(config):
    if config.getoption("--without-peers"):
        config.pluginmanager.register(WithoutPeers())


def _absent_peer(call):
    """The peer whose absence ended a step of a test, or None."""
    error = call.excinfo and call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError):
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get("__name__", "").startswith("restride") for frame, _ in frames):
            return None
    elif not isinstance(error, pytest.skip.Exception):
        return None
    found = re.search(r"No module named '(\w+)", str(error))
    return found[1] if found and found[1] in PEERS else None


class WholeFile(pytest.Item):
    """Stands for the tests of a file that cannot be imported without `peer`."""

    def __init__(self, *, peer, **keywords):
        super().__init__(**keywords)
        self.peer = peer

    def runtest(self):
        pytest.importorskip(self.peer)
        pytest.fail(f"{self.peer} is installed, but the file cannot import a part of it")


class WithoutPeers:
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if peer := _absent_peer(report.call):
            report.outcome, report.longrepr = "passed", None
            report.result = [WholeFile.from_parent(collector, name="whole_file", peer=peer)]
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if peer := _absent_peer(call):
            report.outcome, report.absent_peer = "skipped", peer
            report.longrepr = (str(item.path), 0, f"it needs {peer}")
        return report

    def pytest_report_teststatus(self, report):
        if hasattr(report, "absent_peer"):
            return _LEFT_OUT, "-", f"LEFT OUT (needs {report.absent_peer})"
        return None

    def pytest_terminal_summary(self, terminalreporter):
        reports = terminalreporter.stats.get(_LEFT_OUT, [])
        for peer, count in Counter(report.absent_peer for report in reports).most_common():
            terminalreporter.line(f"Left out for lack of {peer}: {count} tests or whole files")
