"""Runs threads, streams, exports, drops, prefetch and replay on two devices, and judges whether
memory stays flat. It exits with 1 if it does not, or if a value is wrong.

Usage: python tests/soak.py [--seconds 600] [--devices opencl:0 opencl:1]
"""

import argparse
import ctypes
import gc
import itertools
import os
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import restride as rs

os.environ.setdefault("POCL_DEVICES", "pthread pthread")

M_ARENA_MAX = -8
THREADS = 4
ROUNDS = 9
# Few enough for the bounded caches of plans and kernels to be full after the first pass.
SHAPES = [(5, 7, 3), (96, 130, 3), (400, 500, 3)]
# How far each measure may rise from the middle third of the rounds to the last.
SLACK = {
    "resident KiB": 8192,
    "heap KiB": 1024,
    "Python blocks": 1000,
    "pools' live KiB": 1024,
    "pools' kept KiB": 1024,
    "threads": 0,
    "open files": 0,
}


def expect(found, wanted):
    if not np.array_equal(rs.asarray(found, device="cpu").numpy(), wanted):
        raise AssertionError("a copy holds wrong values")


def convert(x, here, there):
    expect(rs.convert(x, "float32", axes=(2, 0, 1), scale=2), x.transpose(2, 0, 1) * 2.0)


def cross_streams_and_devices(x, here, there):
    up, over = rs.Stream(here), rs.Stream(there)
    first = rs.view(x).to(here, "float32", axes=(2, 0, 1), stream=up, non_blocking=True)
    over.wait(up.record())
    second = first.to(there, stream=over, non_blocking=True)
    del first, up
    expect(second.to("cpu", non_blocking=True), x.transpose(2, 0, 1))


def drop_in_flight(x, here, there):
    rs.view(x.copy()).to(here, stream=rs.Stream(here), non_blocking=True, borrow=True)
    rs.view(x).to(there, non_blocking=True).to("cpu", non_blocking=True)


def export(x, here, there):
    tensor = rs.view(x).to(here).to("cpu", non_blocking=True)
    tensor.__dlpack__()  # never consumed
    exports = [np.from_dlpack(tensor), memoryview(tensor), np.asarray(tensor[:])]
    del tensor
    for exported in exports:
        expect(exported, x)


def move_a_tree(x, here, there):
    tree = rs.to({"a": x, "b": [x, x[0]]}, here, non_blocking=True)
    expect(rs.to(tree, there, non_blocking=True)["b"][1], x[0])


def prefetch_and_leave(x, here, there):
    batches = (rs.stack([x, x[::-1]]) for _ in itertools.count())
    for batch in itertools.islice(rs.prefetch(batches, here, transform=rs.convert), 2):
        expect(batch[1], x[::-1])


def step(x, departs):
    doubled = rs.convert(x, "float32") * 2
    return (np.concatenate([doubled, doubled])[: len(x)] if departs else doubled) + 1


planned_step = rs.memory.planned(step)
# Calls that overlap would each leave an arena behind, at whichever moment they first meet.
one_at_a_time = threading.Lock()


def replay(x, here, there):
    with one_at_a_time:
        results = [planned_step(x, departs) for departs in (False, False, True)]
    expect(results[0], x * 2.0 + 1)


def plan_afresh(x, here, there):
    with rs.memory.record() as trace:
        step(x, False)
    with rs.memory.solve(trace).replay():
        escaped = step(x, False)
    expect(escaped, x * 2.0 + 1)


JOBS = [
    convert,
    cross_streams_and_devices,
    drop_in_flight,
    export,
    move_a_tree,
    prefetch_and_leave,
    replay,
    plan_afresh,
]


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("unused", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("unused_too", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def measure(devices):
    """With everything finished and given back, so that only what is lost remains."""
    rs.synchronize()
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "restride-stream":  # it ends after an idle second
            thread.join(10)
    # The cache of types keeps up to 4,096 names alive.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    everywhere = {*devices, rs.Device("cpu")}
    for device in everywhere:
        device.trim()
    pools = [device.memory_stats() for device in everywhere]
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _HeapInfo
    heap = libc.mallinfo2()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident KiB": resident_pages * os.sysconf("SC_PAGE_SIZE") >> 10,
        "heap KiB": (heap.allocated + heap.mapped) >> 10,
        "Python blocks": sys.getallocatedblocks(),
        "pools' live KiB": sum(pool.allocated + pool.pinned_allocated for pool in pools) >> 10,
        "pools' kept KiB": sum(pool.reserved + pool.pinned_reserved for pool in pools) >> 10,
        "threads": len(os.listdir("/proc/self/task")),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def growth(samples):
    """The measures that rose by more than their slack. The first third is for warming up."""
    third = len(samples) // 3
    middle, last = samples[third:-third], samples[-third:]
    rises = {
        name: statistics.median(s[name] for s in last) - max(s[name] for s in middle)
        for name in SLACK
    }
    return {name: rise for name, rise in rises.items() if rise > SLACK[name]}


def soak(devices, seconds, jobs=JOBS, seed=0):
    """A sample of every measure after each round."""
    generator = np.random.default_rng(seed)
    arrays = [generator.integers(0, 256, shape, "uint8") for shape in SHAPES]
    tasks = list(itertools.product(jobs, arrays, (devices, devices[::-1])))
    for job, x, pair in tasks:  # compiles the kernels
        job(x, *pair)

    def work(seed, deadline):
        choice, done = random.Random(seed).choice, 0
        while not done or time.monotonic() < deadline:
            job, x, pair = choice(tasks)
            job(x, *pair)
            done += 1
        return done

    samples, seeds, total = [], itertools.count(seed), 0
    print(f"{'jobs':>9}", *SLACK, sep="  ")
    for _ in range(ROUNDS):
        deadline = time.monotonic() + seconds / ROUNDS
        with ThreadPoolExecutor(THREADS) as pool:
            total += sum(pool.map(work, itertools.islice(seeds, THREADS), [deadline] * THREADS))
        samples.append(measure(devices))
        columns = (f"{value:>{len(name)}}" for name, value in samples[-1].items())
        print(f"{total:>9}", *columns, sep="  ", flush=True)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--devices", nargs=2, default=["opencl:0", "opencl:1"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    # With glibc's usual heap for each thread, resident memory takes minutes to settle.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    if rises := growth(soak([*map(rs.Device, args.devices)], args.seconds, seed=args.seed)):
        sys.exit(f"Memory is not flat. Growth over the last third: {rises}")
    print("Memory is flat.")


if __name__ == "__main__":
    main()
