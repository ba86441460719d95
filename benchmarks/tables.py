"""Measure a mixed table's way to a float32 matrix, beside each library's own.

    python benchmarks/tables.py

The columns are float64, int64, float32 and bool in turn. Each time is the best of several
alternating runs. It fails unless Restride beats `to_numpy` and a cast in both orders, and the
library's quickest other line, which gives Fortran order, in that order. It needs pandas, Polars
and Arrow.
"""

import argparse
import functools
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import restride as rs

SHAPES = {"small": (100, 8), "tall": (1_000_000, 16), "wide": (1000, 1000)}
MAKERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda columns: pd.DataFrame({n: pd.array(x) for n, x in columns.items()}),
    "pandas, on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
}
# First `to_numpy` and a cast, and then the quickest other line. An Arrow table has no `to_numpy`.
LINES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "pandas": (lambda x: x.to_numpy().astype("f4"), lambda x: x.to_numpy("f4")),
    "Polars": (lambda x: x.to_numpy().astype("f4"), lambda x: x.cast(pl.Float32).to_numpy()),
    "Arrow": (
        lambda x: np.asarray(x).astype("f4"),
        lambda x: np.array([np.asarray(column, "f4") for column in x.columns]).T,
    ),
}


def mixed_columns(rows: int, count: int) -> dict[str, Any]:
    rng, dtypes = np.random.default_rng(0), ("float64", "int64", "float32", "bool")
    return {f"c{i}": rng.integers(100, size=rows).astype(dtypes[i % 4]) for i in range(count)}


def best_times(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    best, deadline, rounds = [np.inf] * len(calls), time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        # In any order, since a library's threads go on spinning into the next call.
        for index, call in random.sample(list(enumerate(calls)), len(calls)):
            if seconds < best[index] < np.inf:  # through objects, once is long enough
                continue
            start = time.perf_counter()
            for _ in range(count := 1 if best[index] > 1e-3 else 10):
                call()
            best[index] = min(best[index], (time.perf_counter() - start) / count)
        rounds += 1
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each case (default: 0.5)")
    args = parser.parse_args()
    print("| Table, in ms | Restride, C | Fortran | `to_numpy` and a cast | Its quickest line | |")
    print("|---|--:|--:|--:|--:|---|")
    has_missed = False
    for size, (rows, count) in SHAPES.items():
        columns = mixed_columns(rows, count)
        for library, make in MAKERS.items():
            table = make(columns)
            ours = [functools.partial(rs.convert, table, "float32", order=order) for order in "CF"]
            theirs = [functools.partial(line, table) for line in LINES[library.partition(",")[0]]]
            if not all(np.array_equal(call(), theirs[1]()) for call in ours):
                sys.exit(f"The matrices of the {size} table in {library} differ.")
            by_rows, by_columns, usual, quickest = times = best_times(ours + theirs, args.seconds)
            has_missed |= (is_slower := by_rows > usual or by_columns > min(usual, quickest))
            cells = " | ".join(f"{float(f'{t * 1e3:.3g}'):,g}" for t in times)
            print(f"| {rows:,} x {count:,}, {library} | {cells} | {'MISSED' * is_slower} |")
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
