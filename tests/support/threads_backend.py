"""A third back end, as docs/architecture.md describes one: host memory, and a thread a queue."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

import restride as rs
from restride._backends.contract import BY_VALUE, Backend, DriverError, Listing, Memory


def discover():
    return [Listing(f"threads on the host, number {number}", Threads) for number in range(2)]


class Threads(Backend):
    """A buffer is an array of bytes, a queue is an executor, and a fence is a future."""

    capacity = 1 << 30

    def new_queue(self):
        return ThreadPoolExecutor(1)

    def record(self, queue):
        return queue.submit(int)

    def hold(self, queue):
        gate = threading.Event()
        queue.submit(gate.wait)
        return gate.set

    def follow(self, queue, fence, owner):
        queue.submit(owner.wait, fence)
        return True

    def poll(self, fence):
        if not fence.done():
            return False
        if (error := fence.exception()) is not None:
            raise DriverError(repr(error))
        return True

    def wait(self, fence):
        wait([fence])

    def allocate(self, nbytes, is_pinned):
        raw = np.empty(nbytes + 64, np.uint8)
        aligned = raw[-raw.ctypes.data % 64 :][:nbytes]
        return Memory(aligned, aligned.ctypes.data, aligned) if is_pinned else Memory(aligned)

    def free(self, memory):
        pass  # NumPy does, once the pool lets go

    def upload(self, queue, dst, offset, src):
        return queue.submit(np.copyto, dst[offset : offset + src.nbytes], src)

    def download(self, queue, dst, src, offset):
        return queue.submit(np.copyto, dst, src[offset : offset + dst.nbytes])

    def copy(self, queue, dst, dst_offset, src, src_offset, nbytes, origin=None):
        return queue.submit(np.copyto, dst[dst_offset:][:nbytes], src[src_offset:][:nbytes])

    def prepare(self, shape, dst, src, options, *factors):
        return shape, (dst, src, *factors), options

    def launch(self, queue, program, buffers, offsets):
        shape, placements, options = program
        buffers = (*buffers, buffers[-1], None)  # scale and shift share their table
        dst, src, *factors = (
            np.array(offset, f"i{each.dtype.itemsize}").view(each.dtype)
            if each.offset == BY_VALUE
            else np.ndarray(shape, each.dtype, buffer, offset + each.offset, each.strides)
            for each, buffer, offset in zip(placements, buffers, offsets, strict=False)
        )
        return queue.submit(
            rs.copyto,  # the host's engine is this device's kernel
            dst,
            src,
            casting="unsafe",
            saturate=options.saturate,
            rounding="nearest" if options.round_to_nearest else "trunc",
            **dict(zip(("scale", "shift"), factors, strict=False)),
        )
