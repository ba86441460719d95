"""Time `quantize` and `dequantize` on one thread, beside memcpy, torchao, gguf and ggml.

    python benchmarks/quantize.py [--ggml DIR] [--rounds 9] [--rows 5632] [--no-peers]

The matrix is 5632 x 4096 bfloat16. Restride's times are of whole calls, with their allocation.
memcpy moves half of what the call reads and writes, which is the same traffic. ggml is given
float32 and memory to write to, since it takes nothing else. It comes from conda-forge:

    micromamba create -p llama -c conda-forge llama.cpp    # then pass --ggml llama/lib

Fails if a geometric mean is over its limit, or if a case takes over 1.1 times its best peer.
"""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import restride as rs

Calls = dict[str, Callable[[], Any]]

COLUMNS = 4096
ENCODED = [("fp8", (128, 128)), ("fp8", (1, -1)), ("fp8", None), ("int8", (1, -1))]
ENCODED += [("int4", (1, 128)), ("int4", (1, 32))]
ENCODED += [(scheme, None) for scheme in ("mxfp8", "mxfp4", "nvfp4", "q8_0", "q4_0")]
DECODED_ONLY = ["q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
LIMITS = {"quantize": 2.5, "to bfloat16": 1.25, "to float32": 1.25}
PEER_LIMIT = 1.1
SLOW_PEER = 0.05  # seconds; one that takes longer is timed only twice


def torchao_calls(x: Any, q: rs.Quantized, dtype: str | None) -> Calls:
    """To quantise, if there is no dtype."""
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import quant_primitives as affine

    tensor, target = rs.view(x).torch(), getattr(torch, dtype or "float32")
    block = [n if b == -1 else b for n, b in zip(x.shape, q.block or x.shape, strict=True)]
    element = torch.float4_e2m1fn_x2 if q.scheme == "mxfp4" else torch.float8_e4m3fn
    limits = (torch.int8, -8, 7) if q.scheme == "int4" else (torch.int8, -128, 127)

    def encode() -> Any:
        if q.scheme == "nvfp4":
            scale = nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().max())
            return nvfp4_tensor.NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=scale)
        if q.scheme.startswith("mx"):
            return mx_tensor.MXTensor.to_mx(tensor, element, 32)
        if q.scheme == "fp8":
            scales = affine._choose_scale_float8(tensor, block)
            return affine._quantize_affine_float8(tensor, scales), scales
        factors = affine.choose_qparams_affine(tensor, affine.MappingType.SYMMETRIC, block, *limits)
        return affine.quantize_affine(tensor, block, *factors, *limits), *factors

    if q.scheme.startswith("q"):
        return {}
    if dtype is None:
        return {"torchao": encode}
    made = encode()
    if q.scheme == "fp8":
        return {"torchao": lambda: affine._dequantize_affine_float8(*made, target)}
    if q.scheme.startswith("int"):
        arguments = (made[0], block, *made[1:], *limits)
        return {"torchao": lambda: affine.dequantize_affine(*arguments, output_dtype=target)}
    return {"torchao": lambda: made.dequantize(target)}


def ggml_calls(wide: Any, q: rs.Quantized, dtype: str | None, libraries: list[Any]) -> Calls:
    """gguf and ggml. They always dequantise to float32, and lay MXFP4 out in their own way."""
    if not q.scheme.startswith("q") and q.scheme != "mxfp4":
        return {}
    kind, name = gguf.GGMLQuantizationType[q.scheme.upper()], q.scheme.replace("_k", "_K")
    data = q.data.copy() if q.scheme != "mxfp4" else gguf.quantize(wide, kind)
    if dtype is None:
        calls: Calls = {"gguf": lambda: gguf.quantize(wide, kind)}
        source, result = wide, data
        symbols = {"ggml": f"quantize_row_{name}_ref", "ggml-cpu": f"quantize_row_{name}"}
    else:
        calls = {"gguf": lambda: gguf.dequantize(data, kind)}
        source, result, symbols = data, np.ones_like(wide), {"ggml": f"dequantize_row_{name}"}
    for label, library in zip(symbols, libraries, strict=False):
        function = getattr(library, symbols[label])
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        calls[label] = lambda f=function: f(source.ctypes.data, result.ctypes.data, wide.size)
    return calls


def load_ggml(folder: str | None) -> list[Any]:
    """Its reference code, and its vectorised quantisers."""
    if folder is None:
        return []
    return [
        ctypes.CDLL(str(Path(folder, f"libggml-{part}.so").resolve())) for part in ("base", "cpu")
    ]


def made_up(scheme: str, rows: int) -> rs.Quantized:
    """Random blocks. With bytes from 16 to 63, every float16 among them is a normal number."""
    shape = (rows, COLUMNS)
    size = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[scheme.upper()])
    return rs.Quantized(scheme, shape, np.random.default_rng(1).integers(16, 64, size, "uint8"))


def best_times(calls: Calls, rounds: int) -> dict[str, float]:
    """The calls take turns. Each timed one follows an untimed one, unless it is slow."""
    best = dict.fromkeys(calls, float("inf"))
    for turn in range(rounds):
        for name, call in calls.items():
            if best[name] <= SLOW_PEER:
                call()
            elif turn >= 2 and name not in ("restride", "memcpy"):
                continue
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ggml", metavar="DIR", help="the folder with libggml-base.so")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--rows", type=int, default=5632, help="a multiple of 128")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    rs.set_num_threads(1)
    if not args.no_peers:
        import torch

        torch.set_num_threads(1)
    libraries = load_ggml(args.ggml)

    x = np.random.default_rng(0).normal(0, 0.02, (args.rows, COLUMNS)).astype("bfloat16")
    wide = x.astype("float32")
    there, here = np.ones(wide.nbytes, "uint8"), np.ones(wide.nbytes, "uint8")
    arrays = [rs.quantize(x, scheme, block=block) for scheme, block in ENCODED]
    failures = []
    for job, dtype in zip(LIMITS, (None, "bfloat16", "float32"), strict=True):
        print(f"\n{job:22}{'ms':>7}{'x memcpy':>10}   peers, x memcpy")
        ratios = []
        for q in arrays + [made_up(scheme, args.rows) for scheme in DECODED_ONLY if dtype]:
            half = (q.nbytes + (wide if dtype == "float32" else x).nbytes) // 2
            calls: Calls = {
                "memcpy": lambda n=half: ctypes.memmove(there.ctypes.data, here.ctypes.data, n),
                "restride": lambda q=q, dtype=dtype: (
                    rs.dequantize(q, dtype) if dtype else rs.quantize(x, q.scheme, block=q.block)
                ),
            }
            if not args.no_peers:
                calls |= torchao_calls(x, q, dtype) | ggml_calls(wide, q, dtype, libraries)
            peers = best_times(calls, args.rounds)
            memcpy, ours = peers.pop("memcpy"), peers.pop("restride")
            ratios.append(ours / memcpy)
            label = f"{q.scheme} {q.block}" if q.scheme in ("fp8", "int8", "int4") else q.scheme
            listed = "  ".join(f"{name} {seconds / memcpy:.3g}" for name, seconds in peers.items())
            print(f"{label:22}{ours * 1e3:7.2f}{ratios[-1]:10.2f}   {listed}", flush=True)
            if ours > PEER_LIMIT * min(peers.values(), default=ours):
                failures.append(f"{job}: {label} takes over {PEER_LIMIT} times its best peer")
        mean = statistics.geometric_mean(ratios)
        print(f"{'geometric mean':29}{mean:10.2f}   at most {LIMITS[job]}")
        if mean > LIMITS[job]:
            failures.append(f"{job}: the mean is over {LIMITS[job]} times memcpy")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
