"""`load`."""

import dataclasses
import errno
import os
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from restride._api.chunked.copier import Copier, result_dtype
from restride._api.chunked.stores import Buffer, InMemory
from restride._api.files import npy, packed
from restride._api.files.checkpoint import Shard, check_float, dtype_after, open_checkpoint
from restride._api.files.convert_npy import read_source
from restride._api.files.dense_file import DenseFile
from restride._api.files.input_file import InputFile, as_path, open_input
from restride._api.files.mapping import map_file
from restride._api.files.safetensors import shown
from restride._api.tensors import empty
from restride._core.dtypes import DType, as_dtype
from restride._interop.ndarray import adopt
from restride._runtime.device import CPU, Device, usable_device
from restride._tensor import Tensor

Kind: TypeAlias = Literal["numpy", "torch", "jax", "cupy"] | None

_MAX_MEMORY = 2**24


def load(
    path: str | os.PathLike[str],
    *,
    device: Device | str = "cpu",
    dtype: Any = None,
    kind: Kind = None,
) -> Any:
    """One array from a .npy file, or a dict of them from .safetensors or an index of shards.

    On the CPU the file is mapped, and writing to an array never changes it. With another `device`
    or a `dtype`, the data streams through small buffers. In a checkpoint, `dtype` casts the
    floating tensors only. The arrays are Tensors, unless `kind` names a library.
    """
    name = as_path(path, "load")
    if not (kind is None or (isinstance(kind, str) and kind in ("numpy", "torch", "jax", "cupy"))):
        raise ValueError(
            f"load: kind must be 'numpy', 'torch', 'jax', 'cupy' or None, not {kind!r}"
        )
    to = None if dtype is None else as_dtype(dtype, "load")
    place = usable_device(device, "load")
    if kind == "numpy" and place is not CPU:
        raise ValueError(f"load: a NumPy array cannot be on {place}; leave out kind or device")
    if os.path.isdir(name):
        message = "load: this is a folder; name the .npy, .safetensors or .index.json file in it"
        raise IsADirectoryError(errno.EISDIR, message, name)
    with open_input(name) as file, Copier(_MAX_MEMORY) as copier:
        loader = _Loader(place, kind, copier)
        return loader.array(file, to) if file.find_format() == "npy" else loader.tensors(file, to)


class _Loader:
    def __init__(self, device: Device, kind: Kind, copier: Copier) -> None:
        self._device, self._kind, self._copier = device, kind, copier
        self._maps: dict[int, NDArray[np.uint8]] = {}

    def array(self, file: InputFile, dtype: DType | None) -> Any:
        source = read_source(file)
        if dtype is not None and dtype != source.dtype and npy.is_raw(source.dtype):
            if npy.can_name(dtype) or dtype.itemsize != source.dtype.itemsize:
                raise TypeError(
                    f"load: {file.name} holds raw {source.dtype.itemsize}-byte elements, which "
                    f"cannot be cast to {dtype}; pass the dtype that was saved, such as bfloat16"
                )
            is_swapped = source.header.descr[0] == ">" and dtype.itemsize > 1
            stored = dtype.newbyteorder(">") if is_swapped else dtype
            source = dataclasses.replace(source, dtype=stored)
        to = result_dtype(f"load: {file.name}", source.dtype, dtype)
        if dtype is None and self._device is not CPU:
            to = to.newbyteorder("=")
        tensor = self._read(file, source.store, to).transpose(source.axes)
        file.check_unchanged()
        return self._as_kind(tensor, file.name)

    def tensors(self, file: InputFile, dtype: DType | None) -> dict[str, Any]:
        if dtype is not None:
            check_float(dtype, "load: dtype")
        with open_checkpoint(file) as checkpoint:
            arrays = dict.fromkeys(checkpoint.homes)
            for shard in checkpoint.shards:
                for name in shard.header.offsets:
                    if checkpoint.homes[name] is shard:
                        arrays[name] = self._tensor(shard, name, dtype)
            checkpoint.check_unchanged()
        return arrays

    def _tensor(self, shard: Shard, name: str, dtype: DType | None) -> Any:
        entry, store = shard.header.entries[name], shard.store(name)
        subject = f"{shown(name)} of {shard.file.name}"
        if not entry.is_packed:
            return self._as_kind(self._read(shard.file, store, dtype_after(entry, dtype)), subject)
        if self._kind == "torch" and entry.code == "F4" and entry.shape[-1] % 2 == 0:
            import torch  # it has only pairs of these

            pairs = self._read(shard.file, store, store.dtype)
            pairs = pairs.reshape((*entry.shape[:-1], entry.shape[-1] // 2))
            return self._as_kind(pairs, subject).view(torch.float4_e2m1fn_x2)
        elements = packed.unpack(store.read((slice(0, entry.nbytes),), Buffer()), entry.bits)
        tensor = adopt(elements.view(entry.dtype).reshape(entry.shape), "load")
        return self._as_kind(tensor if self._device is CPU else tensor.to(self._device), subject)

    def _read(self, file: InputFile, store: DenseFile, dtype: DType) -> Tensor:
        if self._device is CPU and dtype == store.dtype:
            if file.fd not in self._maps:
                self._maps[file.fd] = map_file(file)
            return adopt(np.ndarray(store.shape, dtype, self._maps[file.fd], store.offset), "load")
        tensor = empty(store.shape, dtype, device=self._device)
        self._copier.copy(InMemory(tensor, "load: the result"), store)
        return tensor

    def _as_kind(self, tensor: Tensor, subject: str) -> Any:
        try:
            return tensor if self._kind is None else getattr(tensor, self._kind)()
        except (TypeError, BufferError) as error:
            error.add_note(f"load was reading {subject} as kind={self._kind!r}")
            raise
