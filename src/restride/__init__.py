"""Move any array to another layout, dtype or framework, at the speed of memory."""

import restride._core.startup as _startup  # noqa: F401

# isort: split
import importlib as _importlib
import typing as _typing

from restride._api.convert import convert, copyto
from restride._core._native import make_immortal as _make_immortal
from restride._core.version import __version__ as __version__
from restride._interop.frameworks.dynamo import shield_public as _shield_public
from restride._runtime.engine import get_num_threads, set_num_threads
from restride._runtime.event import Event

if _typing.TYPE_CHECKING:
    from restride import memory
    from restride._api.convert_file import convert_file
    from restride._api.copy_chunked import copy_chunked
    from restride._api.files import inspect, load, load_into, save
    from restride._api.prefetch import prefetch
    from restride._api.quantize import dequantize, quantize
    from restride._api.rearrange import rearrange
    from restride._api.stack import stack
    from restride._api.tensors import asarray, empty, view
    from restride._api.trees import to
    from restride._quantize.quantized import Quantized
    from restride._runtime.device import Device, devices
    from restride._runtime.stream import Stream, synchronize
    from restride._tensor import Tensor
    from restride._timing.api import compare, timeit
    from restride._timing.results import Comparison, Timing

__all__ = [
    "Comparison",
    "Device",
    "Event",
    "Quantized",
    "Stream",
    "Tensor",
    "Timing",
    "asarray",
    "compare",
    "convert",
    "convert_file",
    "copy_chunked",
    "copyto",
    "dequantize",
    "devices",
    "empty",
    "get_num_threads",
    "inspect",
    "load",
    "load_into",
    "memory",
    "prefetch",
    "quantize",
    "rearrange",
    "save",
    "set_num_threads",
    "stack",
    "synchronize",
    "timeit",
    "to",
    "view",
]

# These load on first use, which keeps the import short.
_HOMES = {
    "Comparison": "_timing.results",
    "Device": "_runtime.device",
    "Quantized": "_quantize.quantized",
    "Stream": "_runtime.stream",
    "Tensor": "_tensor",
    "Timing": "_timing.results",
    "asarray": "_api.tensors",
    "compare": "_timing.api",
    "convert_file": "_api.convert_file",
    "copy_chunked": "_api.copy_chunked",
    "dequantize": "_api.quantize",
    "devices": "_runtime.device",
    "empty": "_api.tensors",
    "inspect": "_api.files",
    "load": "_api.files",
    "load_into": "_api.files",
    "prefetch": "_api.prefetch",
    "quantize": "_api.quantize",
    "rearrange": "_api.rearrange",
    "save": "_api.files",
    "stack": "_api.stack",
    "synchronize": "_runtime.stream",
    "timeit": "_timing.api",
    "to": "_api.trees",
    "view": "_api.tensors",
}

# In a module that has `__getattr__`, each `rs.name` takes references to the dict and the value.
_make_immortal(globals())
_make_immortal(convert)
_make_immortal(copyto)

if not _typing.TYPE_CHECKING:  # a type checker would then accept any name

    def __getattr__(name: str) -> object:
        if name == "memory":
            return _importlib.import_module("restride.memory")
        if name not in _HOMES:
            raise AttributeError(f"module 'restride' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"restride.{_HOMES[name]}"), name)
        _shield_public(globals()[name])
        if name.islower():  # a function
            _make_immortal(globals()[name])
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
