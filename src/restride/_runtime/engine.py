"""Sets the native engine up: its dtypes, instruction set, threads and pool."""

import operator
import os
import warnings
from typing import get_args

import numpy as np

from restride._core import _native
from restride._core.cast import Casting, drops_imaginary_part
from restride._core.dtypes import ENGINE_DTYPES, SCALAR_OF_TYPE_NUMBER, DType, as_dtype
from restride._runtime.limits import cpu_limit, memory_limit

_MOST_THREADS = 1024
_MOST_DTYPE_NAMES = 1024
_MOST_IDLE_BYTES = 4 << 30


def set_num_threads(n: int) -> None:
    """Sets how many threads one copy on the CPU may use. Small copies use only the caller's.

    Parameters
    ----------
    n
        The number of threads, the caller's included.

    Raises
    ------
    ValueError
        If it is not from 1 to 1024.
    TypeError
        If it is not an integer.

    Examples
    --------
    >>> rs.set_num_threads(1)
    >>> rs.get_num_threads()
    1
    """
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"set_num_threads: n must be an integer, not {n!r}") from None
    if not 1 <= n <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {_MOST_THREADS}, not {n}")
    _native.set_threads(n, False)


def get_num_threads() -> int:
    """Tells how many threads one copy on the CPU may use.

    Returns
    -------
    int
        What `set_num_threads` was given. By default it is the number of CPUs that the caller may
        run on.

    Examples
    --------
    >>> rs.get_num_threads() >= 1
    True
    """
    return _native.threads()


class _DtypeNames(dict[object, DType | None]):
    """What each name, class or PyTorch dtype stands for. Native calls borrow from it."""

    def __missing__(self, name: object) -> None:
        is_name = isinstance(name, str | type) or type(name).__module__ == "torch"
        if is_name and len(self) < _MOST_DTYPE_NAMES:
            try:
                self.setdefault(name, as_dtype(name, "convert"))
            except TypeError:
                self.setdefault(name, None)


def _register_dtypes() -> None:
    for dtype in (*ENGINE_DTYPES, *map(np.dtype, np.typecodes["AllInteger"])):
        _native.register_scalar(dtype, SCALAR_OF_TYPE_NUMBER[dtype.num])
    _native.set_dtype_names(_DtypeNames())
    # The native fast path takes only casts that need neither an error nor a warning.
    pairs = [(a, b, drops_imaginary_part(a, b)) for a in ENGINE_DTYPES for b in ENGINE_DTYPES]
    for casting in get_args(Casting):
        is_allowed = [np.can_cast(a, b, casting) and not warns for a, b, warns in pairs]
        _native.allow_casts(casting, is_allowed)


def _apply_environment() -> None:
    if isa := os.environ.get("RESTRIDE_ISA", "").strip().lower():
        if isa in _native.supported_isas():
            _native.set_isa(isa)
        else:
            _warn_ignored("RESTRIDE_ISA", f"one of {', '.join(_native.supported_isas())}")
    if threads := os.environ.get("RESTRIDE_NUM_THREADS", "").strip():
        try:
            set_num_threads(int(threads))
        except ValueError:
            _warn_ignored("RESTRIDE_NUM_THREADS", f"a whole number from 1 to {_MOST_THREADS}")


def _warn_ignored(variable: str, expected: str) -> None:
    message = (
        f"{variable}={os.environ[variable]!r} is ignored; on this machine set it to {expected}"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)


_register_dtypes()
_native.set_threads(cpu_limit(), True)
_native.set_pool_limit(min(memory_limit() // 8, _MOST_IDLE_BYTES))
_apply_environment()
