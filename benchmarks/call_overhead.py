"""The fixed costs: small calls beside the lines that they replace, and the import."""

import compileall
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
import torch

import restride as rs

TIME_IMPORT = """
import time, numpy, ml_dtypes
start = time.perf_counter()
import restride
print(time.perf_counter() - start)
"""

CALLS = {
    "rs.convert(x)": "x.copy()",
    'rs.convert(x, "float64")': 'x.astype("float64")',
    "rs.convert(x, axes=(1, 0))": "x.T.copy()",
    "rs.convert(x, scale=0.5)": "x * 0.5",
    "rs.copyto(y, x.T)": "np.copyto(y, x.T)",
    "rs.copyto(y, y, scale=-1.0)": "np.multiply(y, -1.0, y)",
    "rs.convert(t, torch.float64)": "t.to(torch.float64)",
    "rs.copyto(u, t)": "u.copy_(t)",
    "rs.stack(rows)": "np.stack(rows)",
    'rs.stack(tensors, kind="torch")': "torch.stack(tensors)",
    'rs.to(rows, dtype="float64")': '[a.astype("float64") for a in rows]',
    "rs.copyto(slots, rows)": "for b, a in zip(slots, rows): np.copyto(b, a)",
}


def race(statements: list[str], names: dict[str, object]) -> list[float]:
    """The best of many short turns. As statements, they pay for no call of a wrapper."""
    timers = [
        timeit.Timer(statement, "import gc; gc.enable()", globals=names) for statement in statements
    ]
    loops = max(1, int(1e-3 / min(timers[0].repeat(3, 1))))
    turns = [[timer.timeit(loops) / loops for timer in timers] for _ in range(100)]
    return [min(times) for times in zip(*turns, strict=True)]


def main() -> None:
    rs.set_num_threads(1)
    torch.set_num_threads(1)
    x, y = np.ones((2, 16, 16), "float32")
    rows, slots = ([np.ones(64, dtype) for _ in range(1000)] for dtype in ("float32", "float64"))
    arrays = {"x": x, "y": y, "t": torch.tensor(x), "u": torch.tensor(y)}
    names = (
        globals()
        | arrays
        | {"rows": rows, "slots": slots, "tensors": list(map(torch.tensor, rows))}
    )
    print(f"| {'Restride':34}| {'µs':>7} | {'The line that it replaces':48}| {'µs':>7} | Ratio |")
    print(f"|{'':-<35}|{':':->9}|{'':-<49}|{':':->9}|{':':->7}|")
    for ours, theirs in CALLS.items():
        first, second = race([ours, theirs], names)
        print(
            f"| {f'`{ours}`':34}| {first * 1e6:7.2f} | {f'`{theirs}`':48}| {second * 1e6:7.2f} "
            f"| {first / second:5.2f} |"
        )

    compileall.compile_dir(Path(rs.__file__).parent, quiet=1)  # as pip does
    imports = [
        float(subprocess.check_output([sys.executable, "-c", TIME_IMPORT])) for _ in range(5)
    ]
    milliseconds = statistics.median(imports) * 1e3
    print(
        f"\n`import restride` adds {milliseconds:.0f} ms to the imports of NumPy and `ml_dtypes`."
    )


if __name__ == "__main__":
    main()
