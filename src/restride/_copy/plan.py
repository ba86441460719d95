"""Chooses the steps of a copy, and where its cast runs. It is pure, and needs no device."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from restride._core.dtypes import DType, is_engine_dtype, is_plain
from restride._core.layout import Shape, dense_strides, order_of
from restride._core.views import is_dense

Layout: TypeAlias = tuple[Shape, Shape, DType]  # shape, strides and dtype
# "peer" is between two devices of which the destination's can read the source's, and "relay"
# between any other two.
Route: TypeAlias = Literal["host", "upload", "download", "within", "peer", "relay"]
# A device may use the host's array itself if it is "pinned", or "readable" as it is to a CPU.
HostMemory: TypeAlias = Literal["staged", "readable", "pinned"]
Place: TypeAlias = Literal["src", "src scratch", "staging", "dst scratch", "dst"]


class Step(NamedTuple):
    """The host runs copy, pack and unpack. Move is a device's copy of dense bytes."""

    name: Literal["copy", "pack", "unpack", "send", "fetch", "move", "launch"]
    src: Place
    dst: Place
    casts: bool = False


class Payload(NamedTuple):
    """The dense array in staging, in scratch and on the bus. Broadcast axes have length 1."""

    shape: Shape
    strides: Shape  # 0 along broadcast axes, so they also fit the destination's shape
    dtype: DType
    order: Shape
    nbytes: int

    def chunks(self, most_bytes: int) -> Iterator[tuple[slice, ...]]:
        """Runs of its bytes, as indices, with at most `most_bytes` or one element in each."""
        axes = [axis for axis in self.order if self.shape[axis] > 1]
        where = [slice(None)] * len(self.shape)
        if not axes:
            yield tuple(where)
            return
        cut = next((axis for axis in axes if self.strides[axis] <= most_bytes), axes[-1])
        outer, length = axes[: axes.index(cut)], self.shape[cut]
        count = math.ceil(length / max(most_bytes // self.strides[cut], 1))
        step = math.ceil(length / count)  # equal parts
        for position in itertools.product(*(range(self.shape[axis]) for axis in outer)):
            for axis, index in zip(outer, position, strict=True):
                where[axis] = slice(index, index + 1)
            for first in range(0, length, step):
                where[cut] = slice(first, first + step)
                yield tuple(where)


class Plan(NamedTuple):
    """A step that fills staging and the next one take turns, a chunk at a time."""

    steps: tuple[Step, ...]
    payload: Payload
    src_strides: Shape | None  # for the payload's shape, if the source is broadcast
    casts_first: bool
    uses_host_memory: bool  # a device reads or writes the host's array itself

    def __str__(self) -> str:
        shape, _, dtype, order, nbytes = self.payload
        lines = [f"payload: {shape} {dtype} in order {order}, {nbytes:,} bytes"]
        for name, src, dst, casts in self.steps:
            lines.append(f"{name}: {src} -> {dst}" + ", with the cast" * casts)
        return "\n".join(lines)


def casts_first(source: DType, target: DType, is_scaled: bool, is_to_host: bool) -> bool:
    """Whether a cast comes before the bus: it does where that leaves fewer bytes to cross."""
    if source.itemsize != target.itemsize:
        return target.itemsize < source.itemsize
    return is_to_host or not is_scaled  # so that a device does the arithmetic


@functools.lru_cache(1024)
def plan_copy(
    dst: Layout,
    src: Layout,
    route: Route,
    host_memory: HostMemory = "staged",
    saturate: bool = False,
    factor_shapes: tuple[Shape, ...] = (),
    overlaps: bool = False,
) -> Plan:
    """For a copy that has been checked."""
    (shape, dst_strides, target), (src_shape, src_strides, source) = dst, src
    taken = [stride if n > 1 else 0 for n, stride in zip(src_shape, src_strides, strict=True)]
    steps = tuple(([0] * len(shape) + taken)[len(taken) :])
    compact = tuple(n if step else min(n, 1) for n, step in zip(shape, steps, strict=True))

    clamps = saturate and is_engine_dtype(target) and target.kind not in "biu"
    changes = source != target or bool(factor_shapes) or clamps
    # Factors can make the repeats of a broadcast differ.
    repeats_differ = any(any(map(int.__gt__, lengths, compact)) for lengths in factor_shapes)
    is_first = not repeats_differ and casts_first(
        source, target, bool(factor_shapes), route == "download"
    )
    before, after = changes and is_first, changes and not is_first
    dtype = target if is_first else source

    def is_src_in(order: Shape) -> bool:
        return not before and is_dense(compact, steps, dtype.itemsize, order)

    order = order_of(shape, dst_strides)
    if route == "upload" and host_memory == "pinned" and is_src_in(order_of(shape, steps)):
        order = order_of(shape, steps)  # the device permutes, and the host does nothing
    is_src = is_src_in(order)
    is_dst = not after and compact == shape and is_dense(shape, dst_strides, dtype.itemsize, order)

    dense = dense_strides(compact, dtype.itemsize, order)
    strides = tuple(step if n > 1 else 0 for n, step in zip(compact, dense, strict=True))
    payload = Payload(compact, strides, dtype, order, math.prod(compact) * dtype.itemsize)
    if route in ("host", "within"):
        chosen = _local_steps(route, overlaps, is_src and is_dst, before, after)
    else:
        if route == "upload":
            is_src &= host_memory != "staged"
        elif route == "download":  # the gaps in a record may be fields that a view leaves out
            is_dst &= host_memory != "staged" and is_plain(target)
        chosen = _crossing_steps(route, is_src, is_dst, before, after)
    broadcast = None if src_shape == compact == shape else steps
    is_direct = (route == "upload" and is_src) or (route == "download" and is_dst)
    return Plan(tuple(chosen), payload, broadcast, is_first, is_direct)


def _local_steps(
    route: Route, overlaps: bool, is_bytewise: bool, before: bool, after: bool
) -> list[Step]:
    name: Literal["copy", "launch"] = "copy" if route == "host" else "launch"
    if overlaps:
        return [Step(name, "src", "src scratch", before), Step(name, "src scratch", "dst", after)]
    if is_bytewise and route == "within":
        return [Step("move", "src", "dst")]
    return [Step(name, "src", "dst", before or after)]


def _crossing_steps(
    route: Route, is_src: bool, is_dst: bool, before: bool, after: bool
) -> list[Step]:
    """`is_src` and `is_dst` say which of the two can serve as the payload."""
    start: Place = "src" if is_src else "staging" if route == "upload" else "src scratch"
    end: Place = "dst" if is_dst else "staging" if route == "download" else "dst scratch"
    steps = []
    if not is_src:
        steps.append(Step("pack" if route == "upload" else "launch", "src", start, before))
    if route == "relay":
        steps += [Step("fetch", start, "staging"), Step("send", "staging", end)]
    else:
        name = "send" if route == "upload" else "fetch" if route == "download" else "move"
        steps.append(Step(name, start, end))  # type: ignore[arg-type]
    if not is_dst:
        steps.append(Step("unpack" if route == "download" else "launch", end, "dst", after))
    return steps
