"""What Restride is timed beside on a CUDA device. Each peer makes calls that do one job."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

import restride
from restride._runtime.device import context_of, shared_backend


class Peer(Protocol):
    """The tensors are Restride's own, and only for this peer. Transfers block; permutes do not."""

    name: str
    version: str

    def upload(self, dst: restride.Tensor, src: NDArray[Any]) -> Callable[[], object]: ...

    def download(self, dst: NDArray[Any], src: restride.Tensor) -> Callable[[], object]: ...

    def permute(self, dst: restride.Tensor, src: restride.Tensor) -> Callable[[], object]: ...


class Driver:
    """The driver's own copies. It cannot permute, so it copies as many bytes instead."""

    name = "driver"

    def __init__(self, device: restride.Device) -> None:
        from restride._backends.cuda.driver import check, cu

        self._cu, self._check = cu, check
        version = check(cu.cuDriverGetVersion())
        self.version = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self._stream = check(
            shared_backend(context_of(device)).run(
                cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            )
        )

    def synchronize(self) -> None:
        """Waits for every library's work on the current device."""
        self._check(self._cu.cuCtxSynchronize())

    def _copy(self, dst: int, src: int, nbytes: int, *, waits: bool) -> Callable[[], object]:
        def call() -> None:
            self._check(self._cu.cuMemcpyAsync(dst, src, nbytes, self._stream))
            if waits:
                self._check(self._cu.cuStreamSynchronize(self._stream))

        return call

    def upload(self, dst: restride.Tensor, src: NDArray[Any]) -> Callable[[], object]:
        return self._copy(dst.data_ptr, src.ctypes.data, src.nbytes, waits=True)

    def download(self, dst: NDArray[Any], src: restride.Tensor) -> Callable[[], object]:
        return self._copy(dst.ctypes.data, src.data_ptr, src.nbytes, waits=True)

    def permute(self, dst: restride.Tensor, src: restride.Tensor) -> Callable[[], object]:
        return self.traffic(dst.nbytes + src.nbytes, dst.device)

    def traffic(self, read_and_written: int, device: restride.Device) -> Callable[[], object]:
        """A copy between aligned places, which is the fastest that a device has."""
        nbytes = read_and_written // 2
        spare = [restride.empty(nbytes, "uint8", device=device) for _ in "ab"]
        call = self._copy(spare[0].data_ptr, spare[1].data_ptr, nbytes, waits=False)
        return lambda: (call(), spare)


class PyTorch:
    name = "torch"

    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        if not self._torch.cuda.is_available():
            raise ImportError("it has no CUDA")
        self.version = str(self._torch.__version__)

    def upload(self, dst: restride.Tensor, src: NDArray[Any]) -> Callable[[], object]:
        target, source = dst.torch(copy=False), self._torch.from_numpy(src)
        return lambda: target.copy_(source)

    def download(self, dst: NDArray[Any], src: restride.Tensor) -> Callable[[], object]:
        target, source = self._torch.from_numpy(dst), src.torch(copy=False)
        return lambda: target.copy_(source)

    def permute(self, dst: restride.Tensor, src: restride.Tensor) -> Callable[[], object]:
        target, source = dst.torch(copy=False), src.torch(copy=False)
        return lambda: target.copy_(source)


class CuPy:
    name = "cupy"

    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")
        self.version = str(self._cupy.__version__)

    def upload(self, dst: restride.Tensor, src: NDArray[Any]) -> Callable[[], object]:
        target, stream = dst.cupy(copy=False), self._cupy.cuda.get_current_stream()
        return lambda: (target.set(src), stream.synchronize())

    def download(self, dst: NDArray[Any], src: restride.Tensor) -> Callable[[], object]:
        source = src.cupy(copy=False)
        return lambda: source.get(out=dst)

    def permute(self, dst: restride.Tensor, src: restride.Tensor) -> Callable[[], object]:
        target, source = dst.cupy(copy=False), src.cupy(copy=False)
        return lambda: self._cupy.copyto(target, source, casting="unsafe")


def installed_libraries() -> list[Peer]:
    peers: list[Peer] = []
    for kind in (PyTorch, CuPy):
        try:
            peers.append(kind())
        except ModuleNotFoundError:
            pass
        except (ImportError, OSError, RuntimeError) as error:
            warnings.warn(f"not timing {kind.name} on the GPU: {error}", stacklevel=1)
    return peers
