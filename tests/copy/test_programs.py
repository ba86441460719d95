"""Random programs on several streams and two devices, beside a blocking NumPy model."""

import random

import numpy as np
import pytest
from support.devices import values

import restride as rs

SHAPE = (4, 4, 4)
DTYPES = ("u1", "f4")  # the values are small whole numbers, so every cast is exact


class Program:
    """Each slot holds a tensor or an exported array, and the NumPy array that it must equal."""

    def __init__(self, seed, devices, gate):
        self.random, self.gate = random.Random(seed), gate
        self.devices = [rs.Device("cpu"), *devices]
        self.streams = {d: [None, rs.Stream(d), rs.Stream(d)] for d in self.devices}
        self.slots, self.log = [], []

    def run(self, steps):
        actions = {
            self.create: 2,
            self.copy: 10,
            self.move: 4,
            self.view: 2,
            self.export: 1,
            self.write_on_host: 3,
            self.drop: 3,
            self.stall: 3,
            self.release: 1,
            self.order_streams: 1,
            self.trim: 0.3,
            self.check: 1.5,
        }
        for _ in range(steps):
            (action,) = self.random.choices(list(actions), list(actions.values()))
            action = action if len(self.slots) > 3 else self.create
            self.log.append(action.__name__)
            action()
        for slot in self.slots:
            self.check(slot)

    def pick(self):
        return self.random.choice(self.slots)

    def queue(self, *ends):
        at_work = [device for device in ends if str(device) != "cpu"] or ends
        stream = self.random.choice(self.streams[self.random.choice(at_work)])
        return {"stream": stream, "non_blocking": self.random.random() < 0.9}

    def create(self):
        dtype, device = self.random.choice(DTYPES), self.random.choice(self.devices)
        model = np.frombuffer(self.random.randbytes(64), "u1").reshape(SHAPE).astype(dtype)
        where = self.random.choice(["device", "device", "pinned_for", None])
        array = rs.empty(SHAPE, dtype, **{where: device}) if where else np.empty(SHAPE, dtype)
        source = model.copy()
        rs.copyto(array, source, **self.queue(rs.view(array).device))
        source[...] = 0
        self.slots.append((array, model))

    def window(self, length):
        start = self.random.randrange(5 - length)
        ahead, back = np.s_[start : start + length], np.s_[3 - start :: -1]
        return ahead if length != 4 - start or self.random.random() < 0.7 else back

    def copy(self):
        (dst, dst_model), (src, src_model) = self.pick(), self.pick()
        lengths = [self.random.choice([4, 4, 4, 2]) for _ in SHAPE]
        written = tuple(self.window(n) for n in lengths)
        read = tuple(self.window(n if self.random.random() < 0.9 else 1) for n in lengths)
        queue = self.queue(rs.view(dst).device, rs.view(src).device)
        rs.copyto(dst[written], src[read], casting="unsafe", **queue)
        dst_model[written] = src_model[read].copy()

    def move(self):
        array, model = self.pick()
        tensor, device = rs.view(array), self.random.choice(self.devices)
        dtype, axes = self.random.choice(DTYPES), self.random.sample(range(3), 3)
        queue = self.queue(device, tensor.device)
        result = tensor.to(device, dtype, axes=axes, order=self.random.choice("CFK"), **queue)
        self.slots.append((result, model.transpose(axes).astype(dtype)))

    def view(self):
        array, model = self.pick()
        axes = self.random.sample(range(3), 3)
        self.slots.append((array.transpose(axes)[::-1], model.transpose(axes)[::-1]))

    def export(self):
        array, model = self.pick()
        if str(rs.view(array).device) == "cpu":
            self.slots.append((rs.view(array).numpy(), model))

    def write_on_host(self):
        array, model = self.pick()
        if isinstance(array, rs.Tensor) and str(array.device) == "cpu":
            array = array.numpy()
        if isinstance(array, np.ndarray):
            index = self.random.randrange(4)
            array[index] = model[index] = self.random.randrange(256)

    def drop(self):
        self.slots.pop(self.random.randrange(len(self.slots)))

    def stall(self):
        device = self.random.choice(self.devices)
        self.gate(self.random.choice(self.streams[device]) or device)

    def release(self):
        for gate in self.gate.closed[-1:]:
            gate.open()

    def order_streams(self):
        first, second = (self.streams[self.random.choice(self.devices)] for _ in range(2))
        self.random.choice(second[1:]).wait(self.random.choice(first[1:]).record())

    def trim(self):
        self.random.choice(self.devices).trim()

    def check(self, slot=None):
        array, model = slot or self.pick()
        found = array if isinstance(array, np.ndarray) else values(array)
        assert (found == model).all(), f"after {len(self.log)} steps: {self.log[-12:]}"


@pytest.mark.filterwarnings("ignore:.*borrow=True:RuntimeWarning")
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_matches_its_blocking_model(pair, gate, request, seed):
    if seed % 2:
        request.getfixturevalue("small_chunks")
    Program(seed, pair, gate).run(400)
