"""A machine that departs from its plan at random, and checks every live buffer after each move."""

import contextlib
import contextvars
import itertools
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.peers import Peer
from support.replay import plan_of, span
from support.system import require_program

import restride as rs
from restride import memory

torch = Peer("torch")

SIZES = [100, 4096, 4100, 8192, 20_000, 70_000]
ZEROS = np.zeros(max(SIZES), "uint8")
MAKERS = {
    "empty": lambda size: np.empty(size, "uint8"),
    "zeros": lambda size: np.zeros(size, "uint8"),
    "torch": lambda size: torch.empty(size, dtype=torch.uint8),
    "restride": lambda size: rs.convert(ZEROS[:size]),
}
DEPARTURES = ["size", "add", "skip", "keep", "drop", "thread", "resize", "nest", "raise"]


class StepError(Exception):
    pass


def bytes_of(array):
    return memoryview(array if isinstance(array, np.ndarray) else array.numpy())


class Machine:
    def __init__(self, seed, worker):
        self.random, self.worker = random.Random(seed), worker
        self.live, self.kept = {}, []  # name: (array, its byte); names that the step has let go of
        self.names = itertools.count()
        self.program, alive = [], []
        for index in range(12):
            self.program.append((index, self.random_request()))
            alive.append(index)
            while alive and self.random.random() < 0.45:
                self.program.append((alive.pop(self.random.randrange(len(alive))), None))
        self.program += [(index, None) for index in alive[1:]]

    def random_request(self):
        return self.random.choice(list(MAKERS)), self.random.choice(SIZES)

    def allocate(self, maker, size):
        array = MAKERS[maker](size)
        assert maker != "zeros" or bytes_of(array).tobytes() == bytes(size)
        return self.adopt(array)

    def adopt(self, array):
        name = next(self.names)
        mark = bytes([1 + name % 255])
        bytes_of(array)[:] = mark * array.nbytes
        self.live[name] = array, mark
        spans = sorted(span(array) for array, _ in self.live.values())
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans)), "two live buffers overlap"
        return name

    def free(self, name):
        array, mark = self.live.pop(name)
        assert bytes_of(array).tobytes() == mark * array.nbytes

    def resize(self, name):
        array, mark = self.live.pop(name)
        if isinstance(array, np.ndarray):
            before = array.size
            array.resize(self.random.choice(SIZES), refcheck=False)
            assert array[:before].tobytes() == mark * min(before, array.size)
        return self.adopt(array)

    def elsewhere(self, function, *args):
        return self.worker.submit(contextvars.copy_context().run, function, *args).result()

    def step(self, rate=0.0, enter=None):
        held = {}
        try:
            for index, request in self.program:
                move = self.random.choice(DEPARTURES) if self.random.random() < rate else None
                if move == "raise":
                    raise StepError
                if move == "add":
                    self.kept.append(self.allocate(*self.random_request()))
                elif move == "drop" and self.kept:
                    self.elsewhere(self.free, self.kept.pop(self.random.randrange(len(self.kept))))
                elif move == "resize" and held:
                    chosen = self.random.choice(list(held))
                    held[chosen] = self.resize(held[chosen])
                elif move == "nest":
                    with contextlib.suppress(StepError), enter():
                        self.step(rate / 4, enter)
                if request and move != "skip":
                    request = self.random_request() if move == "size" else request
                    on_thread = move == "thread"
                    held[index] = (
                        self.elsewhere(self.allocate, *request)
                        if on_thread
                        else self.allocate(*request)
                    )
                elif index in held and move != "keep":
                    self.free(held.pop(index))
        finally:
            self.kept += held.values()

    def drop_kept(self, leave):
        self.random.shuffle(self.kept)
        while len(self.kept) > leave:
            self.free(self.kept.pop())


def run_machine(seed):
    with ThreadPoolExecutor(1) as worker:
        machine = Machine(seed, worker)
        plan, planned = plan_of(machine.step), memory.planned(machine.step)
        scopes = [plan.replay] * 4 + [plan.validate, memory.record]
        hits = misses = 0

        def enter():
            return machine.random.choice(scopes)()

        for _ in range(12):
            rate = machine.random.choice([0, 0.05, 0.3])
            with contextlib.suppress(StepError), plan.replay() as replay:
                machine.step(rate, enter)
            with contextlib.suppress(StepError):
                planned(rate, enter)
            hits, misses = hits + replay.hits, misses + replay.misses
            machine.drop_kept(leave=machine.random.choice([0, 2, 8]))
        machine.drop_kept(leave=0)
        with plan.replay() as replay:
            machine.step()
        assert replay.misses == 0, "the plan no longer holds, though every place is free"
        return hits, misses


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)])
def test_two_live_buffers_never_share_a_byte(seeds):
    hits, misses = map(sum, zip(*map(run_machine, seeds), strict=True))
    assert min(hits, misses) > 10 * len(seeds)


@pytest.mark.slow
def test_the_native_core_under_threads_and_forks(tmp_path):
    cmake = require_program("cmake", "cmake")
    source = Path(__file__).parents[1] / "native_replay"
    subprocess.run([cmake, "-S", source, "-B", tmp_path], check=True)
    subprocess.run([cmake, "--build", tmp_path, "--parallel", "2"], check=True)
    assert subprocess.run([tmp_path / "replay_stress"], timeout=120).returncode == 0
