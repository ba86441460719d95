"""Keeps `torch.compile` out of Restride's code, at no cost to other calls and without importing it.

Its front end, Dynamo, reads a function's bytecode instead of running it. It cannot follow native
calls, and would turn Restride's NumPy arrays into tensors.
"""

import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

_entry_points: list[CodeType] = []


def is_compiling() -> bool:
    """Whether Dynamo is reading this line. It reads whatever a compiled function leads to."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules.get("torch")  # None where a program has blocked its import
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_tensor(x: object) -> bool:
    import torch

    return isinstance(x, torch.Tensor)


def run_eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """While Dynamo is reading: a graph break around the call."""
    import torch

    _hide_entry_points()
    torch._dynamo.graph_break(
        msg="Restride is in the graph only for convert and rearrange of a tensor"
    )
    return torch.compiler.disable(function)(*args, **kwargs)


def while_compiling(function: _Function) -> _Function:
    """Dynamo runs it instead of reading it. This is `torch.compiler.assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def shield(function: _Function, in_graph: Callable[..., Any] | None = None) -> _Function:
    """Makes each call a graph break, unless `in_graph` takes it by returning something."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        result = None if in_graph is None else in_graph(*args, **kwargs)
        return run_eagerly(function, *args, **kwargs) if result is None else result

    if "_torchdynamo_inline" not in vars(function):
        vars(function)["_torchdynamo_inline"] = stand_in  # what Dynamo reads in its place
        _entry_points.append(function.__code__)
    return function


def shield_public(thing: object) -> None:
    """A function, or the public methods of a class."""
    if isinstance(thing, FunctionType):
        shield(thing)
    for name, method in vars(thing).items() if isinstance(thing, type) else ():
        if isinstance(method, FunctionType) and not name.startswith("_"):
            # After a graph break in a method's stand-in, Dynamo would call it without `self`.
            vars(method)["_torchdynamo_disable"] = True
            _entry_points.append(method.__code__)


@while_compiling
def _hide_entry_points() -> bool:
    """After a graph break Dynamo calls the function itself, and would start on its frame."""
    frames = sys.modules["torch._dynamo.eval_frame"]
    try:
        skip_all = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
        for code in _entry_points:
            frames.set_code_exec_strategy(code, skip_all)
    except AttributeError:  # these are not public. The functions also check `is_compiling`.
        return False
    return True
