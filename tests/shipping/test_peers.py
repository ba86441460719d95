import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS = """
import numpy as np
import pytest
from support.peers import Peer

import restride as rs

torch = Peer("torch")

def test_needs_none(): pass
def test_imports_a_peer(): import torch
def test_asks_for_a_peer(): pytest.importorskip("torch")
def test_uses_a_stand_in(): torch.ones(3)
def test_asks_for_a_stranger(): pytest.importorskip("no_such_module")
def test_skips(): pytest.skip("for another reason")
def test_restride_needs_a_peer(): rs.convert(np.ones(3), to="torch")
"""
WITHOUT_TORCH = """
import sys
import pytest

class Hider:
    def find_spec(name, path, target):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)

sys.meta_path.insert(0, Hider)
sys.exit(pytest.main(["-v", "-p", "conftest", "--without-peers"]))
"""


def test_only_a_test_that_asks_for_an_absent_peer_is_left_out(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import torch")
    tests = str(Path(__file__).parents[1])
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": tests, "CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert dict(re.findall(r"^test_\w+\.py::(\w+) ([A-Z ]+[A-Z])", result.stdout, re.M)) == {
        "whole_file": "LEFT OUT",
        "test_needs_none": "PASSED",
        "test_imports_a_peer": "LEFT OUT",
        "test_asks_for_a_peer": "LEFT OUT",
        "test_uses_a_stand_in": "LEFT OUT",
        "test_asks_for_a_stranger": "FAILED",
        "test_skips": "FAILED",
        "test_restride_needs_a_peer": "FAILED",
    }, result.stdout
    assert "Left out for lack of torch: 4 " in result.stdout
