"""Quantised arrays as stores of floats: a source that decodes, and a sink that encodes."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._core.locks import Lock
from restride._files.blocks import Block, extents_of, whole
from restride._files.copies import converted
from restride._files.stores.store import Scratch, Store
from restride._quantize.blocks import Blocking, blocking_of
from restride._quantize.host import decode, encode, largest_magnitude
from restride._quantize.quantized import Parts, Quantized, assemble
from restride._quantize.schemes import BYTE, FLOAT32, Scheme

_SAMPLED_ELEMENTS = 2**14  # of each block, for its error


class Decoder(Store):
    """`scales` and `zeros` have the shape of the grid of blocks.

    `adjust` turns parts as a layout stores them into those that the scheme describes.
    """

    def __init__(
        self,
        blocking: Blocking,
        data: Store,
        scales: Store | None = None,
        zeros: Store | None = None,
        adjust: Callable[[Parts], Parts] | None = None,
    ) -> None:
        self.blocking, self.data, self._scales, self._zeros = blocking, data, scales, zeros
        self.name, self.shape, self.dtype = data.name, blocking.shape, FLOAT32
        self.scheme, self._adjust = blocking.scheme.name, adjust
        self.is_concurrent = all(part.is_concurrent for part in (data, scales, zeros) if part)
        # Whole rows, and whole blocks wherever there are several.
        steps = (
            n if count > 1 else 1 for n, count in zip(blocking.lengths, blocking.grid, strict=True)
        )
        self.chunks: Shape = (*tuple(steps)[:-1], max(self.shape[-1], 1))

    def giving(self, dtype: DType) -> "Decoder":
        twin = copy.copy(self)
        twin.dtype = dtype
        return twin

    def packed(self, block: Block, scratch: Scratch) -> Quantized:
        """A block of whole chunks, not yet decoded."""
        cells = tuple(
            slice(part.start // n, -(-part.stop // n))
            for part, n in zip(block, self.blocking.lengths, strict=True)
        )
        rows = (*block[:-1], slice(0, self.blocking.data_shape[-1]))
        parts = Parts(
            self.data.read(rows, scratch.inner),
            *(part and part.read(cells, Scratch()) for part in (self._scales, self._zeros)),
        )
        blocking = blocking_of(self.blocking.scheme, extents_of(block), self.blocking.block, "load")
        return assemble(blocking, self._adjust(parts) if self._adjust else parts, 0)

    def read(self, block: Block, scratch: Scratch) -> NDArray[Any]:
        wider = tuple(
            slice(part.start // step * step, min(-(-part.stop // step) * step, n))
            for part, step, n in zip(block, self.chunks, self.shape, strict=True)
        )
        q = self.packed(wider, scratch)
        decode(q, values := scratch.array(q.shape, self.dtype))
        if wider == block:
            return values
        return values[
            tuple(
                slice(b.start - w.start, b.stop - w.start)
                for b, w in zip(block, wider, strict=True)
            )
        ]


class Undecodable(Store):
    """An array in a scheme that Restride knows only by name."""

    dtype = BYTE

    def __init__(self, name: str, shape: Shape, scheme: str) -> None:
        self.name, self.shape, self.scheme = name, shape, scheme

    def refusal(self) -> ValueError:
        return ValueError(
            f"{self.name} is quantised as {self.scheme}, which Restride cannot read; "
            "download the model in a type such as Q4_K_M or Q8_0"
        )


class Largest(Store):
    """A sink that keeps only the largest magnitude. It is NaN if any value is."""

    is_concurrent = True

    def __init__(self, source: Store) -> None:
        self.name, self.shape, self.dtype = source.name, source.shape, source.dtype
        self._found = [0.0]

    @property
    def value(self) -> float:
        return float(np.max(self._found))

    def write(self, block: Block, values: NDArray[Any]) -> None:
        self._found.append(largest_magnitude(values))


class Encoder(Store):
    """A matrix whose scales each cover `group` values of a row, or all of it for -1.

    `largest` is for a scheme with a global scale.
    """

    is_concurrent = True

    def __init__(
        self, source: Store, name: str, scheme: Scheme, group: int, data: Store, scales: Store
    ) -> None:
        self.name, self.shape, self.dtype = name, source.shape, source.dtype
        self.chunks = (1, self.shape[1])
        self.largest: float | None = None
        self.global_scale = 1.0
        self._scheme, self._block, self._data, self._scales = scheme, (1, group), data, scales
        self._lock, self._squares, self._error_squares = Lock(), 0.0, 0.0

    @property
    def error(self) -> float:
        """The root mean square of the errors over that of the values, in a sample of the rows."""
        return math.sqrt(self._error_squares / self._squares) if self._squares else 0.0

    def write(self, block: Block, values: NDArray[Any]) -> None:
        try:
            q = encode(values, self._scheme, self._block, "quantize", largest=self.largest)
        except ValueError:
            raise self.refusal() from None
        scales = q.scales
        if self._scales.dtype not in (scales.dtype, BYTE):
            scales = converted(scales, self._scales.dtype)
        # In wider words, int8 codes are stored plus 128.
        is_offset = self._scheme.name == "int8" and self._data.dtype.itemsize > 1
        data = q.data.view(BYTE) ^ 0x80 if is_offset else q.data
        for store, part in ((self._data, data), (self._scales, scales)):
            store.write((block[0], *whole(store.shape[1:])), part.view(store.dtype))
        if q.global_scale is not None:
            self.global_scale = float(q.global_scale)
        if self._scheme.keeps_nan and not largest_magnitude(scales) < math.inf:
            raise self.refusal()
        rows = slice(None, None, max(values.size // _SAMPLED_ELEMENTS, 1))
        self._measure(values[rows], Parts(q.data[rows], scales[rows], None, q.global_scale))

    def _measure(self, values: NDArray[Any], parts: Parts) -> None:
        exact, found = converted(values, np.dtype("f8")), np.empty(values.shape, "f8")
        blocking = blocking_of(self._scheme, values.shape, self._block, "quantize")
        decode(assemble(blocking, parts, 0), found)
        found -= exact
        squares, error_squares = (float(np.einsum("ij,ij", x, x)) for x in (exact, found))
        with self._lock:
            self._squares += squares
            self._error_squares += error_squares

    def refusal(self) -> ValueError:
        return ValueError(
            f"{self.name} holds infinity, NaN or a value that is too large for "
            f"{self._scheme.name}; "
            "leave it as it is with --keep"
        )
