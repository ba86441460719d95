"""The examples behind the guides to pipelines and offloading."""

import runpy
from pathlib import Path

import pytest

import restride as rs

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.slow
def test_the_input_pipeline_example(capsys):
    pytest.importorskip("torch")
    example("input_pipeline")([])
    assert capsys.readouterr().out.endswith(
        "Epoch 2: 256 of 256 right\nThe channel that speaks most for red: R\n"
    )


@pytest.mark.slow
def test_the_offload_example(device, capsys):
    example("offload")(["--device", str(device)])
    assert f"8 layers ran through {device}, from 25% of their size" in capsys.readouterr().out


def test_the_offload_example_notices_a_lost_scale(monkeypatch):
    to = rs.Tensor.to
    monkeypatch.setattr(rs.Tensor, "to", lambda self, scale, **options: to(self, **options))
    with pytest.raises(SystemExit, match="more than float8 explains"):
        example("offload")(["--device", "cpu"])
