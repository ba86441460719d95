"""Runs a block of code against a plan: on the heap to check it, or in the plan's arena."""

import contextlib
import weakref
from collections.abc import Iterator

from restride._core import _native
from restride.memory._arenas import Arenas, Replay
from restride.memory._lines import Lines
from restride.memory._plan import Plan
from restride.memory._requests import Requests
from restride.memory._torch_hook import hook_torch
from restride.memory._validation import Validation

# By the plan's id, for as long as it lives. The plan itself stays a plain value that pickles.
_prepared: dict[int, tuple[_native.Schedule, int, Arenas]] = {}


@contextlib.contextmanager
def validate(plan: Plan) -> Iterator[Validation]:
    expected = Requests.behind(plan.trace, "validate")
    hook_torch()
    session = _native.Session(len(expected.source) + 1)  # one more shows a step that goes on
    validation, lines = Validation(), Lines(session)
    try:
        with session, lines:
            yield validation
    finally:
        validation._compare(expected, Requests.logged_by(session), lines)


@contextlib.contextmanager
def replay(plan: Plan) -> Iterator[Replay]:
    schedule, height, arenas = _prepared.get(id(plan)) or _prepare(plan)
    hook_torch()
    arena = arenas.take(height, "replay")
    try:
        session = _native.Session(0, [schedule], arena)
        with session:
            yield Replay(session)
    finally:
        arenas.put_back(arena)


def _prepare(plan: Plan) -> tuple[_native.Schedule, int, Arenas]:
    requests = Requests.behind(plan.trace, "replay")
    in_arena = requests.is_temporary
    schedule, height = requests.schedule(in_arena, plan._offsets[in_arena])
    weakref.finalize(plan, _prepared.pop, id(plan), None).atexit = False
    return _prepared.setdefault(id(plan), (schedule, height, Arenas()))
