import random

import numpy as np
import pytest
from support.replay import chain, counts

import restride as rs
from restride import memory
from restride.memory._replay.borrowers import find_borrowers
from restride.memory._replay.requests import NOT_FREED, Requests

MiB = 1 << 20


def sweeps(u):
    for _ in range(4):
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        u = u + 0.1 * (around - 4 * u)
    return u


@pytest.mark.parametrize("is_fed_back", [False, True])
def test_arena_and_result_together_take_no_more_than_the_plain_step(is_fed_back):
    u, cpu = np.random.default_rng(0).random((256, 512)), rs.Device("cpu")
    with memory.record() as trace:
        result = sweeps(u)
    plain_peak, step = memory.solve(trace).lower_bound, memory.planned(sweeps)
    cpu.trim()
    before = cpu.memory_stats().reserved
    for _ in range(6):
        del result
        result = step(u)
        assert np.array_equal(result, sweeps(u))
        u = result if is_fed_back else u
    assert step.last_replay.misses == 0
    assert cpu.memory_stats().reserved - before <= plain_peak + is_fed_back * u.nbytes


def test_a_borrower_that_is_kept_does_not_become_the_result():
    kept, step = [], memory.planned(lambda keep: chain(MiB // 8, kept.append if keep else None))
    for _ in range(3):
        step(0)
    assert counts(step.last_replay) == (3, 0, 1)
    result = step(1)
    assert [(x.min(), x.max()) for x in (*kept, result)] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_borrowers_lower_the_peak_and_need_no_block_beyond_the_results():
    rng, lowered = random.Random(0), 0
    for _ in range(300):
        sizes = np.array(rng.choices([MiB, 2 * MiB, 4096], k=12))
        ends = np.array([rng.choice([NOT_FREED, *range(i + 1, min(i + 5, 13))]) for i in range(12)])
        requests, times = Requests(np.zeros(12, int), sizes, ends), np.arange(12)[:, None]
        borrows, is_result = find_borrowers(requests), ends == NOT_FREED
        is_alive = (times >= times.T) & (is_result | (times < ends))
        for size in set(sizes):
            pooled = (is_alive & (borrows | is_result) & (sizes == size)).sum(axis=1)
            assert pooled.max() == (is_result & (sizes == size)).sum()
        peaks = [((is_alive & ~out) @ sizes).max() for out in (is_result | borrows, is_result)]
        assert (peaks[0] < peaks[1]) == borrows.any()
        lowered += borrows.any()
    assert lowered > 50
