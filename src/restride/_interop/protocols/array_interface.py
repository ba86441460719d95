"""`__array_interface__`, version 3."""

import re
from typing import Any

import numpy as np

from restride._core._native import TensorBase
from restride._core.dtypes import DType
from restride._core.views import is_dense
from restride._interop.protocols.interface_fields import InterfaceFields
from restride._interop.request import Request
from restride._runtime.storage import Storage


def read(x: Any, fields: object, request: Request) -> TensorBase:
    checked = InterfaceFields(x, fields, f"{request}.__array_interface__")
    data = checked.fields.get("data")
    if not isinstance(data, tuple | list):
        return _read_buffer(x, x if data is None else data, checked)
    address, is_readonly = checked.pointer(data)
    # The dict too: NumPy's scalars keep the memory alive there.
    return checked.tensor(Storage(address, (x, fields)), 0, is_readonly)


def _read_buffer(x: object, data: Any, checked: InterfaceFields) -> TensorBase:
    try:
        memory = np.frombuffer(memoryview(data), np.uint8)
    except (TypeError, ValueError, BufferError):
        expected = "(pointer, read-only flag) or a contiguous buffer"
        checked.refuse(TypeError, "data", expected, checked.fields.get("data"))
    given = checked.fields.get("offset")
    offset = 0 if given is None else checked.integer("offset", given, high=memory.size + 1)
    storage = Storage(memory.__array_interface__["data"][0], (x, memory))
    tensor = checked.tensor(storage, offset, not memory.flags.writeable)
    reaches = [(n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True)]
    start = offset + sum(reach for reach in reaches if reach < 0)
    end = offset + sum(reach for reach in reaches if reach > 0) + tensor.dtype.itemsize
    if tensor.nbytes and (start < 0 or end > memory.size):
        expected = f"a buffer with bytes {start} to {end}, for this `shape`, `strides` and `offset`"
        checked.refuse(ValueError, "data", expected, f"{memory.size} bytes")
    return tensor


def may_hide_dtype(fields: object) -> bool:
    """Whether the typestr is one that NumPy gives to objects, StringDType and ml_dtypes."""
    typestr = fields.get("typestr") if isinstance(fields, dict) else None
    return isinstance(typestr, str) and bool(re.match(r"[<>|]([OTVW]|f1$)|StringDType", typestr))


def describe(tensor: TensorBase) -> dict[str, Any]:
    """AttributeError, so that `hasattr` is false, where the interface would mislead."""
    dtype, storage = tensor.dtype, tensor._storage
    if not storage.is_host:
        raise AttributeError(f"__array_interface__: the tensor is on {storage.place}, not the host")
    if not can_name(dtype):
        raise AttributeError(f"__array_interface__: it has no name for {dtype}; call numpy()")
    return fields_of(tensor, storage.expose(not tensor.readonly) + tensor._offset)


def fields_of(tensor: TensorBase, address: int) -> dict[str, Any]:
    shape, strides, dtype = tensor.shape, tensor.strides, tensor.dtype
    is_c_order = is_dense(shape, strides, dtype.itemsize, tuple(range(len(shape))))
    return {
        "version": 3,
        "shape": shape,
        # Readers such as Pillow take any strides to mean that the memory is not dense.
        "strides": None if is_c_order else strides,
        "typestr": dtype.str,
        "descr": dtype.descr,
        "data": (address, tensor.readonly),
    }


def can_name(dtype: DType) -> bool:
    try:
        spelling: Any = dtype.descr if dtype.names else dtype.str
        return bool(np.dtype(spelling) == dtype)
    except (TypeError, ValueError):
        return False
