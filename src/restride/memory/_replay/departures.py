"""Finds where a step first departs from the requests that were recorded."""

import numpy as np

from restride.memory._replay.lines import Lines
from restride.memory._replay.requests import Requests


def find_departure(expected: Requests, found: Requests, lines: Lines) -> tuple[int, str] | None:
    """The request's number, and what happened to it in words."""
    if (departure := _first_departure(expected, found)) is None:
        return None
    index, cause = departure
    where = f" ({line})" if (line := lines.of_request(index)) else ""
    return index, f"request {index}{where}: {cause}"


def _first_departure(expected: Requests, found: Requests) -> tuple[int, str] | None:
    planned, made = len(expected.source), len(found.source)
    shared = min(planned, made)
    differs = (expected.source[:shared] != found.source[:shared]) | (
        expected.nbytes[:shared] != found.nbytes[:shared]
    )
    agreed = int(differs.argmax()) if differs.any() else shared
    is_complete = agreed == planned == made

    # An early free harms nothing. A late one departs at the moment that it was due.
    due, is_kept = expected.freed_after[:agreed], ~found.is_temporary[:agreed]
    is_late = expected.is_temporary[:agreed] & (is_kept | (found.freed_after[:agreed] > due))
    late = np.flatnonzero(is_late if is_complete else is_late & (due < agreed))
    if late.size:
        index = int(late[due[late].argmin()])
        moment = "by the step's end" if due[index] >= planned else f"before request {due[index]}"
        outcome = (
            "they outlived the step"
            if is_kept[index]
            else f"they lived past request {found.freed_after[index] - 1}"
        )
        return index, f"expected its {found.describe(index)} to be freed {moment}, but {outcome}"
    if is_complete:
        return None
    wanted = expected.describe(agreed) if agreed < planned else "the step's end"
    return agreed, (
        f"expected {wanted}, but found "
        + (found.describe(agreed) if agreed < made else "the step's end")
    )
