"""Reads any object: by its library's adapter, or else by the first protocol that it has."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from restride._core.cast import Cast
from restride._interop import masks, ndarray, sequence
from restride._interop.frameworks.registry import ADAPTERS, NUMPY, class_names_of, framework_of
from restride._interop.protocols import array_interface, buffer, cuda_array_interface, dlpack
from restride._interop.request import ArrayOrTensor, Request

Reader: TypeAlias = Callable[[Any, Request], ArrayOrTensor]

_ARRAY_METHODS = ("__array__", "__dlpack__")
_ARRAY_ATTRIBUTES = ("__array_interface__", "__cuda_array_interface__", "__dlpack_c_exchange_api__")


def _read_sequence(x: Any, request: Request) -> ArrayOrTensor:
    return sequence.read(x, request, _read_item)


def _read_item(x: Any, request: Request) -> Any:
    reader = READERS[type(x)]
    if reader is _read_protocols and not any(hasattr(type(x), name) for name in _ARRAY_METHODS):
        return x  # an element of an object array, or a buffer that NumPy reads as well
    return ndarray.as_ndarray(reader(x, request), request, writes=False)


def _read_protocols(x: Any, request: Request) -> ArrayOrTensor:
    """The first protocol that x has. A refusal to share is final, unless a copy will do."""
    if isinstance(x, type):  # it has its instances' protocols, unbound
        raise TypeError(f"{request} must be an array, not the class {x.__name__}; pass an instance")
    masks.check_unmasked(x, request)
    try:
        found = _read_shared(x, request)
    except BufferError as error:
        is_malformed = str(error).startswith(str(request))
        if is_malformed or not (request.may_copy and hasattr(x, "__array__")):
            raise
        found = None
    if found is not None:
        return found
    if hasattr(x, "__array__"):
        return ndarray.read_values(x, request)
    cure = (
        f"it is sparse, so pass {request.name}.toarray()"
        if hasattr(x, "toarray")
        else "pass an object with DLPack, an array interface or the buffer protocol"
    )
    raise TypeError(f"{request} must be an array, not {type(x).__name__}; {cure}")


def _read_shared(x: Any, request: Request) -> ArrayOrTensor | None:
    if (tensor := dlpack.read_exchanged(x, request)) is not None:
        return tensor
    if hasattr(x, "__dlpack__"):
        return dlpack.read(x, request)
    if (fields := getattr(x, "__cuda_array_interface__", None)) is not None:
        return cuda_array_interface.read(x, fields, request)
    # Before the buffer, which may be just the bytes that this describes.
    if (fields := getattr(x, "__array_interface__", None)) is not None:
        if request.may_copy and hasattr(x, "__array__") and array_interface.may_hide_dtype(fields):
            return ndarray.read(np.asanyarray(x.__array__()), request)
        return array_interface.read(x, fields, request)
    return buffer.read(x, request)


# What has no adapter, and is not to be asked for protocols.
_PLAIN_READERS: dict[str, Reader] = {
    "builtins.PyCapsule": dlpack.read_capsule,
    "builtins.list": _read_sequence,
    "builtins.tuple": _read_sequence,
    "numpy.generic": ndarray.read_values,
    **{
        f"builtins.{plain.__name__}": ndarray.read_values
        for plain in (int, float, complex, str, range)
    },
}
_MOST_CACHED_TYPES = 256


def _reader_named(class_name: str) -> Reader | None:
    adapter = ADAPTERS.get(class_name)
    return _PLAIN_READERS.get(class_name) if adapter is None else adapter.read


class _Readers(dict[type, Reader]):
    def __missing__(self, array_type: type) -> Reader:
        found = filter(None, map(_reader_named, class_names_of(array_type)))
        reader = next(found, _read_protocols)
        if len(self) >= _MOST_CACHED_TYPES:  # classes made on the fly must not pile up
            self.clear()
        self[array_type] = reader
        return reader


READERS = _Readers()


def read(x: object, request: Request) -> ArrayOrTensor:
    return READERS[type(x)](x, request)


def read_for(x: object, request: Request, cast: Cast, casting: str = "unsafe") -> ArrayOrTensor:
    """For a caller that goes on to cast it. A table may come in the target's dtype already."""
    if type(x) is not np.ndarray and framework_of(x) is NUMPY:
        request = request._replace(cast=cast, casting=casting)
    return READERS[type(x)](x, request)


def is_array(x: object, *, may_hold_objects: bool = False) -> bool:
    """Whether a leaf of a tree is one. Numbers, text and bytes are values."""
    reader = READERS[type(x)]
    if reader is ndarray.read_values or isinstance(x, bytes | type):
        return False
    if isinstance(x, np.ndarray):
        return may_hold_objects or not x.dtype.hasobject
    if reader is not _read_protocols:
        return True
    if any(hasattr(x, name) for name in (*_ARRAY_METHODS, *_ARRAY_ATTRIBUTES)):
        return True
    try:
        memoryview(x).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def is_on_gpu(x: object) -> bool:
    return dlpack.is_on_cuda(x, "like: x") or hasattr(x, "__cuda_array_interface__")
