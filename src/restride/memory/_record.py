"""Records the allocations of a block of code."""

import contextlib
from collections.abc import Iterator

from restride._core import _native
from restride.memory._buffers import MAX_BUFFERS
from restride.memory._replay.requests import Requests
from restride.memory._replay.torch_hook import hook_torch
from restride.memory._trace import Trace


@contextlib.contextmanager
def record() -> Iterator[Trace]:
    """Records the allocations of a block of code, for `solve`.

    It notes each host allocation of 4 KiB or more that NumPy, PyTorch or Restride makes on this
    thread, with its size rounded up to 64 bytes. Time is counted in allocations, so buffer `i` has
    `lower == i`. The block runs on the normal heap.

    Yields
    ------
    Trace
        It is filled when the block ends, even after an exception.

    Raises
    ------
    RuntimeError
        If the trace is used inside the block.
    ValueError
        At the end of a block that made more than 2,000,000 allocations.

    Examples
    --------
    >>> x = np.ones(10_000)
    >>> with rs.memory.record() as trace:
    ...     total = np.sqrt(x).sum()
    >>> [buffer.size for buffer in trace.buffers]
    [80000]
    """
    hook_torch()
    trace, session = Trace._unfilled(), _native.Session(MAX_BUFFERS)
    try:
        with session:
            yield trace
    finally:
        requests = Requests.logged_by(session)
        trace._fill(requests.buffers(), requests.details())
    if session.request_count > len(trace._buffers):
        raise ValueError(
            f"record: the block made {session.request_count:,} requests, and the trace holds only "
            f"the first {len(trace._buffers):,}; record one step, and not a loop of them"
        )
