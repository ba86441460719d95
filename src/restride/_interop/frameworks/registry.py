"""Finds an adapter by an array's class, or by `kind=`. No library is imported to find out."""

import functools
from collections.abc import Iterator
from typing import Literal, TypeAlias

from restride._core._native import TensorBase
from restride._core.errors import WrongDeviceError
from restride._interop.frameworks import (
    arrow,
    cupy,
    jax,
    numpy,
    pandas,
    pillow,
    polars,
    pytorch,
    tensor,
)
from restride._interop.frameworks.adapter import Adapter, Framework
from restride._interop.frameworks.table import TableAdapter
from restride._runtime.device import Device

# What type checkers offer. At run time the kind of any registered framework will do.
Kind: TypeAlias = Literal["numpy", "torch", "jax", "cupy", "tensor"] | None

ADAPTERS: dict[str, Adapter] = {}  # by class name
FRAMEWORKS: dict[str, Framework] = {}  # by kind


def register(adapter: Adapter) -> None:
    """Before its first array is seen, since what is found for a class is cached."""
    ADAPTERS.update(dict.fromkeys(adapter.class_names, adapter))
    if isinstance(adapter, Framework):
        FRAMEWORKS[adapter.kind] = adapter


register(numpy.NumPy())
register(pytorch.PyTorch())
register(jax.Jax())
register(cupy.CuPy())
register(tensor.Restride())
register(arrow.Arrow())
register(pandas.Pandas())
register(polars.Polars())
register(pillow.Pillow())

NUMPY, TENSOR = FRAMEWORKS["numpy"], FRAMEWORKS["tensor"]


def class_names_of(array_type: type) -> Iterator[str]:
    """Its own, then its bases'. Each is a package and a class, without the modules between."""
    for base in array_type.__mro__:
        yield f"{str(base.__module__).partition('.')[0]}.{base.__name__.rpartition('.')[2]}"


def _adapter_for(array_type: type) -> Adapter | None:
    return next(filter(None, map(ADAPTERS.get, class_names_of(array_type))), None)


@functools.lru_cache(256)
def table_adapter_of(array_type: type) -> TableAdapter | None:
    adapter = _adapter_for(array_type)
    return adapter if isinstance(adapter, TableAdapter) else None


@functools.lru_cache(256)
def _framework_for(array_type: type) -> Framework:
    adapter = _adapter_for(array_type)
    return adapter if isinstance(adapter, Framework) else NUMPY


def framework_of(x: object) -> Framework:
    """The one whose arrays answer x: x's own, or else NumPy."""
    return _framework_for(type(x))  # type: ignore[arg-type]


def framework_named(kind: str | None) -> Framework:
    """For a kind that has been checked."""
    return TENSOR if kind is None else FRAMEWORKS[kind]


def check_kind(kind: object, device: Device | None, operation: str) -> Framework:
    """The framework of a `kind=` argument, whose arrays must be able to be on `device`, if any."""
    if not (kind is None or (isinstance(kind, str) and kind in FRAMEWORKS)):
        listed = ", ".join(map(repr, [None, *FRAMEWORKS]))
        raise ValueError(f"{operation}: kind must be one of {listed}, not {kind!r}")
    framework = framework_named(kind)
    if device is not None and not framework.can_hold(device._exported_type):
        raise WrongDeviceError(
            f"{operation}: a {framework.title} array cannot be on {device}; choose another "
            f"device, or leave kind={kind!r} out to get Tensors"
        )
    return framework


def note_write(written: TensorBase) -> None:
    """Tells the framework whose array this is, if it has asked to be told."""
    if (origin := written._storage.origin) is not None:
        framework_of(origin[0]).note_write(origin[0])
