"""How much more two threads get done than one. Without the GIL, small calls should nearly double.

Each thread has arrays of its own. It needs two idle cores.
"""

import os
import statistics
import sys
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import restride as rs

CALLS = [
    "rs.convert(x)",
    'rs.convert(x, "float64")',
    'rs.convert(x, "bfloat16")',
    "rs.convert(x, axes=(1, 0))",
    "rs.convert(x, scale=0.5)",
    'rs.convert(image, "float32", axes=(2, 0, 1))',
    "rs.convert(square, axes=(1, 0))",
    "rs.convert(tensor)",
    "rs.copyto(y, x.T)",
    "rs.stack(rows)",
    'x.astype("float64")',
    "sum(range(30))",  # shares nothing, so it shows what the machine allows
]
SECONDS, TURNS = 0.01, 31
CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def calls_a_second(statement: str, threads: int, pool: ThreadPoolExecutor, loops: int) -> float:
    start = threading.Barrier(threads)

    def work(index: int) -> tuple[float, float]:
        if CPUS:  # or a turn may be over before the system has spread the threads
            os.sched_setaffinity(0, [CPUS[index]])
        x, y = (np.ones((16, 16), "float32") for _ in range(2))
        names = {"rs": rs, "x": x, "y": y, "tensor": rs.view(x), "rows": [*x[:8]]}
        names |= {"image": np.ones((32, 32, 3), "uint8"), "square": np.ones((100, 100), "float32")}
        timer = timeit.Timer(statement, globals=names)
        start.wait()
        began = timeit.default_timer()
        return began, began + timer.timeit(loops)

    starts, ends = zip(*pool.map(work, range(threads)), strict=True)
    return threads * loops / (max(ends) - min(starts))


def main() -> None:
    rs.set_num_threads(1)
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"Python {sys.version.split()[0]}, with the GIL {'on' if has_gil else 'off'}\n")
    print(f"| {'Call':48}| µs on one thread | Work of two threads |")
    print(f"|{'':-<49}|{':':->18}|{':':->21}|")
    with ThreadPoolExecutor(2) as pool:
        for statement in CALLS:
            loops = int(SECONDS * calls_a_second(statement, 1, pool, 200))
            turns = [
                [calls_a_second(statement, threads, pool, loops) for threads in (1, 2)]
                for _ in range(TURNS)
            ]
            # A shared core's speed changes from moment to moment, so each turn has its own ratio.
            one = statistics.median(one for one, _ in turns)
            gain = statistics.median(two / one for one, two in turns)
            print(f"| {f'`{statement}`':48}| {1e6 / one:16.2f} | {gain:19.2f} |")


if __name__ == "__main__":
    main()
