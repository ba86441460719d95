"""The decorator that warms a step up, records it, solves it and replays it."""

import functools
import inspect
import time
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from restride._core import _native
from restride._core.errors import warn_caller
from restride._interop.frameworks.dynamo import is_compiling
from restride.memory._buffers import MAX_BUFFERS
from restride.memory._replay.arenas import Arenas, Replay
from restride.memory._replay.repertoire import Repertoire
from restride.memory._replay.shapes import shapes_of
from restride.memory._replay.torch_hook import hook_torch

P = ParamSpec("P")
R = TypeVar("R")


def planned(step: Callable[P, R]) -> Callable[P, R]:
    """Wraps a function so that its temporary arrays come from one arena, planned ahead.

    For each set of argument shapes, the first call runs as it is and the second is recorded. Later
    calls are replayed from a plan, which is corrected if the third call differs. This covers host
    memory from NumPy, PyTorch and Restride. The values are always those of the plain function.

    Parameters
    ----------
    step
        A function, a method or another callable, such as a PyTorch module.

    Returns
    -------
    callable
        It has the signature and the attributes of `step`. Its attribute `last_replay` has the
        counts of the latest call, as `Plan.replay` gives them, or None if that was not replayed.

    Raises
    ------
    TypeError
        If `step` is not callable, or is a coroutine function or a generator function.

    Examples
    --------
    >>> @rs.memory.planned
    ... def norm(x):
    ...     return np.sqrt(np.square(x).sum())
    >>> x = np.ones(10_000)
    >>> [float(norm(x)) for _ in range(4)]
    [100.0, 100.0, 100.0, 100.0]
    >>> norm.last_replay.hits, norm.last_replay.misses
    (1, 0)
    """
    _check(step)
    # Only a function binds `self` when it stands in a class, so it is used where `step` would too.
    is_bound = isinstance(step, types.MethodType | staticmethod | functools.partial)
    binds = hasattr(type(step), "__get__") and not is_bound
    return _planned_function(step) if binds else PlannedObject(step)


class PlannedObject:
    """Copies and pickles with its step. A function would be shared by a model and its deep copy."""

    _step: Callable[..., Any]
    _function: Callable[..., Any]

    def __init__(self, step: Callable[..., Any]) -> None:
        functools.update_wrapper(self, step, updated=())
        vars(self).update(_step=step, _function=_planned_function(step))

    def __getattr__(self, name: str) -> Any:
        """The step's own, such as a model's `config`. But `__deepcopy__` would lose the plan."""
        if name.startswith("__") or name == "_step":
            raise AttributeError(f"'PlannedObject' object has no attribute {name!r}")
        found = getattr(self._step, name)
        if not isinstance(found, types.MethodType) or found.__self__ is not self._step:
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            return self if result is self._step else result  # as from `model.eval()`

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        is_steps = (
            not name.startswith("__") and name not in vars(self) and hasattr(self._step, name)
        )
        if is_steps:
            setattr(self._step, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @property
    def last_replay(self) -> Replay | None:
        replay: Replay | None = vars(self._function)["last_replay"]
        return replay

    def __reduce__(self) -> tuple[object, ...]:
        return planned, (self._step,)


def _planned_function(step: Callable[P, R]) -> Callable[P, R]:
    repertoire, arenas = Repertoire(), Arenas()

    # `updated` would copy the attributes of a callable object, such as a PyTorch module.
    @functools.wraps(step, updated=("__dict__",) if inspect.isfunction(step) else ())
    def planned_step(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_compiling():  # `torch.compile` cannot follow the call into a session
            return step(*args, **kwargs)
        attributes["last_replay"] = None
        if _native.thread_has_session():  # this is a part of a larger step, which has the plan
            return step(*args, **kwargs)
        shapes = shapes_of(args, kwargs)
        if (history := repertoire.history_of(shapes)) is None:
            result = step(*args, **kwargs)
            repertoire.add_history(shapes)
            return result

        hook_torch()
        plans = repertoire.plans_for(history)
        try:
            arena = arenas.take(repertoire.height, "planned") if plans else None
        except MemoryError as error:
            warn_caller(f"{error}. The step runs unplanned", RuntimeWarning)
            arena, plans = None, []
        if arena is None:
            session = _native.Session(MAX_BUFFERS)
        else:
            session = _native.Session(MAX_BUFFERS, [plan.schedule for plan in plans], arena)
            attributes["last_replay"] = Replay(session)
        start = time.perf_counter()
        try:
            with session:
                result = step(*args, **kwargs)
            repertoire.learn(history, plans, session, time.perf_counter() - start)
            if arena is not None and history.is_blocked() and arena.is_occupied:
                arena = None  # something has kept its place for good
        finally:
            if arena is not None:
                arenas.put_back(arena)
        return result

    attributes = vars(planned_step)
    attributes["last_replay"] = None
    return planned_step


def _check(step: Any) -> None:
    if not callable(step):
        raise TypeError(f"planned: expected a function but found {type(step).__name__}")
    deferred = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(step) for is_kind in deferred):
        raise TypeError(
            "planned: expected a plain function, but a call of a coroutine or generator function "
            "runs none of its body; decorate the function that computes one step"
        )
