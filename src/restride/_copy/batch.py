"""Many copies as one: checked together, queued together, and covered by one event."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from restride._copy import bundles, host
from restride._copy.aliases import identity_of, overlapping
from restride._copy.allocation import allocate, allocate_result
from restride._copy.description import Call, Copy, NewCopy, device_of
from restride._copy.run import (
    is_exposed,
    issue,
    may_defer,
    queue_on,
    run,
    warn_of_blocking,
    with_queue,
)
from restride._core._native import TensorBase
from restride._core.cast import CastOptions
from restride._core.dtypes import is_engine_dtype
from restride._core.layout import order_of
from restride._interop.frameworks.adapter import Framework
from restride._runtime.device import CPU, Device, context_of
from restride._runtime.event import DONE, Event

LEAST_MAPPED_BYTES = 4 << 20  # in all; for fewer, the waits to map and unmap cost too much


def copy_all(copies: Sequence[Copy], call: Call) -> Event:
    """The result is that of reading every src first, and then writing each dst in turn."""
    dsts, srcs = [copy.dst for copy in copies], [copy.src for copy in copies]
    call = with_queue(call, (_ends(copy, call) for copy in copies), dsts + srcs)
    return run(_issue_entangled, copies, dsts, srcs, call)


def new_copies(
    wanted: Sequence[NewCopy], device: Device | None, call: Call, kind: Framework | None = None
) -> list[TensorBase]:
    """On `device`, or else each beside its source. The small ones share allocations."""
    srcs = [new.src for new in wanted]
    origins = [device_of(src, call.operation) for src in srcs]
    call = with_queue(call, ((device or origin, origin) for origin in origins), srcs)
    together = bundles.plan_bundles(
        (bundles.crossing_of(device or origin, origin, dtype, src, cast), src.nbytes)
        for origin, (src, dtype, _, cast) in zip(origins, wanted, strict=True)
    )
    dsts: list[Any] = [None] * len(wanted)
    for bundle in together:
        for index, dst in bundles.allocate_together(bundle, wanted, call):
            dsts[index] = dst
    for index, (origin, (src, dtype, order, _)) in enumerate(zip(origins, wanted, strict=True)):
        if dsts[index] is None:
            dsts[index] = allocate_result(
                src.shape, dtype, order, device or origin, origin, call, kind
            )
    copies = [Copy(dst, new.src, new.cast, True) for dst, new in zip(dsts, wanted, strict=True)]
    run(lambda work, call: _issue_planned(work, together, (), call), copies, (), srcs, call)
    return dsts


def issue_all(copies: Sequence[Copy], call: Call, ordered: Collection[int] = ()) -> Event:
    """Within `run`. Only the copies that are `ordered` overlap another or themselves."""
    together = bundles.plan_bundles(
        (None, 0)
        if index in ordered or dst.shape != src.shape
        else (bundles.crossing_of(*_ends(copies[index], call), dst.dtype, src, cast), src.nbytes)
        for index, (dst, src, cast, _) in enumerate(copies)
    )
    return _issue_planned(copies, together, ordered, call)


def _ends(copy: Copy, call: Call) -> tuple[Device, Device]:
    return device_of(copy.dst, call.operation), device_of(copy.src, call.operation)


def _issue_planned(
    copies: Sequence[Copy], together: list[bundles.Bundle], ordered: Collection[int], call: Call
) -> Event:
    taken = {index for bundle in together for index in bundle.starts}
    free = [i for i in range(len(copies)) if i not in taken and i not in ordered]
    taken.update(_move_on_host(copies, free, call))
    events = []
    for index, copy in enumerate(copies):
        if index not in taken:
            # Each view of foreign memory has a storage of its own, so nothing else orders them.
            is_alias = index in ordered and is_exposed(copy)
            events.append(issue(copy, call._replace(non_blocking=False) if is_alias else call))
    for bundle in together:
        events += _issue_bundle(bundle, [copies[index] for index in bundle.starts], call)
    return joined(events, call)


def _move_on_host(copies: Sequence[Copy], indices: list[int], call: Call) -> list[int]:
    """Performs those that the host's engine had best do now, as one piece of work."""
    within, mapped, may_map = [], [], call.stream is None and not call.non_blocking
    for index in indices:
        dst, src, cast, _ = copy = copies[index]
        if cast.factors or dst.shape != src.shape or not is_engine_dtype(dst.dtype):
            continue
        if not dst.nbytes or may_defer(copy, call) or dst._storage.has_failed:
            continue
        to, origin = _ends(copy, call)
        if (device := origin if to is CPU else to) is CPU:
            if queue_on(CPU, call) is not call.stream:
                within.append(index)
        elif may_map and CPU in (to, origin) and context_of(device).backend.is_cpu:
            mapped.append(index)
    if sum(copies[index].dst.nbytes for index in mapped) >= LEAST_MAPPED_BYTES:
        within += mapped
    by_options: defaultdict[CastOptions, list[Copy]] = defaultdict(list)
    for index in within:
        by_options[copies[index].cast.options].append(copies[index])
    for options, alike in by_options.items():
        host.move_mapped(alike, options)
    return within


def _issue_bundle(bundle: bundles.Bundle, copies: list[Copy], call: Call) -> list[Event]:
    """Gathers the sources where they are, sends one array, and scatters it where it lands."""
    dsts, srcs = [copy.dst for copy in copies], [copy.src for copy in copies]
    orders = [order_of(dst.shape, dst.strides) for dst in dsts]
    packed, pieces = bundles.flat_side(bundle, srcs, orders, False, call)
    # What is at hand goes first, at once: the flat array then has nothing queued to wait for.
    gathering: dict[bool, list[Copy]] = {True: [], False: []}
    for src, place in pieces:
        is_at_hand = src._storage.is_host and src._storage.is_written
        gathering[is_at_hand].append(Copy(place, src, is_new=True))
    _issue_planned(gathering[True], [], (), Call(call.operation))
    _issue_planned(gathering[False], [], (), call)

    landed, pieces = bundles.flat_side(bundle, dsts, orders, True, call)
    event = issue(Copy(landed, packed, copies[0].cast.flattened()), call)
    scattering = [Copy(dst, place) for dst, place in pieces]
    if call.non_blocking and not all(may_defer(copy, call) for copy in scattering):
        warn_of_blocking(call.operation)
    return [event, _issue_planned(scattering, [], (), call)]


def joined(events: list[Event], call: Call) -> Event:
    """One event that ends, and fails, with them all."""
    events = [event for event in events if not event.is_done or event._failure is not None]
    queues = [queue for event in events if (queue := event._queue) is not None]
    if len(events) > 1 and queues:
        event: Event = (call.stream if call.stream in queues else queues[-1]).join(*events)
        return event
    return next((event for event in events if event._failure), events[0] if events else DONE)


def _issue_entangled(given: Sequence[Copy], call: Call) -> Event:
    unique: dict[object, Copy] = {}
    for copy in given:
        key = identity_of(copy.dst), identity_of(copy.src)
        unique.pop(key, None)  # tied on both sides: only its last turn matters
        unique[key] = copy
    copies, ordered = list(unique.values()), set()
    # Each dst is at an even place, and its src at the next.
    for group in overlapping(array for copy in copies for array in copy[:2]):
        writers = {place // 2 for place in group if place % 2 == 0}
        for index, is_src in (divmod(place, 2) for place in group):
            if len(writers) > (index in writers):  # another copy writes here
                if is_src:
                    copies[index] = copies[index]._replace(src=_snapshot(copies[index].src, call))
                else:
                    ordered.add(index)
            elif is_src and index in writers:
                ordered.add(index)
    return issue_all(copies, call, ordered)


def _snapshot(src: TensorBase, call: Call) -> TensorBase:
    order, device = order_of(src.shape, src.strides), device_of(src, call.operation)
    private = allocate(src.shape, src.dtype, order, device, call.operation)
    issue(Copy(private, src, is_new=True), call._replace(borrow=False))
    return private
