"""Time a one-off conversion, which also pays for the page faults of its results.

    python benchmarks/first_call.py [--rounds 3] [--threads N]

It transposes matrices of GPT-2's shapes (474 MiB of float32) and casts them to bfloat16, in a new
process each time. The plain copy writes as many bytes into new NumPy arrays, on as many threads.

A virtual machine may give idle memory back to its host, and then a page fault costs far more. So
that no contender gains from the one before it, each runs just after memory has been freed, and
again after a pause. The figures are medians.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import restride as rs

LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
SHAPES = [(50257, 768), (1024, 768), *LAYER * 12]

IDLE_SECONDS = 5

Matrices = list[Any]


def with_restride(matrices: Matrices, threads: int) -> Callable[[], object]:
    rs.set_num_threads(threads)
    return lambda: [rs.convert(matrix, "bfloat16", axes=(1, 0)) for matrix in matrices]


def plain_copy(matrices: Matrices, threads: int) -> Callable[[], object]:
    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(lambda matrix: matrix[: len(matrix) // 2].copy(), matrices))


def with_torch(matrices: Matrices, threads: int, passes: int = 1) -> Callable[[], object]:
    import torch

    torch.set_num_threads(threads)
    tensors = list(map(torch.from_numpy, matrices))
    if passes == 2:
        return lambda: [tensor.to(torch.bfloat16).T.contiguous() for tensor in tensors]
    return lambda: [torch.empty(t.T.shape, dtype=torch.bfloat16).copy_(t.T) for t in tensors]


CONTENDERS: dict[str, Callable[[Matrices, int], Callable[[], object]]] = {
    "Restride": with_restride,
    "Plain copy": plain_copy,
    "PyTorch, one pass": with_torch,
    "PyTorch, two passes": lambda matrices, threads: with_torch(matrices, threads, 2),
}


def measure_here(name: str, threads: int, memory: str) -> None:
    run = CONTENDERS[name]([np.full(shape, 0.1, "float32") for shape in SHAPES], threads)
    if memory == "idle":
        time.sleep(IDLE_SECONDS)
    else:
        np.ones(512 << 20, "uint8")  # and freed at once
    for _ in range(2):
        start = time.perf_counter()
        results = run()
        print(time.perf_counter() - start)
        del results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=rs.get_num_threads())
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure_here(args.child[0], args.threads, args.child[1])

    def measure(name: str, memory: str) -> list[bytes]:
        line = [sys.executable, __file__, f"--threads={args.threads}", "--child", name, memory]
        return subprocess.check_output(line).split()

    rounds = [
        [measure(name, "recent") + measure(name, "idle") for name in CONTENDERS]
        for _ in range(args.rounds)
    ]
    medians = np.median(np.array(rounds, float), axis=0) * 1e3
    print(f"| {f'Threads: {args.threads}':20}| First run | First run, idle memory | Second run |")
    print(f"|{'':-<21}|{':':->11}|{':':->24}|{':':->12}|")
    for name, (first, second, idle, _) in zip(CONTENDERS, medians, strict=True):
        print(f"| {name:20}|{first:7.0f} ms |{idle:20.0f} ms |{second:8.0f} ms |")


if __name__ == "__main__":
    main()
