"""The plans of one planned step: when to make one, and which to keep."""

import dataclasses
import time
from collections.abc import Hashable

from restride._core import _native
from restride._core.locks import Lock
from restride.memory._planning.check import check_offsets
from restride.memory._planning.search import search
from restride.memory._replay.borrowers import find_borrowers
from restride.memory._replay.requests import Requests

MOST_PLANS = 16
_MOST_HISTORIES = 256
_MOST_SIGHTINGS = 32
# After so many calls in a row that mostly missed, the step goes back to the heap.
_MOST_FAILURES = 8
# With no room left, plans are swapped only while solving takes this share of the step's time.
_SOLVING_SHARE = 0.05
_SHORTEST_SEARCH, _LONGEST_SEARCH = 0.05, 1.0  # seconds; in between, as long as the step


@dataclasses.dataclass(eq=False)
class History:
    """What is known of the calls with one set of shapes."""

    plans_made: int = 0
    is_settled: bool = False  # a replay has had no miss
    missing_calls: int = 0  # in a row
    failures: int = 0  # in a row
    sightings: tuple[int, ...] = ()  # fingerprints of recent calls that no plan fitted

    def is_blocked(self) -> bool:
        """True after 4, 8, 16... calls in a row with a miss."""
        return self.missing_calls >= 4 and self.missing_calls.bit_count() == 1


@dataclasses.dataclass(frozen=True, eq=False)
class KeptPlan:
    history: History
    sizes: int  # a fingerprint of the requests
    fingerprint: int  # of the requests with their lifetimes
    schedule: _native.Schedule
    height: int


class Repertoire:
    """Readers take no lock, and a writer that finds it taken learns nothing from its call.

    So a call does not wait for another's solver, nor hang in a child that was forked meanwhile.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._histories: dict[Hashable, History] = {}  # oldest first
        self._plans: tuple[KeptPlan, ...] = ()  # most recently used first
        self._previous: History | None = None
        self._solving_credit = 0.0
        self.height = 0  # all plans share an arena

    def history_of(self, shapes: Hashable) -> History | None:
        return self._histories.get(shapes)

    def add_history(self, shapes: Hashable) -> None:
        self._previous = self._histories.setdefault(shapes, History())
        if len(self._histories) > _MOST_HISTORIES:
            in_use = {plan.history for plan in self._plans}
            unused = [key for key, kept in self._histories.copy().items() if kept not in in_use]
            for key in unused[: _MOST_HISTORIES // 4]:
                self._histories.pop(key, None)

    def plans_for(self, history: History) -> list[KeptPlan]:
        if history.failures >= _MOST_FAILURES:
            return []
        return [plan for plan in self._plans if plan.history is history]

    def learn(
        self, history: History, offered: list[KeptPlan], session: _native.Session, seconds: float
    ) -> None:
        """Takes in a call that has returned, which ran on the heap unless plans were offered."""
        if self._lock.locked():
            return
        with self._lock:
            self._solving_credit = min(self._solving_credit + seconds * _SOLVING_SHARE, 0.0)
            is_repeat, self._previous = self._previous is history, history
            if offered and self._has_fitted(history, offered[session.followed], session):
                return
            requests = Requests.logged_by(session)
            if len(requests.source) < session.request_count:
                return
            has_room = len(self._plans) < MOST_PLANS or is_repeat
            is_free = has_room and history.plans_made < 2 * MOST_PLANS
            self._consider(history, requests, seconds, is_free or self._solving_credit == 0)

    def _has_fitted(self, history: History, plan: KeptPlan, session: _native.Session) -> bool:
        # Other threads' requests say nothing about the plan.
        _, hit_bytes, _, _, misses, miss_bytes, _, _ = session.counts()
        if plan in self._plans[1:]:
            self._keep(plan)
        history.is_settled |= not misses
        history.missing_calls = history.missing_calls + 1 if misses else 0
        history.failures = history.failures + 1 if miss_bytes > hit_bytes else 0
        return not misses

    def _consider(
        self, history: History, requests: Requests, seconds: float, may_solve: bool
    ) -> None:
        sizes = hash((requests.source.tobytes(), requests.nbytes.tobytes()))
        fingerprint = hash((sizes, requests.freed_after.tobytes()))
        own = [plan for plan in self._plans if plan.history is history]
        if any(plan.fingerprint == fingerprint for plan in own):
            history.failures = 0  # the plan is right, and something else held its places
            return
        # The first two plans are made at once, since a step may take two calls to settle. Later
        # ones are for requests that have come twice, which sizes that follow the data never do.
        is_new = not own or (history.plans_made == 1 and not history.is_settled)
        is_known = fingerprint in history.sightings
        history.sightings = (fingerprint, *history.sightings[: _MOST_SIGHTINGS - 1])
        if not (may_solve and (is_new or is_known)):
            return

        start = time.perf_counter()
        timeout = min(max(seconds, _SHORTEST_SEARCH), _LONGEST_SEARCH)
        in_arena = requests.is_temporary & ~find_borrowers(requests)
        buffers = requests.buffers(in_arena)
        solution, interrupt = search(buffers, None, timeout)
        if interrupt:  # it is meant for the user's loop, not for the search
            raise interrupt
        check_offsets(buffers, solution.offsets)
        if is_new:  # it replaces a plan that never fitted
            self._plans = tuple(kept for kept in self._plans if kept not in own)
        schedule, height = requests.schedule(in_arena, solution.offsets)
        self._keep(KeptPlan(history, sizes, fingerprint, schedule, height))
        history.plans_made += 1
        history.failures = history.missing_calls = 0
        self._solving_credit -= time.perf_counter() - start

    def _keep(self, plan: KeptPlan) -> None:
        """Puts it first. It replaces one for the same requests, which could not be told from it."""
        others = [p for p in self._plans if p.history is not plan.history or p.sizes != plan.sizes]
        plans = (plan, *others[: MOST_PLANS - 1])
        self.height = max(kept.height for kept in plans)
        self._plans = plans
