"""Times transfers and kernels on a CUDA device, beside the driver, PyTorch and CuPy."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import restride
from restride._cli.bench.gpu_peers import Driver, Peer, installed_libraries
from restride._cli.bench.transfers import (
    Row,
    check_result,
    print_steady_allocations,
    steady_allocations,
)
from restride._quantize.blocks import blocking_of
from restride._quantize.schemes import SCHEMES, Rule
from restride._runtime.device import context_of, shared_backend

SIDE, QUICK_SIDE = 8192, 2048  # of a float32 matrix. The first is far larger than a GPU's cache.
_BATCH_SECONDS = 10e-3  # kernels are queued in batches this long, which hide the wait
_LARGEST_BATCH = 100
_PARTS = ("cases", "narrow", "dequantize")  # of a report

# The name, the scheme, its block, the dtype, and whether the result is transposed.
DEQUANTIZING = (
    ("fp8 squares to bf16", "fp8", (128, 128), "bfloat16", False),
    ("int8 rows to f32", "int8", (1, -1), "float32", False),
    ("int4 groups to f16", "int4", (1, 128), "float16", False),
    ("mxfp4 to bf16", "mxfp4", None, "bfloat16", False),
    ("mxfp4 to bf16 transposed", "mxfp4", None, "bfloat16", True),
    ("nvfp4 to bf16", "nvfp4", None, "bfloat16", False),
    ("q8_0 to f16", "q8_0", None, "float16", False),
    ("q4_0 to f16", "q4_0", None, "float16", False),
    ("q4_k to f16", "q4_k", None, "float16", False),
    ("q6_k to f16", "q6_k", None, "float16", False),
)

Call = Callable[[], object]


class Goal(NamedTuple):
    peer: str
    speed: float  # that peer's time over Restride's


PINNED, PAGEABLE, PERMUTE = Goal("driver", 0.95), Goal("torch", 2.0), Goal("driver", 0.85)


def measure(device: restride.Device, side: int, rounds: int) -> dict[str, Any]:
    driver = Driver(device)
    # With the device current, so that no peer opens another.
    peers = [driver, *shared_backend(context_of(device)).run(installed_libraries)]
    bench = _Bench(device, driver, peers, rounds)
    parts = zip(_PARTS, (bench.rows, bench.narrow_rows, bench.dequantizing_rows), strict=True)
    rows = {key: shared_backend(context_of(device)).run(list, part(side)) for key, part in parts}
    assert device._listing is not None
    report = {
        "device": str(device),
        "description": device._listing.description,
        "peers": {peer.name: peer.version for peer in peers},
        **rows,
        "steady_allocations": steady_allocations(device),
    }
    device.trim()
    return report


class _Bench(NamedTuple):
    device: restride.Device
    driver: Driver
    peers: list[Peer]
    rounds: int

    def rows(self, side: int) -> Iterator[Row]:
        random = np.random.default_rng(0)
        matrix = random.random((side, side), np.float32)
        for is_pinned in (True, False):
            yield self._upload(matrix, is_pinned)
            yield self._download(matrix, is_pinned)
        pixels = random.integers(256, size=(16, side // 4, side // 4, 3), dtype=np.uint8)
        batch = matrix.reshape(16, 64, side // 32, side // 32)
        yield self._permute("matrix f32", matrix, (1, 0))
        yield self._permute("matrix f16", matrix.astype(np.float16), (1, 0))
        yield self._permute("matrix f32 odd", matrix[1:, 3:], (1, 0))
        yield self._permute("channels last f32", batch, (0, 2, 3, 1))
        yield self._permute("attention heads f32", batch, (0, 2, 1, 3))
        yield self._permute("image batch to f16 planes", pixels, (0, 3, 1, 2), "float16")

    def narrow_rows(self, side: int) -> Iterator[Row]:
        """Bytes, for which a kernel has the fewest instructions to spare."""
        frames = np.random.default_rng(0).integers(256, size=(side, 2 * side, 3), dtype=np.uint8)
        whole, back, inner = slice(None), slice(None, None, -1), slice(3, -2)
        yield self._permute("matrix u8", frames.reshape(2 * side, -1), (1, 0))
        yield self._permute("frame to u8 planes", frames, (2, 0, 1))
        yield self._permute("BGR to RGB", frames, (0, 1, 2), index=(whole, whole, back))
        yield self._permute("mirror frame", frames, (0, 1, 2), index=(whole, back))
        yield self._permute("crop frame", frames, (0, 1, 2), index=(inner, inner))

    def dequantizing_rows(self, side: int) -> Iterator[Row]:
        for name, scheme, block, dtype, is_transposed in DEQUANTIZING:
            q = _random_quantized(scheme, (2 * side, -(-2 * side // 256) * 256), block)
            yield self._dequantize(name, q, dtype, (1, 0) if is_transposed else None)

    def _dequantize(
        self, name: str, q: restride.Quantized, dtype: str, axes: tuple[int, ...] | None
    ) -> Row:
        expected = restride.dequantize(q, dtype, axes=axes)
        parts = {key: part for key, part in q._parts._asdict().items() if part is not None}
        parts = {key: restride.view(part).to(self.device) for key, part in parts.items()}
        there = restride.Quantized(q._blocking.scheme, q.shape, block=q.block, **parts)  # type: ignore[arg-type]
        out = restride.empty(expected.shape, expected.dtype, device=self.device)

        def call() -> None:
            restride.dequantize(there, axes=axes, out=out)

        call()
        check_result(name, out.to("cpu").numpy(), expected)
        nbytes = q.nbytes + expected.nbytes
        calls = {"restride": call, self.driver.name: self.driver.traffic(nbytes, self.device)}
        return self._kernel_row(name, nbytes, calls)

    def _host(self, like: NDArray[Any], is_pinned: bool) -> NDArray[Any]:
        pinned_for = self.device if is_pinned else None
        return restride.empty(like.shape, like.dtype, pinned_for=pinned_for).numpy()

    def _upload(self, data: NDArray[Any], is_pinned: bool) -> Row:
        name, host = f"{'pinned' if is_pinned else 'pageable'} upload", self._host(data, is_pinned)
        host[...] = data
        ours, theirs = (restride.empty(data.shape, data.dtype, device=self.device) for _ in "ab")
        calls = self._checked(
            name,
            (lambda: restride.copyto(ours, host), lambda: ours),
            lambda peer: (peer.upload(theirs, host), lambda: theirs),
            data,
        )
        return self._row(name, data.nbytes, calls, PINNED if is_pinned else PAGEABLE)

    def _download(self, data: NDArray[Any], is_pinned: bool) -> Row:
        name = f"{'pinned' if is_pinned else 'pageable'} download"
        host = self._host(data, is_pinned)
        ours, theirs = (restride.asarray(data, device=self.device) for _ in "ab")
        calls = self._checked(
            name,
            (lambda: restride.copyto(host, ours), lambda: restride.view(host)),
            lambda peer: (peer.download(host, theirs), lambda: restride.view(host)),
            data,
        )
        return self._row(name, data.nbytes, calls, PINNED if is_pinned else PAGEABLE)

    def _permute(
        self,
        name: str,
        data: NDArray[Any],
        axes: tuple[int, ...],
        dtype: str | None = None,
        index: tuple[slice, ...] = (),
    ) -> Row:
        expected = restride.convert(data[index], dtype, axes=axes)

        def operands() -> tuple[restride.Tensor, restride.Tensor]:
            dst = restride.empty(expected.shape, expected.dtype, device=self.device)
            return dst, restride.view(data).to(self.device)[index].transpose(axes)

        ours, theirs = operands(), operands()
        calls = self._checked(
            name,
            (lambda: restride.copyto(*ours, casting="unsafe", non_blocking=True), lambda: ours[0]),
            lambda peer: (
                peer.permute(*theirs),
                None if peer is self.driver else lambda: theirs[0],
            ),
            expected,
        )
        return self._kernel_row(name, data[index].nbytes + expected.nbytes, calls)

    def _kernel_row(self, name: str, nbytes: int, calls: dict[str, Call]) -> Row:
        once = restride.timeit(calls["restride"], warmup=0, rounds=1, batch=1).wall
        count = min(math.ceil(_BATCH_SECONDS / once), _LARGEST_BATCH)
        return self._row(name, nbytes, calls, PERMUTE, count)

    def _checked(
        self,
        name: str,
        ours: tuple[Call, Callable[[], restride.Tensor]],
        make: Callable[[Peer], tuple[Call, Callable[[], restride.Tensor] | None]],
        expected: NDArray[Any],
    ) -> dict[str, Call]:
        """The calls that give the right result. Each comes with a function that finds it."""

        def result_of(call: Call, find: Callable[[], restride.Tensor]) -> NDArray[Any]:
            restride.copyto(find(), False)
            call()
            self.driver.synchronize()
            return find().to("cpu").numpy()

        check_result(name, result_of(*ours), expected)
        calls = {"restride": ours[0]}
        for peer in self.peers:
            try:
                call, find = make(peer)
                if find is not None and not np.array_equal(result_of(call, find), expected):
                    raise ValueError("its result differs")
            except Exception as error:  # each library has its own exceptions
                if peer is self.driver:
                    raise
                warnings.warn(f"not timing {peer.name} for `{name}`: {error}", stacklevel=1)
            else:
                calls[peer.name] = call
        return calls

    def _row(
        self, name: str, nbytes: int, calls: dict[str, Call], goal: Goal, count: int = 1
    ) -> Row:
        timings = restride.compare(calls, warmup=0, rounds=2 * self.rounds, batch=count)
        seconds = {peer: timing.best for peer, timing in timings.items()}
        speed = seconds[goal.peer] / seconds["restride"] if goal.peer in seconds else None
        return {
            "name": name,
            "bytes": nbytes,
            "seconds": seconds,
            "yardstick": goal.peer,
            "speed": speed,
            "goal": goal.speed,
        }


def _random_quantized(name: str, shape: tuple[int, int], block: Any) -> restride.Quantized:
    """Any codes will do. With one bit of each byte clear, no scale or value is NaN or infinite."""
    scheme, random = SCHEMES[name], np.random.default_rng(0)
    blocking = blocking_of(scheme, shape, block, "bench")
    data = random.integers(256, size=blocking.data_shape, dtype=np.uint8) & 0xBF
    scales = None
    if scheme.scale_dtype is not None:
        scales = restride.convert(random.uniform(0.5, 2, blocking.grid), scheme.scale_dtype)
    number = np.array(0.3, "float32") if scheme.rule == Rule.TWO_LEVEL else None
    data = data.view(scheme.data_dtype)
    return restride.Quantized(name, shape, data, scales, block=block, global_scale=number)  # type: ignore[arg-type]


def print_report(report: dict[str, Any]) -> None:
    print(f"Transfers and kernels on {report['device']} ({report['description']})")
    print(", ".join(f"{name} {version}" for name, version in report["peers"].items()))
    print("GB/s; higher is better. For a kernel, the driver copies as many bytes on the device.\n")
    names = ["restride", *report["peers"]]
    print(f"{'case':28}{''.join(f'{name:>10}' for name in names)}  speed (goal)")
    rows = [row for key in _PARTS for row in report[key]]
    for row in rows:
        rates = "".join(
            f"{row['bytes'] / row['seconds'][name] / 1e9:10.2f}"
            if name in row["seconds"]
            else f"{'-':>10}"
            for name in names
        )
        speed = "    -" if row["speed"] is None else f"{row['speed']:.2f}x"
        print(f"{row['name']:28}{rates}  {speed} {row['yardstick']} ({row['goal']:.2f}x)")
    print_steady_allocations(report)
    judged = [row for row in rows if row["speed"] is not None]
    missed = [row["name"] for row in judged if row["speed"] < row["goal"]]
    goals = f"{len(judged) - len(missed)} of {len(judged)} goals are met"
    goals += f" ({len(rows) - len(judged)} more need PyTorch)" * (len(rows) > len(judged))
    print(goals + (f"; missed: {', '.join(missed)}." if missed else "."))
