"""`Tensor`: a layout over a storage."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._copy.allocation import check_plain_bytes
from restride._copy.description import Call, read_call, read_cast
from restride._copy.export import export, export_like, to_dlpack
from restride._copy.single import new_copy
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import NO_CAST, Rounding
from restride._core.dtypes import DType
from restride._core.errors import CopyNeededError
from restride._core.layout import Order, Shape, normalize_axes, order_of
from restride._core.views import is_dense, part_of, relaid, reshaped, transposed
from restride._interop.ndarray import as_ndarray, as_tensor
from restride._interop.protocols import array_interface, cuda_array_interface, dlpack
from restride._runtime.device import CPU, Device, DeviceLike, usable_device
from restride._runtime.stream import Stream, blocks_on_host


@_native.register_class
class Tensor(TensorBase):
    """An array's memory and layout, ready for any library. It computes nothing.

    >>> import restride as rs
    >>> rs.view(np.arange(6).reshape(2, 3))[::-1, 1].numpy()
    array([4, 1])

    `view`, `asarray` and `empty` make one. It keeps the memory's owner alive, and so does
    everything exported from it.
    """

    __slots__ = ()

    @property
    def device(self) -> Device:
        """Where the memory is. For a CUDA array interface, the first use asks the driver."""
        return self._storage.device

    @property
    def data_ptr(self) -> int:
        """The first element's address, valid while the tensor lives. It counts as an export."""
        return self._storage.expose(not self.readonly) + self._offset

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are dense and in C order."""
        return is_dense(self.shape, self.strides, self.dtype.itemsize, tuple(range(self.ndim)))

    @property
    def is_pinned(self) -> bool:
        """Whether this is page-locked host memory, which a device can reach by itself."""
        return self._storage.is_pinned

    @property
    def is_ready(self) -> bool:
        """Whether Restride's own work on this memory is over."""
        return self._storage.is_ready

    # Views

    def __getitem__(self, basic_index: Any) -> "Tensor":
        """A view, by integers, slices, `...` and `None`. One element gives a 0-d tensor."""
        return as_result(part_of(self, basic_index))

    def __iter__(self) -> Iterator["Tensor"]:
        # Left to `__getitem__`, a 0-d tensor would look empty.
        if not self.ndim:
            raise TypeError("iter: a 0-d tensor has no axis to walk; call item()")
        return map(self.__getitem__, range(self.shape[0]))

    def transpose(self, axes: Sequence[int] | None = None) -> "Tensor":
        """A view with its axes in the order `axes`, or reversed."""
        if axes is None:
            return as_result(relaid(self, self.shape[::-1], self.strides[::-1]))
        return as_result(transposed(self, normalize_axes(axes, self.ndim, "transpose")))

    def reshape(self, shape: int | Sequence[int]) -> "Tensor":
        """A view of the same elements in C order, or ValueError. One length may be -1."""
        return as_result(
            relaid(self, *reshaped(self.shape, self.strides, self.dtype.itemsize, shape))
        )

    # Copies

    def to(
        self,
        device: DeviceLike = None,
        dtype: Any = None,
        *,
        axes: Sequence[int] | None = None,
        order: Order = "C",
        scale: Any = None,
        shift: Any = None,
        saturate: bool = False,
        rounding: Rounding = "trunc",
        stream: Stream | object | None = None,
        non_blocking: bool = False,
        borrow: bool = False,
    ) -> "Tensor":
        """Always a new, dense and writable copy, on `device` or else beside this one.

        The other options are those of `convert` and `copyto`. A non-blocking download lands in
        pinned memory, and whatever reads the result waits for it.
        """
        if non_blocking is False and blocks_on_host(device, stream, non_blocking, borrow):
            options = dtype, axes, order, scale, shift, saturate, rounding
            if (plain := _native.convert_if_plain(self, *options)) is not None:
                return as_result(plain)
        cast = read_cast("to", dtype, scale, shift, saturate, rounding)
        call = read_call("to", stream, non_blocking, borrow)
        if device is not None and (type(device) is not Device or device._listing is None):
            device = usable_device(device, "to")
        source = self if axes is None else transposed(self, normalize_axes(axes, self.ndim, "to"))
        return as_result(new_copy(source, device, cast, order, call), "to")

    def wait(self) -> "Tensor":
        """Returns the tensor once it `is_ready`. Raises if the copy that wrote it failed."""
        self._storage.settle(True)
        return self

    def __await__(self) -> Generator[Any, None, "Tensor"]:
        if (pending := self._storage.pending) is not None:
            yield from pending.__await__()
        return self

    def item(self) -> Any:
        """The one element, from any device, as a Python value."""
        if math.prod(self.shape) != 1:
            raise ValueError(
                f"item: expected one element but the shape is {self.shape}; index the tensor first"
            )
        return as_ndarray(self._on_host("item"), "item: the tensor", writes=False).item()

    def _on_host(self, operation: str) -> TensorBase:
        if self._storage.is_host:
            return self
        return new_copy(self, CPU, NO_CAST, "K", Call(operation))

    # Ways out. `copy=None` shares when that is safe, `False` shares or raises BufferError, and
    # `True` never shares.

    def numpy(self, *, copy: bool | None = None) -> NDArray[Any]:
        """A NumPy array. It can share any host memory, and keeps the read-only flag."""
        if copy is None:
            try:
                return _native.to_ndarray(self, True)
            except BufferError:
                pass  # not on the host, which the long way explains
        plain = None
        if copy is True:
            plain = _native.convert_if_plain(self, None, None, "K", None, None, False, "trunc")
        array: NDArray[Any] = (
            plain._storage.owner if plain else export(self, "numpy", copy, "numpy")
        )
        return array

    def torch(self, *, copy: bool | None = None) -> Any:
        """A PyTorch tensor: a copy if this is read-only, reversed, unaligned or byte-swapped.

        `copy=False` shares read-only memory too, as a promise not to write to it.
        """
        return export(self, "torch", copy, "torch")

    def jax(self, *, copy: bool | None = None) -> Any:
        """A JAX array: a copy unless the memory came from JAX, which assumes it never changes.

        `copy=False` is a promise of that, and shares dense memory that is aligned to 64 bytes.
        """
        return export(self, "jax", copy, "jax")

    def cupy(self, *, copy: bool | None = None) -> Any:
        """A CuPy array on the same GPU: a copy if this is read-only, unaligned or byte-swapped.

        `copy=False` shares read-only memory too, as a promise not to write to it.
        """
        return export(self, "cupy", copy, "cupy")

    def like(self, x: object) -> Any:
        """This tensor as x's kind: PyTorch, JAX, CuPy, Tensor, or else NumPy. It shares if it can.

        For an x of another library on a GPU, that is the tensor itself.
        """
        return export_like(self, x, None, "like")

    # Protocols. The native base offers the buffer.

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return array_interface.describe(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_array_interface.describe(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = as_ndarray(self, "__array__: the tensor", writes=True)
        if dtype is None or np.dtype(dtype) == self.dtype:
            return export(self, "numpy", True, "__array__") if copy else array
        if copy is False:
            raise CopyNeededError(
                f"__array__: a cast from {self.dtype} to {dtype} copies; leave copy=False out"
            )
        return array.astype(dtype)  # NumPy is asking, so NumPy's rules apply

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._storage.is_host:
            return _unpickle_onto, (self._on_host("pickle"), self.device)
        order = order_of(self.shape, self.strides)
        stored = transposed(self, order)
        if not is_dense(self.shape, self.strides, self.dtype.itemsize, order):
            stored = new_copy(stored, None, NO_CAST, "C", Call("pickle"))
        array = as_ndarray(stored, "pickle: the tensor", writes=True)
        # As bytes, which NumPy sends out of band whatever they mean. It would not send bfloat16.
        return _unpickle, (array.reshape(-1).view(np.uint8), self.dtype, self.shape, order)

    def __sizeof__(self) -> int:
        """Dask reads this to place tasks, and to decide what to spill."""
        return super().__sizeof__() + self.nbytes

    def __copy__(self) -> "Tensor":
        return self.to(order="K")

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.to(order="K")

    def __repr__(self) -> str:
        """It never waits, and never reads a device."""
        storage = self._storage
        facts = [f"{self.shape} {self.dtype} on {storage.place}"]
        if not self.is_contiguous:
            facts.append(f"strides {self.strides}")
        flags = {"read-only": self.readonly, "pinned": self.is_pinned, "pending": not self.is_ready}
        flags["failed"] = storage.has_failed
        facts += [name for name, is_set in flags.items() if is_set]
        summary = f"<restride.Tensor {', '.join(facts)}"
        if flags["pending"] or flags["failed"] or not storage.is_host or not self.nbytes:
            return f"{summary}>"
        values = np.array2string(_native.to_ndarray(self, False), threshold=64, edgeitems=2)
        return f"{summary}\n{values}>"


def as_result(tensor: TensorBase, operation: str = "") -> Tensor:
    """The layers below know only the native base, though each tensor they make is of this class.

    With an `operation`, it is a new array whose dtype has still to be checked.
    """
    if operation:
        check_plain_bytes(tensor.dtype, operation)
    return tensor  # type: ignore[return-value]


# Pickles name these functions: keep their module, their names and their arguments.
def _unpickle(raw: NDArray[np.uint8], dtype: DType, shape: Shape, order: Shape) -> Tensor:
    stored = raw.view(dtype).reshape([shape[axis] for axis in order])
    return as_result(as_tensor(stored.transpose(np.argsort(order)), "pickle: the tensor"))


def _unpickle_onto(tensor: Tensor, device: Device) -> Tensor:
    return tensor.to(device, order="K")
