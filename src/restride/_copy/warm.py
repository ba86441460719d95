"""Small calls on a device that come again, prepared once so that they skip describing and planning.

Native code finds them by a key of the arrays' layouts and the options. A call is prepared after it
has succeeded twice in the general way, so nothing here checks an argument or words an error. A
prepared call gives None, having written nothing, wherever there is more to do than to queue one
command. The executor then takes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from restride import _platform
from restride._backends.contract import BUFFER_ALIGNMENT, Buffer
from restride._copy import allocation
from restride._copy.aliases import reach_of
from restride._copy.description import Copy
from restride._copy.plan import Plan, plan_copy
from restride._copy.steps import launch_arguments
from restride._core import _native
from restride._core._native import (
    Loan,
    TensorBase,
    borrow,
    copy_if_plain,
    make_tensor,
    submit_if_plain,
)
from restride._core.dtypes import is_engine_dtype
from restride._core.layout import order_of
from restride._core.views import relaid
from restride._interop.frameworks.adapter import Framework
from restride._runtime import external
from restride._runtime.device import CPU, Context, Device, context_of, shared_backend
from restride._runtime.queue import CommandQueue
from restride._runtime.storage import new_storage
from restride._runtime.stream import Stream, default_queue, default_streams

# It takes dst, src, the call's stream, and what keeps PyTorch's memory alive. A PyTorch tensor on a
# GPU comes as its address, rounded down to BUFFER_ALIGNMENT. It gives an Event or a new array.
Prepared: TypeAlias = Callable[[Any, Any, Any, Any], Any]

_MOST_CALLS = 1024
MOST_STAGED_BYTES = 64 << 10  # beyond, the general way's fixed cost is less than the packing
_LONGEST_FLIGHT = allocation.QUEUE_BYTES // MOST_STAGED_BYTES  # so staging stays within its share

_seen: set[bytes] = set()


class Sample(NamedTuple):
    """A call that has succeeded. Only the layouts, devices and options of its copy are kept."""

    copy: Copy  # `is_new` if the call made dst
    is_blocking: bool
    framework: Framework | None  # whose arrays those on the device are, unless they are Tensors


def note(
    dst: object, src: object, options: tuple[Any, ...], sample: Callable[[], Sample | None]
) -> None:
    """After a call has succeeded. `dst` is None if it makes a new array."""
    key = _native.key_of_call(dst, src, options)
    if key is None or key in _native.warm_calls:
        return
    if len(_seen) >= _MOST_CALLS:
        _seen.clear()
    if key not in _seen:
        _seen.add(key)
        return
    parts = [part for each in options for part in (each if type(each) in (tuple, list) else [each])]
    found = sample() if all(map(_is_constant, parts)) else None
    prepared = found and _prepare(found)
    if prepared is not None:
        vars(prepared)["options"] = parts  # the key has their addresses
    if len(_native.warm_calls) >= _MOST_CALLS:
        _native.warm_calls.clear()
    if key == _native.key_of_call(dst, src, options):  # another thread may have reshaped one
        _native.warm_calls[key] = prepared


def forget() -> None:
    _seen.clear()
    _native.warm_calls.clear()


_platform.at_fork(after_in_child=forget)


def _is_constant(option: object) -> bool:
    is_pytorchs_dtype = (type(option).__module__, type(option).__name__) == ("torch", "dtype")
    plain = None | str | int | float | np.number | np.bool_ | np.dtype | type | Device
    return is_pytorchs_dtype or isinstance(option, plain)


def _prepare(sample: Sample) -> Prepared | None:
    (dst, src, cast, is_new), is_blocking, framework = sample
    to, origin = dst._storage.device, src._storage.device
    if not (dst.nbytes and is_engine_dtype(dst.dtype) and is_engine_dtype(src.dtype)):
        return None
    if (src.dtype.kind == "c") > (dst.dtype.kind == "c"):  # it may warn
        return None
    if any(factor.ndim for factor in cast.factors):
        return None
    cast = cast.fitted(src.dtype, dst.dtype, dst.shape, "copy")
    copy = Copy(dst, src, cast, is_new)
    route: Any = "upload" if origin is CPU else "download" if to is CPU else "within"
    if (to is origin) != (route == "within"):
        return None
    layouts = (dst.shape, dst.strides, dst.dtype), (src.shape, src.strides, src.dtype)
    shapes = tuple(factor.shape for factor in cast.factors)
    plan = plan_copy.__wrapped__(*layouts, route, "staged", cast.options.saturate, shapes)
    is_small = plan.payload.nbytes <= MOST_STAGED_BYTES and plan.payload.shape == dst.shape
    if route != "within" and (len(plan.steps) != 2 or cast.factors or not is_small):
        return None
    if route == "download" and (framework is not None or not is_blocking):
        return None
    context = context_of(origin if to is CPU else to)
    if framework is not None:
        return _as_its_operation(context, framework, plan, copy)
    way = {"within": _within, "upload": _upload, "download": _download}[route]
    prepared = way(context, plan, copy)
    return _into_new(prepared, dst, to) if is_new else prepared


# Tensors


def _queue_for(stream: object, context: Context) -> CommandQueue | None:
    queue = stream._queue if type(stream) is Stream else default_queue() or context.queue
    is_known = stream is None or type(stream) is Stream
    return queue if is_known and queue.backend is context.backend else None


def _launch_parts(context: Context, plan: Plan, copy: Copy) -> tuple[Any, tuple[int, ...]]:
    """The program, and the arguments that stand for its factors."""
    if plan.src_strides is not None:
        copy = copy._replace(src=relaid(copy.src, plan.payload.shape, plan.src_strides))
    program, _, offsets = launch_arguments(context.queue, copy)
    return program, offsets[2:]


def _within(context: Context, plan: Plan, copy: Copy) -> Prepared:
    backend, own, poll, nbytes = (
        context.backend,
        context.queue,
        context.backend.poll,
        copy.dst.nbytes,
    )
    is_move = plan.steps[0].name == "move"
    program, factors = (None, ()) if is_move else _launch_parts(context, plan, copy)
    command = backend.copy if is_move else backend.launch
    dst_rest, src_rest = (x._offset % BUFFER_ALIGNMENT for x in copy[:2])

    def within(dst: Any, src: Any, stream: object, _: object) -> Any:
        queue = own if stream is None and not default_streams else _queue_for(stream, context)
        target, source = dst._storage, src._storage
        arguments: tuple[Any, ...]
        if is_move:
            arguments = target.buffer, dst._offset, source.buffer, src._offset, nbytes
        else:
            offsets = (dst._offset - dst_rest, src._offset - src_rest, *factors)
            arguments = program, (target.buffer, source.buffer), offsets
        return queue and submit_if_plain(queue, poll, command, arguments, target, source, None)

    return within


def _on_host(array: Any, writes: bool) -> Any:
    """What the engine takes for a host array. None while it has work queued, or has failed."""
    if not isinstance(array, TensorBase):
        return array
    storage = array._storage
    if storage.pending is not None and (not storage.is_ready or storage.has_failed):
        return None
    return None if writes and storage.origin is not None else _native.unguarded_ndarray(array)


def _stager(context: Context, plan: Plan) -> Callable[[], Loan]:
    """What takes more staging from the pool. That then comes back to a shelf, for `borrow`.

    The value of a loan is its bytes, the payload in them, their address, and their block.
    """
    (shape, strides, dtype, _, nbytes), pool = plan.payload, context.pinned

    def stage() -> Loan:
        block = pool.take(nbytes, "copy")
        raw = ndarray(nbytes, np.uint8, block.memory.array)
        parts = raw, ndarray(shape, dtype, raw, 0, strides), block.memory.address, block
        return Loan(parts, pool.shelf_for(stage, nbytes))

    return stage


def _options_of(copy: Copy) -> tuple[bool, str]:
    saturate, is_nearest = copy.cast.options
    return saturate, "nearest" if is_nearest else "trunc"


def _upload(context: Context, plan: Plan, copy: Copy) -> Prepared:
    own, poll, command = context.queue, context.backend.poll, context.backend.upload
    shelves, stage = context.pinned.shelves, _stager(context, plan)
    saturate, rounding = _options_of(copy)

    def upload(dst: Any, src: Any, stream: object, _: object) -> Any:
        queue = own if stream is None and not default_streams else _queue_for(stream, context)
        if queue is None or len(queue._flight) > _LONGEST_FLIGHT:
            return None
        parts = (loan := borrow(shelves, stage) or stage()).value
        array = src if type(src) is ndarray else _on_host(src, False)
        if not copy_if_plain(parts[1], array, "unsafe", saturate, rounding, None, None):
            return None
        target = dst._storage
        arguments = target.buffer, dst._offset, parts[0]
        return submit_if_plain(queue, poll, command, arguments, target, None, loan)

    return upload


def _download(context: Context, plan: Plan, copy: Copy) -> Prepared:
    poll, command = context.backend.poll, context.backend.download
    shelves, stage = context.pinned.shelves, _stager(context, plan)
    options = "unsafe", *_options_of(copy), None, None

    def download(dst: Any, src: Any, stream: object, _: object) -> Any:
        queue = _queue_for(stream, context)
        if queue is None or (array := _on_host(dst, True)) is None:
            return None
        raw, payload, *_ = (loan := borrow(shelves, stage) or stage()).value
        arguments = raw, src._storage.buffer, src._offset
        event = submit_if_plain(queue, poll, command, arguments, None, src._storage, loan)
        if event is None:
            return None
        event.wait()
        return event if copy_if_plain(array, payload, *options) else None

    return download


def _into_new(fill: Prepared, like: TensorBase, device: Device) -> Prepared:
    shape, strides, dtype, nbytes = like.shape, like.strides, like.dtype, like.nbytes
    order, context = order_of(shape, strides), None if device is CPU else context_of(device)

    def into_new(_: object, src: Any, stream: object, kept: object) -> Any:
        try:
            if context is None:
                result = allocation.allocate(shape, dtype, order, CPU, "to")
            else:
                storage = new_storage(context, nbytes, "to", False)
                result = make_tensor(storage, dtype, shape, strides, 0, False)
        except MemoryError:
            return None  # the general way names the operation
        return fill(result, src, stream, kept) and result

    return into_new


# A library's own arrays. The copy runs on its current stream, which orders it with their work.


def _as_its_operation(context: Context, framework: Framework, plan: Plan, copy: Copy) -> Prepared:
    backend, ordinal, nbytes = shared_backend(context), context.ordinal, plan.payload.nbytes
    on_stream, issue, poll = backend.on_stream, backend.issue_here, backend.poll_here
    current, queues = framework.stream_finder(), context.lasting_queues
    dst, src, is_upload = copy.dst, copy.src, copy.src._storage.is_host
    rests = dst._offset, 0 if is_upload else src._offset
    if is_upload or plan.steps[0].name == "move":
        command = backend.bind_copy(*rests, nbytes)
    else:
        command = backend.bind_launch(*_launch_parts(context, plan, copy))

    def find_queue() -> CommandQueue | None:
        return external.lasting_queue(context, framework.current_stream(ordinal), current(ordinal))

    if copy.is_new:
        allocate = framework.allocator(dst.shape, dst.strides, dst.dtype, context.device)
        run_here, unfenced, rest = backend.run_here, context.unfenced, dst._offset

        def convert(_: object, src: Buffer, stream: object, kept: object) -> Any:
            if (queue := queues.get(current(ordinal)) or find_queue()) is None:
                return None
            result, native = allocate(), queue.native
            if (address := result.data_ptr() - rest) % BUFFER_ALIGNMENT:
                return None
            if not on_stream(native, run_here, (native, command, address, src)):
                return None
            unfenced.add(queue)
            return result

        return convert

    (dst_back, dst_forth), (src_back, src_forth) = reach_of(dst), reach_of(src)
    nearest = rests[1] + src_back - dst_forth - rests[0]  # dst's address less src's, if they meet
    farthest = rests[1] + src_forth - dst_back - rests[0]
    shelves, stage = context.pinned.shelves, _stager(context, plan)
    own, acting, (saturate, rounding) = context.queue, context.acting, _options_of(copy)

    def follow_default(queue: CommandQueue) -> bool:
        external.follow_default(context, queue)
        return True  # `on_stream` gives None where it declines

    def copyto(dst: Buffer, src: Any, stream: object, kept: object) -> Any:
        if stream is not None or (default_streams and default_queue()):
            return None
        if (queue := queues.get(current(ordinal)) or find_queue()) is None:
            return None
        native = queue.native
        if own._flight or len(acting) > 1 or queue not in acting:
            acting.add(queue)
            if not on_stream(native, follow_default, (queue,)):
                return None
        if is_upload:
            # More staging only if the stream is not capturing, which the pool could spoil.
            loan = borrow(shelves, stage) or on_stream(native, stage, ())
            if loan is None or len(queue._flight) > _LONGEST_FLIGHT:
                return None
            _, payload, address, _ = loan.value
            array = src if type(src) is ndarray else _on_host(src, False)
            if not copy_if_plain(payload, array, "unsafe", saturate, rounding, None, None):
                return None
            src, kept = address, (kept, loan)
        elif nearest < dst - src < farthest:
            return None
        arguments = queue, poll, issue, (command, dst, src), None, None, kept
        event = on_stream(native, submit_if_plain, arguments)
        acting.add(queue)  # another thread may have found it idle meanwhile
        return event

    return copyto
