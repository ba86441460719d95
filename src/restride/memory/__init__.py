"""Static memory planning: record a step's allocations, give each a place, and replay them.

The modules here define the public objects. Pickles name them, so they keep their names. The work is
in `_formats`, `_planning` and `_replay`.
"""

import importlib as _importlib
import typing as _typing

from restride.memory._plan import Plan
from restride.memory._solve import solve
from restride.memory._trace import Trace

if _typing.TYPE_CHECKING:
    from restride.memory._planned import planned
    from restride.memory._record import record

__all__ = ["Plan", "Trace", "planned", "record", "solve"]

# The planner works without the allocator hooks, so these load on first use.
_HOMES = {"planned": "_planned", "record": "_record"}

if not _typing.TYPE_CHECKING:  # a type checker would then accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'restride.memory' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
