"""Errors that callers catch under more than one name, and warnings."""

import sys
import warnings


class CopyNeededError(BufferError, ValueError):
    """Sharing was asked for and cannot be had. DLPack says BufferError, NumPy ValueError."""


class WrongDeviceError(BufferError, ValueError):
    """The arrays of the `kind` that was asked for cannot be on that device."""


class NotAnArrayError(BufferError, TypeError):
    """The object has values to copy, but no memory to share."""


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warns at the line that called Restride, however deep the route has gone."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("restride."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
