"""Time whole models: conversions of a folder, load_into, and a checkpoint of tiny tensors.

    python benchmarks/models.py convert [--gib 2] [--rounds 3] [--only TEXT] [--folder DIR]
    python benchmarks/models.py load_into [--rounds 5]
    python benchmarks/models.py tiny

`convert` makes a Llama-shaped model of random bfloat16 weights. Each job is a new process, on files
in the page cache. It needs Linux, transformers, compressed-tensors, and disk space of five times
the model's size. Times are minima, and private memory is the largest that was sampled.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WIDTH, WIDE, TOKENS = 2048, 8192, 32000
SCHEMES = ("fp8", "int8", "int4", "mxfp4", "nvfp4")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_PRIVATE_BYTES = 256 * 2**20


def write_model(folder: Path, gib: float) -> None:
    import numpy as np

    import restride as rs

    rng = np.random.default_rng(0)
    shapes = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {
        "mlp.gate_proj": (WIDE, WIDTH),
        "mlp.up_proj": (WIDE, WIDTH),
        "mlp.down_proj": (WIDTH, WIDE),
    }

    def weight(shape: tuple[int, int]) -> Any:
        return rs.convert(rng.normal(0, 0.02, shape), "bf16")

    layer = {name: weight(shape) for name, shape in shapes.items()}
    arrays = {"model.embed_tokens.weight": weight((TOKENS, WIDTH))}
    layers = 0
    while sum(array.nbytes for array in arrays.values()) < gib * 2**30:
        arrays |= {f"model.layers.{layers}.{name}.weight": w for name, w in layer.items()}
        layers += 1
    folder.mkdir()
    rs.save(
        folder / "model.safetensors.index.json", arrays, metadata={"format": "pt"}, shard_size="1GB"
    )
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))


def with_restride(*words: str) -> Callable[[], object]:
    from restride import convert_file  # noqa: F401  (it is imported on first use)
    from restride._cli import main

    return lambda: main(["convert", *words]) and sys.exit(1)


def shard_by_shard(
    source: str, target: str, change: Callable[[dict[str, Any]], None]
) -> Callable[[], None]:
    from safetensors.torch import load_file, save_file

    def run() -> None:
        Path(target).mkdir()
        for shard in sorted(Path(source).glob("*.safetensors")):
            change(tensors := load_file(shard))
            save_file(tensors, Path(target, shard.name), {"format": "pt"})

    return run


def their_scheme(config: str) -> tuple[Any, Any]:
    """The scheme and the compressor of a quantised folder."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group = json.loads(Path(config, "config.json").read_text())["quantization_config"][
        "config_groups"
    ]["group_0"]
    return QuantizationScheme(**group), BaseCompressor.get_value_from_registry(group["format"])


def quantize_with_theirs(source: str, target: str, like: str) -> Callable[[], None]:
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, compressor = their_scheme(like)

    def change(tensors: dict[str, Any]) -> None:
        for name in [name for name in tensors if "_proj" in name]:
            state = {"weight": (weight := tensors.pop(name))}
            groups = weight.reshape(len(weight), -1, scheme.weights.group_size or weight.shape[1])
            low, high, overall = groups.amin(-1), groups.amax(-1), None
            if scheme.weights.strategy == "tensor_group":
                overall = state["weight_global_scale"] = generate_gparam(low.min(), high.max())
            state["weight_scale"] = calculate_qparams(low, high, scheme.weights, overall)[0]
            parts = compressor.compress(state, scheme)
            tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()}

    return shard_by_shard(source, target, change)


def dequantize_with_theirs(source: str, target: str) -> Callable[[], None]:
    scheme, compressor = their_scheme(source)

    def change(tensors: dict[str, Any]) -> None:
        for module in {name.partition("weight")[0] for name in tensors if "_proj" in name}:
            state = {
                n.removeprefix(module): tensors.pop(n)
                for n in list(tensors)
                if n.startswith(module)
            }
            tensors[f"{module}weight"] = compressor.decompress(state, scheme)["weight"].bfloat16()

    return shard_by_shard(source, target, change)


def fill(way: str, path: str) -> Callable[[], object]:
    import torch
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    import restride as rs

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path), dtype=torch.bfloat16)
    load_into = rs.load_into
    if way == "load_into":
        return lambda: load_into(model, path)
    return lambda: model.load_state_dict(load_file(f"{path}/model.safetensors"), strict=False)


JOBS: dict[str, Callable[..., Callable[[], object]]] = {
    "restride": with_restride,
    "quantize": quantize_with_theirs,
    "dequantize": dequantize_with_theirs,
    "fill": fill,
    "cp": lambda *words: lambda: subprocess.check_call(["cp", *words]),
}


def status_bytes(field: str, process: object = "self") -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def measure_here(target: str, job: str, *words: str) -> None:
    run = JOBS[job](*words)
    # Only now: a virtual machine gives freed pages away within seconds, and gets them back slowly.
    began = time.perf_counter()
    shutil.rmtree(target, ignore_errors=True)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, start, used = status_bytes("VmRSS"), time.perf_counter(), processor_seconds()
    run()
    figures = {"work": time.perf_counter() - start, "cpu": processor_seconds() - used}
    print(
        json.dumps(figures | {"added": status_bytes("VmHWM") - before, "clearing": start - began})
    )


def processor_seconds() -> float:
    return sum(os.times()[:4])


def measure(*words: object, target: Path | str = "") -> dict[str, float]:
    """`work` and `cpu` leave out the imports, and `whole` does not."""
    line = list(map(str, (sys.executable, __file__, "--child", target, *words)))
    start, private = time.perf_counter(), 0
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            private = max(private, status_bytes("RssAnon", child.pid))
            time.sleep(0.01)
        whole = time.perf_counter() - start
        if child.returncode:
            sys.exit(f"failed: {' '.join(line)}")
        figures = json.loads(child.stdout.read())
    whole = figures["work"] if words[0] == "cp" else whole - figures["clearing"]
    return figures | {"whole": whole, "private": private}


def compare(
    label: str, ours: list[object], theirs: list[object], rounds: int, target: Path
) -> None:
    # Untimed, so that each side finds an output of this size to delete, and reuses its pages.
    measure("restride", *ours, target=target)
    runs = [
        [measure(*line, target=target) for line in (["restride", *ours], theirs)]
        for _ in range(rounds)
    ]
    a, b = (
        {
            key: (max if key == "private" else min)(run[i][key] for run in runs)
            for key in ("work", "whole", "cpu", "private")
        }
        for i in range(2)
    )
    cells = [
        f"{a[key]:8.2f} s{b[key]:8.2f} s{b[key] / a[key]:7.2f}" for key in ("whole", "work", "cpu")
    ]
    print(
        f"{label:18}{''.join(cells)}{a['private'] / 2**20:6.0f}{b['private'] / 2**20:6.0f} MiB",
        flush=True,
    )
    if a["private"] > MOST_PRIVATE_BYTES:
        sys.exit("Restride took too much memory")


def time_conversions(args: argparse.Namespace) -> None:
    import restride as rs

    with tempfile.TemporaryDirectory(prefix="models-", dir=args.folder) as folder:
        plain, small, out = (Path(folder, name) for name in ("plain", "small", "out"))
        write_model(plain, args.gib)
        print(f"{sum(path.stat().st_size for path in plain.iterdir()) / 2**30:.2f} GiB of bfloat16")
        titles = "".join(f"{t:>27}" for t in ("whole process", "after imports", "processor time"))
        print(f"{'':18}{titles}  private memory")
        print(f"{'':18}" + "  Restride      peer  ratio" * 3)
        if args.only in "cast to fp16, cp":
            compare(
                "cast to fp16, cp",
                [plain, out, "--dtype", "fp16"],
                ["cp", "-r", plain, out],
                args.rounds,
                out,
            )
        for scheme in SCHEMES:
            jobs = {
                f"to {scheme}": (
                    [plain, out, "--quantize", scheme],
                    ["quantize", plain, out, small],
                ),
                f"from {scheme}": ([small, out, "--dequantize"], ["dequantize", small, out]),
            }
            if jobs := {label: pair for label, pair in jobs.items() if args.only in label}:
                shutil.rmtree(small, ignore_errors=True)
                rs.convert_file(plain, small, quantize=scheme)
            for label, pair in jobs.items():
                compare(label, *pair, args.rounds, out)


def time_load_into(args: argparse.Namespace) -> None:
    from huggingface_hub import hf_hub_download

    hf_hub_download(SMOL, "model.safetensors")
    path = str(Path(hf_hub_download(SMOL, "config.json")).parent)
    ways = ("load_into", "load_state_dict(load_file(...))")
    runs = [[measure("fill", way, path) for way in ways] for _ in range(args.rounds)]
    for i, way in enumerate(ways):
        seconds, added = (min(run[i][key] for run in runs) for key in ("work", "added"))
        print(f"{way:34}{seconds * 1e3:7.0f} ms{added / 2**20:7.0f} MiB added at the peak")


def time_tiny(args: argparse.Namespace) -> None:
    import numpy as np
    from safetensors import numpy as with_numpy
    from safetensors import torch as with_torch

    import restride as rs

    arrays = {f"model.layers.{i}.weight": np.full((4, 4), i, "f4") for i in range(20_000)}
    with tempfile.TemporaryDirectory(prefix="models-", dir=args.folder) as folder:
        path, out = f"{folder}/in.safetensors", f"{folder}/out.safetensors"
        with_numpy.save_file(arrays, path)

        def halves() -> dict[str, Any]:
            return {name: array.astype("f2") for name, array in with_numpy.load_file(path).items()}

        jobs = {
            "load as Tensors": (lambda: rs.load(path), lambda: with_numpy.load_file(path)),
            "load as NumPy": (
                lambda: rs.load(path, kind="numpy"),
                lambda: with_numpy.load_file(path),
            ),
            "load as PyTorch": (
                lambda: rs.load(path, kind="torch"),
                lambda: with_torch.load_file(path),
            ),
            "cast as Tensors": (lambda: rs.load(path, dtype="fp16"), halves),
            "cast as NumPy": (lambda: rs.load(path, dtype="fp16", kind="numpy"), halves),
            "save": (lambda: rs.save(out, arrays), lambda: with_numpy.save_file(arrays, out)),
            "convert": (
                lambda: rs.convert_file(path, out, "fp16", force=True),
                lambda: with_numpy.save_file(halves(), out),
            ),
        }
        for label, (ours, theirs) in jobs.items():
            found = rs.compare({"ours": ours, "theirs": theirs}, rounds=max(args.rounds, 7))
            a, b = found["ours"].best, found["theirs"].best
            print(f"{label:18}{a * 1e3:7.0f} ms, safetensors{b * 1e3:5.0f} ms{a / b:6.2f}")


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        return measure_here(*sys.argv[2:])
    parts = {"convert": time_conversions, "load_into": time_load_into, "tiny": time_tiny}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--gib", type=float, default=2, help="the model's size (default: 2)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the conversions with this in their name")
    parser.add_argument("--folder", default=".", help="where the files go (default: here)")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
