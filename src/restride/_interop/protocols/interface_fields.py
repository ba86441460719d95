"""The fields that `__array_interface__` and `__cuda_array_interface__` have in common."""

import operator
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from restride._core import _native
from restride._core._native import TensorBase
from restride._core.dtypes import DType, as_dtype
from restride._core.layout import Shape
from restride._core.views import MOST_AXES
from restride._runtime.storage import Storage

_TYPESTR = r"[<>|=][biufcmMSUV][0-9]{1,9}(\[\w+\])?"


class InterfaceFields:
    """One interface's dict, checked. Each error names its field."""

    def __init__(self, x: object, fields: Any, subject: str) -> None:
        if not isinstance(fields, Mapping):
            raise TypeError(
                f"{subject} must be a dict, not {type(fields).__name__}; "
                "report this to the library that made it"
            )
        self.fields = fields
        self._subject = subject
        self.version = self.integer("version", self.required("version"))
        if fields.get("mask") is not None:
            raise TypeError(f"{subject} has a `mask`, which would be lost; fill it in first")
        self.shape = self._integers("shape", self.required("shape"))
        self.strides = self._strides()
        self.dtype = self._dtype(x)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def refuse(self, error: type[Exception], field: str, expected: str, found: object) -> NoReturn:
        raise error(
            f"{self._subject}: `{field}` must be {expected}, not {_shown(found)}; "
            "report this to the library that made it"
        ) from None

    def required(self, field: str) -> Any:
        if field not in self.fields:
            raise ValueError(
                f"{self._subject} has no `{field}`; report this to the library that made it"
            )
        return self.fields[field]

    def integer(self, field: str, value: Any, low: int = 0, high: int = 2**63) -> int:
        if isinstance(value, bool):
            self.refuse(TypeError, field, "made of integers", value)
        try:
            number = operator.index(value)
        except TypeError:
            self.refuse(TypeError, field, "made of integers", value)
        if not low <= number < high:
            self.refuse(ValueError, field, f"from {low} to {high - 1}", number)
        return number

    def pointer(self, data: Any) -> tuple[int, bool]:
        """The address and the read-only flag."""
        if not isinstance(data, tuple | list) or len(data) != 2:
            self.refuse(TypeError, "data", "(pointer, read-only flag)", data)
        pointer, is_readonly = data
        if not isinstance(is_readonly, int | np.bool_):
            self.refuse(TypeError, "data", "a pointer and True or False", data)
        address = 0 if pointer is None else self.integer("data", pointer, high=2**64)
        if self.is_empty:
            address = 0  # old producers leave a stale pointer here
        elif not address:
            self.refuse(ValueError, "data", f"a real pointer for shape {self.shape}", pointer)
        return address, bool(is_readonly)

    def tensor(self, storage: Storage, offset: int, is_readonly: bool) -> TensorBase:
        strides = None if self.is_empty else self.strides
        try:
            return _native.make_tensor(
                storage, self.dtype, self.shape, strides, offset, is_readonly
            )
        except ValueError as error:
            raise ValueError(
                f"{self._subject}: {error}; report this to the library that made it"
            ) from None

    def _integers(self, field: str, values: Any, low: int = 0) -> Shape:
        if not isinstance(values, tuple | list):
            self.refuse(TypeError, field, "a tuple of integers", values)
        if len(values) > MOST_AXES:
            self.refuse(ValueError, field, f"of length {MOST_AXES} at most", len(values))
        return tuple([self.integer(field, value, low) for value in values])

    def _strides(self) -> Shape | None:
        if self.fields.get("strides") is None:
            return None
        strides = self._integers("strides", self.fields["strides"], 1 - 2**63)
        if len(strides) != len(self.shape):
            self.refuse(ValueError, "strides", f"as long as the shape {self.shape}", strides)
        return strides

    def _dtype(self, x: object) -> DType:
        typestr = self.required("typestr")
        if not isinstance(typestr, str):
            self.refuse(TypeError, "typestr", "a string such as '<f4'", typestr)
        dtype = None
        if re.fullmatch(_TYPESTR, typestr):
            dtype = _declared_dtype(x, typestr)
            if dtype is None:
                with suppress(TypeError, ValueError):
                    dtype = np.dtype(typestr)
        if dtype is None or not dtype.itemsize:
            self.refuse(ValueError, "typestr", "a type of plain bytes, such as '<f4'", typestr)
        descr = self.fields.get("descr")
        if dtype.type is not np.void or descr is None:
            return dtype
        try:
            if isinstance(descr, list) and descr == [("", typestr)]:
                return dtype
            with warnings.catch_warnings(action="ignore"):  # of spellings that NumPy deprecates
                record: DType = np.lib.format.descr_to_dtype(descr)
        except (TypeError, ValueError, LookupError, SyntaxError, OverflowError, RecursionError):
            self.refuse(ValueError, "descr", "a list of (name, typestr) fields", descr)
        if record.hasobject or record.subdtype or record.itemsize != dtype.itemsize:
            self.refuse(ValueError, "descr", f"plain fields of {dtype.itemsize} bytes", descr)
        return record


def _shown(value: object) -> str:
    try:
        return f"{value!r:.80}"
    except (ValueError, RecursionError):  # thousands of digits, or of nested lists
        return f"a huge {type(value).__name__}"


def _declared_dtype(x: object, typestr: str) -> DType | None:
    """No typestr names bfloat16 or a float8, but the array's own `dtype` may."""
    if typestr[1] != "V" and typestr[1:] != "f1":
        return None
    try:
        dtype = as_dtype(getattr(x, "dtype", None), "view")
    except (TypeError, ValueError, LookupError, OverflowError):
        return None
    is_extension = dtype.isbuiltin == 2 and dtype.str == typestr
    return dtype if is_extension and not dtype.hasobject else None
