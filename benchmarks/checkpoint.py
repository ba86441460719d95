"""Time the cast of a checkpoint to bfloat16, file to file, beside safetensors with PyTorch.

    python benchmarks/checkpoint.py [model.safetensors] [--rounds 5] [--folder DIR]

Without a path it downloads GPT-2 (548 MB). Each conversion runs in a new process, and is timed
once its imports are done. Fails if the two results differ, or if Restride's private memory grows
with the file. Needs Linux, torch, safetensors, and free disk space of six times the file's size.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MODEL = "openai-community/gpt2"
OURS, THEIRS = "restride convert", "safetensors with PyTorch"
COPIES = 4
MOST_GROWTH = 8 * 2**20


def with_restride(source: str, target: str, *flags: str) -> Callable[[], None]:
    from restride import convert_file  # noqa: F401  (it is imported on first use)
    from restride._cli import main

    def run() -> None:
        if status := main(["convert", source, target, "--dtype", "bfloat16", *flags]):
            sys.exit(status)

    return run


def replacing_with_restride(source: str, target: str) -> Callable[[], None]:
    Path(target).touch()
    return with_restride(source, target, "--force")


def with_torch(source: str, target: str) -> Callable[[], None]:
    import torch
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    def run() -> None:
        with safe_open(source, "pt") as file:
            metadata = file.metadata()
        tensors = {
            name: tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
            for name, tensor in load_file(source).items()
        }
        save_file(tensors, target, metadata)

    return run


CONTENDERS = {
    OURS: with_restride,
    THEIRS: with_torch,
    "restride, replacing": replacing_with_restride,
}


def status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def measure_here(name: str, source: str, target: str) -> None:
    """One reading of the clock: a timer would repeat the call, and add to the peer's memory."""
    run = CONTENDERS[name](source, target)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, start, cpu_start = status_bytes("VmRSS"), time.perf_counter(), time.process_time()
    run()
    returned, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    with open(target, "rb") as file:
        os.fsync(file)
    flushed = time.perf_counter() - start
    # The mark counts mapped files too, so it bounds private memory from above.
    print(json.dumps([returned, flushed, status_bytes("VmHWM") - before, cpu]))


def measure(name: str, source: str | Path, target: Path) -> list[float]:
    target.unlink(missing_ok=True)
    os.sync()
    line = [sys.executable, __file__, "--child", name, str(source), str(target)]
    figures: list[float] = json.loads(subprocess.check_output(line))
    return figures


def check_same(ours: Path, theirs: Path) -> None:
    """Each library reads the other's file."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import load_file

    import restride

    with safe_open(ours, "pt") as a, safe_open(theirs, "pt") as b:
        if a.metadata() != b.metadata():
            sys.exit("the metadata differs")
    by_them, by_us = load_file(ours), restride.load(theirs, kind="torch")
    if by_them.keys() != by_us.keys():
        sys.exit("the names differ")
    for name, a in by_them.items():
        b = by_us[name]
        bits = [tensor.reshape(-1).view(torch.uint8) for tensor in (a, b)]
        if (a.dtype, a.shape) != (b.dtype, b.shape) or not torch.equal(*bits):
            sys.exit(f"{name} differs")


def write_copies(source: str, target: Path) -> None:
    import restride

    tensors = restride.load(source)
    restride.save(target, {f"{i}.{name}": t for i in range(COPIES) for name, t in tensors.items()})


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        return measure_here(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", help=f"a .safetensors file (default: {MODEL})")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="where the files go (default: here)")
    args = parser.parse_args()
    if (source := args.path) is None:
        from huggingface_hub import hf_hub_download

        source = hf_hub_download(MODEL, "model.safetensors")
    with open(source, "rb") as file:  # into the page cache
        while file.read(2**24):
            pass

    with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=args.folder) as folder:
        targets = {name: Path(folder, f"{i}.safetensors") for i, name in enumerate(CONTENDERS)}
        rounds = [
            [measure(name, source, target) for name, target in targets.items()]
            for _ in range(args.rounds)
        ]
        check_same(targets[OURS], targets[THEIRS])
        larger = Path(folder, "larger.safetensors")
        write_copies(source, larger)
        memory_when_larger = measure(OURS, larger, targets[OURS])[2]

    ours, theirs, _ = medians = [
        [statistics.median(column) for column in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    print(f"{os.path.getsize(source) / 1e6:.0f} MB to bfloat16, medians of {args.rounds}")
    print(f"{'':26}{'returns':>9}{'on disk':>10}{'memory':>11}{'CPU':>10}")
    for name, (returned, flushed, memory, cpu) in zip(CONTENDERS, medians, strict=True):
        print(f"{name:26}{returned:7.3f} s{flushed:8.3f} s{memory / 2**20:7.0f} MiB{cpu:8.3f} s")
    print(f"{'times as fast as PyTorch':26}{theirs[0] / ours[0]:7.2f}{theirs[1] / ours[1]:10.2f}")
    print(f"On {COPIES} times the tensors, Restride takes {memory_when_larger / 2**20:.0f} MiB.")
    if memory_when_larger > ours[2] + MOST_GROWTH:
        sys.exit("memory grows with the file")
    print("Each library reads the other's file, and the two match bit for bit.")


if __name__ == "__main__":
    main()
