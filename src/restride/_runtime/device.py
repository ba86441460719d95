"""Devices: where memory is. Listing them opens none."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from restride import _platform
from restride._backends import registry
from restride._backends.contract import Backend, DriverError, Listing, UnavailableError
from restride._backends.cpu import HOST
from restride._backends.sharing import SharedBackend, Sharing
from restride._core import _native
from restride._core.locks import RLock
from restride._runtime.limits import memory_limit
from restride._runtime.pool import Pool
from restride._runtime.queue import CommandQueue, forked_error, leak, reap_all

HOST_TYPE = 1  # DLPack's number for plain host memory

# A Device, its name, or PyTorch's or JAX's device object.
DeviceLike: TypeAlias = "Device | str | object"


class MemoryStats(NamedTuple):
    """Bytes of Restride's pools: in use (allocated), and in use or kept for reuse (reserved)."""

    allocated: int = 0
    reserved: int = 0
    pinned_allocated: int = 0
    pinned_reserved: int = 0


class Device:
    """A place for memory: the CPU, or a GPU or another accelerator. Each name has one instance.

    Wherever Restride takes a device, its name will do as well. Naming a device does not open it.

    Parameters
    ----------
    name
        "cpu", "cuda:0", "opencl:0" and so on, or PyTorch's or JAX's device object.

    Raises
    ------
    ValueError
        If there is no such device. The message lists those that there are, and what to install.

    Examples
    --------
    >>> rs.Device("cpu") is rs.empty(3, "uint8").device
    True
    """

    __slots__ = ("_context", "_exported_type", "_listing", "_name", "_ordinal", "_sharing")
    _name: str
    _ordinal: int
    _sharing: Sharing | None  # if other libraries work on this device too
    _exported_type: int | None  # what DLPack calls its memory, if that can be exported
    _listing: Listing | None  # None for the host, and for a device that no back end has listed
    _context: "Context | None"

    def __new__(cls, name: DeviceLike) -> "Device":
        return as_device(name, "Device")

    def memory_stats(self) -> MemoryStats:
        """Reports how much memory Restride's pools hold for this device.

        Returns
        -------
        MemoryStats
            Bytes in use (`allocated`), and in use or kept for reuse (`reserved`). The two fields
            that start with `pinned_` say the same of the host memory that the device has pinned.
            The CPU's pool counts only blocks of 64 KiB and more.

        Examples
        --------
        >>> tensor = rs.empty(1 << 20, "uint8")
        >>> rs.Device("cpu").memory_stats().allocated >= tensor.nbytes
        True
        """
        if self is CPU:
            reap_all()
            return MemoryStats(*_native.pool_stats())
        if self._context is None:
            return MemoryStats()
        return MemoryStats(*self._context.pool.stats(), *self._context.pinned.stats())

    def trim(self) -> None:
        """Gives the memory that is kept for reuse back to the system. It waits for no copy.

        Examples
        --------
        >>> cpu = rs.Device("cpu")
        >>> rs.empty(1 << 20, "uint8").nbytes  # dropped at once, and kept for reuse
        1048576
        >>> before = cpu.memory_stats().reserved
        >>> cpu.trim()
        >>> cpu.memory_stats().reserved < before
        True
        """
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
        self.ordinal = device._ordinal
        self.pool = Pool(backend, str(device), backend.capacity, is_pinned=False)
        self.pinned = Pool(backend, str(device), memory_limit(), is_pinned=True)
        self.queue = CommandQueue(backend, str(device))
        self.foreign_queues: dict[int, CommandQueue] = {}  # by the driver's number for the stream
        self.lasting_queues: dict[int, CommandQueue] = {}  # by a handle that is never reused
        self.acting: set[CommandQueue] = set()  # others' streams with the default one's work
        self.unfenced: set[CommandQueue] = set()  # those with work that no event covers yet


_INSTANCES: dict[str, Device] = {}
_found: dict[str, Sequence[Device] | str] = {}  # by back end: its devices, or why it has none
_inherited: set[Device] = set()
_opening = RLock()


def device_named(name: str) -> Device:
    """The instance for a name that needs no check, because memory was found there."""
    if name not in _INSTANCES:
        device = object.__new__(Device)
        device._name, device._listing, device._context = name, None, None
        backend_name, _, ordinal = name.partition(":")
        device._ordinal, device._sharing = int(ordinal or 0), registry.SHARING.get(backend_name)
        device._exported_type = HOST_TYPE if name == "cpu" else None
        if device._sharing is not None:
            device._exported_type = device._sharing.DLPACK_TYPES[0]
        _INSTANCES.setdefault(name, device)
    return _INSTANCES[name]


CPU = device_named("cpu")
HOST_QUEUE = CommandQueue(HOST, "cpu")


def devices() -> list[Device]:
    """Lists the devices that Restride can allocate on and copy to. It opens none of them.

    Returns
    -------
    list of Device
        The CPU comes first. `restride info` says why a device is missing.

    Examples
    --------
    >>> rs.devices()[0]
    restride.Device('cpu')
    """
    found = [devices_of(name) for name in registry.BACKENDS]
    return [CPU, *(device for some in found if not isinstance(some, str) for device in some)]


def devices_of(backend_name: str) -> Sequence[Device] | str:
    """One back end's devices, or why it has none and what to install."""
    with _opening:
        if backend_name not in _found:
            try:
                listings = registry.discover(backend_name)
            except UnavailableError as error:
                _found[backend_name] = str(error)
            else:
                named = [device_named(f"{backend_name}:{i}") for i in range(len(listings))]
                for device, listing in zip(named, listings, strict=True):
                    device._listing = listing
                _found[backend_name] = named
        return _found[backend_name]


def as_device(device: DeviceLike, operation: str) -> Device:
    if isinstance(device, Device):
        return device
    name = device if isinstance(device, str) else _name_of(device, operation)
    known = _INSTANCES.get(name)
    if known is not None and (known is CPU or known._listing):
        return known
    backend_name = name.partition(":")[0]
    found = devices_of(backend_name) if backend_name in registry.BACKENDS else ()
    if (known := _INSTANCES.get(name)) is not None and known._listing:
        return known
    names = ", ".join(repr(str(known)) for known in devices())
    why = f" ({backend_name}: {found})" if isinstance(found, str) else ""
    raise ValueError(f"{operation}: there is no device {name!r}; choose from {names}{why}")


def _name_of(device: Any, operation: str) -> str:
    """For a framework's device object. Its class gives it away, so nothing is imported."""
    class_name = f"{str(type(device).__module__).partition('.')[0]}.{type(device).__name__}"
    if class_name == "torch.device":
        platform, ordinal = device.type, device.index
        if ordinal is None:
            # PyTorch's current device. Asking before PyTorch has started there would start it.
            module: Any = getattr(sys.modules["torch"], platform, None)
            ordinal = module.current_device() if getattr(module, "is_initialized", bool)() else 0
    elif class_name == "jaxlib.Device":
        if device.process_index != device.client.process_index():
            raise ValueError(
                f"{operation}: {device!r} belongs to another process; pass one of "
                "jax.local_devices()"
            )
        # Every vendor's platform is "gpu", and an `id` counts the devices of all processes.
        platform = str(device).partition(":")[0] if device.platform == "gpu" else device.platform
        ordinal = device.local_hardware_id
    else:
        raise TypeError(
            f"{operation}: a device is a restride.Device, a name such as 'cpu', or PyTorch's or "
            f"JAX's device object, not {device!r}"
        )
    return "cpu" if platform == "cpu" else f"{platform}:{ordinal}"


def usable_device(device: DeviceLike, operation: str) -> Device:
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


def open_contexts() -> list[Context]:
    return [context for device in _INSTANCES.copy().values() if (context := device._context)]


def shared_backend(holder: Context | CommandQueue) -> SharedBackend:
    """For a device that other libraries work on too."""
    return cast(SharedBackend, holder.backend)


def first_open_ordinal(backend_name: str) -> int:
    """The lowest of its devices that Restride is using, or else 0. It calls no driver."""
    found = _found.get(backend_name, ())
    listed = () if isinstance(found, str) else found
    return next((device._ordinal for device in listed if device._context is not None), 0)


def _after_fork() -> None:
    # Listing is enough to start a driver's threads, which the child does not have.
    global _opening
    _opening = RLock()
    for device in _INSTANCES.values():
        if device._listing is not None:
            _inherited.add(device)
            leak(device._context)
            device._context = None


_platform.at_fork(after_in_child=_after_fork)
