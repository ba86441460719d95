"""Runs the device kernels on OpenCL, with nothing of the runtime in between."""

import numpy as np
import pytest

from restride._backends.contract import BY_VALUE, Placement
from restride._backends.kernels import pack_offsets, plan_copy, source
from restride._core.cast import CastOptions
from restride._core.factors import working_dtype
from support.layouts import random_shape, random_strides
from support.oracle import assert_same_values, expected_cast

# By `is_cpu`.
KERNELS = {
    False: {"copy_elements", "copy_packs", "copy_tiles"},
    True: {"copy_rows", "copy_gathered"},
}

try:
    import pyopencl as cl
except ImportError:
    cl = None


class Runner:
    def __init__(self, platform="Portable Computing Language", edit=lambda text: text):
        if cl is None:
            pytest.importorskip("pyopencl")
        try:
            found = [p for p in cl.get_platforms() if p.name == platform]
        except cl.Error:
            found = []
        if not found:
            pytest.skip("the OpenCL driver is missing: install Debian's pocl-opencl-icd")
        self.context = cl.Context(found[0].get_devices()[:1])
        self.queue = cl.CommandQueue(self.context)
        self.edit = edit
        self.programs = {}
        self.kernels = {}

    def build(self, text, *options):
        return cl.Program(self.context, self.edit(text)).build(
            ["-cl-std=CL1.2", "-Werror", *options]
        )

    def kernel(self, program, name):
        if program not in self.programs:
            self.programs[program] = self.build(source(program))
        if (program, name) not in self.kernels:
            self.kernels[program, name] = cl.Kernel(self.programs[program], name)
        return self.kernels[program, name]

    def allocate(self, size):
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def upload(self, array):
        buffer = self.allocate(array.nbytes)
        cl.enqueue_copy(self.queue, buffer, array.view("uint8"))
        return buffer

    def download(self, buffer):
        result = np.empty(buffer.size, "uint8")
        cl.enqueue_copy(self.queue, result, buffer)
        return result

    def launch(self, launches, *buffers, offsets=None):
        starts = pack_offsets(offsets or (0,) * (2 * len(buffers) - 2))
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        for program, name, walk, groups, group_size in launches:
            arguments = *buffers, cl.Buffer(self.context, flags, hostbuf=walk), starts
            self.kernel(program, name)(
                self.queue, (groups * group_size,), (group_size,), *arguments
            )


def place(rng, shape, strides, dtype, margin):
    """Random bytes that hold an operand, with a margin on both sides."""
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    size = sum(map(abs, reaches)) + dtype.itemsize + 2 * margin
    offset = margin - sum(reach for reach in reaches if reach < 0)
    return np.frombuffer(rng.bytes(size), "uint8"), Placement(dtype, tuple(strides), offset)


def view(memory, shape, operand, dtype=None):
    dtype = operand.dtype if dtype is None else dtype
    return np.ndarray(shape, dtype, memory, operand.offset, operand.strides)


def dense_strides(shape, itemsize, order):
    """`order` lists the axes from the slowest to the fastest."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(strides)


def permutation(rng, shape, order, target, origin, margin=64):
    """A case for `check_copy`: to C order, from a source that is dense in another."""
    dst = dense_strides(shape, target.itemsize, range(len(shape)))
    src = dense_strides(shape, origin.itemsize, order)
    return shape, place(rng, shape, dst, target, margin), place(rng, shape, src, origin, margin)


def random_case(rng, most_elements, target, origin, margin=64, is_aligned=False):
    shape = random_shape(rng, most_elements)
    sides = []
    for dtype, may_repeat in ((target, False), (origin, True)):
        if is_aligned:
            strides = [s * dtype.itemsize for s in random_strides(rng, shape, 1, may_repeat)]
        else:
            strides = random_strides(rng, shape, dtype.itemsize, may_repeat)
        shift = rng.choice([0, 0, dtype.itemsize if is_aligned else 1]) if margin else 0
        sides.append(place(rng, shape, strides, dtype, margin + int(shift)))
    return shape, *sides


def check_scaled(runner, rng, shape, dst, src, **options):
    """`check_copy`, with a scale and a shift that each vary along random axes."""
    work = working_dtype(src[1].dtype, dst[1].dtype, "test")
    shapes = [[n if rng.random() < 0.4 else 1 for n in shape] for _ in range(2)]
    factors = [rng.normal(size=each).astype(work) for each in shapes]
    return check_copy(runner, shape, dst, src, factors=factors, **options)


def plan_case(shape, dst, src, options, factors=(), **limits):
    """The launches for two placements, and their offsets. Factors with no axes go by value."""
    is_by_value = bool(factors) and not factors[0].ndim
    places = [dst, src]
    if factors and not is_by_value:
        strides = (np.broadcast_to(factor, shape).strides for factor in factors)
        places += map(Placement, [factors[0].dtype] * 2, strides, (0, factors[0].nbytes))
    offsets = [each.offset // 16 * 16 for each in places]
    to, start, *table = (each._replace(offset=each.offset % 16) for each in places)
    if is_by_value:
        table = [Placement(factor.dtype, (), BY_VALUE) for factor in factors]
        offsets += [int(factor.view(f"i{factor.itemsize}")) for factor in factors]
    return plan_copy(shape, to, start, options, factors=tuple(table), **limits), tuple(offsets)


def check_copy(runner, shape, dst, src, *, saturate=False, rounding="trunc", factors=(), **limits):
    """Copies between two results of `place`, and checks every byte. Returns the kernels run."""
    (before, dst), (origin, src) = dst, src
    options = CastOptions(saturate, rounding == "nearest")
    launches, offsets = plan_case(shape, dst, src, options, factors, **limits)
    has_table = launches and launches[0].program.has_table
    tables = [runner.upload(np.concatenate(factors, None))] if has_table else []
    factors = [np.broadcast_to(factor, shape) for factor in factors]
    buffer = runner.upload(before)
    runner.launch(launches, buffer, runner.upload(origin), *tables, offsets=offsets)
    after = runner.download(buffer)

    context = f"{shape}: {src} to {dst}"
    raw = np.dtype((np.void, dst.dtype.itemsize))
    if dst.dtype == src.dtype and not saturate and not factors:
        actual, expected = view(after, shape, dst, raw), view(origin, shape, src, raw)
        assert actual.tobytes() == expected.tobytes(), context
    else:
        values = view(origin, shape, src).ravel()
        expected = expected_cast(values, dst.dtype, saturate, rounding, *map(np.ravel, factors))
        assert_same_values(view(after, shape, dst).ravel(), expected, context)
    view(after, shape, dst, raw)[...] = view(before, shape, dst, raw)
    assert np.array_equal(after, before), f"{context}: bytes around the destination changed"
    return {launch.kernel for launch in launches}
