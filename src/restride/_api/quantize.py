"""`quantize` and `dequantize`, for arrays of any kind. Device arrays go by way of the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._copy.description import Call, device_of
from restride._copy.export import hand_over
from restride._copy.host import settled
from restride._copy.single import copy_into, new_copy
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST
from restride._core.dtypes import DType, as_dtype
from restride._core.layout import Shape, normalize_axes
from restride._core.overlap import may_overlap_itself
from restride._interop.frameworks.registry import NUMPY, framework_of, note_write
from restride._interop.readers import read
from restride._interop.request import ArrayOrTensor, Request
from restride._quantize import host
from restride._quantize.quantized import Parts, Quantized, assemble, read_parts
from restride._quantize.schemes import FLOAT32, SchemeName, as_scheme
from restride._runtime.device import CPU
from restride._runtime.locking import in_turn

_X = Request("quantize", "x", is_source=True, may_copy=True)
_OUT = Request("dequantize", "out")


def quantize(x: Any, scheme: SchemeName, *, block: Sequence[int] | None = None) -> Quantized:
    """Finds the scales of x and encodes it, in one pass over memory.

    >>> quantize(np.ones((256, 512), "float32"), "fp8", block=(128, 128))
    Quantized('fp8', shape=(256, 512), block=(128, 128), nbytes=131104)

    x holds floats, and may have any strides. The parts of the result are of x's kind, on its
    device. "fp8", "int8" and "int4" take a `block`, with a length for each axis, where -1 is the
    whole axis; None gives one scale for the array. The other schemes fix their blocks, along the
    last axis. A value that the scheme cannot hold, such as an infinity, raises ValueError.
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
    """The values of q, transposed by `axes` and cast to `dtype`, in one pass.

    >>> dequantize(quantize(np.array([[1.0, -3.0, 448.0]]), "fp8"), "float16", axes=(1, 0))
    array([[  1.],
           [ -3.],
           [448.]], dtype=float16)

    The result is a new dense array of the kind of `q.data`, on its device. Or it is `out`, a
    writable array of floats with any strides, whose own dtype is then used.
    """
    operation = "dequantize"
    if not isinstance(q, Quantized):
        raise TypeError(
            f"dequantize: q must be a Quantized, not {type(q).__name__}; describe its parts with "
            "Quantized(scheme, shape, data, scales)"
        )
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

    def decode(result: NDArray[Any], *parts: Any) -> None:
        host.decode(
            q, result if axes is None else result.transpose(np.argsort(axes)), Parts(*parts)
        )

    if target is not None and device_of(target, operation) is CPU:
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
    framework, device = framework_of(x), device_of(found, operation)
    if device is CPU:
        return framework.wrap_new(array, operation, x)
    tensor = new_copy(array, device, NO_CAST, "C", Call(operation))
    # Off the host, a Tensor stands in for NumPy.
    return tensor if framework is NUMPY else hand_over(tensor, framework, operation)
