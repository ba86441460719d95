"""PyTorch tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from restride._backends.cuda.handles import stream_of
from restride._backends.sharing import ForeignStream
from restride._core import _native
from restride._core._native import TensorBase, from_torch
from restride._core.dtypes import DType, as_dtype
from restride._core.layout import Shape
from restride._core.tree import Opened
from restride._core.views import relaid
from restride._interop.frameworks.adapter import Framework, key_of
from restride._interop.protocols import dlpack
from restride._interop.request import Request
from restride._runtime.device import Device

_BYTE = as_dtype("uint8", "PyTorch")
# Most real addresses are higher, which saves a call into PyTorch.
_LARGEST_OFFSET = 2**44
_OWN_CLASSES: set[type] = set()  # PyTorch's own, once seen: asking a class for its module is slow


class PyTorch(Framework):
    kind, title = "torch", "PyTorch"
    class_names = ("torch.Tensor",)
    device_types = (dlpack.HOST, dlpack.CUDA)
    is_made_natively = has_pairs = True

    _modes: Any  # these two are set by the first read, as looking them up would slow every one
    _is_tracing: Callable[[], bool]

    def read(self, x: Any, request: Request) -> TensorBase:
        if (
            type(x) not in _OWN_CLASSES
            or self._modes._is_in_torch_dispatch_mode
            or self._is_tracing()
        ):
            self._modes = sys.modules["torch.utils._python_dispatch"]
            self._is_tracing = sys.modules["torch"]._C._is_tracing
            _check_not_traced(request)
            _check_class(type(x), request)
        try:
            tensor: TensorBase | None = from_torch(x, request)
        except (RuntimeError, BufferError) as error:
            _explain(x, request, error)
        if tensor is None:
            tensor = _read_unusual(x, request)
        ours: Any = tensor._storage
        # A slice of a freed storage has NULL plus its offset, which looks like a pointer.
        if ours.address < _LARGEST_OFFSET and not ours.origin[1].nbytes() and tensor.nbytes:
            _refuse_freed(request)
        if not ours.is_host:
            dlpack.note_producer(tensor, self.streams_on(ours.ordinal))
        return tensor

    def check_device(self, tensor: TensorBase, operation: str) -> None:
        if tensor._storage.is_host:
            return
        super().check_device(tensor, operation)
        import torch

        if torch.version.cuda is None:
            raise RuntimeError(
                f"{operation}: the tensor is on a GPU, and this PyTorch was built without CUDA; "
                "install one with CUDA, or move the tensor with to('cpu')"
            )

    def has_dtype(self, dtype: DType) -> bool:
        return _has_dtype(dtype)

    def native_view(self, x: Any) -> Any:
        return x if type(x) in _OWN_CLASSES and not (x.is_nested or x.is_sparse) else None

    def bytes_of_pairs(self, x: Any) -> Any:
        torch = sys.modules["torch"]
        return x.view(torch.uint8) if x.dtype is getattr(torch, "float4_e2m1fn_x2", None) else None

    def as_pairs(self, raw: Any) -> Any:
        return raw.view(sys.modules["torch"].float4_e2m1fn_x2)

    def wrap(self, tensor: TensorBase, operation: str, beside: Any = None) -> Any:
        import torch

        if tensor.dtype.kind not in "biu" and tensor.dtype.itemsize == 1 and _is_older():
            codes = relaid(tensor, tensor.shape, tensor.strides, dtype=_BYTE)
            return self.wrap(codes, operation).view(getattr(torch, tensor.dtype.name))
        return torch.from_dlpack(self.capsule_of(tensor, operation))

    def find_subclass(self, x: Any) -> Callable[[Any], Any] | None:
        """A parameter's copy is plain data, as it is in PyTorch."""
        torch, kind = sys.modules["torch"], type(x)
        if kind is torch.Tensor or isinstance(x, torch.nn.Parameter):
            return None
        return functools.partial(_as_subclass, kind, dict(vars(x)))

    def open_node(self, node: Any) -> Opened | None:
        registry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
        if (entry := registry.get(type(node))) is None:
            return None
        parts, static = entry.flatten_fn(node)
        keys: Any = range(len(parts))
        if entry.flatten_with_keys_fn is not None:
            keys = [key_of(key) for key, _ in entry.flatten_with_keys_fn(node)[0]]
        is_named = any(type(key) is not int for key in keys)
        return Opened(keys, [*parts], lambda new: entry.unflatten_fn(new, static), is_named, static)

    def random_state(self) -> object:
        torch = sys.modules.get("torch")
        return torch and torch.get_rng_state().numpy().tobytes()

    def is_watched(self, x: Any) -> bool:
        torch = sys.modules["torch"]
        return bool(
            (x.requires_grad and torch.is_grad_enabled())
            or torch._C._is_tracing()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
            or type(x).__name__ in ("FakeTensor", "FunctionalTensor")
            or _is_recording()
        )

    def convert_watched(self, convert_now: Callable[..., Any], x: Any, *arguments: Any) -> Any:
        from restride._interop.frameworks import pytorch_operator

        pytorch_operator.define(convert_now)
        return pytorch_operator.convert(x, *arguments)

    def check_no_gradient(self, x: Any, request: Request) -> None:
        torch = sys.modules["torch"]
        if torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise ValueError(
                f"{request} is a dual tensor, and its tangent would be lost; "
                f"pass {request.name}.detach()"
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{request} requires grad, and no gradient would flow through the result; "
                f"pass {request.name}.detach(), or call it under torch.no_grad()"
            )

    def note_write(self, x: Any) -> None:
        """Lets autograd notice that a tensor which it saved has changed."""
        sys.modules["torch"].autograd.graph.increment_version(x)

    def current_stream(self, ordinal: int) -> ForeignStream:
        import torch

        stream = torch.cuda.current_stream(ordinal)
        # Its own streams last for ever. An external one has its handle for an id.
        return stream_of(stream.cuda_stream, is_lent=stream.stream_id == stream.cuda_stream)

    def has_started(self) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and torch.cuda.is_initialized()

    def can_allocate(self, device: Device) -> bool:
        import torch

        return device._exported_type == dlpack.CUDA and torch.version.cuda is not None

    def allocate(self, shape: Shape, strides: Shape, dtype: DType, device: Device) -> Any:
        return self.allocator(shape, strides, dtype, device)()

    def allocator(
        self, shape: Shape, strides: Shape, dtype: DType, device: Device
    ) -> Callable[[], Any]:
        import torch

        steps = tuple(stride // dtype.itemsize for stride in strides)
        where = {"dtype": getattr(torch, dtype.name), "device": torch.device(str(device))}
        return functools.partial(torch.empty_strided, shape, steps, **where)

    def stream_finder(self) -> Callable[[int], int]:
        """What Triton and PyTorch's compiled code use. The public way takes microseconds."""
        raw = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
        return raw or super().stream_finder()


def is_in_worker() -> bool:
    """Whether this process loads batches for a `DataLoader`."""
    workers = sys.modules.get("torch.utils.data._utils.worker")
    return workers is not None and workers.get_worker_info() is not None


def _is_recording() -> bool:
    """Whether `make_fx` is, as it does for `torch.export`. Other modes only look on."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def _check_not_traced(request: Request) -> None:
    if sys.modules["torch"]._C._is_tracing() or _is_recording():
        raise TypeError(
            f"{request} is being traced by PyTorch, and the graph would keep this example's values "
            "for good; inside the traced code, use restride.convert or PyTorch's own operators"
        )


def _as_subclass(kind: type, attributes: dict[str, Any], plain: Any) -> Any:
    result = plain.as_subclass(kind)
    vars(result).update(attributes)
    return result


def _read_unusual(x: Any, request: Request) -> TensorBase:
    # The export looks at neither bit, and would give the wrong sign.
    if x.is_conj() or x.is_neg():
        bit, call = ("conjugate", "resolve_conj") if x.is_conj() else ("negative", "resolve_neg")
        request.allow_copy(f"has its {bit} bit set", f"pass {request.name}.{call}()")
        x = x.detach().resolve_conj().resolve_neg()
    try:
        table = getattr(type(x), "__dlpack_c_exchange_api__", None)
        tensor: TensorBase | None = _native.from_exchange_api(table, x, request, False)
        if tensor is None:
            tensor = _read_older(x.detach(), request)
        # The export holds the tensor alone, and `x.data = other` would free the memory under it.
        tensor._storage.origin = x, x.untyped_storage()
    except (RuntimeError, BufferError) as error:
        _explain(x, request, error)
    return tensor


def _check_class(kind: type, request: Request) -> None:
    if kind.__module__ == "torch":
        _OWN_CLASSES.add(kind)
    elif _intercepts_operations(kind):
        raise TypeError(
            f"{request} is a {kind.__name__}, whose memory need not hold its values (it may have "
            "a mask, shards or no data); pass a plain torch.Tensor"
        )


def _is_older() -> bool:
    """Without the C exchange API. Its DLPack may also lack float8, which then goes as bytes."""
    return not hasattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__")


def _read_older(x: Any, request: Request) -> TensorBase:
    if str(x.dtype).startswith("torch.float8"):
        codes = _read_older(x.view(sys.modules["torch"].uint8), request)
        return relaid(codes, codes.shape, codes.strides, dtype=as_dtype(x.dtype, request.operation))
    if not x.is_cuda:
        return dlpack.read(x, request, is_legacy_writable=True)
    # Its `__dlpack__` refuses a tensor whose GPU is not current.
    capsule = sys.modules["torch"].utils.dlpack.to_dlpack(x)
    return _native.from_capsule(capsule, request, False, True)


def _refuse_freed(request: Request) -> NoReturn:
    raise BufferError(
        f"{request} has elements but its storage was freed, as offloading and sharding do; "
        "pass it while its data is loaded"
    ) from None


def _intercepts_operations(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _explain(x: Any, request: Request, error: Exception) -> NoReturn:
    name = request.name
    if x.is_nested:
        raise TypeError(f"{request} is a nested tensor; pass {name}.to_padded_tensor(0)") from None
    if x.layout != sys.modules["torch"].strided:
        raise TypeError(f"{request} has layout {x.layout}; pass {name}.to_dense()") from None
    if x.is_quantized:
        raise TypeError(
            f"{request} is quantized, with dtype {x.dtype}; "
            f"pass {name}.dequantize(), or {name}.int_repr() for its integers"
        ) from None
    if x.is_meta:
        raise TypeError(
            f"{request} is on the meta device, which has no data; load the real tensor"
        ) from None
    reason = str(error).partition("\n")[0]
    if reason.startswith(str(request)):
        if x.numel() and not x.untyped_storage().nbytes():
            _refuse_freed(request)
        raise error
    raise BufferError(
        f"{request} is a {x.dtype} tensor that PyTorch cannot export ({reason}); "
        "pass a plain tensor, outside vmap and compile"
    ) from error


@functools.lru_cache(64)
def _has_dtype(dtype: DType) -> bool:
    import torch

    return dtype.isnative and dlpack.can_name(dtype) and hasattr(torch, dtype.name)
