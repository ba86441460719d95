"""One prepared program serves an array at any offset."""

import numpy as np
import pytest
from support.cuda import cuda_devices
from support.devices import opencl_devices, values

import restride as rs
from restride._runtime.device import context_of


@pytest.fixture(
    params=[opencl_devices, pytest.param(cuda_devices, marks=[pytest.mark.cuda, pytest.mark.slow])]
)
def device(request):
    return request.param()[0]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_copies_into_many_slots_share_their_programs(device, monkeypatch, is_scaled):
    backend, prepared = context_of(device).backend, []
    prepare = backend.prepare
    monkeypatch.setattr(
        backend, "prepare", lambda *given: prepared.append(given) or prepare(*given)
    )
    data = np.random.default_rng(0).integers(256, size=(200, 3, 7), dtype="u1")
    scale, shift = np.arange(21, dtype="f4").reshape(7, 3), np.arange(3, dtype="f4")
    options = {"scale": scale, "shift": shift} if is_scaled else {}
    source, slots = rs.asarray(data, device=device), rs.empty((200, 7, 3), "f4", device=device)
    for index in range(200):
        rs.copyto(slots[index], source[index].transpose(), **options)
    expected = data.transpose(0, 2, 1)
    assert np.array_equal(values(slots), expected * scale + shift if is_scaled else expected)
    assert 0 < len(prepared) <= 16


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=pytest.mark.slow)])
def test_single_factors_are_arguments_of_one_program(device, monkeypatch, dtype):
    data = np.arange(21, dtype="u1").reshape(3, 7)
    source, result = rs.asarray(data, device=device), rs.empty((3, 7), dtype, device=device)
    backend, launched = context_of(device).backend, []
    launch = backend.launch
    monkeypatch.setattr(backend, "launch", lambda *given: launched.append(given) or launch(*given))
    factors = [(1 / 255, -0.5), (-3, np.float16(2)), (np.full((1, 1), 1e-40), 0.0)]
    for scale, shift in factors:
        with monkeypatch.context() as patch:
            patch.setattr(backend, "upload", None)
            rs.copyto(result, source, scale=scale, shift=shift)
        expected = data * np.array(scale, dtype) + np.array(shift, dtype)
        assert np.array_equal(values(result), expected)
    assert len({id(program) for _, program, _, _ in launched}) == 1
    assert [len(buffers) for _, _, buffers, _ in launched] == [2] * len(factors)


@pytest.mark.slow
def test_large_views_take_wide_accesses_at_every_remainder(device, monkeypatch):
    """The plan sees only an offset's remainder. A wide access that it misjudged is a fault."""
    if str(device).startswith("opencl"):
        monkeypatch.setattr(context_of(device).backend, "_tunes_for_cpu", False)
    data = np.random.default_rng(1).integers(256, size=(304, 336), dtype="u1")
    source, target = rs.asarray(data, device=device), rs.asarray(data, device=device)
    expected = data.copy()
    for start in range(17):
        where = slice(start, start + 256), slice(start, start + 272)
        rs.copyto(target[where], source[:256, 2 * start :][:, :272])
        expected[where] = data[:256, 2 * start :][:, :272]
        assert np.array_equal(values(target), expected)
