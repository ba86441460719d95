"""Blocking copies of trees that the host's engine does itself, into mapped memory too."""

import numpy as np
import pytest
from support.devices import distinct, fail_next, filled, opencl_devices, values
from support.engines import tuned
from support.oracle import assert_same_values, expected_cast

import restride as rs
from restride._copy import batch, bundles, host
from restride._core import _native


@pytest.fixture(autouse=True)
def small_arrays_go_as_large_ones(monkeypatch):
    monkeypatch.setattr(batch, "LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(host, "_ROUND_BYTES", 2048)
    monkeypatch.setattr(bundles, "SMALL_BYTES", 0)


@pytest.fixture
def cpu_device():
    return opencl_devices()[0]


@pytest.mark.parametrize(("have", "want"), [("f4", "f4"), ("f4", "bfloat16"), (">i2", "f8")])
def test_any_layout_and_cast_needs_no_transfer(cpu_device, spy, have, want):
    rng = np.random.default_rng(0)
    wheres = [np.s_[:], np.s_[::-2, 3:], np.s_[5, ::-1], np.s_[2:3, 4], np.s_[1, 1, ...]] * 3
    src = [(rng.random((9, 20)) * 99).astype(have)[where] for where in wheres]
    wholes = [filled(cpu_device, 0, (9, 20), want) for _ in wheres]
    calls = [spy(cpu_device, name) for name in ("upload", "download", "launch")]
    dst = [whole[where] for whole, where in zip(wholes, wheres, strict=True)]
    assert rs.copyto(dst, src).is_done
    back = rs.to(dst, "cpu")
    assert calls == [[], [], []]
    for whole, where, array, returned in zip(wholes, wheres, src, back, strict=True):
        expected = np.zeros((9, 20), want)
        expected[where] = expected_cast(array, np.dtype(want))
        assert_same_values(values(whole), expected)
        assert_same_values(returned.numpy(), expected[where])


def test_it_follows_queued_writes_and_reads(device, gate):
    stream, ones = rs.Stream(device), filled(device, 1)
    written, read, early = filled(device, 0), filled(device, 2), filled(device, 0)
    gate(stream)
    rs.copyto(written, ones, stream=stream, non_blocking=True)
    assert distinct(rs.to([written], "cpu")[0]) == {1}
    gate(stream)
    rs.copyto(early, read, stream=stream, non_blocking=True)
    rs.copyto([read], [np.full(256, 3, "i4")])
    assert (distinct(early), distinct(read)) == ({2}, {3})


def test_a_failed_write_raises_until_it_is_replaced(device):
    stream, bad, ones = rs.Stream(device), filled(device, 0), filled(device, 1)
    fire = fail_next(stream)
    rs.copyto(bad, ones, stream=stream, non_blocking=True)
    fire()
    with pytest.raises(RuntimeError, match="failed"):
        rs.to([ones, bad], "cpu")
    rs.copyto([bad], [np.full(256, 4, "i4")])
    assert distinct(bad) == {4}


def test_an_interrupt_gives_the_memory_back(cpu_device, spy, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    dst, unmaps = [filled(cpu_device, 5, 8) for _ in range(2)], spy(cpu_device, "unmap")
    monkeypatch.setattr(_native, "copy_together", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rs.copyto(dst, [np.ones(8, "i4")] * 2)
    assert [len(mapped) for _, mapped in unmaps] == [2]
    assert [*map(distinct, dst)] == [{5}, {5}]


def test_a_leaf_may_overlap_its_own_source(device):
    a, b = rs.view(np.arange(9000)).to(device), np.arange(9000)
    rs.copyto([a, b], [a[::-1], b[::-1]])
    assert values(a).tolist() == b.tolist() == list(range(9000))[::-1]


@pytest.mark.parametrize("threads", [1, 3])
def test_streamed_parts_of_any_size_and_alignment(threads, monkeypatch):
    monkeypatch.setattr(host, "_ROUND_BYTES", 1 << 30)
    rng = np.random.default_rng(0)
    sizes = [0, 1, 3 << 20, *rng.integers(1, 200_000, 30)]
    src = [rng.integers(1, 256, size, "u1") for size in sizes]
    flat, ends = np.zeros(sum(sizes) + len(sizes), "u1"), np.cumsum(np.add(sizes, 1))
    with tuned(threads):
        rs.copyto([part[:-1] for part in np.split(flat, ends[:-1])], src)
    assert np.array_equal(flat, np.concatenate([np.append(each, np.uint8(0)) for each in src]))
