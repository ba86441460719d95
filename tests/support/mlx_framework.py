"""One more framework, as docs/architecture.md describes one: the real MLX, on the CPU."""

from restride._interop.frameworks.adapter import Framework
from restride._interop.protocols import dlpack


class Mlx(Framework):
    kind, title = "mlx", "MLX"
    class_names = ("mlx.array",)

    def has_dtype(self, dtype):
        import mlx.core as mx

        return super().has_dtype(dtype) and hasattr(mx, dtype.name) and dtype != "float64"

    def wrap(self, tensor, operation, beside=None):
        import mlx.core as mx

        return mx.from_dlpack(dlpack.Producer(tensor))
