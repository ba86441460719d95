"""OpenCL 1.2 and later, through pyopencl. Each device has a context of its own."""

import atexit
import functools
import operator
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np

from restride._backends import kernels
from restride._backends.contract import (
    Backend,
    Buffer,
    Bytes,
    DriverError,
    Fence,
    Listing,
    Memory,
    Placement,
    Program,
    Queue,
    Queues,
    Region,
    UnavailableError,
)
from restride._core.cast import CastOptions
from restride._core.layout import Shape

try:
    import pyopencl as cl
except ImportError as error:
    raise UnavailableError(
        f"pyopencl cannot be imported ({error}); run `pip install pyopencl`"
    ) from None

_BYTE = np.dtype(np.uint8)
_COMPLETE = cl.command_execution_status.COMPLETE
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
# `enqueue_copy` takes longer to choose between these than the driver takes to run them.
_write, _read = cl._cl._enqueue_write_buffer, cl._cl._enqueue_read_buffer
_copy = cl._cl._enqueue_copy_buffer

# Held around the calls that release the GIL and take no queue. The runtime guards the others.
_building, _mapping = threading.RLock(), threading.RLock()


@atexit.register
def _shut_threads_out() -> None:
    """A daemon thread that is inside pyopencl when Python ends would abort the process."""
    _building.acquire()
    _mapping.acquire()


os.register_at_fork(after_in_child=lambda: atexit.unregister(_shut_threads_out))


def discover() -> list[Listing]:
    found = []
    with suppress(cl.Error):  # the loader reports "no platform" as an error
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # and so does a driver whose hardware is absent
                found += platform.get_devices()
    if not found:
        raise UnavailableError(
            "no OpenCL driver lists a device; install your GPU's driver, or for the CPU "
            "Debian's pocl-opencl-icd"
        )
    return [
        Listing(
            f"{device.name.strip()}, {device.global_mem_size / 2**30:.1f} GiB",
            functools.partial(_open, device),
        )
        for device in found
    ]


def _open(device: Any) -> Backend:
    try:
        return OpenCL(cl.Context([device]))
    except cl.Error as error:
        raise DriverError(str(error)) from error


class OpenCL:
    """Every command is flushed: a driver may otherwise sit on it while its fence is polled."""

    dlpack_type = 4
    has_consumers = False  # no other library has our context

    def __init__(self, context: Any) -> None:
        self.context = context
        (device,) = context.devices
        self.capacity: int = device.global_mem_size
        self.is_cpu = self._tunes_for_cpu = bool(device.type & cl.device_type.CPU)
        self._arithmetic = {
            "has_float64": "cl_khr_fp64" in device.extensions.split(),
            "has_subnormals": bool(device.single_fp_config & cl.device_fp_config.DENORM),
        }
        self._largest_buffer = device.max_mem_alloc_size
        self._mapping_queue = self.new_queue()  # never stalled, so that pinning cannot block
        self._programs: dict[Hashable, Any] = {}
        self._kernels: dict[tuple[Hashable, str], Any] = {}
        self._unseen: list[Fence] = []
        self._most_unseen = 0

    # Memory

    def allocate(self, nbytes: int, is_pinned: bool) -> Memory:
        if nbytes > self._largest_buffer:
            raise MemoryError(f"the driver's largest buffer has {self._largest_buffer:,} bytes")
        try:
            if not is_pinned:
                return Memory(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes))
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
            buffer = cl.Buffer(self.context, flags, nbytes)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            with _mapping:
                array, _ = cl.enqueue_map_buffer(
                    self._mapping_queue, buffer, access, 0, (nbytes,), np.uint8
                )
        except cl.Error as error:
            is_full = isinstance(error, cl.MemoryError) or error.what.is_out_of_memory()
            raise (MemoryError if is_full else DriverError)(str(error)) from error
        return Memory(buffer, array.ctypes.data, array)

    def free(self, memory: Memory) -> None:
        if memory.array is not None:
            mapping: Any = memory.array.base
            with _mapping:
                mapping.release(self._mapping_queue).wait()
        memory.buffer.release()

    def record_consumers(self) -> None:
        return None

    def is_page_locked(self, address: int, nbytes: int) -> bool:
        return False

    # Queues

    def new_queue(self) -> Queue:
        try:
            return cl.CommandQueue(self.context)
        except cl.Error as error:
            raise DriverError(str(error)) from error

    def record(self, queue: Queue) -> Fence:
        return _enqueue(cl.enqueue_marker, (queue,))

    def hold(self, queue: Queue) -> Callable[[], None]:
        gate = cl.UserEvent(self.context)

        def release() -> None:
            with suppress(cl.Error):  # after Ctrl-C it may be called twice
                gate.set_status(_COMPLETE)

        try:
            self._keep(_enqueue(cl.enqueue_barrier, (queue, [gate])))
        except BaseException:  # Ctrl-C here must not stall the queue for ever
            release()
            raise
        return release

    def follow(self, queue: Queue, fence: Fence, owner: Queues) -> bool:
        if not self.can_read(owner):
            return False
        # PoCL never starts a command that waits for an event which has already failed.
        if fence.get_info(_STATUS) > _COMPLETE:
            self._keep(_enqueue(cl.enqueue_barrier, (queue, [fence])))
        return True

    def _keep(self, fence: Fence) -> None:
        """For a fence that the caller never sees. PoCL aborts if one fails after its release."""
        if len(self._unseen) >= self._most_unseen:
            self._unseen = [kept for kept in self._unseen if kept.get_info(_STATUS) > _COMPLETE]
            self._most_unseen = 2 * len(self._unseen) + 16
        self._unseen.append(fence)

    def poll(self, fence: Fence) -> bool:
        status: int = fence.get_info(_STATUS)
        if status < 0:
            name = cl.status_code.to_string(status, "%d")
            raise DriverError(f"OpenCL ended it with status {name}")
        return not status

    def wait(self, fence: Fence) -> None:
        with suppress(cl.Error):
            fence.wait()

    # The device's clock

    def new_clock_queue(self) -> Queue:
        return cl.CommandQueue(
            self.context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )

    def stamp(self, queue: Queue, after: list[Fence]) -> Fence:
        pending = [fence for fence in after if fence.get_info(_STATUS) > _COMPLETE]  # as `follow`
        fence = _enqueue(cl.enqueue_marker, (queue, pending))
        self._keep(fence)
        return fence

    def seconds_between(self, first: Fence, last: Fence) -> float:
        try:
            last.wait()
            start, end = first.profile.end, last.profile.end
        except cl.Error:
            return -1
        return float(end - start) / 1e9 if start else -1

    # Copies

    def upload(self, queue: Queue, dst: Buffer, offset: int, src: Bytes) -> Fence:
        return _enqueue(_write, (queue, dst, src, offset, None, False))

    def download(self, queue: Queue, dst: Bytes, src: Buffer, offset: int) -> Fence:
        return _enqueue(_read, (queue, src, dst, offset, None, False))

    def map(self, queue: Queue, regions: list[Region], mapped: list[Bytes]) -> Fence:
        def command(queue: Queue) -> Fence:
            for buffer, offset, nbytes, is_written in regions:
                access = cl.map_flags.WRITE if is_written else cl.map_flags.READ
                # A tuple as the shape would be recognised only after a C++ exception.
                array, fence = cl.enqueue_map_buffer(
                    queue, buffer, access, offset, nbytes, _BYTE, is_blocking=False
                )
                mapped.append(array)
                self._keep(fence)
            return fence

        return _enqueue(command, (queue,))

    def unmap(self, queue: Queue, mapped: list[Any]) -> Fence:
        def command(queue: Queue) -> Fence:
            for array in mapped:
                self._keep(fence := array.base.release(queue))
            return fence

        return _enqueue(command, (queue,))

    def can_read(self, other: Queues) -> bool:
        return isinstance(other, OpenCL) and other.context is self.context

    def copy(
        self,
        queue: Queue,
        dst: Buffer,
        dst_offset: int,
        src: Buffer,
        src_offset: int,
        nbytes: int,
        origin: Backend | None = None,
    ) -> Fence:
        return _enqueue(_copy, (queue, src, dst, nbytes, src_offset, dst_offset))

    def prepare(
        self,
        shape: Shape,
        dst: Placement,
        src: Placement,
        options: CastOptions,
        *factors: Placement,
    ) -> Program:
        launches = kernels.plan_copy(
            shape, dst, src, options, is_cpu=self._tunes_for_cpu, factors=factors
        )
        return [
            (
                self._kernels.get((launch.program, launch.kernel)) or self._build(launch),
                launch.arguments,
                tuple(map(operator.mul, launch.groups, launch.group_size)),
                launch.group_size,
            )
            for launch in launches
        ]

    def _build(self, launch: kernels.Launch) -> Any:
        with _building:
            try:
                if launch.program not in self._programs:
                    program = cl.Program(
                        self.context, kernels.source(launch.program, **self._arithmetic)
                    )
                    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                        self._programs[launch.program] = program.build()
                kernel = cl.Kernel(self._programs[launch.program], launch.kernel)
            except cl.Error as error:
                raise DriverError(f"a kernel did not build: {error}") from error
            return self._kernels.setdefault((launch.program, launch.kernel), kernel)

    def launch(
        self, queue: Queue, program: Program, buffers: tuple[Buffer, ...], offsets: tuple[int, ...]
    ) -> Fence:
        fence, numbered = None, sum(enumerate(buffers), ())
        starts = kernels.pack_offsets(offsets)
        for kernel, arguments, global_size, group_size in program:
            if fence is not None:
                self._keep(fence)
            # Left to `set_arg`, a NumPy scalar is recognised only after two C++ exceptions.
            kernel._set_arg_multi(numbered)
            for index, argument in enumerate((*arguments, starts), len(buffers)):
                kernel._set_arg_buf(index, argument)
            fence = _enqueue(cl.enqueue_nd_range_kernel, (queue, kernel, global_size, group_size))
        return fence


def _enqueue(command: Callable[..., Fence], arguments: tuple[Any, ...]) -> Fence:
    """The first argument is the queue."""
    try:
        # After a plain call, Ctrl-C could drop the result. The destructor of a transfer's fence
        # waits with the GIL, so a host thread that the transfer follows would never run.
        (fence,) = starmap(command, (arguments,))
        arguments[0].flush()
    except cl.Error as error:
        raise DriverError(str(error)) from error
    return fence
