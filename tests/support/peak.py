"""The most memory that a piece of work takes at once."""

import sys
import tracemalloc
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from restride._files.background import Background


@contextmanager
def traced_peak():
    """Yields an object that has the peak as `bytes` afterwards."""
    peak = SimpleNamespace(bytes=None)
    with ExitStack() as stack:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            # Here each thread gets a table with an entry for every function in the process. That is
            # up to a MiB, by what other tests have imported. So the work runs on the caller's.
            stack.enter_context(mock.patch.object(Background, "start", Background._run))
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        yield peak
        peak.bytes = tracemalloc.get_traced_memory()[1]
