"""The interface of an adapter. Each default suits a library that speaks DLPack on the host."""

import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from restride._backends.sharing import ForeignStream
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._core.tree import Field, Opened
from restride._interop.ndarray import adopt, check_on_host
from restride._interop.protocols import dlpack
from restride._interop.request import ArrayOrTensor, Request
from restride._runtime.device import Device
from restride._runtime.storage import ExternalStreams


class Adapter:
    """A library whose arrays Restride reads. `convert` answers them with NumPy arrays."""

    # Those of its arrays, as "package.Class" without the modules between. Subclasses count too.
    class_names: tuple[str, ...]

    def read(self, x: Any, request: Request) -> ArrayOrTensor:
        """x's own memory, or a copy that the library makes after `request.allow_copy`."""
        return dlpack.read(x, request)


class Framework(Adapter):
    """One whose arrays Restride also returns. It is imported only in order to make one."""

    kind: str  # its name in `kind=`
    title: str  # its name in messages
    device_types: tuple[int | None, ...] = (dlpack.HOST,)  # DLPack's, for where its arrays can be
    needs_c_order = False  # then `convert` ignores `order`
    is_made_natively = False  # the native path makes its arrays, and takes its `kind`
    has_pairs = False  # its float4 arrays hold two values in each element
    has_byte_orders = False  # or else a copy for it gets the machine's order

    # What it can hold

    def can_hold(self, device_type: int | None) -> bool:
        """`device_type` is None for memory that cannot be exported."""
        return device_type in self.device_types

    def check_device(self, tensor: TensorBase, operation: str) -> None:
        if not self.can_hold(tensor._storage.exported_type):
            check_on_host(tensor, f"{operation}: the tensor")

    def has_dtype(self, dtype: DType) -> bool:
        return dtype.isnative and dlpack.can_name(dtype)

    def check_dtype(self, dtype: DType, operation: str) -> None:
        if not self.has_dtype(dtype):
            cure = "cast to another dtype" if dtype.isnative else "use the machine's byte order"
            raise TypeError(
                f"{operation}: {self.title} has no dtype {dtype}; {cure}, or stay in NumPy"
            )

    def narrowed(self, numbers: Any) -> Any:
        """Numbers whose width is of no account, such as Python's, in a dtype that it would pick."""
        return numbers

    def find_obstacle(self, tensor: TensorBase) -> str | None:
        """Why it cannot share this memory, if so, in words that follow "the tensor"."""
        if not dlpack.is_aligned(tensor, tensor.dtype.itemsize):
            return "is not aligned"
        return dlpack.find_obstacle(tensor)

    def is_risky(self, tensor: TensorBase) -> bool:
        """Whether sharing needs the promise of `copy=False`. Few have read-only arrays."""
        return tensor.readonly

    def native_view(self, x: Any) -> Any:
        """x, or a NumPy view of it, if the native path may take that and its `reshape`."""
        return None

    def bytes_of_pairs(self, x: Any) -> Any:
        """If each element of x is two float4 values: a view of it as uint8. Otherwise None."""
        return None

    def as_pairs(self, raw: Any) -> Any:
        """The reverse, if it `has_pairs`."""
        raise NotImplementedError(f"the adapter of {self.title} has pairs, but no `as_pairs`")

    # Making its arrays

    def wrap(self, tensor: TensorBase, operation: str, beside: Any = None) -> Any:
        """Shares memory that has passed the checks. `beside` is the array that it answers."""
        raise NotImplementedError(f"{operation}: the adapter of {self.title} has no `wrap`")

    def wrap_new(self, array: NDArray[Any], operation: str, beside: Any = None) -> Any:
        """Takes over a new, dense array, which nobody else can reach."""
        return self.wrap(adopt(array, operation), operation, beside)

    def find_subclass(self, x: Any) -> Callable[[Any], Any] | None:
        """If x's class says what its values mean: what gives a new array that class too."""
        return None

    # Its own bookkeeping

    def open_node(self, node: Any) -> Opened | None:
        """A container of a class that has been registered with it. This must not import it."""
        return None

    def random_state(self) -> object:
        """That of its global generator, to be compared. This must not import it."""
        return None

    def is_watched(self, x: Any) -> bool:
        """Whether it is recording what happens to x, for a graph or for a gradient."""
        return False

    def convert_watched(self, convert_now: Callable[..., Any], x: Any, *arguments: Any) -> Any:
        """`convert_now(x, *arguments)`, as an operation that it can record."""
        raise NotImplementedError(f"convert: the adapter of {self.title} has no `convert_watched`")

    def check_no_gradient(self, x: Any, request: Request) -> None:
        """Refuses an array whose gradient would be lost in a result."""

    def note_write(self, x: Any) -> None:
        """Restride has written to x, which `read` put first in the storage's `origin`."""

    # For one that has a current stream on each device. `convert` then works as its kernels do.

    def current_stream(self, ordinal: int) -> ForeignStream | None:
        return None

    def has_started(self) -> bool:
        """Whether `current_stream` would neither import it nor start it on a device."""
        return False

    def can_allocate(self, device: Device) -> bool:
        """Whether `allocate` works there. Results of its `kind` then come from it."""
        return False

    def allocate(self, shape: Shape, strides: Shape, dtype: DType, device: Device) -> Any:
        """A dense array from its own allocator, for its current stream."""
        raise NotImplementedError(f"the adapter of {self.title} has streams, but no `allocate`")

    # For one whose arrays the native path reads on a GPU, and whose calls can be prepared.

    def allocator(
        self, shape: Shape, strides: Shape, dtype: DType, device: Device
    ) -> Callable[[], Any]:
        """`allocate`, to be called many times. Its arrays have `data_ptr()`."""
        return functools.partial(self.allocate, shape, strides, dtype, device)

    def stream_finder(self) -> Callable[[int], int]:
        """What gives a number for the current stream on a device, as quickly as it can."""
        return lambda ordinal: getattr(self.current_stream(ordinal), "handle", 0)

    def streams_on(self, ordinal: int) -> ExternalStreams:
        return ExternalStreams.of_library(self.current_stream, ordinal)  # type: ignore[arg-type]

    def capsule_of(self, tensor: TensorBase, operation: str) -> object:
        """A legacy DLPack capsule, whose memory is safe on the host or on the current stream."""
        if tensor._storage.is_host:
            return dlpack.capsule_of(tensor)
        streams = self.streams_on(tensor._storage.ordinal)
        return dlpack.device_capsule(tensor, streams.streams[0], streams, operation)


def key_of(entry: Any) -> Any:
    """The attribute, key or index in one step of a pytree's path, which PyTorch took from JAX."""
    if hasattr(entry, "name"):
        return Field(entry.name)
    return getattr(entry, "key", getattr(entry, "idx", entry))
