"""What the handle of a CUDA stream means."""

from restride._backends.sharing import ForeignStream, this_thread

# The two default streams. Every other handle is an address.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

_LOWEST_ADDRESS = 1 << 16  # that a process can map


def stream_of(
    handle: int, owner: object = None, ordinal: int | None = None, *, is_lent: bool = False
) -> ForeignStream:
    """`is_lent` is for a handle that nothing here keeps valid. The default streams always are."""
    thread = this_thread.token if handle == PER_THREAD_STREAM else None
    is_lent = is_lent and handle > PER_THREAD_STREAM
    return ForeignStream(handle or LEGACY_STREAM, owner, ordinal, thread, is_lent)


def check_handle(handle: int, operation: str) -> None:
    if PER_THREAD_STREAM < handle < _LOWEST_ADDRESS:  # the driver would read from it
        raise ValueError(
            f"{operation}: {handle} is not the handle of a CUDA stream, which is 1, 2 or an "
            "address; pass a PyTorch stream's `cuda_stream`, or a CuPy stream's `ptr`"
        )
