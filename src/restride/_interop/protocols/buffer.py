"""The buffer protocol: bytes, mmap, array.array, ctypes. csrc/interop/ndarray.cpp offers it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._interop.request import Request


def read(x: Any, request: Request) -> NDArray[Any] | None:
    """None if x has no buffer. The array holds it, so x cannot be closed or resized meanwhile."""
    try:
        memory = memoryview(x)
    except TypeError:
        return None
    except ValueError as error:  # closed, released, or of a type that has no format
        raise BufferError(f"{request} gave no buffer ({error}); pass one that is open") from None
    try:
        return np.asarray(memory)
    except (ValueError, TypeError, NotImplementedError, RuntimeError, BufferError) as error:
        raise BufferError(
            f"{request} has a buffer of `format` {memory.format!r} that NumPy cannot read "
            f"({error}); pass memoryview({request.name}).cast('B') for its bytes"
        ) from None
