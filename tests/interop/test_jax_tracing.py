"""`convert` on JAX's tracers: Restride's values, or a refusal with the line to write."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracle import assert_same_values

import restride as rs
from restride._core.dtypes import ENGINE_DTYPES

REAL = [dtype for dtype in ENGINE_DTYPES if dtype.kind != "c"]
OPTIONS = [
    {},
    {"saturate": True, "rounding": "nearest"},
    {"scale": 1 / 255, "shift": -0.4},
    {"scale": -3, "shift": 0, "saturate": True},
]


def hard_values(dtype):
    """Every small float, subnormals included, and numbers just above ties."""
    if dtype.itemsize == 1:
        count = 2 if dtype.kind == "b" else 16 if "4" in dtype.name.partition("_")[0] else 256
        return np.arange(count, dtype="u1").view(dtype)
    codes = np.arange(1 << 16, dtype="u2")
    if dtype.itemsize == 2:
        return codes.view(dtype)
    smalls = [rs.convert(codes[::7].view(small), "f8") for small in ("f2", "bfloat16")]
    with np.errstate(invalid="ignore"):
        ties = [x * (1 + 2.0**-tie + 2.0**-29) for x in smalls for tie in (3, 4, 8, 11, 24)]
    noise = np.frombuffer(np.random.default_rng(0).bytes(1 << 14), dtype)
    return np.concatenate([noise, rs.convert(np.concatenate([*smalls, *ties]), dtype)])


@pytest.mark.slow
@pytest.mark.parametrize("source", REAL, ids=str)
def test_the_values_are_restrides_or_the_call_is_refused(source):
    x, taken = hard_values(source), []

    def convert_all(traced):
        results = []
        for index, target in enumerate(REAL, REAL.index(source)):
            for options in OPTIONS[index % 2 :: 2]:
                try:
                    results.append(rs.convert(traced, target, **options))
                    taken.append((target, options))
                except TypeError as error:
                    assert "would differ" in str(error)  # noqa: PT017
        return results

    with jax.enable_x64():
        results = jax.jit(convert_all)(x)
    for result, (target, options) in zip(results, taken, strict=True):
        try:
            assert_same_values(np.asarray(result), rs.convert(x, target, **options))
        except AssertionError as error:
            error.add_note(f"to {target} with {options}")
            raise
    assert len(taken) >= (10 if source.name in ("uint8", "float32") else 1)


def test_images_gradients_and_patterns():
    images, mean = np.arange(48, dtype="u1").reshape(2, 4, 2, 3), np.float32([[[1]], [[2]], [[3]]])

    def planes(x):
        return rs.convert(x, "bfloat16", axes=(0, 3, 1, 2), scale=1 / 255, shift=-mean)

    def patches(x):
        return rs.rearrange(x, "b (h p) w c -> b h (p w c)", "float32", p=2, scale=0.1)

    for step in (planes, patches):
        assert_same_values(np.asarray(jax.jit(step)(images)), step(images))
    gradient = jax.grad(lambda x: rs.convert(x, "bfloat16", axes=(1, 0))[1].astype("f4").sum())
    assert gradient(jnp.ones((2, 2))).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16", "axes": (1, 0), "scale": 0.5, "shift": 1, "saturate": True},
        {"dtype": "int8", "scale": 0.3, "rounding": "nearest"},
        {"dtype": "bool"},
    ],
)
def test_the_line_in_a_refusal_works(options):
    x = jnp.arange(6.0).reshape(2, 3)
    with pytest.raises(TypeError, match="values would differ") as caught:
        jax.jit(lambda x: rs.convert(x, **options))(x)
    line = re.search(r"write (.*), and otherwise", str(caught.value))[1]
    written = jax.jit(lambda x: eval(line, {"x": x} | options))(x)
    assert_same_values(np.asarray(written), np.asarray(rs.convert(x, **options)))
