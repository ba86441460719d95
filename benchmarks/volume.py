"""Time changes of layout and of chunks in a uint16 volume: file to file, and between Zarr stores.

    python benchmarks/volume.py CASE [--side 1024] [--rounds 3] [--cold] [--folder DIR]

files    reverses the axes of a .npy file, beside a plain copy
zarr     reverses the axes of a Zarr array, beside Dask's transpose and store
shards   does so for a sharded one, beside tensorstore and Dask
series   turns planes into time series, beside a copy that keeps the chunks
scaling  runs `series` in a new process at a tenth of the size and at all of it, in the same memory

The last three give Restride an eighth of the volume as memory. `--only TEXT` keeps the contenders
with TEXT in their name, and the first. Fails if a result is wrong, or if Restride reads a chunk
twice. A side of 1024 makes 2 GiB, and one of 832 just over 1 GiB.
"""

import argparse
import itertools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from on_disk import compare_on_disk, print_on_disk

import restride
from restride._cli import main as command
from restride._files.stores import zarr as zarr_stores

PLANES_AT_ONCE = 64
# The source's chunks, and the target's. Reversed, the first pair are the same boxes.
CHUNKINGS = {
    "same chunks": ((128, 128, 128), (128, 128, 128)),
    "other chunks": ((32, 256, 256), (64, 64, 64)),
}


def voxels(z: NDArray[Any], y: NDArray[Any], x: NDArray[Any]) -> NDArray[Any]:
    """Twelve bits that depend on every index, and that compress about as a scan does."""
    plane = (y * np.uint16(40503)) ^ (y * y >> 3)
    return ((z * np.uint16(25173) + plane) * (x | np.uint16(1)) + x * np.uint16(13849)) >> 4


def slab(start: int, side: int, *, is_reversed: bool) -> NDArray[Any]:
    indices = np.arange(side, dtype=np.uint16)
    grid = np.ix_(indices[start : start + PLANES_AT_ONCE], indices, indices)
    return voxels(*(axis.astype(np.uint16) for axis in grid[:: -1 if is_reversed else 1]))


def fill(store: Any) -> None:
    side = store.shape[0]
    for start in range(0, side, PLANES_AT_ONCE):
        store[start : start + PLANES_AT_ONCE] = slab(start, side, is_reversed=False)


def check_reversed(store: Any) -> None:
    side = store.shape[0]
    for start in range(0, side, PLANES_AT_ONCE):
        expected = slab(start, side, is_reversed=True)
        if not np.array_equal(store[start : start + PLANES_AT_ONCE], expected):
            sys.exit("the result is wrong")


def without_tensorstore() -> Any:
    return mock.patch.object(zarr_stores, "WORTH_TENSORSTORE", math.inf)


def bytes_read() -> int:
    """By this process, from any file. Only Linux tells."""
    return int(Path("/proc/self/io").read_text().split()[1])


def time_files(folder: Path, side: int, rounds: int, is_cold: bool) -> None:
    source, target = folder / "in.npy", folder / "out.npy"
    fill(np.lib.format.open_memmap(source, "w+", np.uint16, (side,) * 3))

    def between_maps() -> None:
        volume = np.load(source, mmap_mode="r")
        result = np.lib.format.open_memmap(target, "w+", volume.dtype, volume.shape)
        restride.copy_chunked(result, volume, axes=(2, 1, 0))

    contenders: dict[str, Callable[[], object]] = {
        "plain copy": lambda: shutil.copyfile(source, target),
        "restride convert": lambda: command(["convert", str(source), str(target), "--axes=2,1,0"]),
        "copy_chunked, maps": between_maps,
    }
    timings = compare_on_disk(contenders, source, target, rounds, is_cold)
    for name in list(contenders)[1:]:
        target.unlink()
        contenders[name]()
        check_reversed(np.load(target, mmap_mode="r"))
    print_on_disk(timings, list(contenders), is_cold)


def time_zarr(folder: Path, side: int, rounds: int, chunkings: Any) -> None:
    import dask.array as da
    import zarr

    reads: Counter[str] = Counter()

    get = zarr.storage.LocalStore.get

    async def counting_get(store: Any, key: str, *args: Any, **options: Any) -> Any:
        if store.read_only and key.startswith("c/"):
            reads[key] += 1
        return await get(store, key, *args, **options)

    def create(name: str, chunks: tuple[int, ...]) -> Any:
        shutil.rmtree(folder / name, ignore_errors=True)
        return zarr.create_array(folder / name, shape=(side,) * 3, chunks=chunks, dtype="uint16")

    def with_restride(dst: Any, src: Any) -> None:
        restride.copy_chunked(dst, src, axes=(2, 1, 0))

    def with_dask(dst: Any, src: Any, chunks: Any = None) -> None:
        turned = da.from_zarr(src, chunks=chunks).transpose(2, 1, 0)
        # Tasks write without a lock, so each must own whole chunks.
        if any(ours % theirs for ours, theirs in zip(turned.chunksize, dst.chunks, strict=True)):
            turned = turned.rechunk(tuple(map(int, np.lcm(turned.chunksize, dst.chunks))))
        da.store(turned, dst, lock=False)

    contenders: dict[str, Callable[[Any, Any], None]] = {
        "copy_chunked": with_restride,
        "Dask": with_dask,
        "Dask, auto chunks": lambda dst, src: with_dask(dst, src, "auto"),
    }
    fill(create("in", chunkings[0]))
    src = zarr.open_array(folder / "in", mode="r")
    most_reads, stores = {}, {}

    def prepare() -> None:
        stores["dst"] = create("out", chunkings[1])
        os.sync()

    calls = {name: lambda run=run: run(stores["dst"], src) for name, run in contenders.items()}
    timings = restride.compare(calls, warmup=0, rounds=rounds, setup=prepare)
    for name, call in calls.items():
        prepare()
        reads.clear()
        with mock.patch.object(zarr.storage.LocalStore, "get", counting_get), without_tensorstore():
            call()
        most_reads[name] = max(reads.values())
        check_reversed(stores["dst"])
        seconds, ratio = timings[name].wall, timings[name].wall / timings["copy_chunked"].wall
        print(f"{name:20}{seconds:7.2f} s{ratio:7.2f}   reads of a chunk: {most_reads[name]}")
    if most_reads["copy_chunked"] != 1:
        sys.exit("a chunk was read twice")


def race(
    contenders: dict[str, Callable[[], object]],
    prepare: Callable[[str], None],
    check: Callable[[str], None],
    args: argparse.Namespace,
) -> None:
    """Prints the best time of each, with its ratio to the first. Checks the last results."""
    names = [name for i, name in enumerate(contenders) if i == 0 or args.only in name]
    times: dict[str, list[float]] = {name: [] for name in names}
    for left in reversed(range(args.rounds)):
        for name in names:
            prepare(name)
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
            if not left:
                best = min(times[name])
                print(f"{name:32}{best:7.2f} s{best / min(times[names[0]]):7.2f}", flush=True)
                check(name)


def new_zarr(path: Path, shape: Any, chunks: Any, shards: Any = None) -> Any:
    import zarr

    shutil.rmtree(path, ignore_errors=True)
    return zarr.create_array(path, shape=shape, chunks=chunks, shards=shards, dtype="uint16")


def in_tensorstore(path: Path) -> Any:
    """Without its fsync of every file, which the others do not pay for."""
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path.resolve())}}
    return tensorstore.open(spec, context=tensorstore.Context({"file_io_sync": False})).result()


class Volume:
    """The same voxels in any shape, computed as they are sliced."""

    dtype = np.dtype("uint16")

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def __getitem__(self, block: tuple[slice, ...]) -> NDArray[Any]:
        grid = np.ogrid[block]
        return voxels(*(axis.astype(np.uint16) for axis in grid))


def check_volume(path: Path, *, is_reversed: bool = False) -> None:
    store = in_tensorstore(path)
    store = store.T if is_reversed else store
    steps = np.lcm(store.chunk_layout.read_chunk.shape, (64, 64, 1))
    for z, y in itertools.product(*map(range, (0, 0), store.shape, steps)):
        ends = np.minimum((z + steps[0], y + steps[1]), store.shape[:2]).tolist()
        block = slice(z, ends[0]), slice(y, ends[1]), slice(0, store.shape[2])
        if not np.array_equal(store[block].read().result(), Volume(store.shape)[block]):
            sys.exit("the result is wrong")


def memory_for(side: int) -> int:
    return max(side**3 * 2 // 8, 2**23)


def time_shards(folder: Path, args: argparse.Namespace) -> None:
    import dask.array as da

    shape, source, target = (args.side,) * 3, folder / "in", folder / "out"
    layout = ((64,) * 3, (256,) * 3) if args.side >= 800 else ((32,) * 3, (64,) * 3)
    print(f"chunks {layout[0]} in shards {layout[1]}")
    src, stores = new_zarr(source, shape, *layout), {}
    restride.copy_chunked(src, Volume(shape))

    def with_restride() -> None:
        restride.copy_chunked(stores["dst"], src, axes=(2, 1, 0), max_memory=memory_for(args.side))

    def with_zarr_alone() -> None:
        with without_tensorstore():
            with_restride()

    contenders: dict[str, Callable[[], object]] = {
        "tensorstore": lambda: in_tensorstore(target).write(in_tensorstore(source).T).result(),
        "copy_chunked": with_restride,
        "Zarr alone in copy_chunked": with_zarr_alone,
        "Dask": lambda: da.store(da.from_zarr(src, chunks=src.shards).T, stores["dst"], lock=False),
    }
    race(
        contenders,
        lambda name: stores.update(dst=new_zarr(target, shape, *layout)),
        lambda name: check_volume(target, is_reversed=True),
        args,
    )


def time_series(folder: Path, args: argparse.Namespace) -> None:
    shape, source, target = (args.side,) * 3, folder / "in", folder / "out"
    planes, series = (1, *shape[1:]), (args.side, 32, 32)
    print(f"chunks {planes} to {series}")
    src, stores, read = new_zarr(source, shape, planes), {}, {}
    restride.copy_chunked(src, Volume(shape))
    stored = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())

    def prepare(name: str) -> None:
        stores["dst"] = new_zarr(target, shape, planes if name == "same chunks" else series)
        read["before"] = bytes_read()

    def copy() -> None:
        restride.copy_chunked(stores["dst"], src, max_memory=memory_for(args.side), temp_dir=folder)

    def check(name: str) -> None:
        count = bytes_read() - read["before"]
        print(f"  read {count / 2**20:,.0f} MiB in all; the source has {stored / 2**20:,.0f} MiB")
        if count > stored + src.nbytes + 2**24:  # once, and a temporary file once
            sys.exit("a chunk was read twice")
        check_volume(target)

    race({"same chunks": copy, "planes to time series": copy}, prepare, check, args)


_IN_A_NEW_PROCESS = """
import sys, time, restride, tensorstore, zarr
start = time.perf_counter()
restride.convert_file(*sys.argv[1:3], chunks=sys.argv[3], max_memory=sys.argv[4])
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def time_scaling(folder: Path, args: argparse.Namespace) -> None:
    source, target = folder / "in.zarr", folder / "out.zarr"
    memory = memory_for(args.side) // 2  # so that the smaller volume does not fit either
    print(f"in {memory / 2**20:.0f} MiB")
    for times in (args.side // 10, args.side // 10 * 10):
        shape = times, args.side, args.side
        restride.copy_chunked(new_zarr(source, shape, (1, *shape[1:])), Volume(shape))
        chunks = f"-1,32,{32 * (args.side // times)}"  # of about the same bytes at both sizes
        line = [sys.executable, "-c", _IN_A_NEW_PROCESS, source, target, chunks, str(memory)]
        runs = []
        for _ in range(args.rounds):
            shutil.rmtree(target, ignore_errors=True)
            runs.append(tuple(map(float, subprocess.check_output(line).split())))
        check_volume(target)
        (seconds, peak), size = min(runs), math.prod(shape) / 2**29
        print(
            f"{size:.2f} GiB{seconds:7.2f} s{seconds / size:6.2f} s/GiB, peak {peak / 1024:.0f} MiB"
        )


def main() -> None:
    cases = {"shards": time_shards, "series": time_series, "scaling": time_scaling}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=("files", "zarr", *cases))
    parser.add_argument("--side", type=int, default=1024, help="voxels along each axis")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the contenders with this in their name")
    parser.add_argument("--cold", action="store_true", help="drop the input from the page cache")
    parser.add_argument("--folder", default=".", help="where the files go (default: here)")
    args = parser.parse_args()
    summary = "best" if args.case in cases else "medians"
    print(f"{args.side}^3 uint16, {args.side**3 / 2**29:g} GiB, {summary} of {args.rounds}")
    with tempfile.TemporaryDirectory(prefix="volume-", dir=args.folder) as folder:
        if args.case == "files":
            time_files(Path(folder), args.side, args.rounds, args.cold)
        elif args.case == "zarr":
            for name, chunkings in CHUNKINGS.items():
                print(f"{name}: {chunkings[0]} to {chunkings[1]}")
                time_zarr(Path(folder), args.side, args.rounds, chunkings)
        else:
            cases[args.case](Path(folder), args)
    print("Every voxel is in its place.")


if __name__ == "__main__":
    main()
