"""Random strided arrays, laid against pages that fault when touched."""

import ctypes
import math
import mmap
import sys

import numpy as np

_EXTENTS = (1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 31, 32, 48, 64, 65, 100, 128, 257, 512, 1030)


def _forbid(pages):
    span = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*span, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*span, 0) == 0


class Arena:
    def __init__(self, size=64 << 20):
        page = mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), "uint8")
        for guard in (memory[:page], memory[-page:]):
            _forbid(guard)
        self.memory = memory[page:-page]

    def place(self, rng, shape, strides, dtype, margin=0):
        """Random bytes at one end of the arena, and an array that has a margin of them."""
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        size = sum(map(abs, reaches)) + dtype.itemsize + 2 * margin
        part = self.memory[:size] if rng.random() < 0.5 else self.memory[-size:]
        buffer = np.frombuffer(memoryview(part), "uint8")
        buffer[:] = np.frombuffer(rng.bytes(size), "uint8")
        offset = margin - sum(reach for reach in reaches if reach < 0)
        return buffer, np.ndarray(shape, dtype, buffer, offset, strides)


def random_shape(rng, most_elements):
    rank = rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 9, 14])
    choices = _EXTENTS if rank <= 6 else _EXTENTS[:5]
    shape = [int(extent) for extent in rng.choice(choices, rank)]
    if rank and rng.random() < 0.4:
        shape[rng.integers(rank)] = int(rng.integers(1, 5000))
    while math.prod(shape) > most_elements:
        shape[np.argmax(shape)] //= 2
    return tuple(shape)


def random_strides(rng, shape, itemsize, may_repeat):
    """Permuted, and now and then reversed, stepped, cropped, odd, broadcast or windowed."""
    oddness = rng.choice([0, 0, 0.1, 0.25])
    order = rng.permutation(len(shape)) if rng.random() < 0.7 else range(len(shape))[::-1]
    strides, span, gaps = [0] * len(shape), itemsize, 0
    for axis in order:
        if rng.random() < oddness and gaps < 2:
            gaps += 1
            span = int(rng.choice([2 * span, 3 * span, span + 1, span + itemsize, span + 70]))
        stride = span
        if may_repeat and rng.random() < oddness / 2:
            stride = int(rng.choice([0, 0, itemsize, 1]))
        span += (shape[axis] - 1) * stride
        strides[axis] = -stride if rng.random() < oddness else stride
    return tuple(strides)


def random_tuning(rng):
    if rng.random() < 0.2:
        return {}
    choices = {
        "threads": (1, 1, 2, 3),
        "small_copy": (0, 4096, 1 << 30),
        "piece": (100, 2048, 16384),
        "cached_copy": (0, 0, 1 << 20),
        "unfetched_copy": (0, 0, 1 << 20),
        "aliased_dst_run": (64, 512),
        "transpose_share": (0, 50, 100),
        "streamed_copy": (0, 0, 1 << 30),
        "thread_share": (1,),
        "smallest_tile": (64, 1024, 8192),
        "largest_tile": (2048, 16384, 131072),
        "src_run": (64, 512, 4096),
        "dst_run": (64, 1024),
        "short_dst_run": (64, 128, 256),
        "band": (0, 64, 128),
        "strip": (64, 1024),
        "streams_long_runs": (0, 1, 1),
    }
    return {name: int(rng.choice(values)) for name, values in choices.items()}
