"""A folder that a library fills, and that appears whole or not at all."""

import errno
import functools
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from restride import _platform
from restride._files.atomic import flush_to_disk, hidden_name
from restride._files.background import Background

_MOST_REMOVALS = 100
_SECONDS_TO_SETTLE = 0.05


@contextmanager
def new_folder(path: str, inner: Sequence[str], *, beside: str, overwrite: bool) -> Iterator[str]:
    """Yields a hidden, empty folder next to `beside`, which is named `path` if the block succeeds.

    What it replaces is deleted once the new files are on disk and have taken its place. The folders
    on the way to `inner` are never replaced: one that another program makes meanwhile is joined.
    """
    draft, old = (hidden_name(os.path.dirname(beside)) for _ in range(2))
    with ExitStack() as stack:
        stack.callback(_remove, draft)
        os.mkdir(draft)
        yield draft
        if overwrite and os.path.lexists(replaced := os.path.join(path, *inner)):
            _check_deletable(replaced)
            _flush(draft)
        publishing = Background(functools.partial(_publish, draft, path, inner, old, overwrite))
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


def _files_in(folder: str) -> Iterator[str]:
    return (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _check_deletable(folder: str) -> None:
    """Or the folder could not be renamed, or would stay behind under its hidden name."""
    try:
        _platform.check_replaceable(() if os.path.islink(folder) else _files_in(folder))
    except PermissionError as error:
        error.strerror = f"{os.path.relpath(error.filename, folder)} is in it, and {error.strerror}"
        raise


def _flush(folder: str) -> None:
    paths = list(_files_in(folder))
    for path in paths:
        with open(path, "r+b", buffering=0) as file:
            flush_to_disk(file.fileno(), is_last=path == paths[-1])


def _publish(draft: str, path: str, inner: Sequence[str], old: str, overwrite: bool) -> None:
    for name in inner:
        if not (os.path.isdir(path) and os.listdir(path)):
            break
        draft, path = os.path.join(draft, name), os.path.join(path, name)
    if not os.path.lexists(path):
        _platform.replace(draft, path)
        return
    if not overwrite and (not os.path.isdir(path) or os.listdir(path)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    shutil.copymode(path, draft)
    _platform.replace(path, old)
    try:
        _platform.replace(draft, path)
    except OSError:
        _platform.replace(old, path)
        raise
    if os.path.islink(old):
        os.unlink(old)
    else:
        shutil.rmtree(old, ignore_errors=True)
