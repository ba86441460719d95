"""A clock for the timer that only a test moves."""

import itertools

from restride._backends.cuda.monitor import CudaMonitor
from restride._timing import rounds, sampler

WORK = 14.0  # what gated work moves the clock by, as it is let go


def assert_waited(timing, *names):
    assert {(sample.wall, sample.enqueue < WORK) for sample in timing.samples} == {(WORK, True)}
    assert timing.first == WORK
    assert timing.waited_for == names


def hide_gpus(monkeypatch):
    """Those that earlier tests have opened would be waited for too."""
    monkeypatch.setattr(CudaMonitor, "open_devices", lambda self: [])


def inject_clock(monkeypatch):
    monkeypatch.setattr(sampler, "clock", Clock())
    monkeypatch.setattr(rounds, "lazy_libraries_in_use", list)  # earlier tests have loaded them
    return sampler.clock


class Clock:
    def __init__(self):
        self.now = 0.0
        self.after_next_reading = []

    def __call__(self):
        reading = self.now
        while self.after_next_reading:
            self.after_next_reading.pop()()
        return reading

    def advance(self, seconds):
        self.now += seconds

    def takes(self, *seconds):
        """A function whose calls take these times, and from then on the last."""
        times = itertools.chain(seconds, itertools.repeat(seconds[-1]))
        return lambda: self.advance(next(times))
