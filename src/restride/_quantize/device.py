"""Dequantising on a device. Parts that are elsewhere cross the bus as they are packed."""

from typing import Any

from restride._copy.aliases import span_of
from restride._copy.description import Call, as_operand, device_of
from restride._copy.kernel import Kernel, run_kernel
from restride._copy.single import new_copy
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST
from restride._core.layout import Shape
from restride._core.views import relaid, transposed
from restride._quantize.blocks import Blocking
from restride._quantize.quantized import Parts
from restride._quantize.schemes import BYTE
from restride._runtime.device import CPU, Device, context_of
from restride._runtime.event import DONE, Event


def can_decode(device: Device) -> bool:
    return device is not CPU and context_of(device).backend.runs_kernels


def decode(
    blocking: Blocking, parts: Parts, out: TensorBase, call: Call, saturate: bool = False
) -> Event:
    """Fills `out`: writable floats of the values' shape, with any strides that do not overlap.

    The parts are checked NumPy arrays or Tensors. The call has been through `with_queue`.
    """
    from restride._quantize.kernel import plan_decoding  # only a program with a device needs it

    if not out.nbytes:
        return DONE
    scheme, shape, _, lengths, grid, _ = blocking
    device = device_of(out, call.operation)

    def copied(part: TensorBase, order: Any) -> TensorBase:
        return new_copy(part, device, NO_CAST, order, call._replace(non_blocking=True))

    def at_hand(given: Any) -> TensorBase:
        part = as_operand(given)
        is_usable = device_of(part, call.operation) is device and not _overlaps(part, out)
        return part if is_usable else copied(part, "K" if scheme.piece == (1, 1) else "C")

    data, factors = at_hand(parts.data), []
    if parts.scales is not None:
        scales = _on_grid(at_hand(parts.scales), grid)
        if scales.dtype == BYTE:
            scales = relaid(scales, grid, scales.strides, 0, scheme.scale_dtype)
        extra = scales  # the kernel takes one, whether or not it reads it
        if parts.zeros is not None:
            extra = _on_grid(at_hand(parts.zeros), grid)
        elif parts.global_scale is not None:
            extra = relaid(at_hand(parts.global_scale), grid, (0,) * len(grid))
        factors = [scales, extra]
    if shape and (data.strides[-1] != 1 or data.shape[-1] == 1):
        dense = [i for i, step in enumerate(data.strides) if step == 1 and data.shape[i] > 1]
        if dense and scheme.piece == (1, 1):  # runs may lie along any axis
            axes = (*(axis for axis in range(len(shape)) if axis != dense[0]), dense[0])
            out, data, *factors = [transposed(x, axes) for x in (out, data, *factors)]
            shape, lengths = [tuple([each[axis] for axis in axes]) for each in (shape, lengths)]
        elif data.shape[-1] > 1:
            data = copied(data, "C")
    has_extra = parts.zeros is not None or parts.global_scale is not None
    arguments = scheme, shape, lengths, has_extra, saturate
    return run_kernel(Kernel(plan_decoding, arguments, out, (data, *factors)), call)


def _on_grid(part: TensorBase, grid: Shape) -> TensorBase:
    """The part may lack axes of length 1, or have more."""
    steps = (step for n, step in zip(part.shape, part.strides, strict=True) if n > 1)
    return relaid(part, grid, tuple([next(steps) if n > 1 else 0 for n in grid]))


def _overlaps(part: TensorBase, out: TensorBase) -> bool:
    (space, start, end), (out_space, out_start, out_end) = span_of(part), span_of(out)
    return space == out_space and start < out_end and out_start < end
