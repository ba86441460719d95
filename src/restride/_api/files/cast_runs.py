"""Casts runs of elements from file to file, on several threads.

Each thread reads, casts, checks and writes a piece by itself, so the piece stays in its core's
cache from the first step to the last, and no thread waits for another.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

from restride._api.background import Background
from restride._api.chunked.copier import Progress
from restride._api.chunked.stores import Buffer
from restride._api.convert import copyto
from restride._api.files.checkpoint import FLOATS
from restride._api.files.dense_file import DenseFile
from restride._api.files.overflow import count_overflows
from restride._core import _native

Runs = Mapping[str, tuple[DenseFile, DenseFile]]

PIECE_BYTES = 2**20
# Writes to one file take turns in the kernel, so more threads would only queue there.
_MOST_THREADS = 4


def cast_runs(
    runs: Runs, *, saturate: bool, starts_flush: bool, progress: Progress
) -> Counter[str]:
    """Casts the second of each pair into the first. Returns how many values overflowed, by name.

    `starts_flush` sends each piece to the disk at once, which pays if the caller will wait for it.
    """
    total = sum(math.prod(dst.shape) * dst.dtype.itemsize for dst, _ in runs.values())
    work = _Work(runs, saturate, starts_flush)
    threads = min(_native.threads(), _MOST_THREADS, total // PIECE_BYTES)
    helpers = [Background(work.run) for _ in range(threads - 1)]
    with ExitStack() as stack:
        for helper in helpers:
            stack.callback(helper.abandon)  # the caller is about to close its files
        stack.callback(work.stop)
        for helper in helpers:
            helper.start()
        work.run(lambda: progress(work.done, total))
        for helper in helpers:
            helper.wait()
    progress(total, total)
    return Counter({name: work.overflows[name] for name in runs if work.overflows[name]})


class _Work:
    def __init__(self, runs: Runs, saturate: bool, starts_flush: bool) -> None:
        self._runs, self._saturate, self._starts_flush = runs, saturate, starts_flush
        self._pieces = ((name, *span) for name, pair in runs.items() for span in _spans(*pair))
        self._lock = threading.Lock()
        self._is_stopped = False
        self.overflows: Counter[str] = Counter()
        self.done = 0

    def stop(self) -> None:
        self._is_stopped = True

    def run(self, report: Callable[[], None] = lambda: None) -> None:
        """Takes pieces until none is left. A failure stops the other threads too."""
        buffers = Buffer(), Buffer()
        try:
            while not self._is_stopped:
                with self._lock:
                    piece = next(self._pieces, None)
                if piece is None:
                    break
                report()
                self._cast(*piece, *buffers)
        finally:
            self.stop()

    def _cast(self, name: str, start: int, count: int, incoming: Buffer, outgoing: Buffer) -> None:
        dst, src = self._runs[name]
        result = values = incoming.array((count,), src.dtype)
        src.read_run(start, values)
        saturate, overflows = self._saturate and src.dtype in FLOATS, 0
        if saturate or dst.dtype != src.dtype:
            result = outgoing.array((count,), dst.dtype)
            copyto(result, values, casting="unsafe", saturate=saturate)
            overflows = count_overflows(values, result)
        dst.write_run(start, result, starts_flush=self._starts_flush)
        with self._lock:
            self.done += result.nbytes
            self.overflows[name] += overflows


def _spans(dst: DenseFile, src: DenseFile) -> Iterator[tuple[int, int]]:
    """The first element and the length of each piece.

    Cuts fall on round offsets of the output, where the page cache can use large pages.
    """
    size, step = math.prod(dst.shape), PIECE_BYTES // max(dst.dtype.itemsize, src.dtype.itemsize)
    start = 0
    while start < size:
        count = min(step - (dst.offset // dst.dtype.itemsize + start) % step, size - start)
        yield start, count
        start += count
