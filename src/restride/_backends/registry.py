"""The back ends, by the names of their devices: "cuda" lists "cuda:0", "cuda:1" and so on."""

import importlib
from collections.abc import Sequence

from restride._backends.contract import Listing
from restride._backends.cuda import sharing as cuda_sharing
from restride._backends.sharing import Sharing

BACKENDS: dict[str, str] = {}  # the module of each
SHARING: dict[str, Sharing] = {}  # for those whose memory other libraries can use
OWNER_OF_TYPE: dict[int, str] = {}  # the back end for another library's memory, by DLPack's type


def register(name: str, module: str, sharing: Sharing | None = None) -> None:
    """`module` has a `discover()`, and is imported when its devices are first looked for."""
    BACKENDS[name] = module
    if sharing is not None:
        SHARING[name] = sharing
        OWNER_OF_TYPE.update(dict.fromkeys(sharing.DLPACK_TYPES, name))


def discover(name: str) -> Sequence[Listing]:
    """One back end's devices, without opening any. Raises `UnavailableError` if there are none."""
    listings: Sequence[Listing] = importlib.import_module(BACKENDS[name]).discover()
    return listings


register("opencl", "restride._backends.opencl")
register("cuda", "restride._backends.cuda.backend", cuda_sharing)
