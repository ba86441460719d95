"""JAX arrays."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from restride._backends.cuda.handles import LEGACY_STREAM, stream_of
from restride._core import _native
from restride._core._native import TensorBase
from restride._core.cast import cast_options
from restride._core.dtypes import DType, as_dtype
from restride._core.layout import Shape, memory_order, normalize_axes
from restride._core.tree import Opened
from restride._core.views import is_dense
from restride._interop.frameworks.adapter import Framework, key_of
from restride._interop.protocols import dlpack
from restride._interop.request import ArrayOrTensor, Request
from restride._runtime.external import consumer_queue
from restride._runtime.storage import UNKNOWN, ExternalStreams

_ALIGNMENT = 64


class Jax(Framework):
    kind, title = "jax", "JAX"
    class_names = ("jax.Array", "jax.Tracer")
    device_types = (dlpack.HOST, dlpack.CUDA)
    needs_c_order = True  # its arrays show no strides, and its compiled code expects these

    def read(self, x: Any, request: Request) -> ArrayOrTensor:
        jax, name = sys.modules["jax"], request.name
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                f"{request} is a JAX tracer, which has no memory; "
                "call Restride outside jit, grad and vmap, or through jax.pure_callback"
            )
        _check_is_numeric(x, request)
        if x.is_deleted():
            raise ValueError(f"{request} was deleted or donated; pass the array that replaced it")
        if (count := len(x.sharding.device_set)) > 1:
            raise BufferError(
                f"{request} is sharded over {count} devices, so it has no one block of memory; "
                f"pass jax.device_get({name}), or the data of one of {name}.addressable_shards"
            )
        if not dlpack.can_name(x.dtype):
            request.allow_copy(f"has dtype {x.dtype}, which JAX packs")
            return np.asarray(x)
        tensor = dlpack.read(x, request)
        tensor._storage.is_frozen = True
        if not tensor._storage.is_host:
            # JAX has made the legacy stream wait for the array, and will never write to it again.
            dlpack.note_producer(tensor, ExternalStreams((stream_of(LEGACY_STREAM),)))
        if tensor.readonly:
            return tensor
        layout = tensor.dtype, tensor.shape, tensor.strides, tensor._offset
        return _native.make_tensor(tensor._storage, *layout, True)

    def has_dtype(self, dtype: DType) -> bool:
        return _has_dtype(dtype)

    def check_dtype(self, dtype: DType, operation: str) -> None:
        if dtype.itemsize < 8 and _has_dtype(dtype):
            return
        super().check_dtype(dtype, operation)
        if (narrowed := sys.modules["jax"].dtypes.canonicalize_dtype(dtype)) != dtype:
            raise TypeError(
                f"{operation}: with x64 off, JAX would narrow {dtype} to {narrowed}; "
                f"cast to {narrowed} yourself, or call jax.config.update('jax_enable_x64', True)"
            )

    def narrowed(self, numbers: Any) -> Any:
        import jax

        if not isinstance(numbers, np.ndarray) or numbers.dtype.kind not in "iufc":
            return numbers
        narrow = numbers.astype(jax.dtypes.canonicalize_dtype(numbers.dtype))
        return narrow if narrow.dtype.kind in "fc" or (narrow == numbers).all() else numbers

    def find_obstacle(self, tensor: TensorBase) -> str | None:
        """JAX would refuse such memory, or copy it."""
        if not tensor.dtype.isnative:
            return "has the other byte order"
        if _is_narrow(tensor.dtype):
            return f"has dtype {tensor.dtype}, which JAX packs"
        order = memory_order("K", tensor.shape, tensor.strides, "jax")
        if not is_dense(tensor.shape, tensor.strides, tensor.dtype.itemsize, order):
            return f"is not dense (shape {tensor.shape}, strides {tensor.strides})"
        if not dlpack.is_aligned(tensor, _ALIGNMENT):
            return f"is not aligned to {_ALIGNMENT} bytes"
        return None

    def is_risky(self, tensor: TensorBase) -> bool:
        """JAX assumes that its memory never changes. Read-only is not enough: others may write."""
        return not tensor._storage.is_frozen

    def wrap(self, tensor: TensorBase, operation: str, beside: Any = None) -> Any:
        if tensor._storage.is_host:
            return _wrap_on_host(tensor, beside)
        return _wrap_on_gpu(tensor, operation)

    def native_view(self, x: Any) -> Any:
        try:
            # Only one on a single CPU device has a buffer. `np.asarray` would copy others.
            return np.asarray(memoryview(x))
        except (BufferError, TypeError, ValueError, RuntimeError):
            return None

    def wrap_new(self, array: NDArray[Any], operation: str, beside: Any = None) -> Any:
        dense = array if array.flags.c_contiguous else np.ascontiguousarray(array)
        return _put(dense, None, False) if beside is None else _put(dense, *_place_beside(beside))

    def is_watched(self, x: Any) -> bool:
        return isinstance(x, sys.modules["jax"].core.Tracer)

    def convert_watched(self, convert_now: Callable[..., Any], x: Any, *arguments: Any) -> Any:
        from restride._interop.frameworks import jax_tracing

        dtype, axes, order, scale, shift, saturate, rounding = arguments
        _check_is_numeric(x, Request("convert", "x"))
        target = x.dtype if dtype is None else as_dtype(dtype, "convert")
        self.check_dtype(target, "convert")
        axes = normalize_axes(range(x.ndim) if axes is None else axes, x.ndim, "convert")
        memory_order(order, (1,) * x.ndim, (0,) * x.ndim, "convert")
        options = cast_options(saturate, rounding, "convert")
        return jax_tracing.convert(x, target, axes, scale, shift, options)

    def open_node(self, node: Any) -> Opened | None:
        trees: Any = sys.modules.get("jax.tree_util")
        if not hasattr(trees, "all_leaves") or trees.all_leaves([node]):
            return None
        visits = itertools.count()  # the first is to the node itself
        found, shape = trees.tree_flatten_with_path(node, lambda _: next(visits) > 0)
        keys = [key_of(path[0]) for path, _ in found]
        is_named = any(type(key) is not int for key in keys)
        return Opened(keys, [part for _, part in found], shape.unflatten, is_named, shape)


def _check_is_numeric(x: Any, request: Request) -> None:
    if not isinstance(x.dtype, np.dtype):
        raise TypeError(
            f"{request} has JAX's dtype {x.dtype}; pass jax.random.key_data({request.name})"
        )


@functools.lru_cache(64)
def _has_dtype(dtype: DType) -> bool:
    import jax

    is_number = dlpack.can_name(dtype) or _is_narrow(dtype)
    return is_number and dtype.isnative and hasattr(jax.numpy, dtype.name)


def _is_narrow(dtype: DType) -> bool:
    """Under 8 bits: padded to a byte by ml_dtypes, and packed by JAX."""
    return dtype.itemsize == 1 and hasattr(ml_dtypes, dtype.name) and not dlpack.can_name(dtype)


def _wrap_on_host(tensor: TensorBase, beside: Any) -> Any:
    import jax

    device, is_committed = _place_beside(beside)
    array = _native.to_ndarray(tensor, False)
    if not array.flags.c_contiguous:  # only DLPack shares other orders, and it always commits
        return jax.numpy.from_dlpack(dlpack.Producer(tensor), device=device)
    return _put(array, device, is_committed)


def _place_beside(x: Any) -> tuple[Any, bool]:
    """The CPU device of a JAX array, or else the first, and whether to commit to it."""
    if x is not None and not isinstance(x, sys.modules["jax"].core.Tracer):
        device = next(iter(x.sharding.device_set))
        if device.platform == "cpu":
            return device, x.committed
    return _first_cpu(), False


@functools.cache
def _first_cpu() -> Any:
    import jax

    return jax.local_devices(backend="cpu")[0]


def _put(array: NDArray[Any], device: Any, is_committed: bool) -> Any:
    """Shares it if it is aligned. No device means the first CPU."""
    try:
        put, aval, sharding, devices = _putter(array.shape, array.dtype, device)
        return put(aval, sharding, [array], devices, is_committed)
    except (KeyError, AttributeError, TypeError):
        device, jax = device or _first_cpu(), sys.modules["jax"]
        with jax.default_device(device):
            return jax.device_put(array, device if is_committed else None, may_alias=True)


@functools.lru_cache(256)
def _putter(shape: Shape, dtype: DType, device: Any) -> tuple[Any, ...]:
    """What `device_put` comes to, at a tenth of its cost, and its arguments. It is not public."""
    device, jax = device or _first_cpu(), sys.modules["jax"]
    put = sys.modules["jaxlib.xla_client"].batched_device_put
    sharding = jax.sharding.SingleDeviceSharding(device)
    return put, jax.core.ShapedArray(shape, dtype), sharding, [device]


def _wrap_on_gpu(tensor: TensorBase, operation: str) -> Any:
    import jax

    if not dlpack.can_name(tensor.dtype):
        raise TypeError(
            f"{operation}: JAX packs {tensor.dtype}, and cannot be given it on a GPU; "
            "cast to a dtype of 8 bits or more"
        )
    try:
        jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise RuntimeError(
            f"{operation}: the tensor is on a GPU, and this JAX has no CUDA back end; "
            "install its CUDA plugin, or move the tensor with to('cpu')"
        ) from error

    def export(stream: object) -> object:
        consumer = dlpack.consumer_stream(stream, False)
        capsule = dlpack.device_capsule(tensor, consumer, UNKNOWN, operation)
        if stream is None and consumer is not None:  # then JAX waits for nothing
            consumer_queue(tensor._storage, consumer, operation).record().wait()
        return capsule

    return jax.numpy.from_dlpack(dlpack.Producer(tensor, export))
