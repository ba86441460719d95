"""Many copies as one: checked together, queued together, and covered by one event."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._interop.request import ArrayOrTensor
from restride._runtime.device import CPU, Device
from restride._runtime.event import DONE, Event
from restride._runtime.external import check_no_capture
from restride._runtime.stream import default_stream, queue_of
from restride._transfer import bundles, direct
from restride._transfer.aliases import Span, identity_of, overlapping, span_of
from restride._transfer.copy import (
    allocate,
    copy,
    device_of,
    devices_at_work,
    new_copy,
)
from restride._transfer.factors import Factors
from restride._transfer.job import Job
from restride._transfer.route import result_strides


class Pair(NamedTuple):
    dst: ArrayOrTensor
    src: ArrayOrTensor
    factors: Factors | None = None
    is_in_turn: bool = False  # its dst overlaps another or its own src, so order matters


def streams_for(
    stream: object, ends: Sequence[tuple[Device, Device]], operation: str
) -> bundles.Streams:
    """`stream` serves the copies that run on its device, and there must be one."""
    if stream is None or not ends:
        return lambda to, origin: None
    devices = dict.fromkeys(device for each in ends for device in devices_at_work(*each))
    place = queue_of(stream, tuple(devices), operation).place
    return lambda to, origin: stream if place in map(str, devices_at_work(to, origin)) else None


def copy_all(pairs: Sequence[Pair], job: Job, stream: object) -> Event:
    """The pairs have been checked, and no dst overlaps the src of another."""
    ends = [
        (device_of(dst, job.operation), device_of(src, job.operation)) for dst, src, *_ in pairs
    ]
    candidates = []
    for index, pair in enumerate(pairs):
        dst, src, _, is_in_turn = pair
        if isinstance(dst, TensorBase) and isinstance(src, TensorBase) and not is_in_turn:
            kinship = bundles.kinship_of(*ends[index], dst.dtype, src, _job_for(pair, job))
            if kinship is not None and dst.shape == src.shape:
                candidates.append((index, kinship, src.nbytes))
    return _copy_planned(pairs, ends, list(bundles.bundled(candidates)), job, stream)


def _job_for(pair: Pair, job: Job) -> Job:
    return job if pair.factors is None else job._replace(factors=pair.factors)


def _copy_planned(
    pairs: Sequence[Pair],
    ends: Sequence[tuple[Device, Device]],
    together: list[bundles.Bundle],
    job: Job,
    stream: object,
) -> Event:
    streams = streams_for(stream, ends, job.operation)
    taken = {index for bundle in together for index in bundle.starts}
    events: list[Event] = []
    if not job.non_blocking and stream is None and not any(map(default_stream, set(ends))):
        parts = _direct_parts(pairs, ends, taken)
        events += direct.copy_all(list(parts.values()), job)
        taken.update(parts)
    for index, pair in enumerate(pairs):
        if index in taken:
            continue
        own = _job_for(pair, job)
        if not job.non_blocking and _may_be_queued(pair, *ends[index]):
            # The caller waits at the end, so it lends its memory until then.
            own = own._replace(non_blocking=True, borrow=ends[index][1] is CPU)
        elif pair.is_in_turn and job.borrow and _is_exposed(pair.dst, ends[index][0]):
            # Each view of foreign memory has a storage of its own, so nothing else orders them.
            own = own._replace(non_blocking=False)
        events.append(copy(pair.dst, pair.src, own, streams(*ends[index])))
    finishing = []
    for bundle in together:
        small: list[Any] = [pairs[index][:2] for index in bundle.starts]  # all are tensors
        own = _job_for(pairs[min(bundle.starts)], job)
        finishing.append(bundles.send(bundle, small, own, streams))
    for finish in finishing:
        events += finish()

    event = _joined(events)
    if not job.non_blocking:
        event.wait()
    return event


def _may_be_queued(pair: Pair, to: Device, origin: Device) -> bool:
    """For a part of a blocking call. No write to the caller's memory may go on after Ctrl-C."""
    return not (_is_exposed(pair.dst, to) or pair.is_in_turn or (to is CPU and origin is CPU))


def _is_exposed(dst: ArrayOrTensor, to: Device) -> bool:
    return to is CPU and (not isinstance(dst, TensorBase) or dst._storage.is_reachable)


def _direct_parts(
    pairs: Sequence[Pair], ends: Sequence[tuple[Device, Device]], bundled: set[int]
) -> dict[int, tuple[ArrayOrTensor, ArrayOrTensor]]:
    """By index, the pairs of a blocking call that the host's engine had best copy itself."""
    within: dict[int, tuple[ArrayOrTensor, ArrayOrTensor]] = {}
    mapped: dict[int, tuple[ArrayOrTensor, ArrayOrTensor]] = {}
    for index, (dst, src, factors, is_in_turn) in enumerate(pairs):
        if index not in bundled and factors is None and not is_in_turn:
            to, origin = ends[index]
            if direct.is_possible(dst, src, to, origin):
                (within if to is origin else mapped)[index] = dst, src
    is_worth_it = sum(dst.nbytes for dst, _ in mapped.values()) >= direct.LEAST_MAPPED_BYTES
    return within | mapped if is_worth_it else within


def _joined(events: list[Event]) -> Event:
    events = [event for event in events if not event.is_done or event._failure is not None]
    queues = [queue for event in events if (queue := event._queue) is not None]
    if len(events) > 1 and queues:
        return queues[-1].join(*events)
    return next((event for event in events if event._failure), events[0] if events else DONE)


def disentangled(pairs: Sequence[Pair], job: Job) -> list[Pair]:
    """Pairs whose result is that of reading every src first, and then writing each dst in turn."""
    unique: dict[object, Pair] = {}
    for pair in pairs:
        key = identity_of(pair.dst), identity_of(pair.src)
        unique.pop(key, None)  # tied on both sides: only its last turn matters
        unique[key] = pair
    pairs = list(unique.values())
    owners: list[tuple[int, bool]] = []
    spans: list[Span] = []
    for index, pair in enumerate(pairs):
        for is_dst, array in ((True, pair.dst), (False, pair.src)):
            if array.nbytes:
                owners.append((index, is_dst))
                spans.append(span_of(array))
    for group in overlapping(spans):
        writers = {owners[i][0] for i in group if owners[i][1]}
        for index, is_dst in map(owners.__getitem__, group):
            if len(writers) > (index in writers):
                pair = pairs[index]
                pairs[index] = (
                    pair._replace(is_in_turn=True)
                    if is_dst
                    else pair._replace(src=snapshot(pair.src, job))
                )
            elif not is_dst and index in writers:
                pairs[index] = pairs[index]._replace(is_in_turn=True)
    return pairs


def snapshot(array: ArrayOrTensor, job: Job) -> ArrayOrTensor:
    """A private copy beside `array`."""
    if not isinstance(array, TensorBase):
        return array.copy()
    return new_copy(array, None, None, "K", Job(job.operation, non_blocking=job.non_blocking), None)


def new_copies(
    sources: Sequence[TensorBase],
    dtypes: Sequence[DType],
    device: Device | None,
    job: Job,
    stream: object,
) -> list["_native.Tensor"]:
    """Dense copies in the sources' memory order. The small ones share allocations."""
    operation = job.operation
    origins = [device_of(src, operation) for src in sources]
    ends = [(device or origin, origin) for origin in origins]
    streams_for(stream, ends, operation)  # before anything is opened
    check_no_capture(sources, operation)
    layouts = [
        (dtype, src.shape, result_strides(src.shape, src.strides, dtype.itemsize, "K", operation))
        for src, dtype in zip(sources, dtypes, strict=True)
    ]
    pins = device is CPU and job.non_blocking
    candidates = [
        (index, kinship, src.nbytes)
        for index, src in enumerate(sources)
        if (kinship := bundles.kinship_of(*ends[index], dtypes[index], src, job))
    ]
    made: dict[int, _native.Tensor] = {}
    together = list(bundles.bundled(candidates))
    for bundle in together:
        parts = bundles.allocate_together(
            bundle, [layouts[index] for index in bundle.starts], operation, pins
        )
        made.update(zip(bundle.starts, parts, strict=True))
    for index, ((dtype, shape, strides), (to, origin)) in enumerate(
        zip(layouts, ends, strict=True)
    ):
        if index not in made:
            is_pinned = pins and origin is not CPU
            home = origin if is_pinned else to
            made[index] = allocate(shape, strides, dtype, home, operation, is_pinned)
    results = [made[index] for index in range(len(sources))]
    _copy_planned(list(map(Pair, results, sources)), ends, together, job, stream)
    return results
