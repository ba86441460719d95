"""`rearrange`, with einops as the oracle."""

import math

import einops
import numpy as np
import pytest
from support.calls import maybe_tensor, pick, random_array
from support.devices import opencl_devices, values
from support.oracle import assert_same_values, expected_cast
from support.peers import Peer

import restride as rs

torch = Peer("torch")
jax = Peer("jax")


def random_side(rng, names):
    """The names in groups, with axes of length 1 among them."""
    groups = []
    while names:
        count = pick(rng, [0, 1, 1, 1, 2, 2, 3])
        groups.append(names[:count])
        names = names[count:]
    return groups


def spelled(groups):
    return " ".join(g[0] if len(g) == 1 else f"({' '.join(g)})" if g else "1" for g in groups)


def random_call(rng):
    sizes = {name: int(pick(rng, [1, 2, 2, 3, 5])) for name in "abcxy"[: rng.integers(1, 6)]}
    left, names = random_side(rng, list(sizes)), list(sizes)
    shape = [math.prod(sizes[name] for name in group) for group in left]
    lengths = {name: sizes[name] for g in left for name in g[rng.integers(2) :]}
    if rng.random() < 0.3:
        left.insert(at := rng.integers(len(left) + 1), ["..."])
        shape[at:at] = [2, 3][: rng.integers(3)]
        names.append("...")
    order = names if rng.random() < 0.3 else [*map(str, rng.permutation(names))]
    return tuple(shape), f"{spelled(left)} -> {spelled(random_side(rng, order))}", lengths


def test_random_patterns_layouts_and_casts():
    rng = np.random.default_rng(0)
    for _ in range(600):
        shape, pattern, lengths = random_call(rng)
        array = random_array(rng, shape, np.dtype(pick(rng, ["u1", "f4", ">i2"])))[0]
        moved, options = einops.rearrange(array, pattern, **lengths), {}
        dtype = np.dtype(pick(rng, ["f2", "f4", "i2"]))
        if rng.random() < 0.5:
            varying = rng.random([n if rng.random() < 0.5 else 1 for n in moved.shape], "f4")
            options = {"scale": pick(rng, [0.5, varying]), "shift": 2, "saturate": True}
        x = rs.view(array) if rng.random() < 0.2 else maybe_tensor(rng, array)
        result = rs.rearrange(x, pattern, dtype, **options, **lengths)
        found = np.asarray(result)
        assert (type(result), found.flags.c_contiguous) == (type(x), True)
        assert not np.may_share_memory(found, array)
        assert_same_values(found, expected_cast(moved, dtype, **options))


def test_other_kinds_of_input():
    array = np.arange(24, dtype="f4").reshape(2, 3, 4)
    wanted = einops.rearrange(array, "a b (x y) -> y (x a b)", x=2)
    for x, kind in [
        (jax.numpy.asarray(array), jax.Array),
        (list(array), np.ndarray),
        (list(torch.from_numpy(array)), torch.Tensor),
        (array.tolist(), np.ndarray),
        (array.astype(object), np.ndarray),
        (rs.to(array, opencl_devices()[0]), rs.Tensor),
    ]:
        result = rs.rearrange(x, "a b (x y) -> y (x a b)", "f4", x=2)
        assert isinstance(result, kind)
        assert_same_values(values(rs.view(result)), wanted)
    assert rs.rearrange(np.ones((0, 6)), "a (b c) -> c (a b)", b=2).shape == (3, 0)
    assert rs.rearrange(np.ones(()), " -> 1 ()").shape == (1, 1)


@pytest.mark.parametrize(
    ("pattern", "lengths", "message"),
    [
        ("b (h p) -> b h p", {"p": 4}, r"axis 1, \(h p\), has length 6, which does not suit p=4"),
        ("... (h p) -> ... h p", {"p": 0}, r"axis 1, \(h p\), has length 6"),
        ("b w -> w b", {"b": 3}, "axis 0, b, has length 2, which does not suit b=3"),
        ("1 w -> w", {}, "axis 0, 1, has length 2"),
        ("b (h p) -> b h p", {}, r"Could not infer sizes for \{'[hp]', '[hp]'\}"),
        ("b w c -> w b c", {}, "expected 3 dims"),
        ("b w -> b", {}, r"only on one side.*'w'"),
        ("b w", {}, "needs one '->'"),
        ("b (h p) -> b h p", {"p": 1.5}, "the axis 'p' has length 1.5"),
        ("b (h p) -> b h p", {"p": [2]}, r"the axis 'p' has length \[2\]"),
        ("b (h scale) -> b h scale", {"h": 2, "scale": 3}, "'scale' has the name of an option"),
    ],
)
def test_a_pattern_that_does_not_fit_names_the_axis(pattern, lengths, message):
    with pytest.raises(ValueError, match=f"^rearrange: .*{message}"):
        rs.rearrange(np.ones((2, 6)), pattern, **lengths)
