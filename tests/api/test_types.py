"""What a type checker makes of the results of the functions that feed a model."""

import subprocess
import sys

import pytest

PROGRAM = """
from typing import Any, assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import restride as rs


def check(array: NDArray[np.uint8], ours: rs.Tensor, tensor: torch.Tensor, jax_array: jax.Array):
    assert_type(rs.convert(array, "f4", scale=2), NDArray[Any])
    assert_type(rs.convert(ours, axes=(1, 0)), rs.Tensor)
    assert_type(rs.convert(tensor, saturate=True), torch.Tensor)
    assert_type(rs.convert(jax_array), jax.Array)
    assert_type(rs.rearrange(array, "a -> a", "f4", scale=2), NDArray[Any])
    assert_type(rs.rearrange(ours, "a -> a"), rs.Tensor)
    assert_type(rs.rearrange(tensor, "(a b) -> a b", a=2), torch.Tensor)
    assert_type(rs.rearrange(jax_array, "a -> a"), jax.Array)
    assert_type(rs.stack([array], pad=0), rs.Tensor)
    assert_type(rs.stack([tensor], "f4", kind="numpy"), NDArray[Any])
    assert_type(rs.stack([ours], kind="torch"), torch.Tensor)
    assert_type(rs.stack([jax_array], kind="jax"), jax.Array)
    assert_type(rs.stack([{"a": array}], kind="torch"), Any)
    assert_type(rs.to(array, "cpu", kind="torch", saturate=True), torch.Tensor)
    assert_type(rs.to({"a": array}), Any)
    assert_type(next(rs.prefetch([array], "cpu", kind="jax")), jax.Array)
    assert_type(next(rs.prefetch([array], "cpu", transform=len)), Any)
    rs.stack([array], padding=0)  # type: ignore[call-overload]
    rs.to(array, kind="pytorch")  # type: ignore[call-overload]
"""
# As much of each as matters. The real ones take a type checker a minute to read.
PEERS = {
    "torch": "class Tensor:\n def __dlpack__(self): ...\n def untyped_storage(self): ...\n",
    "jax": "class Array:\n def __dlpack__(self): ...\n def addressable_data(self): ...\n",
}


@pytest.mark.slow
def test_the_kind_decides_the_type(tmp_path):
    pytest.importorskip("mypy")
    for name, stub in PEERS.items():
        (tmp_path / f"{name}.pyi").write_text(stub)
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_the_frameworks_have_the_methods_by_which_they_are_known():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    assert hasattr(torch.ones(1), "untyped_storage")
    assert hasattr(jax.numpy.ones(1), "addressable_data")
