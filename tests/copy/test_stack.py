"""`stack` from and to every device."""

import numpy as np
import pytest
from support.devices import distinct, filled, values
from support.engines import tuned
from support.oracle import assert_same_values, expected_cast

import restride as rs
from restride._copy import allocation


def crops(images):
    """Cropped, channel-reversed and every second one mirrored."""
    return [images[i][i : i + 4, 1:6, ::-1][:, :: 1 - i % 2 * 2] for i in range(5)]


@pytest.mark.parametrize("route", ["up", "down", "within", "between", "mixed"])
@pytest.mark.parametrize(("have", "want"), [("u1", "u1"), ("u1", "f4"), ("f4", "u1")])
# Less than an array, and two of them.
@pytest.mark.parametrize("chunk", [pytest.param(50, marks=pytest.mark.slow), 130])
def test_any_axes_and_factors(pair, route, have, want, chunk, monkeypatch):
    monkeypatch.setattr(allocation, "CHUNK_BYTES", chunk)
    rng = np.random.default_rng(0)
    images = (rng.random((5, 9, 7, 3)) * 100).astype(have)
    items = crops(images if route == "up" else rs.view(images).to(pair[0]))
    if route == "mixed":
        items[1:3] = crops(images)[1:3]
    to = {"down": rs.Device("cpu"), "between": pair[1]}.get(route, pair[0])
    for turn, axes in enumerate([None, (0, 3, 1, 2), (3, 1, 0, 2), (1, 2, 3, 0)]):
        stacked = np.stack(crops(images)).transpose(axes or range(4))
        shapes = [[n if rng.random() < 0.6 else 1 for n in stacked.shape] for _ in range(2)]
        scaled = dict(zip(("scale", "shift"), (rng.random(s, "f4") for s in shapes), strict=True))
        for factors in [{}] if have == want else [{}, scaled, {"scale": 0.5}]:
            given = rs.to(factors, pair[0]) if turn > 1 else factors
            result = rs.stack(
                items, want, device=to, axes=axes, non_blocking=turn % 2 == 1, **given
            )
            assert (result.device, result.is_contiguous) == (to, True)
            assert_same_values(values(result), expected_cast(stacked, np.dtype(want), **factors))


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_share_the_arrays(device, threads):
    rng = np.random.default_rng(0)
    images, scale = rng.random((40, 128, 128), "f4"), rng.random((40, 1, 1), "f4")
    with tuned(threads):
        result = rs.stack(list(images[:, ::-1]), "u1", device=device, scale=255 * scale)
    assert_same_values(values(result), (images[:, ::-1] * (255 * scale)).astype("u1"))


def test_small_arrays_that_cross_together_keep_their_own_factors(pair):
    homes = ["cpu", "cpu", "cpu", pair[1], pair[1], pair[0]]
    items, numbers = [filled(home, 1, 4, "f4") for home in homes], np.arange(6.0)[:, None]
    for to in ("cpu", pair[0]):
        result = rs.stack(items, device=to, scale=numbers, shift=numbers)
        assert values(result).tolist() == [[2 * i] * 4 for i in range(6)]


def test_any_kinds_and_dtypes_as_in_numpy(device):
    for arrays in (
        [np.ones(2, "u1"), [-1, 2], rs.asarray([0.5, 1], "f4"), range(2)],
        [1, 2, np.array(3)],
        [np.arange(3, dtype=">i2")] * 2,
        [np.ones((0, 3))] * 2,
        np.arange(6).reshape(3, 2),
        [np.array(["a"]), np.array(["bcd"])],
        [np.array(["2020-01-01"], "M8[D]")] * 2,
    ):
        result = values(rs.stack(iter(arrays), device=device))
        np.testing.assert_array_equal(result, np.stack(arrays), strict=True)
    assert values(rs.stack([np.array(["1.5"], object)], "f4", device=device)).tolist() == [[1.5]]
    assert rs.stack([filled(device, 1)] * 2).device == device


def test_an_upload_is_collated_in_pinned_staging(accelerator, spy, gate):
    images = np.ones((5, 9, 7, 3), "u1")
    ups, launches = spy(accelerator, "upload"), spy(accelerator, "launch")
    stalled, before = gate(accelerator), accelerator.memory_stats().pinned_allocated
    result = rs.stack(crops(images), device=accelerator, axes=(0, 3, 1, 2), non_blocking=True)
    images[...] = 0
    assert accelerator.memory_stats().pinned_allocated == before + 512
    assert (stalled.is_closed, [call[3].nbytes for call in ups], launches) == (True, [300], [])
    assert distinct(result) == {1}


def test_only_the_narrow_dtype_crosses_once(accelerator, spy):
    ups, downs = spy(accelerator, "upload"), spy(accelerator, "download")
    there = rs.stack([np.ones(60, "u1")] * 5, "f4", device=accelerator)
    back = rs.stack(list(there), "u1", device="cpu", non_blocking=True)
    assert ([call[3].nbytes for call in ups], [call[1].nbytes for call in downs]) == ([300], [300])
    assert (back.is_pinned, distinct(back)) == (True, {1})


def test_staging_is_bounded(accelerator, gate, monkeypatch):
    monkeypatch.setattr(allocation, "CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr(allocation, "QUEUE_BYTES", 1 << 14)
    accelerator.trim()
    before, _ = accelerator.memory_stats().pinned_reserved, gate(accelerator)
    result = rs.stack([np.ones(1 << 10, "u1")] * 200, device=accelerator, non_blocking=True)
    assert distinct(result) == {1}
    assert (
        accelerator.memory_stats().pinned_reserved - before
        <= (1 << 18) + 2 * allocation.QUEUE_BYTES
    )


def test_arrays_that_are_still_being_written(device, gate):
    stream, ones = rs.Stream(device), filled(device, 1)
    stalled = gate(stream)
    late = [ones.to("cpu", stream=stream, non_blocking=True) for _ in range(3)]
    result = rs.stack(late, device=device, non_blocking=True)
    assert stalled.is_closed
    assert distinct(result) == {1}


def test_a_blocking_stack_waits_for_its_arrays(device, gate):
    late, ones = [filled("cpu", 0) for _ in range(3)], filled(device, 1)
    gate(device)
    for tensor in late:
        rs.copyto(tensor, ones, non_blocking=True)
    assert distinct(rs.stack(late, device=device)) == {1}


def test_bad_input_names_the_array(device):
    good = np.ones((2, 3), "f4")
    for arrays, options, error, message in [
        ([good, good, good.T], {}, ValueError, r"arrays\[2\] has shape \(3, 2\) but arrays\[0\]"),
        ([good, good[0]], {}, ValueError, r"arrays\[1\] has shape \(3,\)"),
        ([good, {}], {}, TypeError, r"arrays\[1\] must be an array, not dict"),
        ([good, np.ma.ones((2, 3))], {}, TypeError, r"arrays\[1\] is a masked array"),
        ([good, good.astype("M8[s]")], {}, TypeError, r"no dtype .*arrays\[1\] is datetime64"),
        ([], {}, ValueError, "arrays is empty"),
        ({"a": good}, {}, TypeError, "arrays must be a sequence of arrays, not dict"),
        ([good], {"axes": (1, 0)}, ValueError, r"axes is \(1, 0\) but the array is 3-d"),
        ([good], {"scale": np.ones(2)}, ValueError, r"scale has shape \(2,\).*\(1, 2, 3\)"),
        ([good], {"stream": 0}, TypeError, "stream must be"),
        ([good.astype(object)], {}, TypeError, "the result has dtype object"),
    ]:
        with pytest.raises(error, match=f"^stack: {message}"):
            rs.stack(arrays, device=device, **options)


def test_arrays_on_two_devices_need_a_target(accelerator):
    with pytest.raises(ValueError, match=rf"arrays\[1\] is on {accelerator} but .* pass device="):
        rs.stack([filled("cpu", 1), filled(accelerator, 1)])
