"""`Tensor`: a layout over a storage."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._copy import warm
from restride._copy.allocation import check_plain_bytes
from restride._copy.description import Call, Copy, read_call, read_cast
from restride._copy.export import export, export_like, to_dlpack
from restride._copy.single import new_copy
from restride._core import _native
from restride._core._native import TensorBase, call_if_warm, warm_calls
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
    """An array's memory and layout, on any device and ready for any library. It computes nothing.

    `view`, `asarray` and `empty` make one. It keeps the memory's owner alive, and so does
    everything exported from it. Indexing with integers, slices, `...` and `None` gives a view.
    It offers DLPack, the buffer protocol and both array interfaces, and can be pickled.

    Examples
    --------
    >>> rs.view(np.arange(6).reshape(2, 3))[::-1, 1].numpy()
    array([4, 1])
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
        """Reorders the axes, without a copy.

        Parameters
        ----------
        axes
            The axes in their new order. By default they are reversed.

        Returns
        -------
        Tensor
            A view of the same memory.

        Raises
        ------
        ValueError
            If `axes` does not name each axis once.

        Examples
        --------
        >>> rs.empty((480, 640, 3), "uint8").transpose((2, 0, 1)).shape
        (3, 480, 640)
        """
        if axes is None:
            return as_result(relaid(self, self.shape[::-1], self.strides[::-1]))
        return as_result(transposed(self, normalize_axes(axes, self.ndim, "transpose")))

    def reshape(self, shape: int | Sequence[int]) -> "Tensor":
        """Gives the same elements, in C order, another shape. It never copies.

        Parameters
        ----------
        shape
            The new lengths. One of them may be -1, which stands for what is left.

        Returns
        -------
        Tensor
            A view of the same memory.

        Raises
        ------
        ValueError
            If the sizes differ, or the strides allow no such view.

        Examples
        --------
        >>> rs.empty((2, 6), "uint8").reshape((3, -1)).shape
        (3, 4)
        """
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
        """Copies the tensor to a device, a dtype or a layout, in one call. It never shares.

        Parameters
        ----------
        device
            Where the copy is to be, such as "cuda:0". By default it is beside this tensor.
        dtype
            The copy's dtype. A narrowing cast happens before a transfer, and a widening one after.
        axes
            The axes in their new order. By default they stay as they are.
        order
            The copy's layout in memory: "C", "F", "K" (as now), or its axes from the slowest.
        scale
            A number or an array to multiply the values by, before the cast.
        shift
            A number or an array to add after that.
        saturate
            Clamp to the finite range of `dtype`.
        rounding
            How floats become integers: "trunc" (towards zero) or "nearest" (ties to even).
        stream
            The stream to run on, as in `copyto`.
        non_blocking
            Return once the copy is queued. Whatever reads the result waits for it. A download
            then lands in pinned memory.
        borrow
            With `non_blocking`, a promise to leave this memory alone until the result is ready.

        Returns
        -------
        Tensor
            A new, dense and writable tensor.

        Raises
        ------
        ValueError
            If there is no such device, or `axes`, `order`, a factor or `stream` does not fit.
        TypeError
            If there is no such cast, or `dtype` holds Python objects.
        MemoryError
            If the device has no room.

        Examples
        --------
        >>> rs.asarray([[1, 2]]).to("cpu", "float16", axes=(1, 0), scale=0.5).numpy()
        array([[0.5],
               [1. ]], dtype=float16)
        """
        given = device, dtype, axes, order, scale, shift, saturate, rounding, non_blocking, borrow
        if warm_calls and (made := call_if_warm(None, self, given, stream)) is not None:
            return made if non_blocking else made.wait()  # type: ignore[no-any-return]
        if non_blocking is False and blocks_on_host(device, stream, non_blocking, borrow):
            options = dtype, axes, order, scale, shift, saturate, rounding
            if (plain := _native.convert_if_plain(self, *options)) is not None:
                return as_result(plain)
        cast = read_cast("to", dtype, scale, shift, saturate, rounding)
        if cast.dtype is not None and cast.dtype.hasobject:
            check_plain_bytes(cast.dtype, "to")
        call = read_call("to", stream, non_blocking, borrow)
        if device is not None and (type(device) is not Device or device._listing is None):
            device = usable_device(device, "to")
        source = self if axes is None else transposed(self, normalize_axes(axes, self.ndim, "to"))
        result = as_result(new_copy(source, device, cast, order, call), "to")
        if axes is None or not self._storage.is_host:  # a prepared upload packs `self` as it is
            copy = Copy(result, source, cast, True)
            warm.note(None, self, given, lambda: warm.Sample(copy, not call.non_blocking, None))
        return result

    def wait(self) -> "Tensor":
        """Blocks until the copies that Restride has queued on this memory are over.

        Returns
        -------
        Tensor
            This tensor. In asyncio, `await tensor` gives the same.

        Raises
        ------
        RuntimeError
            If the copy that wrote it has failed.

        Examples
        --------
        >>> rs.asarray([1, 2]).to(non_blocking=True).wait().is_ready
        True
        """
        self._storage.settle(True)
        return self

    def __await__(self) -> Generator[Any, None, "Tensor"]:
        if (pending := self._storage.pending) is not None:
            yield from pending.__await__()
        return self

    def item(self) -> Any:
        """Reads the only element, from any device.

        Returns
        -------
        object
            A Python number, or whatever NumPy's `item` gives for the dtype.

        Raises
        ------
        ValueError
            If the tensor does not have exactly one element.

        Examples
        --------
        >>> rs.asarray([4, 5])[1].item()
        5
        """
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
        """Gives a host tensor to NumPy, once the copies queued on it are over.

        Parameters
        ----------
        copy
            True gives a copy. Otherwise the array shares this memory, whatever its layout.

        Returns
        -------
        numpy.ndarray
            It is read-only if it shares read-only memory.

        Raises
        ------
        BufferError
            If the tensor is not on the CPU. Move it with `to("cpu")` first.

        Examples
        --------
        >>> rs.asarray([1, 2], "uint8").numpy()
        array([1, 2], dtype=uint8)
        """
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
        """Gives the tensor to PyTorch.

        Parameters
        ----------
        copy
            None shares, unless the memory is read-only, reversed, unaligned or byte-swapped. True
            always copies. False shares read-only memory too, as a promise not to write to it.

        Returns
        -------
        torch.Tensor
            It is on the same device, and safe to use on the current stream.

        Raises
        ------
        BufferError
            If `copy` is False and the memory cannot be shared, or PyTorch cannot reach the device.
        TypeError
            If PyTorch lacks the dtype.

        Examples
        --------
        >>> rs.asarray([1, 2], "bfloat16").torch()
        tensor([1., 2.], dtype=torch.bfloat16)
        """
        return export(self, "torch", copy, "torch")

    def jax(self, *, copy: bool | None = None) -> Any:
        """Gives the tensor to JAX, which assumes that its memory never changes.

        Parameters
        ----------
        copy
            None copies, unless the memory came from JAX. True always copies. False is a promise not
            to change the memory, and shares it if it is dense and aligned to 64 bytes.

        Returns
        -------
        jax.Array
            It is on the same device.

        Raises
        ------
        BufferError
            If `copy` is False and the memory cannot be shared, or JAX cannot reach the device.
        TypeError
            If JAX lacks the dtype.

        Examples
        --------
        >>> rs.asarray([1, 2], "float32").jax()
        Array([1., 2.], dtype=float32)
        """
        return export(self, "jax", copy, "jax")

    def cupy(self, *, copy: bool | None = None) -> Any:
        """Gives a tensor that is on a CUDA device to CuPy.

        Parameters
        ----------
        copy
            None shares, unless the memory is read-only, unaligned or byte-swapped. True always
            copies. False shares read-only memory too, as a promise not to write to it.

        Returns
        -------
        cupy.ndarray
            It is on the same GPU, and safe to use on the current stream.

        Raises
        ------
        BufferError
            If `copy` is False and the memory cannot be shared, or CuPy cannot reach the device.
        TypeError
            If CuPy lacks the dtype.

        Examples
        --------
        With a GPU, write `tensor.to("cuda:0").cupy()`. CuPy has no arrays on the host:

        >>> rs.asarray([1, 2]).cupy()
        Traceback (most recent call last):
        BufferError: cupy: the tensor is on cpu, and CuPy's arrays are on a CUDA device; ...
        """
        return export(self, "cupy", copy, "cupy")

    def like(self, x: object) -> Any:
        """Gives the tensor to the library that `x` comes from. It shares the memory if it can.

        Parameters
        ----------
        x
            Any array. Only its kind matters.

        Returns
        -------
        array
            A PyTorch, JAX or CuPy array or a `Tensor` if `x` is one, and otherwise a NumPy array.
            For an `x` of another library on a GPU, it is this tensor itself.

        Raises
        ------
        BufferError
            If that library cannot reach the tensor's device.
        TypeError
            If it lacks the dtype.

        Examples
        --------
        >>> rs.asarray([1, 2]).like(np.zeros(5))
        array([1, 2])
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
