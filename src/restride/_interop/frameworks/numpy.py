"""NumPy arrays."""

import pickle
import sys
from typing import Any

from numpy.typing import NDArray

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._interop import ndarray
from restride._interop.frameworks.adapter import Framework


class NumPy(Framework):
    """It shares any host memory, and keeps the read-only flag."""

    kind, title = "numpy", "NumPy"
    class_names = ("numpy.ndarray",)
    has_byte_orders = is_made_natively = True
    read = staticmethod(ndarray.read)

    def has_dtype(self, dtype: DType) -> bool:
        return True

    def find_obstacle(self, tensor: TensorBase) -> None:
        return None

    def is_risky(self, tensor: TensorBase) -> bool:
        return False

    def wrap(self, tensor: TensorBase, operation: str, beside: Any = None) -> NDArray[Any]:
        return _native.to_ndarray(tensor, True)

    def wrap_new(self, array: NDArray[Any], operation: str, beside: Any = None) -> NDArray[Any]:
        return array

    def random_state(self) -> object:
        random = sys.modules.get("numpy.random")
        return random and pickle.dumps(random.get_state(legacy=False))
