"""The course of a measurement: first calls, warm-up, and rounds until the answer is sharp."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from statistics import median

from restride._timing.caches import Evictor
from restride._timing.devices import Devices
from restride._timing.lazy import lazy_libraries_in_use
from restride._timing.measurement import Sample, Stop
from restride._timing.options import Options
from restride._timing.results import Timing, this_machine
from restride._timing.sampler import Sampler, now
from restride._timing.statistics import balanced_orders, median_of_series, ratio_of

# A sample lasts this many times the timer's own cost, within these bounds.
_SAMPLE_OVER_OVERHEAD, _SHORTEST_SAMPLE, _LONGEST_BATCH = 50, 200e-6, 5e-3
# Shares of max_time.
_WARMUP, _WINDOW, _SHORTEST_RUN, _LEAST_FOR_ROUNDS = 1 / 4, 1 / 100, 1 / 20, 1 / 2
_SAMPLES_IN_WINDOW = 3
_STEADY = 0.98  # the least that a window may take of the one before
_FIRST_LOOK, _LOOKS_APART = 20, 1.5  # each look at the interval is a chance to stop on luck
_CLOSE, _ALIKE = 1.5, 1.1  # a time over the fastest of its group, and over the next faster
_TRIAL_ROUNDS, _MOST_RESTARTS, _TOO_SHORT = 3, 3, 4
_LONGEST_LEAD_IN = 0.1  # a longer call hardly feels what ran before it


class _Contender:
    def __init__(self, name: str, sampler: Sampler) -> None:
        self.name, self.sampler = name, sampler
        self.samples: list[Sample] = []
        self.first = self.take(1).wall
        self.typical = self.best = self.first
        self.batch = 1
        self.span = _SHORTEST_SAMPLE  # how long a sample should last
        self.warmup = 0
        self.cut_short_at: float | None = None  # a call's time when the warm-up ran out of time
        self.stopped: Stop | None = None

    def take(self, calls: int) -> Sample:
        try:
            return self.sampler.take(calls)
        except Exception as error:
            error.add_note(f"while timing {self.name!r}")
            raise

    def batch_for(self, seconds: float) -> int:
        return 1 << max(0, math.ceil(math.log2(self.span / seconds)))

    @property
    def walls(self) -> list[float]:
        return [sample.wall for sample in self.samples]


def measure(
    fns: Mapping[str, Callable[[], object]], options: Options, least_warmup: int = 0
) -> dict[str, Timing]:
    with closing(Devices(options.sync)) as devices:
        devices.discover()
        evictor = Evictor(devices) if options.cold else None
        contenders = [
            _Contender(name, Sampler(fn, devices, options, evictor)) for name, fn in fns.items()
        ]
        start = now()
        idle = Sampler(lambda: None, devices, replace(options, setup=None), None)
        fixed_cost = min(idle.take(1).wall for _ in range(3))
        for contender in contenders:
            _warm_up(
                contender, options, fixed_cost, options.max_time / len(contenders), least_warmup
            )
        _align_batches(contenders)
        # A warm-up call that compiles must not leave the rounds without time.
        deadline = max(start + options.max_time, now() + _LEAST_FOR_ROUNDS * options.max_time)
        _run_rounds(contenders, options, deadline)
        machine = this_machine()
        return {
            c.name: Timing(
                name=c.name,
                samples=tuple(c.samples),
                first=c.first,
                batch=c.batch,
                warmup=c.warmup,
                overhead=median(idle.take(c.batch).wall for _ in range(3))
                + c.sampler.search_seconds
                + c.sampler.stamp_seconds / c.batch,
                waited_for=tuple(sorted(c.sampler.waited_for)),
                stopped=c.stopped or "max_time",
                notes=_notes(c, options),
                nbytes=options.nbytes.get(c.name),
                cold=options.cold,
                machine=machine,
            )
            for c in contenders
        }


def _warm_up(
    contender: _Contender, options: Options, fixed_cost: float, share: float, least: int
) -> None:
    """Until the calls stop getting faster. Meanwhile it finds how many of them make a sample."""

    def take(calls: int) -> float:
        contender.warmup += calls
        return contender.take(calls).wall

    def fit_batch(seconds: float) -> None:
        cost = fixed_cost + contender.sampler.stamp_seconds
        contender.span = min(max(_SAMPLE_OVER_OVERHEAD * cost, _SHORTEST_SAMPLE), _LONGEST_BATCH)
        contender.typical = seconds
        contender.batch = options.batch or contender.batch_for(seconds)

    if options.warmup is not None:
        fit_batch(min([contender.first, *(take(1) for _ in range(options.warmup))]))
        return
    deadline, before = now() + _WARMUP * share, math.inf
    while True:
        window: list[float] = []
        window_end = now() + _WINDOW * share
        while len(window) < _SAMPLES_IN_WINDOW or now() < window_end:
            window.append(take(contender.batch))
            fit_batch(median(window[-_SAMPLES_IN_WINDOW:]))
            if now() >= deadline and contender.warmup >= least:
                contender.cut_short_at = contender.typical
                return
        fit_batch(median(window))
        if contender.typical >= _STEADY * before:
            return
        before = contender.typical


def _close_groups(contenders: list[_Contender]) -> list[list[_Contender]]:
    """Fastest first. A group stays narrow: on a busy machine, longer samples are hit more often."""
    first, *others = sorted(contenders, key=lambda contender: contender.typical)
    groups = [[first]]
    for contender in others:
        if contender.typical < max(_CLOSE * groups[-1][0].typical, _ALIKE * groups[-1][-1].typical):
            groups[-1].append(contender)
        else:
            groups.append([contender])
    return groups


def _align_batches(contenders: list[_Contender]) -> None:
    """Close contenders get one batch size, or else the timer's own cost would part them."""
    for fastest, *others in _close_groups(contenders):
        for contender in others:
            contender.batch = fastest.batch


def _are_batches_wrong(contenders: list[_Contender]) -> bool:
    """A short or disturbed warm-up misjudges them, and the first rounds show that."""
    return any(c.batch_for(c.best) >= _TOO_SHORT * c.batch for c in contenders) or any(
        len({contender.batch for contender in group}) > 1 for group in _close_groups(contenders)
    )


def _restart(contenders: list[_Contender]) -> None:
    for contender in contenders:
        contender.warmup += len(contender.samples) * contender.batch
        contender.samples.clear()
        contender.batch = contender.batch_for(contender.best)
    _align_batches(contenders)


def _run_rounds(contenders: list[_Contender], options: Options, deadline: float) -> None:
    running = {contender.name: contender for contender in contenders}
    orders = balanced_orders(list(running))
    earliest_end, next_look = now() + _SHORTEST_RUN * options.max_time, _FIRST_LOOK
    leads_in = len(contenders) > 1 and not options.cold
    stopped: Stop | None = None
    done, restarts = 0, 0 if options.batch else _MOST_RESTARTS
    while stopped is None:
        for name in next(orders):
            contender = running[name]
            if leads_in and contender.typical < _LONGEST_LEAD_IN:
                contender.take(1)  # the timed calls then find the caches as a loop would
            sample = contender.take(contender.batch)
            contender.samples.append(sample)
            contender.typical = contender.best = min(contender.best, sample.wall)
        done += 1
        may_restart = restarts and done <= _TRIAL_ROUNDS and (options.rounds or now() < deadline)
        if may_restart and _are_batches_wrong(active := list(running.values())):
            _restart(active)
            done, restarts, orders = 0, restarts - 1, balanced_orders(list(running))
            continue
        if options.rounds is not None:
            stopped = "rounds" if done >= options.rounds else None
        elif done >= next_look and now() >= earliest_end:
            stopped = "precision" if _is_sharp(list(running.values()), options.precision) else None
            next_look = math.ceil(done * _LOOKS_APART)
        if stopped is None and options.rounds is None and now() >= deadline:
            stopped = "max_time"
        if stopped is None and options.give_up is not None:
            limit = options.give_up * contenders[0].best
            for contender in [c for c in running.values() if c.best > limit]:
                running.pop(contender.name).stopped = "give_up"
                orders = balanced_orders(list(running))
    for contender in running.values():
        contender.stopped = stopped


def _is_sharp(running: list[_Contender], precision: float) -> bool:
    """It looks at widths alone. Stopping when a difference shows would make differences up."""
    baseline, *others = (contender.walls for contender in running)
    estimates = [ratio_of(walls, baseline) for walls in others] or [median_of_series(baseline)]
    return all(high - low < 2 * precision * estimate for estimate, low, high in estimates)


def _notes(contender: _Contender, options: Options) -> tuple[str, ...]:
    cure = "raise max_time" if options.rounds is None else "give a longer warmup"
    sampler, silent = contender.sampler, lazy_libraries_in_use()
    notes = {
        f"the warm-up ended before the calls were steady; {cure}": (
            median(contender.walls) < _STEADY * (contender.cut_short_at or 0)
        ),
        f"it returned None; if it uses {' or '.join(silent)}, return the arrays, or their work "
        "is not timed": silent and sampler.may_drop_results,
        "it returned a generator, whose body has not run; pass `lambda: list(fn())`": (
            sampler.returns_generator
        ),
    }
    return tuple(note for note, applies in notes.items() if applies)
