"""Restride's own Tensors, so that they need no case of their own."""

from typing import Any

from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._interop.frameworks.adapter import Framework
from restride._interop.request import Request


class Restride(Framework):
    kind, title = "tensor", "Restride"
    class_names = ("restride.TensorBase",)
    has_byte_orders = is_made_natively = True

    def read(self, x: TensorBase, request: Request) -> TensorBase:
        return x

    def can_hold(self, device_type: int | None) -> bool:
        return True

    def has_dtype(self, dtype: DType) -> bool:
        return True  # `wrap_new` explains the few that it lacks

    def find_obstacle(self, tensor: TensorBase) -> None:
        return None

    def is_risky(self, tensor: TensorBase) -> bool:
        return False

    def wrap(self, tensor: TensorBase, operation: str, beside: Any = None) -> TensorBase:
        return tensor
