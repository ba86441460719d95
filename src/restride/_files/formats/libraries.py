"""The libraries that read and write other people's formats. Each is an extra."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from restride import _platform


def library(module: str, extra: str, path: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(module, extra, path, error) from error


def missing(module: str, extra: str, path: str, error: Exception | None = None) -> ImportError:
    is_absent = error is None or getattr(error, "name", None) == module
    why = "is not installed" if is_absent else f"does not import ({error})"
    return ModuleNotFoundError(
        f"{path} needs {module}, which {why}; run `pip install {module}` (the {extra} extra)",
        name=module,
    )


@contextmanager
def writing() -> Iterator[None]:
    """HDF5 and tensorstore bury the system's error, such as a full disk, in a long message."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        found = re.search(r"(errno = |os_error_code=')([1-9]\d*)", str(error))
        if found is None or " is cut short or damaged " in str(error):
            raise
        code = int(found[2])
        if found[1].startswith("errno"):
            raise OSError(code, os.strerror(code)) from error
        raise _platform.system_error(code) from error


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Around a library's work on a file. A damaged one makes it raise errors of every class."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        if str(error).startswith(path) and "; " in str(error):  # it is explained already
            raise
        if isinstance(error, OSError) and (error.errno or 0) > 0:
            error.filename = path
            raise
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        if type(error).__name__ == "UnknownCodecError":
            raise ValueError(
                f"{path} needs a codec that Zarr lacks ({reason}); install the package that has it"
            ) from error
        raise ValueError(
            f"{path} is cut short or damaged ({reason}); copy or download it again"
        ) from error
