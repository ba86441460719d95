"""Quantise a model's weights in every scheme, and print the size, the error and the time of each.

    python examples/quantize_model.py                    # downloads SmolLM2-135M-Instruct (269 MB)
    python examples/quantize_model.py model.safetensors

It takes the matrices of the linear layers, and leaves the embeddings. The download needs
huggingface_hub.
"""

import argparse
import math
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import restride

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES: list[tuple[Any, tuple[int, int] | None]] = [
    ("fp8", (128, 128)),
    ("int8", (1, -1)),
    ("int4", (1, 32)),
    *[(scheme, None) for scheme in ("mxfp8", "mxfp4", "nvfp4", "q8_0", "q4_0")],
]


def load_matrices(path: str) -> list[NDArray[Any]]:
    """Those that every scheme can hold, copied out of the file so that no time is the disk's."""
    arrays = restride.load(path, kind="numpy")
    if not isinstance(arrays, dict):
        raise ValueError("it holds one array; pass the path of a .safetensors file")
    return [
        array.copy()
        for name, array in arrays.items()
        if array.ndim == 2 and array.shape[1] % 32 == 0 and array.size
        if array.dtype.name in ("float32", "float16", "bfloat16") and "embed" not in name
    ]


def sum_of_squares(values: NDArray[np.float32]) -> float:
    return float(np.square(values).sum(dtype="float64"))


def measure(
    matrices: list[NDArray[Any]], scheme: Any, block: Any
) -> tuple[int, float, float, float]:
    """Bytes, relative error, and the seconds to quantise and to dequantise."""
    nbytes, lost, total, encoding, decoding = 0, 0.0, 0.0, 0.0, 0.0
    for matrix in matrices:
        start = time.perf_counter()
        q = restride.quantize(matrix, scheme, block=block)
        middle = time.perf_counter()
        restored = restride.dequantize(q)
        encoding, decoding = encoding + middle - start, decoding + time.perf_counter() - middle

        exact = restride.convert(matrix, "float32")
        nbytes += q.nbytes
        lost += sum_of_squares(restored - exact)
        total += sum_of_squares(exact)
    return nbytes, math.sqrt(lost / total) if total else 0.0, encoding, decoding


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", help=f"a .safetensors file (default: {MODEL})")
    if (path := parser.parse_args(arguments).path) is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    try:
        matrices = load_matrices(path)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {path}: {error}")
    if not matrices:
        sys.exit(f"{path} has no matrix of floats whose rows are a multiple of 32 long")

    count, size = sum(m.size for m in matrices), sum(m.nbytes for m in matrices)
    print(f"{len(matrices)} matrices, {count / 1e6:.1f} million weights, {size / 1e6:.1f} MB")
    print(f"{'scheme':17}{'MB':>7}{'bits':>7}{'error':>9}{'quantize':>12}{'dequantize':>12}")
    for scheme, block in SCHEMES:
        nbytes, error, encoding, decoding = measure(matrices, scheme, block)
        print(
            f"{f'{scheme} {block}' if block else scheme:17}{nbytes / 1e6:7.1f}"
            f"{8 * nbytes / count:7.2f}{error:9.2%}{encoding * 1e3:9.1f} ms{decoding * 1e3:9.1f} ms"
        )
    print("The error is the root mean square of the change, over that of the weights.")


if __name__ == "__main__":
    main()
