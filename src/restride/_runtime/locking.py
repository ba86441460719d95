"""All of the runtime's locking: one short lock for its records, and turns for whole calls.

Neither relies on the GIL. Both follow these rules:

- A thread that holds the lock never waits for queued work, a turn or another thread.
- Finalisers take no lock and run no Python: they are `_native.Loan`s. Arrays that finished work
  lets go of are dropped after the lock, and the collector pauses while it is held, since users'
  finalisers may do anything.
- Ctrl-C may come at any call or loop. So work is noted down before it is handed to a driver, and
  changes that belong together have no call between them.
- A signal handler may enter Restride in the middle of another call. It is refused where it would
  have to wait for that call, which cannot go on until the handler returns.
"""

import functools
import gc
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeAlias, TypeVar

from restride import _platform
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.locks import RLock

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Waits poll. A driver's own wait is deaf to Ctrl-C, and aborts a daemon thread at exit.
_SPIN_SECONDS = 50e-6
_LONGEST_NAP = 2e-3
_LATENESS = 1 / 32  # of the time waited so far


def nap_after(waited: float) -> float:
    return min(waited * _LATENESS, _LONGEST_NAP) if waited > _SPIN_SECONDS else 0


def wait_until(is_over: Callable[[], bool]) -> None:
    start = time.perf_counter()
    while not is_over():
        if nap := nap_after(time.perf_counter() - start):
            time.sleep(nap)


# The lock

_lock = RLock()  # re-entrant, so that a handler gets as far as its refusal
_holder: int | None = None  # the thread that is inside an exclusive function
_last_thread: int | None = None  # at exit. The others may never end their turns.
_dropped: list[object] = []
drop_later = _dropped.append


def exclusive(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """One thread at a time runs such functions. They do not call one another."""

    @functools.wraps(function)
    def locked(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        global _holder
        with _lock:
            if _holder is not None:
                raise _interruption_error("copy")
            was_collecting = gc.isenabled()
            try:
                gc.disable()  # it would run users' finalisers here, and those may copy
                _holder = threading.get_ident()
                result = function(*arguments, **options)
            finally:
                _holder = None
                if was_collecting:
                    gc.enable()
        if _dropped:
            _dropped.clear()
        return result

    return locked


def shut_other_threads_out() -> None:
    """For good, at exit: a daemon thread that is inside a driver when Python ends aborts it."""
    global _last_thread
    _lock.acquire()
    _last_thread = threading.get_ident()


_platform.at_fork(before=_lock.acquire, after_in_parent=_lock.release)
_platform.at_fork(after_in_child=_lock.release)

# Turns


_Tensors: TypeAlias = Collection[TensorBase]
# Each call's thread, and what it reads and writes, oldest first. Each change is one atomic step.
_turns: dict[object, tuple[int, _Tensors, _Tensors]] = {}
_native.set_turns(_turns)  # a native call on host Tensors takes its turn here too


def in_turn(
    reads: _Tensors, writes: _Tensors, operation: str, work: Callable[..., _Result], *arguments: Any
) -> _Result:
    """Calls `work` once no older call writes these tensors' storages, or reads one that it writes.

    So the steps of two calls never interleave. A call waits only for older ones, which rules out
    a deadlock. Its turn ends when its steps are queued; from then on `Pending` orders them.
    """
    key = object()
    try:
        _turns[key] = threading.get_ident(), reads, writes
        if len(_turns) > 1:
            _wait_for_older(key, _storages(reads), _storages(writes), operation)
        return work(*arguments)
    finally:
        _turns.pop(key, None)


def _wait_for_older(own: object, reads: set[Any], writes: set[Any], operation: str) -> None:
    older, is_nested = [], False
    for key, (thread, its_reads, its_writes) in _turns.copy().items():
        if key is own:
            break
        is_nested |= thread == threading.get_ident()
        if writes & _storages(its_reads) or (reads | writes) & _storages(its_writes):
            if is_nested:  # this is the interrupted call, or may be waiting for it
                raise _interruption_error(operation)
            older.append(key)
    if threading.get_ident() != _last_thread:
        wait_until(lambda: _turns.keys().isdisjoint(older))


def _storages(tensors: _Tensors) -> set[Any]:
    return {tensor._storage for tensor in tensors}


# The collector calls back with its phase, which then comes last here. No Python runs for that.
_phases: dict[str, object] = dict.fromkeys(("start", "stop"))
gc.callbacks += _phases.pop, _phases.setdefault


def is_inside_a_call() -> bool:
    """Whether others may be waiting for this thread, as they may wherever the collector runs."""
    callers = _holder, *(turn[0] for turn in _turns.copy().values())
    return threading.get_ident() in callers or list(_phases.copy())[-1] == "start"


def abandon_other_turns() -> list[Any]:
    """In a forked child. Returns the storages that the parent's other threads were writing."""
    keys = [key for key, turn in _turns.items() if turn[0] != threading.get_ident()]
    return [storage for key in keys for storage in _storages(_turns.pop(key)[2])]


def _interruption_error(operation: str) -> RuntimeError:
    return RuntimeError(
        f"{operation}: a signal handler or a finaliser made this call in the middle of another "
        "Restride call, and would wait for it for ever; set a flag there, and copy afterwards"
    )
