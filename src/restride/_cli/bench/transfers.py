"""Times transfers beside raw pyopencl, and prints their table."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import restride
from restride._cli.terminal import CommandError
from restride._runtime.device import context_of

SIDE = 4096  # of the float32 matrix that sets the size of every large case
_SMALL_CALLS = 100
_STEPS = 20

Row = dict[str, Any]


def measure_transfers(device: restride.Device, rounds: int) -> dict[str, Any]:
    import pyopencl as cl

    from restride._backends.opencl import OpenCL

    backend = context_of(device).backend
    if not isinstance(backend, OpenCL):
        raise RuntimeError(f"bench: {device} has no peer to be timed beside; use `restride time`")
    queue = cl.CommandQueue(backend.context)
    rows = [*_large(device, queue, rounds), *_small(device, queue, rounds)]
    assert device._listing is not None
    report = {
        "device": str(device),
        "description": device._listing.description,
        "pyopencl": cl.VERSION_TEXT,
        "cases": rows,
        "steady_allocations": steady_allocations(device),
    }
    device.trim()
    return report


def _large(device: restride.Device, queue: Any, rounds: int) -> Iterator[Row]:
    import pyopencl as cl

    random = np.random.default_rng(0)
    matrix = random.random((SIDE, SIDE), np.float32)
    images = random.integers(256, size=(16, SIDE // 8, SIDE // 8, 3), dtype=np.uint8)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, matrix.nbytes)

    def upload(name: str, source: NDArray[Any], dtype: str, *, non_blocking: bool = False) -> Row:
        tensor = restride.empty(source.shape, dtype, device=device)
        is_ready = source.flags.c_contiguous and source.dtype == dtype
        packed = source if is_ready else np.empty(source.shape, dtype)

        def theirs() -> None:
            if not is_ready:
                np.copyto(packed, source)
            cl.enqueue_copy(queue, buffer, packed)

        row = _row(
            name,
            lambda: restride.copyto(tensor, source, non_blocking=non_blocking).wait(),
            theirs,
            rounds,
        )
        check_result(name, tensor.to("cpu").numpy(), packed)
        return row

    yield upload("dense upload", matrix, "float32")
    yield upload("dense upload, non-blocking", matrix, "float32", non_blocking=True)
    tensor, out = restride.asarray(matrix, device=device), np.zeros_like(matrix)
    restride.copyto(out, tensor)
    check_result("dense download", out, matrix)
    yield _row(
        "dense download",
        lambda: restride.copyto(out, tensor),
        lambda: cl.enqueue_copy(queue, out, buffer),
        rounds,
    )
    yield upload("transposed f32 to f16 upload", matrix.T, "float16")
    yield upload("image batch to float planes upload", images.transpose(0, 3, 1, 2), "float32")


def _row(name: str, ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> Row:
    timings = restride.compare({"restride": ours, "pyopencl": theirs}, warmup=0, rounds=2 * rounds)
    seconds = {library: timing.best for library, timing in timings.items()}
    return {"name": name, "seconds": seconds, "ratio": seconds["restride"] / seconds["pyopencl"]}


def _small(device: restride.Device, queue: Any, rounds: int) -> Iterator[Row]:
    """What a call costs the caller: the mean over a burst, in the best round."""
    import pyopencl as cl

    array = np.arange(256, dtype=np.float32)
    first, second = (restride.asarray(array, device=device) for _ in range(2))
    new_buffer = functools.partial(cl.Buffer, queue.context, cl.mem_flags.READ_WRITE, array.nbytes)
    one, other, viewed = new_buffer(), new_buffer(), restride.view(array)
    cases: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "1 KiB non-blocking upload call": (
            lambda: restride.copyto(first, array, non_blocking=True),
            lambda: cl.enqueue_copy(queue, one, array, is_blocking=False),
        ),
        "1 KiB non-blocking Tensor.to call": (
            lambda: viewed.to(device, non_blocking=True),
            lambda: cl.enqueue_copy(queue, new_buffer(), array, is_blocking=False),
        ),
        "1 KiB non-blocking device copy call": (
            lambda: restride.copyto(second, first, non_blocking=True),
            lambda: cl.enqueue_copy(queue, other, one),
        ),
    }
    for name, (ours, theirs) in cases.items():
        fns = {"restride": ours, "pyopencl": theirs}
        timings = restride.compare(fns, warmup=0, rounds=4 * rounds, batch=_SMALL_CALLS)
        seconds = {library: min(s.enqueue for s in timings[library].samples) for library in fns}
        yield {"name": name, "seconds": seconds, "ratio": seconds["restride"] / seconds["pyopencl"]}
    check_result("1 KiB", second.to("cpu").numpy(), array)


def steady_allocations(device: restride.Device) -> int:
    """The driver's allocations in a loop of uploads and downloads, once it has warmed up."""
    context, batch = context_of(device), np.ones((8, 64, 64, 3), np.uint8)
    counts = []
    for _ in range(2):
        for _ in range(_STEPS):
            planes = restride.view(batch).to(device, "f4", axes=(0, 3, 1, 2), non_blocking=True)
            planes.to("cpu", non_blocking=True).wait()
        counts.append(context.pool.allocations + context.pinned.allocations)
    return counts[1] - counts[0]


def check_result(name: str, found: NDArray[Any], expected: NDArray[Any]) -> None:
    if not np.array_equal(found.view(np.uint8), expected.view(np.uint8)):
        raise CommandError(
            f"Restride's result for `{name}` differs from NumPy's; "
            "please report this bug, with the output of `restride info`"
        )


def print_transfers(report: dict[str, Any]) -> None:
    print(f"Transfers on {report['device']} ({report['description']})")
    print("pyopencl's time includes NumPy's for a transpose or a cast; lower is better.\n")
    print(f"{'case':36}{'restride ms':>13}{'pyopencl ms':>13}{'ratio':>7}")
    for row in report["cases"]:
        times = "".join(f"{seconds * 1e3:13.4f}" for seconds in row["seconds"].values())
        print(f"{row['name']:36}{times}{row['ratio']:7.2f}")
    print_steady_allocations(report)


def print_steady_allocations(report: dict[str, Any]) -> None:
    print(
        f"\nDriver allocations in {_STEPS} steps of a steady loop: {report['steady_allocations']}."
    )
