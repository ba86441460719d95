"""OpenCL 1.2 and later, through pyopencl. Each device has a context of its own."""

import atexit
import functools
import warnings
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from restride import _platform
from restride._backends import kernels
from restride._backends.backlog import Backlogs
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
from restride._core.locks import RLock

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
_building, _allocating = RLock(), RLock()


@atexit.register
def _shut_threads_out() -> None:
    """A daemon thread that is inside pyopencl when Python ends would abort the process."""
    _building.acquire()
    _allocating.acquire()


_platform.at_fork(after_in_child=lambda: atexit.unregister(_shut_threads_out))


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


class _Queue(cl.CommandQueue):  # type: ignore[misc]
    thread: int | None = None

    def __init__(self, context: Any, properties: int = 0) -> None:
        super().__init__(context, properties=properties)
        self.backlog: deque[Callable[[], bool]] = deque()


class _LateFence:
    """For a command that has joined a backlog. Any other's fence is just its event."""

    __slots__ = ("error", "event", "is_issued")

    def __init__(self) -> None:
        self.event: Any = None
        self.error: DriverError | None = None
        self.is_issued = False


class _Kernel(NamedTuple):
    """A kernel holds its arguments, and a backlog is drained beside other launches. So two."""

    at_once: Any
    late: Any
    most_threads: int  # in a group


_backlogs = Backlogs()


class OpenCL(Backend):
    """Every command is flushed: a driver may otherwise sit on it while its fence is polled."""

    dlpack_type = 4
    runs_kernels = True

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
        self._most_threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
        self._mapping_queue = self.new_queue()  # never stalled, so that pinning cannot block
        self._programs: dict[Hashable, Any] = {}
        self._kernels: dict[tuple[Hashable, str], _Kernel] = {}
        self._unseen: dict[int, Any] = {}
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
            with _allocating:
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
            with _allocating:
                mapping.release(self._mapping_queue).wait()
        memory.buffer.release()

    # Queues

    def new_queue(self) -> Queue:
        try:
            return _Queue(self.context)
        except cl.Error as error:
            raise DriverError(str(error)) from error

    def record(self, queue: Queue) -> Fence:
        return _enqueue(cl.enqueue_marker, (queue,))

    def hold(self, queue: Queue) -> Callable[[], None]:
        # Not by a user event: a flush behind one may block until it is set.
        return _backlogs.hold(queue)

    def follow(self, queue: Queue, fence: Fence, owner: Queues) -> bool:
        if not self.can_read(owner):
            return False

        def take_turn() -> bool:
            if type(fence) is _LateFence and not fence.is_issued:
                return False
            try:
                self._follow_now(queue, _event_of(fence))
            except DriverError:
                self.wait(fence)  # nobody is there to hear of the refusal
            return True

        if queue.backlog or (type(fence) is _LateFence and not fence.is_issued):
            _backlogs.add(queue, take_turn)
        else:
            self._follow_now(queue, _event_of(fence))
        return True

    def _follow_now(self, queue: Queue, event: Any) -> None:
        # PoCL never starts a command that waits for an event which has already failed.
        if event is not None and event.get_info(_STATUS) > _COMPLETE:
            self._keep(_issue(cl.enqueue_barrier, (queue, [event])))

    def _keep(self, event: Any) -> None:
        """For an event that the caller never sees. PoCL aborts if one fails after its release."""
        if len(self._unseen) >= self._most_unseen:
            for key, kept in self._unseen.copy().items():  # a backlog's thread may be here too
                if kept.get_info(_STATUS) <= _COMPLETE:
                    self._unseen.pop(key, None)
            self._most_unseen = 2 * len(self._unseen) + 16
        self._unseen[id(event)] = event

    def poll(self, fence: Fence) -> bool:
        if type(fence) is _LateFence:
            if not fence.is_issued:
                _backlogs.resume()
                return False
            is_done = fence.event is None or self.poll(fence.event)
            if is_done and fence.error is not None:
                raise fence.error
            return is_done
        status: int = fence.get_info(_STATUS)
        if status < 0:
            name = cl.status_code.to_string(status, "%d")
            raise DriverError(f"OpenCL ended it with status {name}")
        return not status

    def wait(self, fence: Fence) -> None:
        if type(fence) is _LateFence:
            _backlogs.wait_until_issued(fence)
        if (event := _event_of(fence)) is not None:
            with suppress(cl.Error):
                event.wait()

    # The device's clock

    def new_clock_queue(self) -> Queue:
        return _Queue(self.context, cl.command_queue_properties.PROFILING_ENABLE)

    def stamp(self, queue: Queue, after: list[Fence]) -> Fence:
        def command(queue: Queue) -> Any:
            self._keep(event := cl.enqueue_marker(queue))
            return event

        for fence in after:
            self.follow(queue, fence, self)
        return _enqueue(command, (queue,))

    def seconds_between(self, first: Fence, last: Fence) -> float:
        self.wait(last)
        try:
            start, end = _event_of(first).profile.end, _event_of(last).profile.end
        except (cl.Error, AttributeError):  # the second: the driver refused a late stamp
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
        plan = functools.partial(kernels.plan_copy, shape, dst, src, options, factors=factors)
        return self.prepare_kernels(plan)

    def prepare_kernels(self, plan: Callable[..., Any]) -> Program:
        is_cpu, most_threads = self._tunes_for_cpu, self._most_threads
        while True:
            launches = plan(is_cpu=is_cpu, most_threads=most_threads)
            built = [
                (self._kernels.get((each.program, each.kernel)) or self._build(each), each)
                for each in launches
            ]
            # A kernel with many registers allows fewer threads than its device does.
            too_few = [k.most_threads for k, launch in built if k.most_threads < launch.group_size]
            if not too_few:
                break
            most_threads = min(too_few)
        return [
            (
                kernel,
                self._constant(each.walk),
                (each.groups * each.group_size,),
                (each.group_size,),
            )
            for kernel, each in built
        ]

    def _build(self, launch: kernels.Launch) -> _Kernel:
        with _building:
            try:
                if launch.program not in self._programs:
                    program = cl.Program(
                        self.context, kernels.source(launch.program, **self._arithmetic)
                    )
                    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                        self._programs[launch.program] = program.build()
                program = self._programs[launch.program]
                at_once, late = (cl.Kernel(program, launch.kernel) for _ in range(2))
                kernel = _Kernel(at_once, late, self._most_threads_of(at_once))
            except cl.Error as error:
                raise DriverError(f"a kernel did not build: {error}") from error
            return self._kernels.setdefault((launch.program, launch.kernel), kernel)

    def _most_threads_of(self, kernel: Any) -> int:
        question = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return max(int(kernel.get_work_group_info(question, self.context.devices[0])), 1)

    def _constant(self, contents: bytes) -> Buffer:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        try:
            with _allocating:
                return cl.Buffer(self.context, flags, hostbuf=contents)
        except cl.Error as error:
            raise DriverError(str(error)) from error

    def launch(
        self, queue: Queue, program: Program, buffers: tuple[Buffer, ...], offsets: tuple[int, ...]
    ) -> Fence:
        arguments = queue, program, buffers, kernels.pack_offsets(offsets)
        if queue.backlog:
            return _defer(self._launch_all, (*arguments, True))
        return _issue(self._launch_all, (*arguments, False))

    def _launch_all(
        self,
        queue: Queue,
        program: Program,
        buffers: tuple[Buffer, ...],
        offsets: bytes,
        is_late: bool,
    ) -> Any:
        event, count, numbered = None, len(buffers), sum(enumerate(buffers), ())
        for both, walk, global_size, group_size in program:
            if event is not None:
                self._keep(event)
            kernel = both.late if is_late else both.at_once
            # `set_arg` would try other types first, each at the cost of a C++ exception.
            kernel._set_arg_multi((*numbered, count, walk))
            kernel._set_arg_buf(count + 1, offsets)
            event = cl.enqueue_nd_range_kernel(queue, kernel, global_size, group_size)
        return event


def _event_of(fence: Fence) -> Any:
    return fence.event if type(fence) is _LateFence else fence


def _enqueue(command: Callable[..., Any], arguments: tuple[Any, ...], is_due: bool = False) -> Any:
    """The first argument is the queue. A command that `is_due` does not join its backlog."""
    queue = arguments[0]
    if queue.backlog and not is_due:
        return _defer(command, arguments)
    try:
        # After a plain call, Ctrl-C could drop the result. The destructor of a transfer's event
        # waits for it, and holds the GIL meanwhile.
        (event,) = starmap(command, (arguments,))
        queue.flush()
    except cl.Error as error:
        raise DriverError(str(error)) from error
    return event


def _issue(command: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return _enqueue(command, arguments, True)


def _defer(command: Callable[..., Any], arguments: tuple[Any, ...]) -> _LateFence:
    fence = _LateFence()

    def take_turn() -> bool:
        if not fence.is_issued:
            try:
                fence.event = _issue(command, arguments)
            except DriverError as error:
                fence.error = error
                with suppress(DriverError):  # what follows relies on it for earlier commands
                    fence.event = _issue(cl.enqueue_marker, arguments[:1])
            fence.is_issued = True
        return True

    _backlogs.add(arguments[0], take_turn)
    return fence
