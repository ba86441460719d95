"""The one loop that moves blocks between stores: read a block, cast it, write it.

Where both sides allow it, the blocks are small *pieces* that several threads share. Each thread
takes a piece through all the steps, so the piece stays in its core's cache and no thread waits for
another. Transposes and other libraries' stores need large blocks instead. The caller's thread reads
and casts those, and each is written while the next is prepared.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride._core import _native
from restride._core.cast import NO_CAST, Cast
from restride._core.dtypes import is_engine_dtype
from restride._core.layout import Shape
from restride._core.locks import Lock
from restride._files.background import Background
from restride._files.blocks import (
    Block,
    chunks_meeting,
    extents_of,
    iter_blocks,
    overlap,
    piece_extents,
    within,
)
from restride._files.copies import cast_into, decode_into, decodes_itself
from restride._files.planning import Plan, Planner
from restride._files.stores.dense import DenseFile
from restride._files.stores.memory import InMemory
from restride._files.stores.quantized import Decoder
from restride._files.stores.store import Scratch, Store, Transposed
from restride._runtime.event import DONE, Event

Progress = Callable[[int, int], None]
# Sees each block on the host, before and after its cast. It may be called from any thread.
Watcher = Callable[[Block, NDArray[Any], NDArray[Any]], None]

PIECE_BYTES = 2**21
# More would mostly queue for the files, and for the interpreter.
_MOST_THREADS = 4
_NOT_WORTH_A_THREAD = 2**18


class Copy(NamedTuple):
    """`src.transpose(axes)` goes to `dst`. `cast` has been fitted to `dst`."""

    dst: Store
    src: Store
    axes: Sequence[int] | None = None
    cast: Cast = NO_CAST
    watcher: Watcher | None = None
    plan: Plan | None = None  # for the stores as they lie, if the caller has made one

    @property
    def alters_values(self) -> bool:
        """Even where the dtypes are the same."""
        return bool(self.cast.factors or self.cast.options.saturate)

    @property
    def sends_codes(self) -> bool:
        """Whether a quantised array goes to a device as it is packed, to be decoded there."""
        is_coded = isinstance(self.src, Decoder) and not self.cast.factors
        return is_coded and isinstance(self.dst, InMemory) and decodes_itself(self.dst.array)


class _Step(NamedTuple):
    copy: Copy
    block: Block
    writes_behind: bool = False
    parts: Shape | None = None


def copy_all(copies: Iterable[Copy], max_memory: int, progress: Progress | None = None) -> None:
    """Returns once all is written. `progress` is told the bytes written so far, and in all."""
    in_pieces: list[Copy] = []
    in_blocks: list[Copy] = []
    for copy in copies:
        if copy.dst.nbytes:
            copy = untransposed(copy)
            (in_pieces if _goes_in_pieces(copy) else in_blocks).append(copy)
    small, large = (sum(copy.dst.nbytes for copy in some) for some in (in_pieces, in_blocks))
    loop = _Loop(small + large, progress)
    threads = max(min(_native.threads(), _MOST_THREADS, small // PIECE_BYTES), 1)
    piece_bytes = min(PIECE_BYTES, max_memory // (2 * threads))
    lanes = _lanes(in_pieces, threads)
    loop.run([(step for copy in lane for step in _pieces(copy, piece_bytes)) for lane in lanes])
    plans: dict[object, Shape] = {}
    loop.run([(step for copy in in_blocks for step in _blocks(copy, max_memory, plans))])
    loop.report()


def _lanes(copies: Sequence[Copy], count: int) -> list[list[Copy]]:
    """Stretches of about equal bytes. Writes to one file take turns, so threads start far apart."""
    lanes: list[list[Copy]] = [[] for _ in range(count)]
    sizes = [copy.dst.nbytes for copy in copies]
    before, total = 0, sum(sizes)
    for copy, size in zip(copies, sizes, strict=True):
        lanes[before * count // total].append(copy)
        before += size
    return lanes


class _Loop:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._lock = Lock()
        self._is_stopped = False

    def report(self) -> None:
        if self._progress is not None:
            self._progress(self._done, self._total)

    def run(self, lanes: Sequence[Iterator[_Step]]) -> None:
        """A thread takes the steps of its own lane, and then helps with the others."""
        self._is_stopped = False
        first, *others = (itertools.chain(*lanes[i:], *lanes[:i]) for i in range(len(lanes)))
        helpers = [Background(functools.partial(self._work, steps)) for steps in others]
        with ExitStack() as stack:
            for helper in helpers:
                stack.callback(helper.abandon)  # the caller is about to close its files
            stack.callback(self._stop)
            for helper in helpers:
                helper.start()
            self._work(first, self.report)
            for helper in helpers:
                helper.wait()

    def _stop(self) -> None:
        self._is_stopped = True

    def _work(self, steps: Iterator[_Step], report: Callable[[], None] = lambda: None) -> None:
        """Takes blocks until none is left. A failure stops the other threads too."""
        mover = _Mover()
        try:
            while True:
                with self._lock:
                    step = None if self._is_stopped else next(steps, None)
                if step is None:
                    break
                report()
                mover.move(*step)
                with self._lock:
                    self._done += math.prod(extents_of(step.block)) * step.copy.dst.dtype.itemsize
            mover.finish()
        finally:
            self._stop()
            mover.abandon()


class _Mover:
    """One thread's memory, and the write or the upload that it has in flight."""

    def __init__(self) -> None:
        self._incoming, self._outgoing, self._in_flight = Scratch(), Scratch(), Scratch()
        self._writing: list[Background] = []
        self._upload, self._uploaded_to = DONE, object()

    def move(self, copy: Copy, block: Block, writes_behind: bool, parts: Shape | None) -> None:
        if copy.sends_codes:
            return self._send_codes(copy, block)
        dst, src, axes, cast, watcher, _ = copy
        if parts is not None:
            return self._write(dst, block, self._gather(copy, block, parts), writes_behind)
        result = dst.read(block) if isinstance(dst, InMemory) else None
        is_direct = isinstance(result, np.ndarray) and result.flags.c_contiguous
        self._incoming.offered = result if is_direct and not (axes or copy.alters_values) else None
        values = self._read(src, axes, block)
        if values is result:
            return
        if result is None and _is_ready(values, copy, writes_behind):
            self._write(dst, block, values, writes_behind)
            return
        if dst.keeps_blocks:
            self._outgoing.release()
        if result is None:
            result = self._outgoing.array(extents_of(block), dst.dtype)
        cast = cast.part(block)
        if isinstance(dst, InMemory) and not dst.is_on_host:
            if dst is not self._uploaded_to:
                self._upload.wait()
            # An upload is packed before the call returns, and travels during the next read.
            self._upload = _cast(result, values, src.name, cast, non_blocking=True)
            self._uploaded_to = dst
            return
        _cast(result, values, src.name, cast)
        if watcher is not None:
            watcher(block, values, result)
        if not isinstance(dst, InMemory):
            self._write(dst, block, result, writes_behind)

    def _send_codes(self, copy: Copy, block: Block) -> None:
        assert isinstance(copy.src, Decoder)
        back = np.argsort(copy.axes or range(len(block))).tolist()
        q = copy.src.packed(tuple(block[axis] for axis in back), self._incoming)
        self._upload.wait()  # so the device holds one block of codes, and works during a read
        result = copy.dst.read(block, self._outgoing).transpose(back)
        self._upload = decode_into(result, q, copy.cast)

    def finish(self) -> None:
        self._upload.wait()
        self._finish_writing()

    def abandon(self) -> None:
        for writing in self._writing:
            writing.abandon()  # the caller is about to close its file

    def _read(self, src: Store, axes: Sequence[int] | None, block: Block) -> Any:
        if axes is None:
            return src.read(block, self._incoming)
        stored = tuple(block[axes.index(axis)] for axis in range(len(axes)))
        return src.read(stored, self._incoming).transpose(axes)

    def _gather(self, copy: Copy, block: Block, parts: Shape) -> NDArray[Any]:
        """Reads and casts a block a part at a time, so that only the result is ever whole."""
        self._incoming.offered = None
        if copy.dst.keeps_blocks:
            self._outgoing.release()
        result = self._outgoing.array(extents_of(block), copy.dst.dtype)
        for cell in chunks_meeting(block, parts):
            part = overlap(cell, block)
            values, place = self._read(copy.src, copy.axes, part), result[within(part, block)]
            _cast(place, values, copy.src.name, copy.cast.part(part))
            if copy.watcher is not None:
                copy.watcher(part, values, place)
            del values  # before the next part is read
        return result

    def _write(self, dst: Store, block: Block, result: NDArray[Any], behind: bool) -> None:
        behind = behind and result.nbytes > _NOT_WORTH_A_THREAD
        if not (behind and dst.overlaps_writes):
            self._finish_writing()
        if behind:
            self._writing.append(Background(functools.partial(dst.write, block, result)))
            self._writing[-1].start()
            self._finish_writing(but=1)
            self._outgoing, self._in_flight = self._in_flight, self._outgoing
        else:
            dst.write(block, result)

    def _finish_writing(self, but: int = 0) -> None:
        while len(self._writing) > but:
            self._writing[0].wait()
            del self._writing[0]


def untransposed(copy: Copy) -> Copy:
    """The same copy between the stores as they lie. `axes` is None if no axis moves."""
    dst, src, given, cast, watcher, plan = copy
    axes = tuple(range(len(dst.shape)) if given is None else given)
    if isinstance(src, Transposed):
        axes = tuple([src.axes[axis] for axis in axes])
        src = src.base
    if isinstance(dst, Transposed):
        back = tuple(map(dst.axes.index, range(len(axes))))
        dst, axes = dst.base, tuple(axes[axis] for axis in back)
        cast = cast.transposed(back)
    return Copy(dst, src, None if axes == tuple(sorted(axes)) else axes, cast, watcher, plan)


def _goes_in_pieces(copy: Copy) -> bool:
    is_read = not isinstance(copy.src, InMemory)  # else large blocks need no pass of their own
    is_plain = copy.axes is None and copy.plan is None
    return is_read and is_plain and copy.src.is_concurrent and copy.dst.is_concurrent


def _pieces(copy: Copy, piece_bytes: int) -> Iterator[_Step]:
    dst, src = copy.dst, copy.src
    count = max(piece_bytes // max(dst.dtype.itemsize, src.dtype.itemsize), 1)
    flat_dst, flat_src = dst.flat(), src.flat()
    if flat_dst is None or flat_src is None or not copy.cast.is_uniform:
        ones = (1,) * len(dst.shape)
        grain = tuple(map(math.lcm, dst.chunks or ones, src.chunks or ones))
        for block in iter_blocks(dst.shape, piece_extents(dst.shape, grain, count)):
            yield _Step(copy, block)
        return
    # Cuts fall on round offsets of an output file, where the page cache can use large pages.
    lead = dst.offset // dst.dtype.itemsize % count if isinstance(dst, DenseFile) else 0
    copy, size = (
        copy._replace(dst=flat_dst, src=flat_src, cast=copy.cast.flattened()),
        flat_dst.shape[0],
    )
    for start in range(-lead, size, count):
        yield _Step(copy, (slice(max(start, 0), min(start + count, size)),))


def _blocks(copy: Copy, max_memory: int, plans: dict[object, Shape]) -> Iterator[_Step]:
    dst, src, plan = copy.dst, copy.src, copy.plan
    if dst.is_indivisible or src.is_indivisible:
        plan = Plan(dst.shape, False)
    elif copy.sends_codes:  # in whole chunks, so that no byte is sent twice
        extents = piece_extents(src.shape, src.chunks or src.shape, max_memory // 4)
        plan = Plan(tuple(extents[axis] for axis in copy.axes or range(len(extents))), False)
    elif plan is None:
        plan = Planner(dst, src, copy.axes, max_memory).best(plans)
    # In the output's order, so that a page which two blocks share is still cached for both.
    for block in iter_blocks(dst.shape, plan.extents):
        yield _Step(copy, block, plan.writes_behind, plan.parts)


def _is_ready(values: Any, copy: Copy, writes_behind: bool) -> bool:
    """Whether what was read can be written as it is. The next read may reuse its memory."""
    return (
        isinstance(values, np.ndarray)
        and values.flags.c_contiguous
        and values.dtype == copy.dst.dtype
        and is_engine_dtype(values.dtype)
        and not (copy.alters_values or copy.dst.keeps_blocks)
        and (isinstance(copy.src, InMemory) or not writes_behind)
    )


def _cast(result: Any, values: Any, name: str, cast: Cast, non_blocking: bool = False) -> Event:
    try:
        return cast_into(result, values, cast, non_blocking=non_blocking)
    except (ValueError, OverflowError, RuntimeError) as error:  # such as unparsable text
        if values.dtype == result.dtype or all(is_engine_dtype(x.dtype) for x in (result, values)):
            raise
        raise ValueError(
            f"{name} has a value that cannot become {result.dtype} ({error}); choose another dtype"
        ) from error
