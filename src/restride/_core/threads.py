"""Threads whose end cannot swallow Ctrl-C."""

import threading
from collections.abc import Callable


def new_thread(
    run: Callable[[], object], name: str, daemon: bool | None = None
) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"restride-{name}", daemon=daemon)
    # `threading` lists its threads in a WeakSet, whose callback ignores an exception. It often runs
    # on the main thread, where signals arrive. A fork finds running threads without that list.
    getattr(threading, "_dangling", set()).discard(thread)
    return thread
