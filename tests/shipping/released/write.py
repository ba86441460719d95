"""Wrote the files beside it, with Restride as of commit 87d7202. Never run it with a later one."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import restride as rs
from restride import memory

CUBE = np.arange(24, dtype="f4").reshape(2, 3, 4)
BUFFERS = [
    ("a", 0, 2, 64),
    {"id": "b", "lower": 1, "upper": 4, "size": 24, "alignment": 8, "gaps": [(2, 3)]},
    {"id": "=c", "lower": 2, "upper": 5, "size": 32, "offset": 128},
]
WEIGHTS = {
    "w": CUBE,
    "half": CUBE.astype(ml_dtypes.bfloat16),
    "fp8": CUBE[0].astype(ml_dtypes.float8_e4m3fn),
    "fp4": CUBE[0, :1].astype(ml_dtypes.float4_e2m1fn),
    "step": np.array(2**40),
}
LAYOUTS = {
    "C": CUBE,
    "F": CUBE.T,
    "permuted": CUBE.transpose(1, 2, 0),
    "strided": CUBE[::-1, :, ::2],
    "0-d": CUBE[1, 1, 1, ...],
    "empty": CUBE[:0],
    "swapped": CUBE.astype(">i2"),
    "bfloat16": WEIGHTS["half"],
    "float8": WEIGHTS["fp8"],
    "dates": np.arange(3).astype("M8[s]"),
    "records": np.ones(2, "u1,f8"),
}


def step():
    return (np.ones(2**12) + 1).sum()


def main():
    os.chdir(Path(__file__).parent)
    trace = memory.Trace(BUFFERS)
    plan = memory.solve(trace)
    for name, thing in {"trace": trace, "plan": plan}.items():
        for suffix in ("json", "csv", "json.gz"):
            thing.save(f"{name}.{suffix}")
    with memory.record() as recorded:
        step()
    replayed = memory.solve(recorded)
    replayed.save("recorded.json")
    with replayed.validate() as validation:
        pass
    things = [trace, plan, replayed, trace.buffers[1], validation, memory.planned(np.negative)]
    Path("memory.pickle").write_bytes(pickle.dumps(things))

    timing = rs.timeit(step, rounds=10)
    comparison = rs.compare({"a": step, "b": step}, rounds=10)
    timing.save("timing.json")
    comparison.save("comparison.json")
    Path("timings.pickle").write_bytes(pickle.dumps([timing, comparison]))
    bench = [sys.executable, "-m", "restride", "bench", "--quick", "--threads", "1", "--json"]
    Path("bench.json").write_bytes(subprocess.check_output(bench))

    rs.save("model.safetensors", WEIGHTS, metadata={"format": "pt"})
    rs.save("sharded.safetensors.index.json", WEIGHTS)
    rs.save("cube.npy", CUBE.T)
    rs.save("bfloat16.npy", WEIGHTS["half"])

    tensors = {name: rs.view(array) for name, array in LAYOUTS.items()}
    for protocol in range(2, 6):
        Path(f"tensors-{protocol}.pickle").write_bytes(pickle.dumps(tensors, protocol))
    on_device = rs.view(CUBE).to("opencl:0").transpose((1, 2, 0))
    Path("opencl.pickle").write_bytes(pickle.dumps(on_device))


if __name__ == "__main__":
    main()
