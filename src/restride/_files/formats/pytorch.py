"""What `torch.save` writes: a pickle that describes the tensors, and the bytes of their storages.

Since PyTorch 1.6 these are members of a zip archive. Before that they followed one another.
"""

import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from restride._core.dtypes import ENGINE_DTYPES, DType
from restride._files.file import InputFile
from restride._files.formats.archive import Member, first_name, members_of
from restride._files.formats.foreign import refuse_foreign
from restride._files.formats.interface import (
    Contents,
    Format,
    Shard,
    cut_short,
    damaged,
    is_shape,
    shown,
)
from restride._files.formats.pickles import RefusedError, checked_pairs, read_pickle
from restride._files.stores.store import Store
from restride._files.stores.strided import view_in

MAX_PICKLE_BYTES = 2**26

_OLD_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_DEEPEST = 100
_MOST_EXPANDED_BYTES = 2**28  # of a broadcast view, beyond those of its storage
_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": ml_dtypes.bfloat16,
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: DType
    count: int


@dataclass(frozen=True)
class _View:
    """A tensor. The offset and the strides count elements."""

    key: str
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read(file: InputFile, files: ExitStack) -> Contents:
    """Nested names are joined by dots. Numbers and text become the metadata."""
    is_old = file.start.startswith(_OLD_MAGIC)
    if not (is_old or file.start.startswith(b"PK")):
        refuse_foreign(file.start, file.name, "a PyTorch checkpoint")
        raise ValueError(f"{file.name} is not a PyTorch checkpoint; check the path")
    try:
        root, storages, is_swapped = _read_old(file) if is_old else _read_archive(file)
    except RefusedError as error:
        raise ValueError(
            f"{file.name} holds more than tensors, numbers and text: it {error}, and nothing in a "
            "file is ever run; if you trust it, load it with PyTorch and save only its state_dict()"
        ) from None
    arrays: dict[str, Store] = {}
    metadata: dict[str, Any] = {}
    ties: dict[_View, Store] = {}
    for name, leaf in _leaves(root, file):
        if name in arrays or name in metadata:
            raise ValueError(f"{file.name} has two values called {shown(name)}; rename one of them")
        if isinstance(leaf, _View):
            if leaf not in ties:
                ties[leaf] = _store(leaf, storages, is_swapped, name, file)
            arrays[name] = ties[leaf]
        else:
            metadata[name] = _as_text(leaf, name, file)
    shards = [Shard(arrays.keys(), metadata | {"format": "pt"})]
    return Contents(arrays, [file], shards, is_one_array=isinstance(root, _View))


def _recognises(start: bytes) -> bool:
    return start.startswith(_OLD_MAGIC) or first_name(start).endswith((b"/data.pkl", b"/data/0"))


FORMAT = Format("pytorch", r"\.(pth?|ckpt|bin)", _recognises, read)


def _read_archive(file: InputFile) -> tuple[Any, dict[str, Member], bool]:
    members = members_of(file)
    found = [name for name in members if name.endswith("/data.pkl") and name.count("/") == 1]
    if len(found) != 1:
        raise ValueError(f"{file.name} is a zip archive, but not one of PyTorch's; unpack it")
    folder = found[0].removesuffix("data.pkl")
    if members[found[0]].size > MAX_PICKLE_BYTES:
        raise damaged(file.name, f"its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes")
    root = _unpickle(io.BytesIO(members[found[0]].start(MAX_PICKLE_BYTES)), file, {})
    order = members.get(f"{folder}byteorder")
    storages = {name.removeprefix(f"{folder}data/"): member for name, member in members.items()}
    return root, storages, order is not None and order.start(8) == b"big"


def _read_old(file: InputFile) -> tuple[Any, dict[str, Member], bool]:
    stream = io.BytesIO(Member(file, 0, file.size).start(MAX_PICKLE_BYTES))
    declared: dict[str, _Storage] = {}
    *_, root, keys = (_unpickle(stream, file, declared) for _ in range(5))
    if not (isinstance(keys, list) and all(type(key) is str and key in declared for key in keys)):
        raise damaged(file.name, "its list of storages is not that of its tensors")
    storages, offset = {}, stream.tell()
    for key in keys:
        count, size = declared[key].count, declared[key].count * declared[key].dtype.itemsize
        if offset + 8 + size > file.size:
            raise cut_short(file.name, " inside its tensors")
        if Member(file, offset, 8).start(8) != count.to_bytes(8, "little"):
            raise damaged(file.name, f"the storage {shown(key)} has two lengths")
        storages[key], offset = Member(file, offset + 8, size), offset + 8 + size
    return root, storages, False


def _unpickle(stream: io.BytesIO, file: InputFile, declared: dict[str, _Storage]) -> Any:
    def load_id(fields: Any) -> _Storage:
        match fields:
            case ("storage", np.dtype() as dtype, str(key), _, int(count), *old) if (
                0 <= count < 2** 63 and not any(old)
            ):
                declared[key] = _Storage(key, dtype, count)
                return declared[key]
        raise ValueError

    try:
        return read_pickle(stream, _find, load_id)
    except ValueError as error:
        raise damaged(file.name, str(error)) from None


def _tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, *more: Any, dtype: Any = None
) -> _View:
    if more[2:] and more[2] and any(dict.values(more[2])):
        raise RefusedError("has a tensor with its conjugate or negative bit set")
    dtype = storage.dtype if dtype is None else dtype
    if not (
        type(storage) is _Storage
        and isinstance(dtype, np.dtype)
        and type(shape) is type(strides) is tuple
    ):
        raise TypeError
    if not (is_shape(shape, dtype.itemsize) and len(strides) == len(shape)):
        raise ValueError
    if not all(is_shape([n], 1) for n in (offset, *strides)):
        raise ValueError
    return _View(storage.key, dtype, offset, shape, strides)


def _ordered_dict(*given: Any) -> dict[Any, Any]:
    """Python 2 gave each its own list of pairs."""
    pairs = given[0] if given else []
    made = dict(checked_pairs(pairs))
    list.clear(pairs)
    pairs.append(None)  # so a second use fails: a few bytes a time could fill the memory
    return made


_TENSOR_CLASS = object()
# All that a pickle may name, and what stands for it.
_NAMES: dict[str, Any] = {
    "collections.OrderedDict": _ordered_dict,
    "torch.Size": lambda lengths: lengths,
    "torch.Tensor": _TENSOR_CLASS,
    "torch.nn.parameter.Parameter": _TENSOR_CLASS,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": lambda *a: _tensor(*a[:6], *a[7:], dtype=a[6]),
    "torch._utils._rebuild_parameter": lambda tensor, *more: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *more: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda make, cls, given, state: _tensor_of(make, given),
    "torch.storage.UntypedStorage": np.dtype("u1"),
    **{f"torch.{name}Storage": np.dtype(dtype) for name, dtype in _STORAGES.items()},
    **{
        f"torch.{dtype.name}": dtype
        for dtype in ENGINE_DTYPES
        if dtype.name not in ("int4", "uint4")
    },
}


def _tensor_of(make: Any, given: Any) -> Any:
    if make not in (_tensor, _NAMES["torch._utils._rebuild_tensor_v3"]):
        raise TypeError
    return make(*given)


def _find(module: str, name: str) -> Any:
    if (found := _NAMES.get(f"{module}.{name}")) is None:
        raise RefusedError(f"names {shown(f'{module}.{name}')}")
    return found


def _leaves(root: Any, file: InputFile) -> Iterator[tuple[str, Any]]:
    """In order. A container may be there many times, or inside itself, so the work is limited."""
    pending, budget = [("", root, 0)], min(2**20 + 64 * file.size, MAX_PICKLE_BYTES)
    while pending:
        name, node, depth = pending.pop()
        if not isinstance(node, dict | list | tuple):
            budget -= len(node) if isinstance(node, str) else 0
            yield name, node
            continue
        children = []
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            children.append(
                (f"{name}{'.' * bool(depth)}{_as_text(key, name, file)}", child, depth + 1)
            )
            if (budget := budget - len(children[-1][0]) - 32) < 0 or depth == _DEEPEST:
                raise damaged(file.name, "its containers hold themselves, or repeat without end")
        pending += reversed(children)
    if budget < 0:
        raise damaged(file.name, "its text repeats without end")


def _as_text(value: Any, name: str, file: InputFile) -> str:
    if isinstance(value, np.dtype):
        return f"torch.{value.name}"
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if (
        value is None
        or isinstance(value, float)
        or (isinstance(value, int) and abs(value) < 2**1024)
    ):
        return json.dumps(value)
    raise ValueError(
        f"{file.name} holds something at {shown(name)} that is no tensor, number or text; "
        "load it with PyTorch, and save only its state_dict()"
    )


def _store(
    view: _View, storages: Mapping[str, Member], is_swapped: bool, name: str, file: InputFile
) -> Store:
    if (storage := storages.get(view.key)) is None:
        raise damaged(file.name, f"the storage of {shown(name)} is missing")
    itemsize, count = view.dtype.itemsize, math.prod(view.shape)
    last = view.offset + sum(
        (n - 1) * step for n, step in zip(view.shape, view.strides, strict=True)
    )
    if count and (last + 1) * itemsize > storage.size:
        raise damaged(file.name, f"{shown(name)} reaches past the end of its storage")
    if count * itemsize > storage.size + _MOST_EXPANDED_BYTES:
        raise damaged(
            file.name, f"{shown(name)} repeats {storage.size:,} bytes to fill {view.shape}"
        )
    dtype = view.dtype.newbyteorder(">") if is_swapped and itemsize > 1 else view.dtype
    strides = tuple(step * itemsize for step in view.strides)
    offset = storage.offset + (view.offset * itemsize if count else 0)
    return view_in(storage.file, offset, view.shape, strides, dtype)
