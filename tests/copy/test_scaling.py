"""Scale and shift on every route: values, what crosses the bus, races and bad input."""

import contextlib

import numpy as np
import pytest
from support.devices import distinct, drain, fail_next, filled, values
from support.oracle import assert_same_values, expected_cast

import restride as rs

ROUTES = ["up", "down", "within", "between"]
SHAPE = (4, 6, 5)


def ends(route, pair):
    """The devices where a route begins and ends."""
    here = pair[0]
    return {"up": ("cpu", here), "down": (here, "cpu"), "within": (here, here)}.get(route, pair)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("have", "want"), [("u1", "f4"), ("f4", "u1"), ("f4", "f4")])
@pytest.mark.parametrize("non_blocking", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_layout_with_factors_anywhere(pair, route, have, want, non_blocking, small_chunks):
    rng, (origin, to) = np.random.default_rng(0), ends(route, pair)
    data = (rng.random(SHAPE) * 100).astype(have)
    source = rs.view(data).to(origin)
    homes = [lambda a: a, *(lambda a, d=d: rs.view(a).to(d) for d in ("cpu", *pair))]
    for _ in range(10):
        read = [np.s_[...], np.s_[::-1, :, ::-1], np.s_[1, :, 2:3]][rng.integers(3)]
        shapes = [[n if rng.random() < 0.5 else 1 for n in SHAPE][rng.integers(3) :] for _ in "ab"]
        scale, shift = (rng.random(shape, "f4") for shape in shapes)
        expected = np.zeros((5, 8, 6), want)
        target = rs.view(expected).to(to)
        rs.copyto(
            target[:, ::2].transpose((1, 2, 0)),
            source[read],
            scale=homes[rng.integers(4)](scale),
            shift=homes[rng.integers(4)](shift),
            casting="unsafe",
            non_blocking=non_blocking,
        )
        result = expected_cast(data[read], np.dtype(want), scale=scale, shift=shift)
        expected[:, ::2].transpose(1, 2, 0)[...] = result
        assert_same_values(values(target), expected, f"{read}, {shapes}")


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("have", "want", "options"),
    [
        ("float32", "float8_e4m3fn", {"saturate": True}),
        ("float16", "int32", {"rounding": "nearest"}),
        ("float32", "float32", {"saturate": True}),
    ],
)
def test_options_apply_after_scaling(pair, route, have, want, options):
    origin, to = ends(route, pair)
    data = np.array([464, 930, np.inf, np.nan, -5, 3, 1e-6, -0.0], have)
    result = rs.view(data).to(origin).to(to, want, scale=0.5, **options)
    assert_same_values(values(result), expected_cast(data, np.dtype(want), scale=0.5, **options))


@pytest.mark.slow
def test_float8_weights_with_their_scales_on_the_device(device):
    rng = np.random.default_rng(1)
    weights = rng.normal(size=(8, 12)).astype("float8_e4m3fn")
    scales = rng.random((2, 1, 3, 1)).astype("bfloat16")  # one for each block of 4 x 4
    there = rs.to({"weights": weights, "scales": scales}, device)
    result = rs.convert(there["weights"].reshape((2, 4, 3, 4)), "bfloat16", scale=there["scales"])
    expected = expected_cast(weights.reshape(2, 4, 3, 4), scales.dtype, scale=scales)
    assert result.device == device
    assert_same_values(values(result), expected)


def test_a_tensor_may_be_its_own_source_and_factor(device):
    data = np.arange(1, 9, dtype="f4")
    tensor = rs.view(data).to(device)
    rs.copyto(tensor, tensor[::-1], scale=tensor, shift=tensor[3], non_blocking=True)
    assert values(tensor).tolist() == (data[::-1] * data + 4).tolist()


def test_no_elements_and_no_axes(device):
    assert values(filled(device, 3, (), "f4").to(scale=2, shift=1)).tolist() == 7
    assert filled(device, 3, (0, 2), "f4").to("cpu", scale=np.ones((0, 1))).shape == (0, 2)


@pytest.mark.parametrize("route", ["up", "down", "between"])
@pytest.mark.parametrize(("have", "want"), [("f4", "u1"), ("u1", "f4")])
def test_only_the_narrow_dtype_and_the_factors_cross(accelerators, spy, route, have, want):
    origin, to = ends(route, accelerators)
    source = filled(origin, 3, (32, 32), have)
    ups, downs = spy(accelerators[route == "between"], "upload"), spy(accelerators[0], "download")
    source.to(to, want, scale=np.full((32, 1), 2.0))
    is_cast_there = route != "up" if want == "u1" else route != "down"
    table = [33 * 4] if is_cast_there and (route != "between" or want == "f4") else []
    assert [call[3].nbytes for call in ups] == table + [1024] * (route != "down")
    assert [call[1].nbytes for call in downs] == [1024] * (route != "up")


def test_factors_on_the_device_stay_there(accelerator, spy):
    weights, scales = filled(accelerator, 3, (8, 8), "u1"), filled(accelerator, 2, (8, 1), "f4")
    downs = spy(accelerator, "download")
    result = rs.convert(weights, "f4", scale=scales, shift=scales).wait()
    assert downs == []
    assert distinct(result) == {8}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("have", "want"), [("u1", "f4"), ("f4", "u1")])
class TestNoRaces:
    def test_a_factor_may_change_after_the_call(self, pair, gate, route, have, want):
        origin, to = ends(route, pair)
        source, shift = filled(origin, 3, 8, have), filled(pair[0], 1, 8, "f4")
        scale, stream, other = np.full(8, 2, "f4"), rs.Stream(pair[0]), rs.Stream(pair[0])
        stalled = gate(stream)
        result = source.to(to, want, scale=scale, shift=shift, stream=stream, non_blocking=True)
        assert stalled.is_closed
        scale[...] = 9
        rs.copyto(shift, filled("cpu", 9, 8, "f4"), stream=other, non_blocking=True)
        drain(other)
        assert distinct(result) == {7}

    def test_a_factor_that_is_still_being_written(self, pair, gate, route, have, want):
        origin, to = ends(route, pair)
        source, stream = filled(origin, 3, 8, have), rs.Stream(pair[0])
        scale, twos = filled(pair[0], 0, 8, "f4"), filled(pair[0], 2, 8, "f4")
        stalled = gate(stream)
        rs.copyto(scale, twos, stream=stream, non_blocking=True)
        result = source.to(to, want, scale=scale, non_blocking=True)
        assert stalled.is_closed
        del scale
        assert distinct(result) == {6}

    def test_a_failed_factor_fails_the_result(self, pair, route, have, want):
        origin, to = ends(route, pair)
        source, stream = filled(origin, 3, 8, have), rs.Stream(pair[0])
        scale, twos = filled(pair[0], 0, 8, "f4"), filled(pair[0], 2, 8, "f4")
        fire = fail_next(stream)
        rs.copyto(scale, twos, stream=stream, non_blocking=True)
        result = source.to(to, want, scale=scale, non_blocking=True)
        fire()
        with pytest.raises(RuntimeError, match="failed"):
            result.wait()
        with contextlib.suppress(RuntimeError):  # PoCL also fails the other commands in the queue
            rs.synchronize()


def test_a_blocking_copy_on_the_host_waits_for_its_factors(device, gate):
    scale, twos = filled(device, 0, 8, "f4"), filled(device, 2, 8, "f4")
    gate(device)
    rs.copyto(scale, twos, non_blocking=True)
    assert set(rs.convert(np.full(8, 3, "f4"), scale=scale).tolist()) == {6}


def test_bad_factors_write_nothing(device):
    tensor = filled(device, 1, (2, 3), "f4")
    for options, error, message in [
        ({"scale": filled(device, 1, 2)}, ValueError, r"scale has shape \(2,\).*to \(2, 1\)"),
        ({"shift": np.ones((1, 2, 3))}, ValueError, r"shift has shape \(1, 2, 3\)"),
        ({"scale": filled(device, 1, 3, "c8")}, TypeError, "scale must be a real.*not complex64"),
        ({"shift": "1"}, TypeError, "shift must be a real number.*not str"),
    ]:
        with pytest.raises(error, match=f"copyto: {message}"):
            rs.copyto(tensor, np.zeros(3, "f4"), non_blocking=True, **options)
        with pytest.raises(error, match=f"to: {message}"):
            tensor.to("cpu", **options)
    assert distinct(tensor) == {1}
