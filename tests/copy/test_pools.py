"""The pools of device and pinned memory."""

import numpy as np
import pytest
from support.devices import distinct, filled

import restride as rs
from restride._runtime import pool
from restride._runtime.device import context_of

MIB = 1 << 20


@pytest.fixture
def device(accelerator):
    accelerator.trim()
    return accelerator


def test_a_large_block_wastes_under_five_percent():
    sizes = [int(size) + odd for size in np.geomspace(1 << 16, 1 << 40, 4000) for odd in (0, 1)]
    assert all(size <= pool.block_size(size) < 1.033 * size for size in sizes)
    assert [pool.block_size(size) for size in (0, 513, 1 << 16)] == [512, 1024, 1 << 16]


def test_pinned_memory_is_not_kept_for_ever(device):
    before = device.memory_stats()
    tensor = rs.empty(129 * MIB, "u1", pinned_for=device)
    assert tensor.data_ptr % 64 == 0
    assert device.memory_stats().pinned_reserved - before.pinned_reserved == 132 * MIB
    del tensor
    assert device.memory_stats().pinned_allocated == before.pinned_allocated
    tensor = rs.empty(200 * MIB, "u1", pinned_for=device)
    rs.copyto(tensor[-1], 7)
    assert device.memory_stats().pinned_allocated - before.pinned_allocated == 200 * MIB
    del tensor
    device.trim()
    assert device.memory_stats() == before


def test_memory_in_flight_counts_and_survives_a_trim(device, gate):
    before, source = device.memory_stats(), filled(device, 1)
    gate(device)
    result = source.to(non_blocking=True)
    del source
    device.trim()
    assert device.memory_stats().allocated - before.allocated == 2048
    assert distinct(result) == {1}
    stats = device.memory_stats()
    assert (stats.allocated - before.allocated, stats.reserved - before.reserved) == (1024, 2048)


def test_a_steady_loop_makes_no_driver_allocation(accelerators, gate, spy):
    here, there = accelerators
    batch = np.ones((64, 48, 3), "u1")
    there.trim()  # or earlier tests' blocks might expire meanwhile

    def step():
        planes = rs.view(batch).to(here, "f4", axes=(2, 0, 1), non_blocking=True)
        small = planes.to(there, "u1", non_blocking=True)
        assert small.to("cpu", "i4", non_blocking=True).numpy().all()
        rs.synchronize()

    gate(here)  # with all of it in flight at once, the first step needs the most that any can
    step()
    calls = [spy(device, name) for device in accelerators for name in ("allocate", "free")]
    for _ in range(20):
        step()
    assert calls == [[]] * 4


def test_when_memory_runs_out_it_trims_and_waits_before_it_raises(device, gate, monkeypatch):
    context, before = context_of(device), device.memory_stats().reserved
    monkeypatch.setattr(context.pool, "_capacity", before + 4 * MIB)
    rs.empty(3 * MIB, "u1", device=device)  # idle, and of the wrong size
    source = filled(device, 1, 2 * MIB, "u1")
    stalled = gate(device)
    result = source.to(non_blocking=True)
    del source  # free only once the copy is done
    other = rs.empty(2 * MIB, "u1", device=device)
    assert not stalled.is_closed
    in_use = f"{before + 4 * MIB:,} bytes in use"
    with pytest.raises(MemoryError, match=f"empty: cannot get 1,000 bytes .* {device}.* {in_use}"):
        rs.empty(1000, "u1", device=device)
    del other
    assert distinct(result[:9].to()) == {1}


@pytest.mark.parametrize("argument", ["device", "pinned_for"])
def test_more_than_there_is(device, argument):
    with pytest.raises(MemoryError, match=f"1,125,899,906,842,624 bytes .*{device}"):
        rs.empty(1 << 50, "u1", **{argument: device})
    assert distinct(filled(device, 1)) == {1}


def test_the_drivers_refusal_is_a_memory_error(device, monkeypatch):
    monkeypatch.setattr(context_of(device).pool, "_capacity", 1 << 60)
    with pytest.raises(MemoryError, match=r"largest buffer|driver has no more"):
        rs.empty(1 << 50, "u1", device=device)


def test_sizes_that_never_come_again_do_not_pile_up(device):
    before = device.memory_stats().reserved
    for size in range(MIB, 2 * MIB, MIB // 32):
        rs.empty(size, "u1", device=device)
    assert device.memory_stats().reserved <= 3 * (before + 2 * MIB)


def test_a_block_that_consumers_saw_waits_for_their_work(device, gate, monkeypatch):
    backend, consumer = context_of(device).backend, rs.Stream(device)
    monkeypatch.setattr(backend, "has_consumers", True)
    monkeypatch.setattr(backend, "record_consumers", lambda: backend.record(consumer._queue.native))
    stalled = gate(consumer)
    address = rs.empty(MIB, "u1", pinned_for=device).data_ptr
    second = rs.empty(MIB, "u1", pinned_for=device)
    assert second.data_ptr != address
    stalled.open()
    backend.wait(backend.record_consumers())  # the stream knows nothing of the pool's fence
    assert rs.empty(MIB, "u1", pinned_for=device).data_ptr == address
