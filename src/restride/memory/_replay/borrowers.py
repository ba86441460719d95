"""Temporaries that can live in a result's block of the host pool until the result is made.

The arena is then lower, where it would otherwise lie idle beside that block. The pool needs no
orders: it gives the block that the temporary has freed to the next request of the same size.
"""

import numpy as np
import numpy.typing as npt

from restride.memory._replay.requests import Requests

_SMALLEST = 1 << 20  # below it, the gain is not worth a visit to the pool
_MOST_VISITED = 50_000_000  # requests in all rounds, which keeps this far shorter than a search


def find_borrowers(requests: Requests) -> npt.NDArray[np.bool_]:
    """Takes a temporary out of the peak of live bytes, for as long as one there has a lender."""
    nbytes, end, count = requests.nbytes, requests.freed_after, len(requests.nbytes)
    is_borrower = np.zeros(count, bool)
    is_lender = ~requests.is_temporary & (nbytes >= _SMALLEST)
    waiting = np.flatnonzero(requests.is_temporary & np.isin(nbytes, nbytes[is_lender]))
    if not waiting.size:
        return is_borrower

    rows = np.flatnonzero(requests.is_temporary)
    changes = np.zeros(count + 1, np.int64)
    changes[rows] = nbytes[rows]
    np.subtract.at(changes, end[rows], nbytes[rows])
    live = changes.cumsum()
    idle: dict[int, npt.NDArray[np.int64]] = {}  # for a size, the blocks to spare at each time
    lowest, taken = live.max(), []
    for _ in range(_MOST_VISITED // count):
        peak = live.argmax()
        at_peak = waiting[(waiting <= peak) & (peak < end[waiting])]
        if not at_peak.size:
            break
        row = at_peak[np.lexsort((end[at_peak], nbytes[at_peak]))[-1]]  # largest, then longest
        waiting, size = waiting[waiting != row], int(nbytes[row])
        if size not in idle:
            is_made = is_lender & (nbytes == size)
            idle[size] = is_made.sum() - is_made.cumsum()
        if idle[size][row : end[row]].all():
            idle[size][row : end[row]] -= 1
            live[row : end[row]] -= size
            taken.append(row)
            if live.max() < lowest:  # until then, a peak of the same height is left
                lowest, is_borrower[taken] = live.max(), True
    return is_borrower
