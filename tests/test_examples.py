import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import restride

ROOT = Path(__file__).parents[1]


@pytest.fixture
def convert_checkpoint():
    torch = pytest.importorskip("torch")
    pytest.importorskip("safetensors")
    threads = torch.get_num_threads()
    yield runpy.run_path(str(ROOT / "examples/convert_checkpoint.py"))["main"]
    torch.set_num_threads(threads)


@pytest.fixture
def checkpoint(convert_checkpoint, tmp_path):
    import torch
    from safetensors.torch import save_file

    values = torch.randn(70, 33, generator=torch.Generator().manual_seed(0))
    values[0, :3] = torch.tensor([float("nan"), float("inf"), -0.0])
    tensors = {
        "float": values,
        "half": values.half(),
        "bfloat": values.bfloat16(),
        "bias": torch.ones(33),
        "positions": torch.arange(6).reshape(1, 6),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return str(tmp_path / "model.safetensors")


def test_checkpoint_matches_pytorch(convert_checkpoint, checkpoint, capsys):
    convert_checkpoint([checkpoint])
    out = capsys.readouterr().out
    assert out.startswith("3 matrices")
    assert "match bit for bit" in out


def test_checkpoint_example_notices_a_wrong_result(convert_checkpoint, checkpoint, monkeypatch):
    convert = restride.convert
    monkeypatch.setattr(restride, "convert", lambda x, *args, **kw: convert(x[::-1], *args, **kw))
    with pytest.raises(SystemExit, match="disagree"):
        convert_checkpoint([checkpoint])


def test_checkpoint_example_refuses_another_kind_of_file(convert_checkpoint):
    with pytest.raises(SystemExit, match="cannot load"):
        convert_checkpoint([__file__])


@pytest.mark.linux
def test_large_file_benchmark_verifies_and_cleans_up(tmp_path):
    line = [sys.executable, ROOT / "benchmarks/large_file.py", "--gib", "0.002"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Every element is in its place" in result.stdout
    assert not list(tmp_path.iterdir())
