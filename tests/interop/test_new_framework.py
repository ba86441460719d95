"""A framework that is added as docs/architecture.md says works wherever the others do."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support.devices import opencl_devices
from support.mlx_framework import Mlx

import restride as rs
from restride._interop import readers
from restride._interop.frameworks import registry

mx = pytest.importorskip("mlx.core")

DATA = np.arange(24, dtype="f4").reshape(2, 3, 4)


def forget_classes():
    """Other tests see MLX's arrays without an adapter."""
    readers.READERS.clear()
    registry._framework_for.cache_clear()


@pytest.fixture(autouse=True)
def _registered():
    with mock.patch.dict(registry.ADAPTERS), mock.patch.dict(registry.FRAMEWORKS):
        registry.register(Mlx())
        forget_classes()
        yield
    forget_classes()


def assert_is_mlx(found, expected):
    assert type(found) is mx.array
    assert (rs.view(found).dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_convert_answers_with_its_array():
    result = rs.convert(mx.array(DATA), "bfloat16", axes=(2, 0, 1), scale=2)
    assert_is_mlx(result, (2 * DATA.transpose(2, 0, 1)).astype(ml_dtypes.bfloat16))


def test_like_copies_what_it_could_not_share():
    swapped = rs.view(DATA.astype(">f4"))[::-1]
    assert_is_mlx(swapped.like(mx.ones(1)), DATA[::-1])


def test_every_function_takes_its_kind(tmp_path):
    rs.save(tmp_path / "data.npy", mx.array(DATA))
    assert_is_mlx(rs.load(tmp_path / "data.npy", kind="mlx"), DATA)
    assert_is_mlx(rs.to({"x": DATA}, kind="mlx")["x"], DATA)
    assert_is_mlx(rs.stack(list(DATA), kind="mlx"), DATA)
    assert_is_mlx(next(rs.prefetch([DATA], "cpu", kind="mlx")), DATA)


def test_what_it_cannot_hold_is_refused():
    with pytest.raises(TypeError, match=r"^convert: MLX has no dtype float8_e5m2"):
        rs.convert(mx.ones(2), "float8_e5m2")
    with pytest.raises(ValueError, match=r"kind must be one of .*'mlx', not 'mxl'"):
        rs.to(DATA, kind="mxl")
    with pytest.raises(ValueError, match="MLX array cannot be on opencl:0"):
        rs.to(DATA, opencl_devices()[0], kind="mlx")
