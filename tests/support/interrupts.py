"""Runs a signal handler at a chosen point of a call."""

import inspect
import itertools
import sys


def at_point(point, handler, call):
    """Runs `handler` inside `call`, where a signal could. False if the call has no such point."""
    points, has_run = itertools.count(), []

    def profile(frame, event, _):
        # Closing a generator counts as a call here, but Python runs no handler in it.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        is_ours = frame.f_globals.get("__name__", "").startswith("restride") and not is_generator
        if is_ours and event in ("call", "c_return") and next(points) == point:
            has_run.append(True)
            handler()

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(has_run)


def interrupt_at(point, call):
    def interrupt():
        raise KeyboardInterrupt

    try:
        has_run = at_point(point, interrupt, call)
    except KeyboardInterrupt:
        return True
    assert not has_run, f"Ctrl-C was swallowed at point {point}"
    return False
