"""Symbolic links into caches, whose files several folders share.

In Hugging Face's cache, CACHE/models--X/snapshots/REVISION/FILE is a link into
CACHE/models--X/blobs, and from there maybe into CACHE/blobs.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from restride import _platform

_MOST_HOPS = 40
_STORES_OF_FILES = ("blobs", "objects", "files")  # Hugging Face's, git-annex's and DVC's


def leads_into_cache(path: str) -> bool:
    """Whether `path` is a link that lies in a snapshot, or leads to one or to its blobs."""
    if not os.path.islink(path):
        return False
    return any(_repository_of(hop, "snapshots", "blobs") for hop in _hops(path))


def places_of_parts(path: str) -> list[Path]:
    """Where the files that belong with `path` may really be."""
    hops = list(_hops(path))
    places = [hop.parent for hop in hops]
    for hop in hops:
        if repository := _repository_of(hop, "snapshots", "blobs"):
            places += [
                Path(os.path.realpath(at / "blobs")) for at in (repository, repository.parent)
            ]
    if len(hops) > 1:
        places += [above for above in hops[-1].parents if above.name in _STORES_OF_FILES][:1]
    return places


def _hops(path: str) -> Iterator[Path]:
    """The path and each name that it leads to, with the links in their folders resolved."""
    for _ in range(_MOST_HOPS):
        folder, name = os.path.split(path)
        yield (hop := Path(os.path.realpath(folder), name))
        if not os.path.islink(hop):
            return
        path = os.path.join(hop.parent, _platform.read_link(str(hop)))


def _repository_of(path: Path, *folders: str) -> Path | None:
    for above in path.parents:
        if above.name in folders and re.match(r"\w+s--", above.parent.name):
            return above.parent
    return None
