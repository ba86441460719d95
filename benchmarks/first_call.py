"""Time a one-off conversion, which also pays for the page faults of its results.

    python benchmarks/first_call.py [--rounds 5] [--threads N] [--settle SECONDS]

It transposes matrices of GPT-2's shapes (474 MiB of float32) and casts them to bfloat16, in a new
process each time. The plain copy writes as many bytes into new NumPy arrays, on as many threads.
"""

import argparse
import statistics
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


def measure_here(name: str, threads: int, settle: float) -> None:
    run = CONTENDERS[name]([np.full(shape, 0.1, "float32") for shape in SHAPES], threads)
    time.sleep(settle)
    for _ in range(2):
        start = time.perf_counter()
        results = run()
        print(time.perf_counter() - start)
        del results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=rs.get_num_threads())
    parser.add_argument(
        "--settle",
        type=float,
        default=0,
        help="seconds to wait first, in which a virtual machine may give free memory to its host",
    )
    parser.add_argument("--only", choices=CONTENDERS, help="print its two times, in this process")
    args = parser.parse_args()
    if args.only:
        return measure_here(args.only, args.threads, args.settle)

    line = [sys.executable, __file__, f"--threads={args.threads}", f"--settle={args.settle}"]
    rounds = [
        [subprocess.check_output([*line, "--only", name]).split() for name in CONTENDERS]
        for _ in range(args.rounds)
    ]
    firsts, seconds = np.array(rounds, float).T * 1e3
    print(f"| {f'Threads: {args.threads}':20}| First run, best | First run, median | Second run |")
    print(f"|{'':-<21}|{':':->17}|{':':->19}|{':':->12}|")
    for name, first, second in zip(CONTENDERS, firsts, seconds, strict=True):
        median = statistics.median(first)
        print(f"| {name:20}|{min(first):13.0f} ms |{median:15.0f} ms |{min(second):8.0f} ms |")


if __name__ == "__main__":
    main()
