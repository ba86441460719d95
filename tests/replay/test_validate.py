import inspect
import sys

import numpy as np
import pytest
from support.peers import Peer
from support.replay import N, chain, plan_of

import restride as rs

torch = Peer("torch")


def verdict(plan, step, *args):
    with plan.validate() as validation:
        result = step(*args)  # noqa: F841
    return validation


def test_the_same_step_is_valid_and_runs_on_the_heap():
    plan, before = plan_of(chain), rs.Device("cpu").memory_stats().allocated
    with plan.validate() as validation:
        result = chain()
        assert rs.Device("cpu").memory_stats().allocated <= before
    assert (result == 4).all()
    assert validation
    assert (validation.is_valid, validation.departure, validation.index) == (True, None, None)


@pytest.mark.parametrize(
    ("step", "index", "words"),
    [
        (lambda: chain(N + 1), 0, "expected 65,536 bytes for NumPy, but found 65,544 bytes"),
        (lambda: torch.empty(2 * N), 0, "but found 65,536 bytes for PyTorch"),
        (lambda: None, 0, "expected 65,536 bytes for NumPy, but found the step's end"),
        (lambda: chain() + chain(), 4, "expected the step's end, but found 65,536 bytes"),
        (lambda: chain(N, [].append), 0, "freed before request 2, but they lived past request 3"),
    ],
)
def test_the_first_departure_is_reported(step, index, words):
    validation = verdict(plan_of(chain), step)
    assert not validation
    assert validation.index == index
    assert words in validation.departure
    assert words in repr(validation)


def test_a_kept_temporary_departs_but_an_early_free_does_not():
    kept = []
    plan = plan_of(lambda: [np.empty(N)].clear())
    assert "by the step's end, but they outlived the step" in (
        verdict(plan, lambda: kept.append(np.empty(N))).departure
    )
    assert verdict(plan_of(chain, N, kept.append), chain)


def test_a_late_free_comes_before_a_later_change_of_size():
    def step(last, held=None):
        held = np.empty(N) if held else np.empty(N).size
        np.empty(N), np.empty(last)

    plan = plan_of(step, N)
    assert verdict(plan, step, 2 * N).index == 2
    assert verdict(plan, step, 2 * N, True).index == 0


def test_the_departure_names_the_user_s_line():
    def inner():
        return np.ones(N)

    def step(n):
        x = inner()
        return x.sum() + inner().sum() + np.ones(n).sum()

    plan, tracer = plan_of(step, N), sys.gettrace()
    sys.settrace(None)  # a coverage tool's
    try:
        in_step = verdict(plan, step, 2 * N)
        with plan.validate() as in_block:
            line = inspect.currentframe().f_lineno, np.empty(3 * N)
        assert sys.gettrace() is None
    finally:
        sys.settrace(tracer)
    assert f"request 2 ({__file__}:{step.__code__.co_firstlineno + 2}):" in in_step.departure
    assert f"{__file__}:{line[0]})" in in_block.departure


def test_a_debugger_keeps_its_trace_function():
    def debugger(*_):
        return None

    plan, tracer = plan_of(chain), sys.gettrace()
    sys.settrace(debugger)
    try:
        validation = verdict(plan, chain, 2 * N)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(tracer)
    assert validation.departure.startswith("request 0: expected")


def test_the_verdict_cannot_be_read_too_early():
    with plan_of(chain).validate() as validation, pytest.raises(RuntimeError, match="after it"):
        bool(validation)
