"""Train one model twice, in plain PyTorch and with Restride, and compare the losses and the times.

    python examples/training.py [--device opencl:0] [--workers 2]

Restride collates and normalises each batch in one pass, loads ahead, and parks the optimiser's
state on a device between epochs, as a script would to make room for an evaluation. Needs PyTorch.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

import restride as rs

SIDE, SCALE, SHIFT = 128, 1 / 255, -0.5


def make_photos(count: int) -> list[dict[str, Any]]:
    """Noise with a red, a green or a blue tint."""
    rng = np.random.default_rng(0)
    pixels, tints = (
        rng.integers(192, size=(count, SIDE, SIDE, 3), dtype="u1"),
        rng.integers(3, size=count),
    )
    pixels[np.arange(count), :, :, tints] += 63
    return [{"image": image, "tint": int(tint)} for image, tint in zip(pixels, tints, strict=True)]


def plain_collate(samples: list[dict[str, Any]]) -> Any:
    batch = default_collate(samples)
    planes = batch["image"].permute(0, 3, 1, 2).contiguous().float()
    return batch | {"image": planes.mul_(SCALE).add_(SHIFT)}


def park_and_restore(optimiser: torch.optim.Optimizer, device: str) -> None:
    parked = rs.to(optimiser.state_dict(), device, non_blocking=True)
    optimiser.state.clear()  # its memory is now free for something else
    optimiser.load_state_dict(rs.to(parked, "cpu", kind="torch"))


def train(
    photos: Any,
    args: argparse.Namespace,
    collate: Callable[[Any], Any],
    load: Callable[[Any], Iterable[Any]],
    between_epochs: Callable[[Any], None],
) -> tuple[float, float]:
    """The last loss, and the seconds that it took."""
    torch.manual_seed(0)
    layers = [torch.nn.AvgPool2d(16), torch.nn.Flatten(), torch.nn.Dropout(0.1)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(3 * (SIDE // 16) ** 2, 3))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(photos, 32, shuffle=True, collate_fn=collate, num_workers=args.workers)
    start = time.perf_counter()
    for _ in range(args.epochs):
        for batch in load(loader):
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["tint"])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        between_epochs(optimiser)
    return loss.item(), time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="where the optimiser waits (default: the last device)")
    parser.add_argument("--workers", type=int, default=0, help="of the DataLoader (default: 0)")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--photos", type=int, default=1024)
    args = parser.parse_args(argv)
    device, photos = args.device or str(rs.devices()[-1]), make_photos(args.photos)

    collate = functools.partial(
        rs.stack, dtype="float32", axes=(0, 3, 1, 2), scale=SCALE, shift=SHIFT, kind="torch"
    )
    scripts = {
        "PyTorch": (plain_collate, iter, lambda optimiser: None),
        "Restride": (
            collate,
            lambda loader: rs.prefetch(loader, "cpu", kind="torch"),
            lambda optimiser: park_and_restore(optimiser, device),
        ),
    }
    losses = set()
    for name, script in scripts.items():
        train(photos[:64], args, *script)  # so that neither pays for starting up
        loss, seconds = train(photos, args, *script)
        losses.add(loss)
        print(f"{name:9} loss {loss!r} in {seconds:.2f} s")
    if len(losses) > 1:
        sys.exit("The losses differ.")
    print(f"The losses match bit for bit. The optimiser waited on {device} between epochs.")


if __name__ == "__main__":
    main()
