"""Times a table of cases beside memcpy in three ways, and prints the worst with their plans.

python benchmarks/generate_cases.py --seed 7 > cases.csv
python benchmarks/sweep.py cases cases.csv
python benchmarks/sweep.py sizes             # time per byte, from 50 MiB to 5 GiB
"""

import argparse
import math
import statistics

import numpy as np

import restride as rs
from restride._cli.bench.cases import Case, read_cases
from restride._cli.bench.workload import Workload
from restride._core import _native

WAYS = ("dense", "strided", "convert")
MIB = 2**20


def ratios_of(case: Case) -> tuple[dict[str, float], str]:
    """Into a dense array, into the inside of a larger one, and into a new one."""
    work = Workload(case)
    *outer, last = work.out.shape
    inside = np.zeros(
        (*outer, last + 3) if last >= 64 else (*outer[:-1], outer[-1] + 3, last), case.to
    )
    inside = inside[..., 1:-2] if last >= 64 else inside[..., 1:-2, :]
    dst, src = (np.ones(work.memcpy_bytes, "uint8") for _ in range(2))
    calls = {
        "memcpy": lambda: np.copyto(dst, src),
        "dense": lambda: rs.copyto(work.out, work.view, casting="unsafe"),
        "strided": lambda: rs.copyto(inside, work.view, casting="unsafe"),
        "convert": lambda: rs.convert(work.view, case.to),
    }
    timings = rs.compare(calls, warmup=1, rounds=3)
    for result in (work.out, np.ascontiguousarray(inside), calls["convert"]()):
        if not work.is_expected(result):
            raise SystemExit(f"wrong result: {case.name}")
    ratios = {way: timings[way].best / timings["memcpy"].best for way in WAYS}
    return ratios, _native.describe_copy(work.out, work.view)


def sweep_cases(path: str) -> None:
    rows = [(case, *ratios_of(case)) for case in read_cases(path)]
    print(*WAYS)
    for case, ratios, plan in sorted(rows, key=lambda row: -max(row[1].values()))[:10]:
        print(*(f"{ratios[way]:6.2f}" for way in WAYS), f" {case.name}: {plan}")
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", max)):
        print(*(f"{summary([row[1][way] for row in rows]):6.2f}" for way in WAYS), f" {name}")


def sweep_sizes() -> None:
    sizes = [size * MIB for size in (50, 160, 500, 1600, 5120)]
    source, target = (np.ones(max(sizes), "uint8") for _ in range(2))

    def pair(view: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        return np.ndarray(view.shape, dtype, target), view

    print("| ms for each GiB of source |", *(f"{size // MIB} MiB |" for size in sizes))
    print("|---|" + "--:|" * len(sizes))
    table: dict[str, list[float]] = {}
    for size in sizes:
        side, edge = math.isqrt(size // 4), int((size // 2) ** (1 / 3))
        copies = {
            "memcpy": pair(source[:size], "uint8"),
            "float32 matrix, transposed": pair(np.ndarray((side, side), "f4", source).T, "f4"),
            "uint16 volume, reversed": pair(np.ndarray((edge,) * 3, "u2", source).T, "u2"),
            "RGB to planes": pair(np.ndarray((size // 3, 3), "u1", source).T, "u1"),
            "float32 to bfloat16": pair(source[:size].view("f4"), "bfloat16"),
        }
        for name, (dst, src) in copies.items():
            copy = np.copyto if name == "memcpy" else rs.copyto
            timing = rs.timeit(lambda c=copy, d=dst, s=src: c(d, s), warmup=0, rounds=3)
            table.setdefault(name, []).append(timing.best * 1e3 / (src.nbytes / 2**30))
    for name, times in table.items():
        print(f"| {name} |", *(f"{time:.0f} |" for time in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cases").add_argument("table")
    commands.add_parser("sizes")
    args = parser.parse_args()
    rs.set_num_threads(1)
    sweep_cases(args.table) if args.command == "cases" else sweep_sizes()


if __name__ == "__main__":
    main()
