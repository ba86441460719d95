"""`quantize` and `dequantize`, for arrays of any kind."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._copy.allocation import allocate
from restride._copy.description import Call, as_operand, device_of
from restride._copy.export import hand_over
from restride._copy.host import settled
from restride._copy.run import with_queue
from restride._copy.single import copy_into, new_copy
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST
from restride._core.dtypes import DType, as_dtype
from restride._core.layout import Shape, dense_strides, normalize_axes
from restride._core.overlap import may_overlap_itself
from restride._core.views import transposed
from restride._interop.frameworks.registry import NUMPY, framework_of, note_write
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request
from restride._quantize import device, host
from restride._quantize.quantized import Parts, Quantized, assemble, read_parts
from restride._quantize.schemes import FLOAT32, SchemeName, as_scheme
from restride._runtime.device import CPU, Device
from restride._runtime.external import unowned
from restride._runtime.locking import in_turn

_X = Request("quantize", "x", is_source=True, may_copy=True)
_OUT = Request("dequantize", "out")


def quantize(x: Any, scheme: SchemeName, *, block: Sequence[int] | None = None) -> Quantized:
    """Turns an array of floats into small codes, with a scale for each block of them.

    The work is done on the CPU. An array on a device is downloaded first, and the parts of the
    result are uploaded to that device.

    Parameters
    ----------
    x
        An array of floats, of any kind and with any strides.
    scheme
        The format of the codes: "fp8", "int8", "int4", "mxfp8", "mxfp4", "nvfp4", "q8_0" or
        "q4_0".
    block
        For "fp8", "int8" and "int4", the shape of the values that share a scale. It has a length
        for each axis, where -1 is the whole axis. None gives one scale for the array. The other
        schemes fix their blocks, along the last axis.

    Returns
    -------
    Quantized
        The codes and the scales, as arrays of x's kind on x's device.

    Raises
    ------
    TypeError
        If x does not hold real floats, or its library lacks the dtype of the codes.
    ValueError
        If the scheme is unknown or can only be dequantised, if the shape does not fit the scheme
        or the block, or if a value has no code, as an infinity has none.

    Examples
    --------
    >>> q = rs.quantize(np.ones((256, 512), "float32"), "fp8", block=(128, 128))
    >>> q
    Quantized('fp8', shape=(256, 512), block=(128, 128), nbytes=131104)
    >>> q.scales.shape
    (2, 4)
    """
    entry, found = as_scheme(scheme, "quantize"), read(x, _X)
    blocking = host.plan_encoding(found, entry, block, "quantize")
    if type(x) is np.ndarray:
        return host.encode_as(blocking, x, "quantize")
    for dtype in (entry.data_dtype, entry.scale_dtype or FLOAT32):
        framework_of(x).check_dtype(dtype, "quantize")
    q: Quantized = _on_host(
        lambda array: host.encode_as(blocking, array, "quantize"), [found], "quantize"
    )
    parts = [None if part is None else _like(part, x, found, "quantize") for part in q._parts]
    return assemble(blocking, Parts(*parts), q.nbytes)


def dequantize(
    q: Quantized, dtype: Any = "float32", *, axes: Sequence[int] | None = None, out: Any = None
) -> Any:
    """Gives the values of a quantised array as floats, transposed and cast in the same pass.

    A result on a CUDA or OpenCL device is computed there, so only the packed bytes have to reach
    that device. The work is queued and the call returns; whatever uses the result waits for it.

    Parameters
    ----------
    q
        The quantised array, from `quantize`, `load` or `Quantized`.
    dtype
        The float dtype of the result. None is the same as leaving it out.
    axes
        The order of the result's axes, as in `np.transpose`. None keeps them as they are.
    out
        An array to fill in place of a new one. It may have any strides and be on any device, and
        its own float dtype is used.

    Returns
    -------
    array
        `out`, or else a new array in C order, of the kind of `q.data` and on its device.

    Raises
    ------
    TypeError
        If q is not a `Quantized`, if the result's dtype is not a real float, or if `dtype`
        disagrees with `out`.
    ValueError
        If `axes` does not name each axis once, or `out` has the wrong shape, is read-only or has
        elements that overlap. Nothing has then been written.

    Examples
    --------
    >>> q = rs.quantize(np.array([[1.0, -3.0, 448.0]]), "fp8")
    >>> rs.dequantize(q)
    array([[  1.,  -3., 448.]], dtype=float32)
    >>> rs.dequantize(q, "float16", axes=(1, 0))
    array([[  1.],
           [ -3.],
           [448.]], dtype=float16)
    """
    operation = "dequantize"
    if not isinstance(q, Quantized):
        raise TypeError(
            f"dequantize: q must be a Quantized, not {type(q).__name__}; describe its parts with "
            "Quantized(scheme, shape, data, scales)"
        )
    dtype = FLOAT32 if dtype is None else dtype
    if out is None and (result := host.decode_if_plain(q, dtype, axes)) is not None:
        return result
    dtype, found = as_dtype(dtype, operation), read_parts(q, operation)
    for name, part in zip(Parts._fields[1:], q._parts[1:], strict=True):
        if part is not None:
            framework_of(part).check_no_gradient(part, Request(operation, name))
    axes = None if axes is None else normalize_axes(axes, len(q.shape), operation)
    shape = q.shape if axes is None else tuple([q.shape[axis] for axis in axes])
    target: Any = None
    if out is None:
        host.check_float(dtype, "dtype", operation)
        framework_of(q.data).check_dtype(dtype, operation)
    else:
        target = _read_out(out, shape, dtype)

    place = device_of(found.data if target is None else target, operation)
    if device.can_decode(place):
        result = _decode_on(place, q, found, target, shape, dtype, axes)
        return result if out is None else out

    def decode(result: NDArray[Any], *parts: Any) -> None:
        host.decode(
            q, result if axes is None else result.transpose(np.argsort(axes)), Parts(*parts)
        )

    if target is not None and place is CPU:
        _on_host(decode, [target, *found], operation, writes_first=True)
    else:
        result = _native.empty(shape, dtype if target is None else target.dtype, ())
        _on_host(decode, [result, *found], operation)
        if target is None:
            return _like(result, q.data, found.data, operation)
        copy_into(target, result, NO_CAST, Call(operation))
    if isinstance(target, TensorBase):
        note_write(target)
    return out


def _decode_on(
    place: Device,
    q: Quantized,
    parts: Parts,
    target: Any,
    shape: Shape,
    dtype: DType,
    axes: Shape | None,
) -> Any:
    """Queues the work as `convert` does. Returns the new array, if there is no target."""
    operation, framework, is_new = "dequantize", framework_of(q.data), target is None
    stream = framework.current_stream(parts.data._storage.ordinal) if is_new else None
    call = with_queue(Call(operation, stream, True), ((place, place),), (target, *parts))
    if stream is not None:  # as one of the framework's own kernels, into memory of its own
        strides = dense_strides(shape, dtype.itemsize, tuple(range(len(shape))))
        result = framework.allocate(shape, strides, dtype, place)
        target = unowned(as_operand(read(result, _OUT)), place)
        parts = parts._replace(data=unowned(parts.data, place))
    elif is_new:
        result = target = allocate(shape, dtype, (), place, operation)
    values = target if axes is None else transposed(target, tuple(np.argsort(axes)))
    device.decode(q._blocking, parts, values, call)
    if not is_new:
        note_write(target)
        return None
    # Off the host, a Tensor stands in for NumPy.
    is_ready = stream is not None or framework is NUMPY
    return result if is_ready else hand_over(result, framework, operation)


def _read_out(out: Any, shape: Shape, dtype: DType) -> ArrayOrTensor:
    target = read(out, _OUT)
    host.check_float(target.dtype, "the dtype of out", "dequantize")
    if dtype not in (target.dtype, FLOAT32):
        raise TypeError(f"dequantize: dtype is {dtype} but out has {target.dtype}; leave dtype out")
    if target.shape != shape:
        cure = "; pass axes to transpose them" if sorted(target.shape) == sorted(shape) else ""
        raise ValueError(f"{_OUT} has shape {target.shape} but the values have {shape}{cure}")
    if target.readonly if isinstance(target, TensorBase) else not target.flags.writeable:
        raise ValueError(f"{_OUT} is read-only; pass a writable array, or leave it out")
    if may_overlap_itself(shape, target.strides, target.dtype.itemsize):
        raise ValueError(
            f"dequantize: elements of out overlap one another (shape {shape}, strides "
            f"{target.strides}); pass an array that is not broadcast or a sliding window"
        )
    return target


def _on_host(
    work: Callable[..., Any], arrays: list[Any], operation: str, *, writes_first: bool = False
) -> Any:
    """Calls `work` with NumPy arrays, in its turn among the calls that use the same memory."""
    places = [i for i, array in enumerate(arrays) if isinstance(array, TensorBase)]
    if not places:
        return work(*arrays)
    for i in places:
        if not arrays[i]._storage.is_host:
            arrays[i] = new_copy(arrays[i], CPU, NO_CAST, "C", Call(operation))
    storages = [arrays[i]._storage for i in places]

    def run() -> Any:
        for i in places:
            arrays[i] = settled(arrays[i], writes_first and i == 0)
        return work(*arrays)

    return in_turn(storages, storages[:1] if writes_first and 0 in places else (), operation, run)


def _like(array: NDArray[Any], x: Any, found: ArrayOrTensor, operation: str) -> Any:
    """A new array as x's kind, on the device where x was `found`."""
    framework, place = framework_of(x), device_of(found, operation)
    if place is CPU:
        return framework.wrap_new(array, operation, x)
    tensor = new_copy(array, place, NO_CAST, "C", Call(operation))
    # Off the host, a Tensor stands in for NumPy.
    return tensor if framework is NUMPY else hand_over(tensor, framework, operation)
