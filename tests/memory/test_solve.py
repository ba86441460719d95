import math
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
from support.planning import crowded_trace, hard_trace, is_valid, least_height, small_trace, tiling
from support.system import run_python

from restride.memory import Plan, Trace, solve
from restride.memory._buffers import Buffers
from restride.memory._planning.check import plain_bound
from restride.memory._solve import search

FEATURES = [
    "plain",
    "padded",
    "aligned",
    "pinned",
    "gaps",
    "gaps windows",
    "padded pinned",
    "scaled aligned pinned gaps",
    "aligned pinned gaps windows",
]


def assert_matches_brute_force(trace):
    least = least_height(trace)
    if least is None:
        with pytest.raises(ValueError, match="cannot fit: the pinned buffers"):
            solve(trace)
        return
    plan = solve(trace)
    assert (plan.height, plan.lower_bound, plan.is_optimal) == (least, least, True), [
        *trace.buffers
    ]
    assert is_valid(trace, plan.offsets)
    assert solve(trace, capacity=least).height == least
    if least:
        with pytest.raises(ValueError, match=f"cannot fit {least - 1} bytes"):
            solve(trace, capacity=least - 1)


@pytest.mark.parametrize("features", FEATURES)
def test_height_equals_brute_force(features):
    rng = random.Random(features)
    for _ in range(40):
        assert_matches_brute_force(small_trace(rng, features))


@pytest.mark.slow
@pytest.mark.parametrize("features", FEATURES)
def test_height_equals_brute_force_at_length(features):
    rng = random.Random(f"more {features}")
    for _ in range(150):
        assert_matches_brute_force(small_trace(rng, features, count=7))


@pytest.mark.parametrize("count", [15, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("features", ["aligned", "pinned gaps", "pinned gaps windows"])
def test_proves_heights_above_the_peak(features, count):
    rng = random.Random(f"{features} {count}")
    traces = [crowded_trace(rng, features) for _ in range(count)]
    for trace in traces:
        assert_matches_brute_force(trace)
    assert any(solve(trace).height > plain_bound(trace.buffers) for trace in traces)


def test_windows_interlock():
    # The first is beneath the second at time 0, and above it at time 1.
    trace = Trace(
        [
            ("a", 0, 2, 4, 1, None, [(0, 1, 0, 2), (1, 2, 2, 4)]),
            ("b", 0, 2, 4, 1, None, [(0, 1, 2, 4), (1, 2, 0, 2)]),
        ]
    )
    assert solve(trace).offsets == (0, 0)


@pytest.mark.parametrize("seed", [3, 10])
@pytest.mark.unsanitized
def test_finds_a_perfect_packing_whichever_way_time_runs(seed):
    rows = tiling(seed, 30, 1000, 120)
    for some in (rows, [(name, -upper, -lower, size) for name, lower, upper, size in rows]):
        assert solve(Trace(some), timeout=60).height == 1000


@pytest.mark.slow
@pytest.mark.unsanitized
def test_improves_a_trace_too_large_for_the_exact_search():
    trace = Trace(tiling(0, 1500, 1000, 60, keep=0.8))
    assert len(trace.buffers) > 3000
    assert solve(trace, timeout=0).height > 1200
    assert solve(trace, capacity=1140, timeout=60).height <= 1140


def test_large_traces_keep_every_rule():
    rng = random.Random(0)
    rows = []
    for name, lower, upper, size in tiling(0, 2500, 40, 2):
        gaps = [(lower + 1, upper - 1, 0, size // 2)] if upper - lower > 2 and name % 3 else ()
        pin = 12 if upper - lower > 1 and lower % 50 == 0 and size == 1 else None
        if pin and any(row[5] and row[1] == lower for row in rows):
            pin = None
        rows.append((name, lower, upper, size, rng.choice([1, 2, 3, 4]), pin, gaps))
    trace = Trace(rows)
    assert is_valid(trace, solve(trace, timeout=0.3).offsets)


def test_hints_are_a_start():
    trace = hard_trace()
    # The rows were cut from the bottom up, so stacking them in that order is perfect.
    floors, hinted = [0] * 80, []
    for buffer in sorted(trace.buffers, key=lambda b: int(b.id)):
        hinted.append(buffer._replace(hint=floors[buffer.lower]))
        for time in range(buffer.lower, buffer.upper):
            floors[time] += buffer.size
    assert solve(Trace(hinted)).height == 100_000


def test_timeout_gives_the_best_so_far():
    plan = solve(hard_trace(), timeout=0.1)
    assert plan.lower_bound == 100_000 < plan.height
    assert not plan.is_optimal


def test_none_found_in_time_is_not_cannot_fit():
    with pytest.raises(TimeoutError, match=r"there may be one: the best needs .* is 100,000"):
        solve(hard_trace(), capacity=100_000, timeout=0.05)
    with pytest.raises(ValueError, match="cannot fit 99,999 bytes: every plan needs at least 100,"):
        solve(hard_trace(), capacity=99_999, timeout=math.inf)


@pytest.mark.posix
def test_ctrl_c_gives_the_best_so_far():
    trace = hard_trace()
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.warns(RuntimeWarning, match="best plan so far"):
            assert not solve(trace, timeout=math.inf).is_optimal
    finally:
        timer.cancel()


def test_ctrl_c_passes_when_nothing_fits_yet():
    with pytest.raises(KeyboardInterrupt):
        search(hard_trace(), 100_000, math.inf, lambda *_: signal.raise_signal(signal.SIGINT))


@pytest.mark.slow
def test_exit_while_a_daemon_thread_searches():
    run_python(
        f"""
        import sys, threading, time
        sys.path[:] = {sys.path!r}
        import restride
        from support.planning import hard_trace

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        sys.slow = SlowExit()
        threading.Thread(target=restride.memory.solve, args=[hard_trace()], daemon=True).start()
        time.sleep(0.2)
        """
    )


def test_the_same_trace_gives_the_same_plan():
    trace = Trace(tiling(3, 30, 1000, 120))
    assert solve(trace, timeout=60) == solve(trace, timeout=60)


def test_empty_and_huge():
    assert solve(Trace()).offsets == ()
    plan = solve(Trace([("a", -(2**61), 2**61, 2**58 + 1), ("b", 0, 1, 2**58, 2**20)]))
    assert (plan.offsets, plan.is_optimal) == ((2**58, 0), True)


@pytest.mark.slow
def test_a_million_buffers():
    rng = np.random.default_rng(0)
    lower = np.arange(1_000_000)
    upper, size = lower + rng.geometric(0.001, lower.size), rng.integers(1, 10**6, lower.size)
    plan = solve(Trace(Buffers(lower, upper, size)), timeout=0)
    assert plan.height < 1.5 * plan.lower_bound


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"capacity": -1}, ValueError),
        ({"capacity": 1.5}, TypeError),
        ({"timeout": -1}, ValueError),
        ({"timeout": math.nan}, ValueError),
        ({"timeout": None}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=f"solve: .*{next(iter(options))}.*; give"):
        solve(Trace(), **options)


def test_a_pin_must_be_aligned():
    with pytest.raises(ValueError, match="'a' is pinned to 3, which is not a multiple"):
        solve(Trace([("a", 0, 1, 8, 4, 3)]))


@pytest.mark.parametrize("features", ["plain", "aligned pinned gaps windows"])
def test_the_check_agrees_with_counting_cells(features):
    rng = random.Random(features)
    verdicts = set()
    for _ in range(30):
        trace = small_trace(rng, features, count=14)
        try:
            offsets = solve(trace, timeout=0).offsets
        except ValueError:
            continue
        for row in range(len(offsets)):
            moved = [*offsets[:row], rng.randrange(-1, max(offsets) + 2), *offsets[row + 1 :]]
            verdicts.add(verdict := is_valid(trace, moved))
            if verdict:
                assert Plan(trace, moved).offsets == tuple(moved)
            else:
                with pytest.raises(ValueError, match="; move"):
                    Plan(trace, moved)
    assert verdicts == {True, False}
