"""Which calls on batches and trees may try the native path."""

from restride._runtime.device import CPU


def blocks_on_host(device: object, stream: object, non_blocking: object, borrow: object) -> bool:
    """Whether, given other libraries' host arrays, the call would be over when it returns."""
    is_host = device is None or device is CPU or (type(device) is str and device == "cpu")
    return is_host and stream is None and type(non_blocking) is bool and borrow is False
