"""The conformance suite: every test here that takes `device` runs on each back end."""

import gc

import pytest
from support.cuda import cuda_devices
from support.devices import gates, opencl_devices

import restride as rs
from restride._copy import allocation, run
from restride._runtime.device import context_of

# "discrete" is the same driver, sent down the routes that a GPU takes.
_ACCELERATORS = [
    "opencl",
    "discrete",
    pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow]),
]


def _pair(name, monkeypatch):
    if name == "cpu":
        return [rs.Device("cpu")] * 2
    if name == "cuda":
        return (cuda_devices() * 2)[:2]  # a machine's only GPU plays both parts
    pair = opencl_devices()
    for device in pair if name == "discrete" else ():
        monkeypatch.setattr(context_of(device).backend, "is_cpu", False)
    return pair


@pytest.fixture(params=["cpu", *_ACCELERATORS])
def pair(request, monkeypatch):
    return _pair(request.param, monkeypatch)


@pytest.fixture
def device(pair):
    return pair[0]


@pytest.fixture(params=_ACCELERATORS)
def accelerator_pair(request, monkeypatch):
    return _pair(request.param, monkeypatch)


@pytest.fixture
def accelerators(accelerator_pair, monkeypatch):
    """Two devices with memory of their own, whose copies to each other go through the host."""
    here, there = accelerator_pair
    if here is there:
        pytest.skip("two GPUs are needed")
    for device in accelerator_pair:
        backend = context_of(device).backend
        monkeypatch.setattr(backend, "can_read", lambda other, own=backend: other is own)
    return accelerator_pair


@pytest.fixture
def accelerator(accelerator_pair):
    return accelerator_pair[0]


@pytest.fixture(autouse=True)
def gate():
    with gates() as gate:
        yield gate
    rs.synchronize()  # a failure that no test expected shows here


@pytest.fixture(autouse=True)
def _without_hypothesis_in_collections():
    """It leaves a callback with the collector, which would swallow these tests' interrupts."""
    found = [each for each in gc.callbacks if str(each.__module__).startswith("hypothesis")]
    for callback in found:
        gc.callbacks.remove(callback)
    yield
    gc.callbacks[:0] = found


@pytest.fixture
def small_chunks(monkeypatch):
    """Small arrays take the ways of large ones."""
    monkeypatch.setattr(allocation, "CHUNK_BYTES", 96)
    monkeypatch.setattr(run, "_NOT_WORTH_A_THREAD", 64)


@pytest.fixture
def spy(monkeypatch):
    """`spy(device, name)` gives a list that collects the arguments of that back-end method."""

    def watch(device, name):
        backend, calls = context_of(device).backend, []
        method = getattr(backend, name)

        def watched(*arguments):
            calls.append(arguments)
            return method(*arguments)

        monkeypatch.setattr(backend, name, watched)
        return calls

    return watch
