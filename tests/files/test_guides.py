"""The examples and benchmarks behind the guides to checkpoints and volumes."""

import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import LFS_POINTER, read_raw, write

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def benchmark(name, *arguments, folder):
    line = [
        sys.executable,
        ROOT / "benchmarks" / name,
        *arguments,
        "--rounds=1",
        "--folder",
        folder,
    ]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def tiny_gpt2(tmp_path):
    weight = np.random.default_rng(0).normal(size=(4, 12)).astype("f4")
    names = ("wte.weight", "h.0.attn.c_attn.weight", "h.0.attn.bias")
    return str(write(tmp_path / "in.safetensors", dict.fromkeys(names, weight))), weight


def test_the_export_casts_transposes_and_drops(tiny_gpt2, tmp_path):
    source, weight = tiny_gpt2
    example("export_checkpoint.py")([str(tmp_path / "out.safetensors"), "--source", source])
    small = weight.astype(ml_dtypes.bfloat16)
    assert read_raw(tmp_path / "out.safetensors") == {
        "wte.weight": ("BF16", (4, 12), small.tobytes()),
        "h.0.attn.c_attn.weight": ("BF16", (12, 4), small.T.tobytes()),
    }


def test_the_export_explains_a_pointer(tmp_path):
    (source := tmp_path / "in.safetensors").write_bytes(LFS_POINTER)
    with pytest.raises(SystemExit, match="git lfs pull"):
        example("export_checkpoint.py")([str(tmp_path / "out.safetensors"), f"--source={source}"])


def test_the_scan_becomes_hounsfield_units(tmp_path, capsys):
    zarr, *_ = map(pytest.importorskip, ("zarr", "h5py", "dask"))
    example("reslice_volume.py")([str(tmp_path / "ct"), "--side", "70"])
    assert "Dask agrees" in capsys.readouterr().out
    volume = zarr.open_array(tmp_path / "ct/volume.zarr")
    water, air = volume[60, 35, 28], volume[28, 35, 60]
    assert abs(water) <= 10
    assert abs(air + 1000) <= 10


@pytest.mark.slow
@pytest.mark.linux
def test_the_checkpoint_benchmark_verifies_and_cleans_up(tiny_gpt2, tmp_path):
    pytest.importorskip("torch")
    assert "match bit for bit" in benchmark("checkpoint.py", tiny_gpt2[0], folder=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("stores", ["files", "zarr", "shards", "series", "scaling"])
def test_the_volume_benchmark_verifies_and_cleans_up(stores, tmp_path):
    for peer in ("zarr", "dask", "tensorstore"):
        pytest.importorskip(peer)
    assert "in its place" in benchmark("volume.py", stores, "--side=130", folder=tmp_path)
    assert not list(tmp_path.iterdir())
