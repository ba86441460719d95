"""The planner gives everyday copies the kernels that were written for them."""

import numpy as np
import pytest

import restride as rs
from restride._core import _native

SPLIT, SHUFFLE = ("transpose", "gather") if _native.isa() == "baseline" else ("shuffle", "shuffle")


def plan(view, dtype=None):
    return _native.describe_copy(np.empty(view.shape, dtype or view.dtype), view)


@pytest.mark.parametrize(
    ("view", "start"),
    [
        (np.empty((4, 6), "f4").T, "small"),
        (np.empty((30, 40, 5), "f4"), "dense"),
        (np.empty((3000, 2000), "f4").T, "transpose of 4 B units"),
        (np.empty((500, 600, 2), "u2").transpose(1, 0, 2), "transpose of 4 B units"),
        (np.empty((500, 600, 3), "u1").transpose(2, 0, 1), f"{SPLIT} of 1 B units"),
        (np.empty((500, 600, 3), "u1")[:, ::-1], f"{SHUFFLE} of 3 B units"),
        (np.empty((500, 16, 64), "u2").transpose(1, 0, 2), "gather of 128 B units"),
        (np.empty((500, 600), "f4")[:, :400], "rows"),
    ],
)
def test_method(view, start):
    assert plan(view).startswith(start)


def test_only_large_results_are_streamed():
    assert "streamed" in plan(np.empty((3000, 3000), "f4").T)
    assert "streamed" not in plan(np.empty((300, 300), "f4").T)


def test_only_strides_that_alias_are_staged():
    assert "staged" in plan(np.empty((4096, 4096), "f4").T)
    assert "staged" not in plan(np.empty((4112, 4112), "f4").T)


@pytest.mark.parametrize("target", ["uint16", "float32"])
@pytest.mark.parametrize("axes", [(2, 1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 0)])
def test_large_copies_with_this_machine_s_own_tuning(axes, target):
    volume = np.random.default_rng(0).integers(2**16, size=(130, 192, 256), dtype="uint16")
    assert np.array_equal(rs.convert(volume, target, axes=axes), volume.transpose(axes))
