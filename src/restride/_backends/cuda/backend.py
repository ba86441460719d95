"""One GPU's memory, copies and kernels."""

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from restride._backends import kernels
from restride._backends.contract import (
    Backend,
    Bytes,
    DriverError,
    Listing,
    Memory,
    Placement,
    UnavailableError,
)
from restride._backends.cuda import compiler, driver
from restride._backends.cuda.driver import Status, check, cu
from restride._backends.cuda.queues import CudaQueues, Fence, Queue
from restride._backends.cuda.sharing import DLPACK_TYPES
from restride._backends.sharing import BoundCommand, Location
from restride._core import _native
from restride._core.cast import CastOptions
from restride._core.layout import Shape
from restride._core.locks import RLock

_Attribute = cu.CUdevice_attribute


def discover() -> list[Listing]:
    version, listings = driver.start(), []
    try:
        for ordinal in range(check(cu.cuDeviceGetCount())):
            device = check(cu.cuDeviceGet(ordinal))
            name = check(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
            gibibytes = check(cu.cuDeviceTotalMem(device)) / 2**30
            description = f"{name}, sm_{_architecture(device)}, {gibibytes:.1f} GiB"
            listings.append(Listing(description, functools.partial(Cuda, ordinal, device, version)))
    except DriverError as error:
        raise UnavailableError(
            f"NVIDIA's driver cannot list its GPUs ({error}); check that `nvidia-smi` works"
        ) from None
    if not listings:
        raise UnavailableError("NVIDIA's driver lists no GPU; check CUDA_VISIBLE_DEVICES")
    return listings


def _architecture(device: Any) -> int:
    major, minor = (
        int(check(cu.cuDeviceGetAttribute(attribute, device)))
        for attribute in (
            _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return 10 * major + minor


class _Launch(NamedTuple):
    kernel: int
    groups: int
    group_size: int
    walk: bytes


_Program = tuple[_Launch, ...]


class Cuda(CudaQueues):
    """A buffer is an address. The primary context is kept for good: others may be using it."""

    dlpack_type = DLPACK_TYPES[0]
    is_cpu = False
    has_consumers = runs_kernels = True

    def __init__(self, ordinal: int, device: Any, driver_version: int) -> None:
        super().__init__(check(cu.cuDevicePrimaryCtxRetain(device)), driver_version)
        self._ordinal, self._device = ordinal, device
        self.capacity: int = check(cu.cuDeviceTotalMem(device))
        self._peers: dict[Cuda, bool] = {self: True}
        self._building = RLock()
        self._programs: dict[Hashable, Any] = {}
        self._kernels: dict[tuple[Hashable, str], Any] = {}

    # Memory

    def allocate(self, nbytes: int, is_pinned: bool) -> Memory:
        if is_pinned:
            result = self.call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE)
        else:
            result = self.call(cu.cuMemAlloc, nbytes)
        if result[0] == Status.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the driver has no more; other libraries may be caching it")
        address = int(check(result))
        if not is_pinned:
            return Memory(address, address)
        return Memory(address, address, np.frombuffer(_bytes_at(address, nbytes), np.uint8))

    def free(self, memory: Memory) -> None:
        # It fails only if the context is lost, and the memory with it.
        self.call(cu.cuMemFree if memory.array is None else cu.cuMemFreeHost, memory.address)

    def is_page_locked(self, address: int, nbytes: int) -> bool:
        try:
            return bool(address + nbytes <= self.run(driver.pinned_end, address))
        except DriverError:
            return False

    def check_location(self, location: Location, operation: str) -> None:
        """A kernel that touched another context's memory would end the process's use of CUDA."""
        if location.context in (0, int(self.context)):
            return
        if location.ordinal != self._ordinal:
            raise ValueError(
                f"{operation}: the array says that it is on cuda:{self._ordinal}, but its pointer "
                f"is on cuda:{location.ordinal}; report this to the library that made it"
            )
        raise ValueError(
            f"{operation}: the array belongs to a CUDA context other than the primary one of "
            f"cuda:{self._ordinal}; make it under the primary context (in PyCUDA, import "
            "pycuda.autoprimaryctx)"
        )

    # Copies. With unified addresses one call serves them all, managed and mapped memory included.

    def upload(self, queue: Queue, dst: int, offset: int, src: Bytes) -> Fence:
        return self.enqueue(queue, cu.cuMemcpyAsync, (dst + offset, _address_of(src), src.nbytes))

    def download(self, queue: Queue, dst: Bytes, src: int, offset: int) -> Fence:
        return self.enqueue(queue, cu.cuMemcpyAsync, (_address_of(dst), src + offset, dst.nbytes))

    def can_read(self, other: Backend) -> bool:
        if not isinstance(other, Cuda):
            return False
        if other not in self._peers:
            status, is_peer = cu.cuDeviceCanAccessPeer(self._device, other._device)
            if not status and is_peer:
                status = self.call(cu.cuCtxEnablePeerAccess, other.context, 0)[0]
            is_enabled = not status or status == Status.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
            self._peers[other] = bool(is_peer) and is_enabled
        return self._peers[other]

    def copy(
        self,
        queue: Queue,
        dst: int,
        dst_offset: int,
        src: int,
        src_offset: int,
        nbytes: int,
        origin: Backend | None = None,
    ) -> Fence:
        dst, src = dst + dst_offset, src + src_offset
        if not isinstance(origin, Cuda):
            return self.enqueue(queue, cu.cuMemcpyAsync, (dst, src, nbytes))
        # Unlike the plain copy, this reaches memory that a pool has mapped for one device only.
        arguments = (dst, self.context, src, origin.context, nbytes)
        return self.enqueue(queue, cu.cuMemcpyPeerAsync, arguments)

    def bind_copy(self, dst_offset: int, src_offset: int, nbytes: int) -> BoundCommand:
        return dst_offset, src_offset, nbytes

    # Kernels

    def prepare(
        self,
        shape: Shape,
        dst: Placement,
        src: Placement,
        options: CastOptions,
        *factors: Placement,
    ) -> _Program:
        plan = functools.partial(kernels.plan_copy, shape, dst, src, options, factors=factors)
        return self.prepare_kernels(plan)

    def prepare_kernels(self, plan: Callable[..., Any]) -> _Program:
        program = []
        for launch in plan(is_cpu=False, most_threads=kernels.GROUP_SIZE):
            kernel = self._kernels.get((launch.program, launch.kernel)) or self._build(launch)
            program.append(_Launch(int(kernel), launch.groups, launch.group_size, launch.walk))
        return tuple(program)

    def _build(self, launch: kernels.Launch) -> Any:
        with self._building:
            if launch.program not in self._programs:
                image = compiler.build(kernels.source(launch.program), _architecture(self._device))
                self._programs[launch.program] = check(self.call(cu.cuModuleLoadData, image))
            module = self._programs[launch.program]
            kernel = check(self.call(cu.cuModuleGetFunction, module, launch.kernel.encode()))
            return self._kernels.setdefault((launch.program, launch.kernel), kernel)

    def launch(
        self,
        queue: Queue,
        program: _Program,
        buffers: tuple[int, ...],
        offsets: tuple[int, ...],
    ) -> Fence:
        return self.enqueue(queue, _launch_all, (program, buffers, offsets))

    def bind_launch(self, program: _Program, factors: tuple[int, ...]) -> BoundCommand:
        return program, kernels.pack_offsets((0, 0, *factors))


def _launch_all(
    program: _Program, buffers: tuple[int, ...], offsets: tuple[int, ...], stream: Any
) -> tuple[Any, ...]:
    status = _native.cuda_launch(program, buffers, kernels.pack_offsets(offsets), int(stream))
    return (status and driver.status_of(status),)


def _bytes_at(address: int, nbytes: int) -> Any:
    return (ctypes.c_uint8 * nbytes).from_address(address)


def _address_of(array: Bytes) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
