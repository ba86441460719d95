"""`Quantized`, and the checks that its parts agree."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride._core.dtypes import DType, is_engine_dtype
from restride._core.layout import Shape
from restride._interop.frameworks import dynamo
from restride._interop.readers import read
from restride._interop.request import Request
from restride._quantize.blocks import Blocking, as_integers, blocking_of
from restride._quantize.schemes import BYTE, Rule, Scheme, SchemeName, as_scheme


class Parts(NamedTuple):
    data: Any
    scales: Any = None
    zeros: Any = None
    global_scale: Any = None


class Quantized:
    """A quantised array: its codes, its scales, and the scheme that says what they mean.

    `quantize` and `load` return one. Make one yourself to describe codes that came from elsewhere,
    and pass it to `dequantize`. It checks that its parts agree, and copies nothing. The parts may
    be arrays of any kind, on any device. Each parameter is also a read-only attribute.

    Parameters
    ----------
    scheme
        The format of the codes: "fp8", "int8", "int4", "mxfp8", "mxfp4", "nvfp4", or one of
        ggml's, which are "q8_0", "q4_0", "q4_1", "q5_0", "q5_1" and "q2_k" to "q6_k".
    shape
        The shape of the values, which is not always that of `data`.
    data
        The codes. Two 4-bit codes share a byte, with the first in the low half. In ggml's schemes,
        the last axis is the bytes of a row's blocks, which hold the scales too.
    scales
        One float for each block. Leave it out for ggml's schemes.
    block
        For "fp8", "int8" and "int4", the shape of the values that share a scale. It has a length
        for each axis, where -1 is the whole axis, and the last block along an axis may be short.
        None means one scale for the array. The other schemes fix their blocks.
    zeros
        For "fp8", "int8" and "int4", one zero point for each block. It is subtracted from the
        codes before they are scaled.
    global_scale
        For "nvfp4", one number that multiplies every scale.

    Raises
    ------
    TypeError
        If a part is not an array, or has a dtype that the scheme cannot use.
    ValueError
        If the scheme is unknown, a part is missing or does not belong to the scheme, or the shapes
        do not agree.

    Examples
    --------
    >>> codes, scales = np.array([[1, -2], [3, 4]], "int8"), np.array([0.5, 2.0], "float32")
    >>> q = rs.Quantized("int8", (2, 2), codes, scales, block=(1, -1))
    >>> q
    Quantized('int8', shape=(2, 2), block=(1, -1), nbytes=12)
    >>> rs.dequantize(q).tolist()
    [[0.5, -1.0], [6.0, 8.0]]
    """

    __module__ = "restride"
    __slots__ = ("_blocking", "_nbytes", "_parts")

    def __init__(
        self,
        scheme: SchemeName,
        shape: Sequence[int],
        data: Any,
        scales: Any = None,
        *,
        block: Sequence[int] | None = None,
        zeros: Any = None,
        global_scale: Any = None,
    ) -> None:
        if dynamo.is_compiling():
            given = {"block": block, "zeros": zeros, "global_scale": global_scale}
            dynamo.run_eagerly(Quantized.__init__, self, scheme, shape, data, scales, **given)
            return
        extents = as_integers(shape, "shape", "Quantized")
        if min(extents, default=0) < 0:
            raise ValueError(f"Quantized: shape is {extents}, but no length can be negative")
        self._blocking = blocking_of(as_scheme(scheme, "Quantized"), extents, block, "Quantized")
        self._parts = Parts(data, scales, zeros, global_scale)
        found = read_parts(self, "Quantized")
        self._nbytes: int = sum([part.nbytes for part in found if part is not None])

    @property
    def scheme(self) -> str:
        """The name of the codes' format."""
        return self._blocking.scheme.name

    @property
    def shape(self) -> Shape:
        """The shape of the values."""
        return self._blocking.shape

    @property
    def block(self) -> Shape | None:
        """The shape of the values that share a scale, or None if they all do."""
        return self._blocking.block

    @property
    def data(self) -> Any:
        """The codes, as they are packed."""
        return self._parts.data

    @property
    def scales(self) -> Any:
        """One for each block, or None if they are inside `data`."""
        return self._parts.scales

    @property
    def zeros(self) -> Any:
        """The zero point of each block, if there are any."""
        return self._parts.zeros

    @property
    def global_scale(self) -> Any:
        """The number that multiplies the scales, if there is one."""
        return self._parts.global_scale

    @property
    def nbytes(self) -> int:
        """The bytes of all the parts together."""
        return self._nbytes

    def __repr__(self) -> str:
        return (
            f"Quantized({self.scheme!r}, shape={self.shape}, block={self.block}, "
            f"nbytes={self.nbytes})"
        )

    # A pickle holds only the public names, so that it outlasts the private ones.
    def __getstate__(self) -> dict[str, Any]:
        return dict(self._parts._asdict(), scheme=self.scheme, shape=self.shape, block=self.block)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Quantized.__init__(self, **state)


def assemble(blocking: Blocking, parts: Parts, nbytes: int) -> Quantized:
    """For parts that are known to agree."""
    q = object.__new__(Quantized)
    q._blocking, q._parts, q._nbytes = blocking, parts, nbytes
    return q


def read_parts(q: Quantized, operation: str) -> Parts:
    """The parts as NumPy arrays or Tensors, checked. Their owners may have changed them."""
    blocking, scheme = q._blocking, q._blocking.scheme
    _check_presence(scheme, q._parts, operation)
    found = Parts(*[_read(*pair, operation) for pair in zip(q._parts, Parts._fields, strict=True)])
    _check_data(found.data, blocking, operation)
    if found.scales is not None:
        is_raw = found.scales.dtype == BYTE and scheme.block is not None
        if not (is_raw or is_float(found.scales.dtype)):
            raise TypeError(
                f"{operation}: scales must be floats, not {found.scales.dtype}; if they are the "
                "bits of floats, view them as that dtype"
            )
        _check_grid(found.scales.shape, "scales", blocking, operation)
    if found.zeros is not None:
        if found.zeros.dtype.kind in "bc" or not is_engine_dtype(found.zeros.dtype):
            raise TypeError(
                f"{operation}: zeros must be integers or floats, not {found.zeros.dtype}"
            )
        _check_grid(found.zeros.shape, "zeros", blocking, operation)
    if (number := found.global_scale) is not None:
        if not (is_float(number.dtype) or number.dtype.kind in "iu"):
            raise TypeError(f"{operation}: global_scale must be a number, not {number.dtype}")
        if math.prod(number.shape) != 1:
            raise ValueError(
                f"{operation}: global_scale must be one number, but has shape {number.shape}"
            )
    return found


def is_float(dtype: DType) -> bool:
    """Whether it is a real float that the engine can cast."""
    return is_engine_dtype(dtype) and (dtype.kind == "f" or "float" in dtype.type.__name__)


def _read(part: Any, name: str, operation: str) -> Any:
    if part is None or type(part) is np.ndarray:
        return part
    is_tensor = isinstance(part, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_tensor and str(part.dtype) == "torch.float4_e2m1fn_x2":  # NumPy has no such pairs
        part = part.view(sys.modules["torch"].uint8)
    return read(part, Request(operation, name, is_source=True, may_copy=True))


def _check_presence(scheme: Scheme, parts: Parts, operation: str) -> None:
    has_scales = scheme.scale_dtype is not None
    if parts.data is None or (has_scales and parts.scales is None):
        missing = "data" if parts.data is None else "scales"
        raise ValueError(f"{operation}: {scheme.name} needs {missing}, which is None")
    may_have = (True, has_scales, scheme.rule == Rule.RATIO, scheme.rule == Rule.TWO_LEVEL)
    for name, part, is_allowed in zip(Parts._fields, parts, may_have, strict=True):
        if part is not None and not is_allowed:
            why = "" if has_scales else " beside its data"
            raise ValueError(f"{operation}: {scheme.name} has no {name}{why}; leave it out")


def _check_data(data: Any, blocking: Blocking, operation: str) -> None:
    scheme = blocking.scheme
    # uint8 might be unsigned codes, so int8 does not take it for raw bytes.
    allowed = ("uint8", "int8") if scheme.data_dtype == BYTE else (scheme.data_dtype, "uint8")
    if data.dtype not in (allowed[:1] if scheme.name == "int8" else allowed):
        packed = ", with two codes in each byte" if scheme.piece == (2, 1) else ""
        raise TypeError(
            f"{operation}: the data of {scheme.name} must be {scheme.data_dtype}{packed}, "
            f"not {data.dtype}"
        )
    if data.shape != blocking.data_shape:
        raise ValueError(
            f"{operation}: {scheme.name} values of shape {blocking.shape} need data of shape "
            f"{blocking.data_shape}, but it has {data.shape}"
        )


def _check_grid(shape: Shape, name: str, blocking: Blocking, operation: str) -> None:
    """Axes of length 1 may be missing or extra, as long as no other axis is out of its place."""
    grid = blocking.grid
    if shape == grid or (
        len(shape) != len(grid) and [n for n in shape if n != 1] == [n for n in grid if n != 1]
    ):
        return
    cure = "; pass the block that they were made with" if blocking.scheme.block is None else ""
    raise ValueError(
        f"{operation}: values of shape {blocking.shape} with block={blocking.block} need {name} "
        f"of shape {blocking.scales_shape}, but they have {shape}{cure}"
    )
