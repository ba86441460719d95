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
    """Yields a trace, which is filled when the block ends.

    It holds this thread's host allocations of 4 KiB and more, by NumPy, PyTorch and Restride.
    The block runs on the normal heap.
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
