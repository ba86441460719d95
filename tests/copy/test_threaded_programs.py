"""Random programs on several threads at once, under signals and Ctrl-C, beside a model."""

import gc
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.devices import distinct, filled, values

import restride as rs

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
SHAPE = (8, 8)
SECONDS = float(os.environ.get("TEST_PROGRAM_SECONDS", "0.7"))  # for each program


class Actor:
    """It has tensors of its own, with their exact values, and shares others with all threads.

    A shared tensor only ever gets one value in every element, so any mixture is a torn copy.
    """

    def __init__(self, seed, devices, shared, streams):
        self.random, self.shared, self.streams = random.Random(seed), shared, streams
        self.devices = devices
        self.own = [(filled(device, 0, SHAPE), np.zeros(SHAPE, "i4")) for device in devices]
        self.own.append((np.zeros(SHAPE, "i4"), np.zeros(SHAPE, "i4")))

    def queue(self, dst, src):
        ends = [rs.view(each).device for each in (dst, src)]
        device = self.random.choice([end for end in ends if str(end) != "cpu"] or ends)
        blocks = isinstance(dst, np.ndarray) or self.random.random() < 0.3
        return {"stream": self.random.choice(self.streams[device]), "non_blocking": not blocks}

    def copy(self, dst, src):
        options = self.queue(dst, src)
        if self.random.random() < 0.2:
            dst, src = [dst[:4], dst[4:]], [src[:4], src[4:]]
        rs.copyto(dst, src, **options)

    def choose_own_copy(self):
        """A call, and the tensor with the values that it has before and after."""
        (dst, model), (src, given) = self.random.choice(self.own), self.random.choice(self.own)
        if self.random.random() < 0.4:
            src = given = np.frombuffer(self.random.randbytes(64), "u1").reshape(SHAPE)
        if self.random.random() < 0.5:
            src, given = src.transpose(), given.T
        return lambda: self.copy(dst, src), dst, model, given.copy()

    def step(self):
        choice = self.random.random()
        if choice < 0.3:
            call, _, model, after = self.choose_own_copy()
            call()
            model[...] = after
        elif choice < 0.5:
            self.copy(
                self.random.choice(self.shared), np.full(SHAPE, self.random.randrange(99), "i4")
            )
        elif choice < 0.65:
            self.copy(*self.random.choices(self.shared, k=2))
        else:
            self.check()

    def check(self):
        shared, out = self.random.choice(self.shared), np.empty(SHAPE, "i4")
        self.copy(out, shared)
        assert len(set(out.flat)) == 1
        tensor, model = self.random.choice(self.own)
        assert (values(rs.view(tensor)) == model).all()


class Signals:
    """Every fraction of a millisecond, the main thread copies or is interrupted."""

    def __init__(self, actor):
        self.actor, self.is_armed, self.is_inside = actor, False, False
        self.raised = self.copied = 0

    def __call__(self, *_):
        if self.is_inside:
            return
        self.is_inside = True
        try:
            if self.is_armed and self.actor.random.random() < 0.5:
                self.is_armed, self.raised = False, self.raised + 1
                raise KeyboardInterrupt
            self.copy()
        finally:
            self.is_inside = False
            signal.setitimer(signal.ITIMER_REAL, self.actor.random.uniform(2e-5, 6e-4))

    def copy(self):
        tensor, _ = self.actor.random.choice(self.actor.own[:-1])
        self.copied += 1
        try:
            rs.copyto(tensor, np.full(SHAPE, self.copied, "i4"), non_blocking=True)
            found = distinct(tensor.transpose())
        except RuntimeError as error:
            found = "signal handler" in str(error) and {self.copied}
        assert found == {self.copied}


def run_interrupted(actor, signals):
    """Returns how many interrupts arrived."""
    caught, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end or signals.raised < 10:
        call, dst, model, after = actor.choose_own_copy()
        try:
            signals.is_armed = True
            call()
            signals.is_armed = False
            model[...] = after
        except KeyboardInterrupt:
            caught += 1
            found = values(rs.view(dst))  # whatever this sees must stay
            assert ((found == model) | (found == after)).all()
            model[...] = found
        actor.step()
    return caught


@pytest.mark.posix
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_threads_signals_and_interrupts(pair, small_chunks, seed):
    devices = [rs.Device("cpu"), *pair]
    shared = [filled(device, 0, SHAPE) for device in devices]
    streams = {device: [None, rs.Stream(device), rs.Stream(device)] for device in devices}
    main, handler, *others = (Actor(9 * seed + i, devices, shared, streams) for i in range(5))
    signals, is_over = Signals(handler), threading.Event()

    def work(actor):
        while not is_over.is_set():
            actor.step()

    gc.collect()  # or the finalizers of other tests' garbage could swallow an interrupt
    interval, previous = sys.getswitchinterval(), signal.signal(signal.SIGALRM, signals)
    with ThreadPoolExecutor(3) as threads:
        try:
            sys.setswitchinterval(2e-5)
            working = [threads.submit(work, actor) for actor in others]
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            caught = run_interrupted(main, signals)
        finally:
            signals.is_inside = True
            signal.setitimer(signal.ITIMER_REAL, 0)
            is_over.set()
            sys.setswitchinterval(interval)
    signal.signal(signal.SIGALRM, previous)
    for each in working:
        each.result()
    assert caught == signals.raised
    rs.synchronize()
    for actor in (main, *others):
        assert all((values(rs.view(tensor)) == model).all() for tensor, model in actor.own)


@pytest.mark.parametrize("way", ["copyto", "to", "convert", "numpy", "tree", "stack"])
def test_a_large_blocking_copy_is_not_torn(device, way):
    size = 12 << 20
    tensor, is_over = filled(device, 1, size, "u1"), threading.Event()
    fills = [np.full(size, value, "u1") for value in (1, 2)]

    def copied_out():
        rs.copyto(out := np.empty(size, "u1"), tensor)
        return out

    read = {
        "copyto": copied_out,
        "to": lambda: values(tensor),
        "convert": lambda: values(rs.convert(tensor)),
        "numpy": lambda: tensor.numpy(copy=True) if str(device) == "cpu" else values(tensor),
        "tree": lambda: rs.to([tensor], "cpu")[0].numpy(),
        "stack": lambda: rs.stack([tensor], device="cpu").numpy()[0],
    }[way]

    def fill():
        while not is_over.is_set():
            fills.reverse()
            rs.copyto(tensor, fills[0])

    with ThreadPoolExecutor(1) as thread:
        filling = thread.submit(fill)
        try:
            counts = [len(set(read()[:: 1 << 16].tolist())) for _ in range(4)]
        finally:
            is_over.set()
    filling.result()
    assert counts == [1] * 4
