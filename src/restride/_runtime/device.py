"""Devices: where memory is. Listing them opens none."""

import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

from restride import _backends
from restride._backends.contract import Backend, DriverError, Listing, UnavailableError
from restride._backends.cpu import HOST
from restride._core import _native
from restride._runtime.limits import memory_limit
from restride._runtime.pool import Pool
from restride._runtime.queue import CommandQueue, forked_error, leak, reap_all


class MemoryStats(NamedTuple):
    """Bytes of Restride's pools: in use (allocated), and in use or kept for reuse (reserved)."""

    allocated: int = 0
    reserved: int = 0
    pinned_allocated: int = 0
    pinned_reserved: int = 0


class Device:
    """A place for memory: `Device("cpu")` or `Device("cuda:0")`. Each name has one instance."""

    __slots__ = ("_context", "_listing", "_name")
    _name: str
    _listing: Listing | None  # None for the host, and for a device that no back end has listed
    _context: "Context | None"

    def __new__(cls, name: "str | Device") -> "Device":
        return as_device(name, "Device")

    def memory_stats(self) -> MemoryStats:
        """What Restride's pools hold here. The host's counts blocks of 64 KiB and more."""
        if self is CPU:
            reap_all()
            return MemoryStats(*_native.pool_stats())
        if self._context is None:
            return MemoryStats()
        return MemoryStats(*self._context.pool.stats(), *self._context.pinned.stats())

    def trim(self) -> None:
        """Gives the blocks that are kept for reuse back to the system. It waits for no copy."""
        if self is CPU:
            reap_all()
            _native.trim_pool()
        elif self._context is not None:
            self._context.pool.trim()
            self._context.pinned.trim()

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"restride.Device({self._name!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Device, (self._name,)


class Context:
    """An open device: its back end, its pools and its default stream."""

    def __init__(self, device: Device, backend: Backend) -> None:
        self.device, self.backend = device, backend
        self.ordinal = int(str(device).partition(":")[2])
        self.pool = Pool(backend, str(device), backend.capacity, is_pinned=False)
        self.pinned = Pool(backend, str(device), memory_limit(), is_pinned=True)
        self.queue = CommandQueue(backend, str(device))
        self.foreign_queues: dict[int, CommandQueue] = {}  # by the driver's number for the stream


_INSTANCES: dict[str, Device] = {}
_found: dict[str, Sequence[Device] | str] = {}  # by kind: its devices, or why it has none
_inherited: set[Device] = set()
_opening = threading.RLock()


def device_named(name: str) -> Device:
    """The instance for a name that needs no check, because memory was found there."""
    if name not in _INSTANCES:
        device = object.__new__(Device)
        device._name, device._listing, device._context = name, None, None
        _INSTANCES.setdefault(name, device)
    return _INSTANCES[name]


CPU = device_named("cpu")
HOST_QUEUE = CommandQueue(HOST, "cpu")


def devices() -> list[Device]:
    """The devices that Restride can allocate on and copy to. The CPU comes first."""
    found = [devices_of(kind) for kind in _backends.KINDS]
    return [CPU, *(device for some in found if not isinstance(some, str) for device in some)]


def devices_of(kind: str) -> Sequence[Device] | str:
    """One back end's devices, or why it has none and what to install."""
    with _opening:
        if kind not in _found:
            try:
                listings = _backends.discover(kind)
            except UnavailableError as error:
                _found[kind] = str(error)
            else:
                _found[kind] = named = [device_named(f"{kind}:{i}") for i in range(len(listings))]
                for device, listing in zip(named, listings, strict=True):
                    device._listing = listing
        return _found[kind]


def as_device(device: object, operation: str) -> Device:
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(
            f"{operation}: a device is a restride.Device or a name such as 'cpu', not {device!r}"
        )
    known = _INSTANCES.get(device)
    if known is not None and (known is CPU or known._listing):
        return known
    kind = device.partition(":")[0]
    found = devices_of(kind) if kind in _backends.KINDS else ()
    if (known := _INSTANCES.get(device)) is not None and known._listing:
        return known
    names = ", ".join(repr(str(known)) for known in devices())
    why = f" ({kind}: {found})" if isinstance(found, str) else ""
    raise ValueError(f"{operation}: there is no device {device!r}; choose from {names}{why}")


def usable_device(device: object, operation: str) -> Device:
    """A device that Restride can allocate on, which that of a foreign tensor need not be."""
    found = as_device(device, operation)
    return found if found is CPU or found._listing else as_device(str(found), operation)


def context_of(device: Device) -> Context:
    """Opens a usable device other than the CPU, if this is its first use."""
    if device._context is None:
        if device in _inherited:
            raise forked_error(str(device))
        assert device._listing is not None
        with _opening:
            try:
                device._context = device._context or Context(device, device._listing.open())
            except DriverError as error:
                raise RuntimeError(
                    f"{device}: the driver cannot open it ({error}); check the driver, or choose "
                    "another device"
                ) from error
    return device._context


def first_open_gpu() -> int:
    """The lowest ordinal of those that Restride is using, or else 0. It calls no driver."""
    found = _found.get("cuda", ())
    gpus = () if isinstance(found, str) else found
    return next((ordinal for ordinal, gpu in enumerate(gpus) if gpu._context is not None), 0)


def _after_fork() -> None:
    # Listing is enough to start a driver's threads, which the child does not have.
    global _opening
    _opening = threading.RLock()
    for device in _INSTANCES.values():
        if device._listing is not None:
            _inherited.add(device)
            leak(device._context)
            device._context = None


os.register_at_fork(after_in_child=_after_fork)
