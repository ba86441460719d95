"""Files and pickles that the first release wrote open whole. `released/write.py` made them."""

import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from support.devices import opencl_devices, values

import restride as rs
from restride import memory

FOLDER = Path(__file__).with_name("released")
WRITER = runpy.run_path(FOLDER / "write.py")
CUBE, TRACE = WRITER["CUBE"], memory.Trace(WRITER["BUFFERS"])


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def facts(arrays):
    return {name: (a.shape, a.dtype, a.tobytes()) for name, a in arrays.items()}


@pytest.mark.parametrize("suffix", ["json", "csv", "json.gz"])
def test_traces_and_plans(suffix):
    assert memory.Trace.load(FOLDER / f"trace.{suffix}") == TRACE
    plan = memory.Plan.load(FOLDER / f"plan.{suffix}")
    assert (plan.height, plan.offsets[2]) == (160, 128)
    assert [buffer[:5] for buffer in plan.trace.buffers] == [b[:5] for b in TRACE.buffers]


def test_a_recorded_plan_replays():
    for plan in (memory.Plan.load(FOLDER / "recorded.json"), unpickled("memory")[2]):
        with plan.replay() as replay:
            WRITER["step"]()
        assert (replay.hits, replay.misses) == (2, 0)


def test_pickles_of_the_planners_objects():
    trace, plan, _, buffer, validation, planned = unpickled("memory")
    assert (trace, plan) == (TRACE, memory.Plan.load(FOLDER / "plan.json"))
    assert (buffer, buffer.gaps[0].upper) == (TRACE.buffers[1], 3)
    assert (validation.is_valid, validation.index) == (False, 0)
    assert (planned(2), planned.last_replay) == (-2, None)


def test_timings():
    timing, comparison = unpickled("timings")
    assert rs.Timing.load(FOLDER / "timing.json").wall == timing.wall > 0
    loaded = rs.Comparison.load(FOLDER / "comparison.json")
    assert (list(loaded), loaded.ratio("a", "b")) == (["a", "b"], comparison.ratio("a", "b"))


def test_the_chart_reads_the_benchs_json():
    report = json.loads((FOLDER / "bench.json").read_text())
    draw = runpy.run_path(FOLDER.parents[2] / "benchmarks" / "chart.py")["draw"]
    chart = draw(report)
    assert [case["name"] in chart for case in report["cases"]] == [True] * 6


@pytest.mark.parametrize("name", ["model.safetensors", "sharded.safetensors.index.json"])
def test_checkpoints(name):
    assert facts(rs.load(FOLDER / name, kind="numpy")) == facts(WRITER["WEIGHTS"])


def test_npy():
    np.testing.assert_array_equal(rs.load(FOLDER / "cube.npy", kind="numpy"), CUBE.T, strict=True)
    half = rs.load(FOLDER / "bfloat16.npy", dtype="bfloat16", kind="numpy")
    assert half.tolist() == CUBE.tolist()


@pytest.mark.parametrize("protocol", range(2, 6))
def test_pickled_tensors(protocol):
    tensors = unpickled(f"tensors-{protocol}")
    assert {type(tensor) for tensor in tensors.values()} == {rs.Tensor}
    assert facts({name: t.numpy() for name, t in tensors.items()}) == facts(WRITER["LAYOUTS"])
    assert tensors["permuted"].strides == WRITER["LAYOUTS"]["permuted"].strides


def test_a_pickled_tensor_returns_to_its_device():
    device, tensor = opencl_devices()[0], unpickled("opencl")
    assert tensor.device == device
    np.testing.assert_array_equal(values(tensor), CUBE.transpose(1, 2, 0), strict=True)
