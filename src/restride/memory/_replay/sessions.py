"""Runs a block of code against a plan: on the heap to check it, or in the plan's arena."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from restride._core import _native
from restride.memory._buffers import Column
from restride.memory._replay.arenas import Arenas, Replay
from restride.memory._replay.departures import find_departure
from restride.memory._replay.lines import Lines
from restride.memory._replay.requests import Requests
from restride.memory._replay.torch_hook import hook_torch
from restride.memory._trace import Trace
from restride.memory._validation import Validation


class Prepared(NamedTuple):
    """What the replays of one plan share."""

    schedule: _native.Schedule
    height: int
    arenas: Arenas


@contextlib.contextmanager
def validate(trace: Trace) -> Iterator[Validation]:
    expected = Requests.behind(trace, "validate")
    hook_torch()
    session = _native.Session(len(expected.source) + 1)  # one more shows a step that goes on
    validation, lines = Validation(), Lines(session)
    try:
        with session, lines:
            yield validation
    finally:
        validation._end(find_departure(expected, Requests.logged_by(session), lines))


@contextlib.contextmanager
def replay(prepared: Callable[[], Prepared]) -> Iterator[Replay]:
    schedule, height, arenas = prepared()
    hook_torch()
    arena = arenas.take(height, "replay")
    try:
        session = _native.Session(0, [schedule], arena)
        with session:
            yield Replay(session)
    finally:
        arenas.put_back(arena)


def prepare(trace: Trace, offsets: Column) -> Prepared:
    requests = Requests.behind(trace, "replay")
    in_arena = requests.is_temporary
    return Prepared(*requests.schedule(in_arena, offsets[in_arena]), Arenas())
