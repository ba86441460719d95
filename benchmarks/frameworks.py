"""Measure `stack`, `rearrange` and `prefetch` beside the lines that they replace.

    python benchmarks/frameworks.py collate     # default_collate and pad_sequence, 0 and 2 workers
    python benchmarks/frameworks.py rearrange   # einops with a copy, from 1 KiB
    python benchmarks/frameworks.py prefetch    # a loop with and without it, to the CPU

Each ratio is Restride's time over the other's, from the best of several alternating runs. It fails
if that misses a target. Beside it is the median of the ratios of neighbouring runs, which a machine
whose speed drifts disturbs less. It needs PyTorch, JAX and einops.
"""

import argparse
import functools
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import restride as rs

Call = Callable[[], object]
Case = tuple[str, Call, Call, float]  # a name, ours, theirs, and the highest ratio that passes

RNG = np.random.default_rng(0)
SCALE = 1 / 255


def epoch(samples: list[Any], batches: int, workers: int, collate: Callable[[Any], Any]) -> Call:
    order = [RNG.permutation(len(samples))[:64].tolist() for _ in range(batches)]
    loader = DataLoader(
        samples,  # type: ignore[arg-type]
        batch_sampler=order,
        num_workers=workers,
        collate_fn=collate,
        persistent_workers=workers > 0,
    )
    return lambda: sum(1 for _ in loader)


def as_planes(samples: list[Any]) -> Any:
    images, labels = default_collate(samples)
    planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return planes.mul_(SCALE), labels


def collating() -> Iterator[Case]:
    photos = list(RNG.integers(256, size=(128, 224, 224, 3), dtype="uint8"))
    labelled = [(photo, i % 10) for i, photo in enumerate(photos)]
    small = [(torch.rand(3, 32, 32), i % 10) for i in range(512)]
    large = [(torch.rand(3, 224, 224), i % 10) for i in range(128)]
    rows = [torch.randint(50_000, (int(n),)) for n in RNG.integers(16, 512, size=512)]
    even = [{"ids": torch.randint(50_000, (512,)), "mask": torch.ones(512)} for _ in range(512)]
    planes = {"dtype": "float32", "axes": (0, 3, 1, 2), "scale": SCALE}
    padded = functools.partial(pad_sequence, batch_first=True)
    for workers in (0, 2):
        for name, samples, batches, options, theirs in [
            ("uint8 photos", labelled, 16, {}, default_collate),
            ("uint8 photos to float32 planes", labelled, 6, planes, as_planes),
            ("float32 images, 224 pixels", large, 6, {}, default_collate),
            ("float32 images, 32 pixels", small, 60, {}, default_collate),
            ("even token rows and masks", even, 60, {}, default_collate),
            ("ragged token rows", rows, 60, {"pad": 0}, padded),
        ]:
            ours = functools.partial(rs.stack, kind="torch", **options)
            torch.testing.assert_close(list_of(ours(samples[:4])), list_of(theirs(samples[:4])))
            calls = (epoch(samples, batches, workers, collate) for collate in (ours, theirs))
            yield f"{name}, {workers} workers", *calls, 1.0  # type: ignore[misc]


def list_of(batch: Any) -> Any:
    return list(batch) if isinstance(batch, tuple) else batch


def repeated(call: Call, count: int) -> Call:
    def run() -> None:
        for _ in range(count):
            call()

    return run


def rearranging() -> Iterator[Case]:
    import einops
    import jax

    def copied(x: Any, pattern: str, lengths: dict[str, int]) -> Any:
        """It copies only where einops has not."""
        result = einops.rearrange(x, pattern, **lengths)
        if isinstance(x, torch.Tensor):
            return result.contiguous()
        return np.ascontiguousarray(result) if isinstance(x, np.ndarray) else result

    def waited(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs).block_until_ready()

    patterns = {
        "b h w c -> b c h w": {},
        "b (h p) (w q) c -> b (h w) (p q c)": {"p": 4, "q": 4},
        "b h w (c r s) -> b (h r) (w s) c": {"r": 2, "s": 2},
    }
    for kib, side in [(1, 8), (16, 32), (256, 64), (4096, 128), (65536, 256)]:
        array = RNG.random((kib * 64 // side**2, side, side, 4), "float32")
        for library, x in [
            ("NumPy", array),
            ("PyTorch", torch.from_numpy(array)),
            ("JAX", jax.numpy.asarray(array)),
        ]:
            for pattern, lengths in patterns.items():
                ours = functools.partial(rs.rearrange, x, pattern, **lengths)
                theirs = functools.partial(copied, x, pattern, lengths)
                np.testing.assert_array_equal(ours(), theirs())
                if library == "JAX":
                    ours, theirs = (functools.partial(waited, call) for call in (ours, theirs))
                calls = (repeated(call, max(2048 // (kib + 16), 1)) for call in (ours, theirs))
                yield f"{kib} KiB, {library}, {pattern}", *calls, 1.0  # type: ignore[misc]


def prefetching() -> Iterator[Case]:
    import jax

    def loop(step: Callable[[Any], Any], batches: Callable[[], Iterable[Any]]) -> Call:
        return lambda: jax.block_until_ready([step(batch) for batch in batches()][-1])

    for rows, width, count in [(32, 64, 400), (128, 256, 200), (512, 1024, 12)]:
        data, weights = RNG.random((4096, width), "float32"), RNG.random((width, width), "float32")
        picks = RNG.integers(4096, size=(count, rows))

        def load(data: Any = data, picks: Any = picks) -> Iterator[Any]:
            return ({"x": data[pick], "y": data[pick, 0]} for pick in picks)

        def load_tensors(load: Any = load) -> Iterator[Any]:
            return ({k: torch.from_numpy(v) for k, v in batch.items()} for batch in load())

        def loss(w: Any, batch: Any) -> Any:
            return (((batch["x"] @ w).sum(1) - batch["y"]) ** 2).mean()

        def torch_step(batch: Any, w: Any = torch.tensor(weights, requires_grad=True)) -> Any:  # noqa: B008
            return torch.autograd.grad(loss(w, batch), w)[0][0, 0].item()

        jax_loss = functools.partial(jax.jit(jax.value_and_grad(loss)), jax.numpy.asarray(weights))

        def jax_step(batch: Any, jax_loss: Any = jax_loss) -> float:
            return float(jax_loss(batch)[0])

        for name, kind, step, plain in [
            ("PyTorch", "torch", torch_step, load_tensors),
            ("JAX, against NumPy's arrays", "jax", jax_step, load),
            ("JAX, against device_put", "jax", jax_step, lambda f=load: map(jax.device_put, f())),
            ("JAX, both with NumPy's arrays", "numpy", jax_step, load),
        ]:
            ahead = functools.partial(
                lambda load, kind: rs.prefetch(load(), "cpu", kind=kind), load, kind
            )
            yield f"{rows} x {width}, {name}", loop(step, ahead), loop(step, plain), 1.05


def times_of(calls: tuple[Call, Call], seconds: float) -> Any:
    """A row for each round."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 4 or time.perf_counter() < deadline:
        rounds.append([0, 0])
        for index in (len(rounds) % 2, 1 - len(rounds) % 2):
            start = time.perf_counter()
            calls[index]()
            rounds[-1][index] = time.perf_counter() - start
    return np.array(rounds)


def main() -> None:
    suites = {"collate": collating, "rearrange": rearranging, "prefetch": prefetching}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case (default: 1)")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(fork|worker processes)")
    print("| Case | Restride, ms | Without it, ms | Ratio | Median | |\n|---|---|---|---|---|---|")
    has_missed = False
    for name, ours, theirs, most in suites[args.suite]():
        times = times_of((ours, theirs), args.seconds)
        (mine, other), median = times.min(0), np.median(times[:, 0] / times[:, 1])
        has_missed |= mine > most * other
        verdict = "" if mine <= most * other else f"MISSED {most:g}"
        figures = f"{mine * 1e3:.3g} | {other * 1e3:.3g} | {mine / other:.2f} | {median:.2f}"
        print(f"| {name} | {figures} | {verdict} |", flush=True)
    sys.exit(bool(has_missed))


if __name__ == "__main__":
    main()
