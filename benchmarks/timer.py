"""Measure the timer itself.

    python benchmarks/timer.py accuracy    # beside careful timing by hand, and PyTorch's timer
    python benchmarks/timer.py verdicts    # how often `compare` is wrong

Each fails if it misses a target. `accuracy` needs PyTorch and JAX, and uses the first two OpenCL
and CUDA devices that it finds. Without a GPU, put `tests/cuda_driver/run` before the command.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import restride as rs
from restride._runtime.device import context_of, shared_backend
from restride._runtime.machine import describe_machine

TOLERANCE, MOST_FALSE, LEAST_FOUND = 0.10, 0.08, 0.90


class Work(NamedTuple):
    name: str
    call: Callable[[], Any]
    wait: Callable[[Any], object]  # what its library's manual says to do with the result


def workloads(side: int) -> Iterator[Work]:
    import jax

    x = jax.numpy.ones((1000, 1000))
    yield Work("JAX product", lambda: x @ x, jax.block_until_ready)
    for kind in ("opencl", "cuda"):
        found = [device for device in rs.devices() if str(device).startswith(kind)]
        for device in found[:1]:
            yield copy(f"Copy on {device}", device, None, side)
            yield copy(f"Copy on {device}, side stream", device, rs.Stream(device), side)
        for device in found[1:2]:
            yield copy(f"Copy on {device}", device, None, side)
        if found and kind == "opencl":
            yield raw_opencl(side)


def copy(name: str, device: rs.Device, stream: rs.Stream | None, side: int) -> Work:
    """Its event is not returned, so a timer has to find the work by itself."""
    src, dst = (rs.asarray(np.ones((side, side), "f4"), device=device) for _ in range(2))
    events = [rs.Event()]

    def call() -> None:
        events[0] = rs.copyto(dst, src, stream=stream, non_blocking=True)

    queue = (context_of(device).queue if stream is None else stream._queue).native

    def wait(_: None) -> None:
        """By the driver, since an event's own wait polls and may be late."""
        if str(device).startswith("cuda"):
            shared_backend(context_of(device)).run(cuda.cuStreamSynchronize, queue.stream)
        else:
            queue.finish()
        events[0].wait()

    if str(device).startswith("cuda"):
        from cuda.bindings import driver as cuda
    return Work(name, call, wait)


def raw_opencl(side: int) -> Work:
    import pyopencl as cl

    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    flags, values = cl.mem_flags.COPY_HOST_PTR, np.ones((side, side), "f4")
    a, b = (cl.Buffer(queue.context, flags, hostbuf=values) for _ in range(2))
    return Work("pyopencl copy", lambda: cl.enqueue_copy(queue, a, b), cl.Event.wait)


def by_hand(work: Work, calls: int) -> float:
    work.wait(work.call())
    seconds = []
    for _ in range(calls):
        start = time.perf_counter()
        work.wait(work.call())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def by_pytorch(work: Work, calls: int) -> float:
    from torch.utils.benchmark import Timer

    seconds = Timer("call()", globals={"call": work.call}).timeit(calls).median
    work.wait(work.call())  # it has left its work queued
    return float(seconds)


def check_accuracy(args: argparse.Namespace) -> bool:
    print("| Work | By hand, ms | `timeit`, ms | Ratio | PyTorch's timer, ms |")
    print("|---|--:|--:|--:|--:|")
    is_met = True
    for work in workloads(args.side):
        if args.only not in work.name:
            continue
        # In turns, so that a slow spell of the machine falls on both.
        turns = [(by_hand(work, 10), rs.timeit(work.call, max_time=0.15).wall) for _ in range(11)]
        hand, ours = map(statistics.median, zip(*turns, strict=True))
        ratio = statistics.median(timed / manual for manual, timed in turns)
        is_met &= abs(ratio - 1) <= TOLERANCE
        cells = (
            f"{hand * 1e3:.2f} | {ours * 1e3:.2f} | {ratio:.3f} | {by_pytorch(work, 10) * 1e3:.3f}"
        )
        print(f"| {work.name} | {cells} |", flush=True)
    return is_met


def check_verdicts(args: argparse.Namespace) -> bool:
    values = np.linspace(0, 1, 2000)

    def sines(count: int) -> None:
        for _ in range(count):
            np.sin(values)

    def verdicts(count: int, trials: int) -> Counter[str]:
        fns = {"a": functools.partial(sines, count), "b": functools.partial(sines, 20)}
        compare = functools.partial(rs.compare, fns, max_time=args.max_time)
        return Counter(compare().verdict("a", "b") for _ in range(trials))

    same, different = verdicts(20, args.trials), verdicts(21, args.trials // 2)
    print("| Comparison | Faster | Cannot tell | Slower |\n|---|--:|--:|--:|")
    for name, found in {"A function with itself": same, "With 5% more work": different}.items():
        print(f"| {name} | {found['faster']} | {found['cannot tell']} | {found['slower']} |")
    false = same["faster"] + same["slower"]
    return (
        false <= MOST_FALSE * same.total()
        and different["slower"] >= LEAST_FOUND * different.total()
    )


def main() -> int:
    parts = {"accuracy": check_accuracy, "verdicts": check_verdicts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("part", choices=parts)
    add("--only", default="", help="accuracy: the work with this in its name")
    add("--side", type=int, default=4096, help="accuracy: of the float32 matrices that are copied")
    add("--trials", type=int, default=200, help="verdicts: comparisons of a function with itself")
    add("--max-time", type=float, default=1, help="verdicts: seconds for each comparison")
    args = parser.parse_args()
    os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # a second device, with no GPU
    machine = describe_machine()
    print(f"{machine.processor}, {machine.cpus} CPUs, Python {machine.python}\n")
    return int(not parts[args.part](args))


if __name__ == "__main__":
    sys.exit(main())
