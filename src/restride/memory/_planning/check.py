"""Checks offsets against a trace. It shares no code with the search, whose plans it checks."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from restride.memory._buffers import NONE, Buffers, Column


class Uses(NamedTuple):
    """Buffer `row` uses its bytes `start:stop` from `lower` until `upper`. None is empty."""

    row: Column
    lower: Column
    upper: Column
    start: Column
    stop: Column

    def select(self, index: npt.NDArray[np.bool | np.integer]) -> "Uses":
        return Uses(*(column[index] for column in self))


def uses_of(buffers: Buffers) -> Uses:
    """Lifetimes cut at their gaps, sorted by row and time."""
    rows = np.arange(len(buffers))
    lower = buffers.lower.copy()
    earlier = []
    for row, gaps in buffers.gaps.items():
        since, size = int(lower[row]), int(buffers.size[row])
        for gap in gaps:
            earlier += [(row, since, gap.lower, 0, size), (row, *gap)]
            since = gap.upper
        lower[row] = since
    uses = Uses(rows, lower, buffers.upper, np.zeros_like(rows), buffers.size)
    if earlier:
        uses = Uses(*np.concatenate([np.array(earlier).T, uses], axis=1))
        uses = uses.select(np.argsort(uses.row, kind="stable"))
    return uses.select((uses.lower < uses.upper) & (uses.start < uses.stop))


def live_bytes(uses: Uses) -> tuple[Column, Column]:
    """The times at which the live bytes change, and their number from then on."""
    times = np.concatenate([uses.upper, uses.lower])
    order = np.argsort(times, kind="stable")
    times = times[order]
    totals = np.concatenate([uses.start - uses.stop, uses.stop - uses.start])[order].cumsum()
    is_last = np.diff(times, append=times[-1:] + 1) != 0
    return times[is_last], totals[is_last]


def plain_bound(buffers: Buffers) -> int:
    """The peak of live bytes, or the top of a single buffer if that is higher."""
    tops = np.maximum(buffers.offset, 0) + buffers.size
    return int(max(live_bytes(uses_of(buffers))[1].max(initial=0), tops.max(initial=0)))


def check_offsets(buffers: Buffers, offsets: Column) -> None:
    """ValueError that names the first broken rule."""
    rules = {
        "is negative": offsets < 0,
        "is not a multiple of its alignment {0.alignment}": offsets % buffers.alignment != 0,
        "is not the one that it is pinned to, {0.offset}": (
            (buffers.offset != NONE) & (buffers.offset != offsets)
        ),
    }
    for fault, is_broken in rules.items():
        if is_broken.any():
            row = int(is_broken.argmax())
            raise ValueError(
                f"the offset {offsets[row]} of buffer {buffers.ids[row]!r} "
                f"{fault.format(buffers[row])}; move it"
            )
    if collision := find_collision(buffers, uses_of(buffers), offsets):
        raise ValueError(f"{collision}; move one of them")


def find_collision(buffers: Buffers, uses: Uses, offsets: Column) -> str | None:
    """Describes two uses that share a byte at some time, if there are any."""
    uses = uses.select(np.argsort(uses.lower, kind="stable"))
    start, stop = offsets[uses.row] + uses.start, offsets[uses.row] + uses.stop
    pair = _colliding_pair(np.searchsorted(uses.lower, uses.upper), start, stop)
    if pair is None:
        return None
    one, other = sorted(uses.row[pair])
    return (
        f"buffers {buffers.ids[one]!r} and {buffers.ids[other]!r} both hold the bytes "
        f"{start[pair].max()}:{stop[pair].min()} at time {uses.lower[pair].max()}"
    )


def _colliding_pair(ends: Column, start: Column, stop: Column) -> list[int] | None:
    """Uses are in order of birth, and use i is alive when those from i + 1 to ends[i] are born.

    Those ranges are cut into aligned runs of 1, 2, 4... births. The uses that outlive a run are
    all alive together, so they must be disjoint, and then one binary search checks each use that
    is born in the run against them. That takes O(n log(n)**2), however many are alive at once.
    """
    count = len(ends)
    # Ranks for addresses, so that a run's number and an address fit one sort key.
    ranks = np.unique(np.concatenate([start, stop]), return_inverse=True)[1]
    start, stop, width = ranks[:count], ranks[count:], 2 * count
    births = np.arange(count)
    use, first, last = births, births + 1, ends
    level = 0
    while (is_open := first < last).any():
        use, first, last = use[is_open], first[is_open], last[is_open]
        from_left, from_right = first & 1 == 1, last & 1 == 1
        holders = np.concatenate([use[from_left], use[from_right]])
        runs = np.concatenate([first[from_left], last[from_right] - 1]) * width
        order = np.argsort(runs + start[holders])
        holders, runs = holders[order], runs[order]
        bottoms, tops = runs + start[holders], runs + stop[holders]
        if (clashes := np.flatnonzero(tops[:-1] > bottoms[1:])).size:
            return [int(holders[clashes[0]]), int(holders[clashes[0] + 1])]
        if holders.size:
            own_run = (births >> level) * width
            below = np.searchsorted(bottoms, own_run + stop) - 1
            if (clashes := np.flatnonzero((below >= 0) & (tops[below] > own_run + start))).size:
                return [int(holders[below[clashes[0]]]), int(clashes[0])]
        first, last, level = (first + 1) >> 1, last >> 1, level + 1
    return None
