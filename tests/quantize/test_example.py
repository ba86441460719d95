import runpy
from pathlib import Path

import numpy as np
import pytest
from support.quantizing import ENCODED

import restride as rs

ROOT = Path(__file__).parents[2]


@pytest.fixture
def main():
    return runpy.run_path(str(ROOT / "examples/quantize_model.py"))["main"]


def test_the_example_reports_every_scheme(main, tmp_path, capsys):
    weight = np.random.default_rng(0).standard_normal((130, 256)).astype("bfloat16")
    arrays = {"layer.weight": weight, "embed.weight": weight, "norm.weight": weight[0]}
    rs.save(tmp_path / "model.safetensors", arrays)
    main([str(tmp_path / "model.safetensors")])
    first, _, *rows, _ = capsys.readouterr().out.splitlines()
    assert first.startswith("1 matrices")
    assert [row.split()[0] for row in rows] == ENCODED
    for row in rows:
        bits, error = (float(word.rstrip("%")) for word in row.split()[-6:-4])
        assert 0.3 < error < 4 if bits >= 8 else 6 < error < 14, row


def test_the_example_refuses_another_kind_of_file(main):
    with pytest.raises(SystemExit, match="cannot load"):
        main([__file__])
