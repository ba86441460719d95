"""A folder that a library fills, and that appears whole or not at all."""

import errno
import functools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from restride._files.atomic import hidden_name
from restride._files.background import Background

_MOST_REMOVALS = 100
_SECONDS_TO_SETTLE = 0.05


@contextmanager
def new_folder(path: str, *, beside: str, overwrite: bool) -> Iterator[str]:
    """Yields a hidden, empty folder next to `beside`, which is named `path` if the block succeeds.

    What it replaces is deleted once the new files are on disk and have taken its place.
    """
    draft, old = (hidden_name(os.path.dirname(beside)) for _ in range(2))
    with ExitStack() as stack:
        stack.callback(_remove, draft)
        os.mkdir(draft)
        yield draft
        if overwrite and os.path.lexists(path):
            _flush(draft)
        publishing = Background(functools.partial(_publish, draft, path, old, overwrite))
        stack.callback(publishing.abandon)  # it is out of the reach of Ctrl-C
        publishing.start()
        publishing.wait()


def _remove(draft: str) -> None:
    """After one chunk has failed, Zarr goes on with the others, and makes their folders anew."""
    for _ in range(_MOST_REMOVALS):
        if not os.path.lexists(draft):
            return
        shutil.rmtree(draft, ignore_errors=True)
        time.sleep(_SECONDS_TO_SETTLE)


def _flush(folder: str) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "r+b", buffering=0) as file:
                os.fsync(file)


def _publish(draft: str, path: str, old: str, overwrite: bool) -> None:
    if not os.path.lexists(path):
        os.rename(draft, path)
        return
    if not overwrite and (not os.path.isdir(path) or os.listdir(path)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    shutil.copymode(path, draft)
    os.rename(path, old)
    try:
        os.rename(draft, path)
    except OSError:
        os.rename(old, path)
        raise
    if os.path.islink(old):
        os.unlink(old)
    else:
        shutil.rmtree(old, ignore_errors=True)
