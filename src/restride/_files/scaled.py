"""Finds the quantised weights of a checkpoint: tensors of codes, and those that scale them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.blocks import whole
from restride._files.copies import converted
from restride._files.formats.interface import FLOATS, is_shape, shown
from restride._files.quantization_config import QuantizationConfig
from restride._files.stores.dense import DenseFile
from restride._files.stores.memory import InMemory
from restride._files.stores.quantized import Decoder
from restride._files.stores.store import Scratch, Store, Transposed
from restride._quantize.blocks import Blocking, blocking_of
from restride._quantize.quantized import Parts
from restride._quantize.schemes import BYTE, FLOAT32, OFFSET_INT4, SCHEMES, Scheme

_E4M3, _E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)
_INT8, _INT32 = np.dtype("i1"), np.dtype("i4")
_USUAL_BLOCK = 128
# Layouts that are not read, by the end of a name that only they have.
_FOREIGN = {
    ".qweight": "GPTQ or AWQ",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".W_q": "HQQ",
    ".biases": "MLX's groups",
    ".weight._scale": "Quanto",
    ".weight_scale_2": "ModelOpt's NVFP4",
    ".weight_g_idx": "compressed-tensors with reordered groups",
    ".bitmask": "a sparse layout of compressed-tensors",
    ".codebooks": "AQLM",
    ".scale_weight": "ComfyUI's scaled float8",
}
_OWN_PARTS = ("_scale_inv", "_scale", "_packed", "_shape", "_zero_point", "_global_scale")
# They describe activations, and mean nothing to a model of plain floats.
_ACTIVATIONS = re.compile(
    r"(^|\.)((input|output|activation|[qkv]|kv)(_global)?_(scale|zero_point)|input_scale_ub)$"
)
_SUSPECT = re.compile(
    r"scale|zero|absmax|quant_|_packed$|[._]blocks$|\.(qweight|SCB|W_q|biases|bitmask|codebooks|weight_g_idx)$"
)


@dataclass
class Weight:
    """One quantised weight. `parts` are the tensors that make it, with the codes first."""

    parts: list[str]
    decode: Callable[[], Store]  # a ValueError says why it cannot be


@dataclass
class Scaled:
    weights: dict[str, Weight] = field(default_factory=dict)  # by their names once dequantised
    extras: list[str] = field(default_factory=list)  # the scales of activations
    orphans: list[str] = field(default_factory=list)  # codes whose scales are not here

    @property
    def scales(self) -> set[str]:
        """The tensors that no cast may touch."""
        parts = [each.parts for each in self.weights.values()]
        # A shard may have a scale, and not the codes that it belongs to.
        lone = (first for first, *_ in parts if first.endswith(("_scale", "_scale_inv")))
        return {*self.extras, *lone, *(name for _, *rest in parts for name in rest)}


def may_be_scaled(arrays: Mapping[str, Store]) -> bool:
    """Few checkpoints have any tensor that could hold codes."""
    dtypes = {store.dtype for store in arrays.values()}
    return any(dtype.itemsize == 1 or dtype.kind in "iu" for dtype in dtypes) or any(
        name.endswith(("_scale_inv", "weight_scale")) for name in arrays
    )


def find_scaled(arrays: Mapping[str, Store], config: QuantizationConfig, path: str) -> Scaled:
    """Never raises: what cannot be dequantised can still be copied."""
    found, modules = Scaled(), _modules_with_suspects(arrays)
    for module, names in modules.items():
        found.weights.update(_Module(module, names, arrays, config, path).weights())
    if found.weights:
        suspects = (name for names in modules.values() for name in names)
        found.extras = list(filter(_ACTIVATIONS.search, suspects))
    if found.weights or config.method:
        known = {*found.extras, *(part for each in found.weights.values() for part in each.parts)}
        found.orphans = [
            name
            for name, store in arrays.items()
            if name not in known and _needs_scales(name, store, bool(config.method))
        ]
    return found


def _needs_scales(name: str, store: Store, is_stated: bool) -> bool:
    """In a quantised model. It `is_stated` to be one if its config.json says so."""
    if len(store.shape) < 2 or store.dtype.itemsize > 1:
        return False
    if store.dtype in FLOATS:
        return is_stated or name.endswith("weight")
    return is_stated and store.dtype == _INT8 and name.endswith("weight")


def _modules_with_suspects(arrays: Mapping[str, Store]) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for name in filter(_SUSPECT.search, arrays):
        module = re.sub(
            r"(^|(?<=\.))(weight\.(?=_|absmax|quant_|nested).*|[^.]*)$", "", name, count=1
        )
        modules.setdefault(module, []).append(name)
    return modules


class _Module:
    """The tensors whose names begin with `prefix`, of which `suspects` look like scales."""

    def __init__(
        self,
        prefix: str,
        suspects: list[str],
        arrays: Mapping[str, Store],
        config: QuantizationConfig,
        path: str,
    ) -> None:
        self._prefix, self._suspects, self._arrays = prefix, suspects, arrays
        self._config, self._path = config, path

    def weights(self) -> Iterator[tuple[str, Weight]]:
        arrays, weight = self._arrays, f"{self._prefix}weight"
        has_codes = weight in arrays and holds_codes(arrays[weight])
        for end, layout in _FOREIGN.items():
            # Names such as `biases` are also those of plain tensors.
            if any(f".{name}".endswith(end) for name in self._suspects) and (
                has_codes or self._has_other_codes()
            ):
                yield weight, self._refused(weight, f"is quantised with {layout}")
                return
        is_found = False
        for name in self._suspects:
            stem = re.sub(r"(_scale_inv|(?<=weight)_scale|[._]scales)$", "", name)
            if (
                name.endswith("scales")
                and (blocks := f"{name[:-6]}blocks") in arrays
                and arrays[blocks].dtype == BYTE
            ):
                yield stem, Weight([blocks, name], self._later(self._gpt_oss, blocks, name))
            elif owner := self._other_owner(name):
                refused = self._refused(
                    owner, f"is quantised in an unknown layout, with {shown(name)}"
                )
                yield owner, Weight([owner, name], refused.decode)
            elif stem != name and not name.endswith("scales") and self._is_scale_of(stem, name):
                parts = [
                    part for part in (stem, *(stem + end for end in _OWN_PARTS)) if part in arrays
                ]
                parts.sort(key=lambda part: part not in (stem, f"{stem}_packed"))
                yield stem, Weight(parts, self._later(self._decoder, stem, name))
            else:
                continue
            is_found = True
        others = [name for name in self._suspects if not _ACTIVATIONS.search(name)]
        if not is_found and ((has_codes and others) or f"{weight}_packed" in arrays):
            yield (
                weight,
                self._refused(
                    weight, f"is quantised in an unknown layout, with {shown(others[0])}"
                ),
            )

    def _other_owner(self, scale: str) -> str | None:
        """Codes that are not called `weight`, as stacked experts are not."""
        name = re.sub(r"(_weight)?[._]scales?$", "", scale)
        if name == scale or name.endswith("weight") or name not in self._arrays:
            return None
        codes = self._arrays[name]
        return name if holds_codes(codes) and codes.dtype.itemsize == 1 else None

    def _is_scale_of(self, stem: str, name: str) -> bool:
        """Beside a plain weight, only float8's own name is sure to be a scale."""
        is_plain = stem in self._arrays and not holds_codes(self._arrays[stem])
        return not is_plain or name.endswith("_scale_inv")

    def _has_other_codes(self) -> bool:
        names = (*self._suspects, f"{self._prefix}weight._data", f"{self._prefix}codes")
        return any(name in self._arrays and holds_codes(self._arrays[name]) for name in names)

    def _refused(self, weight: str, why: str) -> Weight:
        def refuse() -> Store:
            raise ValueError(
                f"{shown(weight)} of {self._path} {why}, which Restride cannot dequantise; "
                "use the library that wrote it, or download the model's plain weights"
            )

        others = [name for name in self._suspects if not _ACTIVATIONS.search(name)]
        others.sort(key=lambda name: not holds_codes(self._arrays[name]))
        return Weight([weight] * (weight in self._arrays) + others, refuse)

    def _later(
        self, make: Callable[[str, str], Store], name: str, scale: str
    ) -> Callable[[], Store]:
        def decode() -> Store:
            try:
                return make(name, scale)
            except _MismatchError as error:
                raise ValueError(
                    f"{shown(name)} of {self._path} cannot be dequantised: {error}; "
                    "download the whole model again, and name its folder"
                ) from None

        return decode

    def _gpt_oss(self, blocks: str, scales: str) -> Store:
        """Each 16 bytes share a scale. In transformers' layout, the floats are then transposed."""
        codes = self._arrays[blocks]
        if len(codes.shape) < 3 or codes.shape != (*self._arrays[scales].shape, 16):
            raise _MismatchError(
                f"its shape is {codes.shape}, and its scales' {self._arrays[scales].shape}"
            )
        *outer, groups, _ = codes.shape
        blocking = _blocking(SCHEMES["mxfp4"], (*outer, 32 * groups), None)
        decoder = Decoder(
            blocking, _relaid(codes, blocking.data_shape, BYTE), self._scales(scales, blocking)
        )
        *axes, rows, columns = range(len(decoder.shape))
        return (
            Transposed(decoder, (*axes, columns, rows)) if blocks.endswith("_blocks") else decoder
        )

    def _decoder(self, name: str, scale: str) -> Store:
        """Block float8, and the layouts of compressed-tensors."""
        codes = self._arrays.get(f"{name}_packed") or self._part(name)
        scales = self._arrays[scale]
        adjust: Callable[[Parts], Parts] | None = None
        if not codes.shape:
            raise _MismatchError("it has no axes")
        *outer, width = shape = codes.shape
        is_packed = f"{name}_packed" in self._arrays
        if is_packed and codes.dtype == _INT32:
            shape, bits = self._unpacked_shape(name, codes)
            scheme = OFFSET_INT4 if bits == 4 else SCHEMES["int8"]
            codes = _relaid(codes, (*outer, 4 * width), BYTE)
            adjust = None if bits == 4 else _without_offset
        elif is_packed and codes.dtype == BYTE:
            shape, scheme = (
                (*outer, 2 * width),
                SCHEMES["nvfp4" if scales.dtype == _E4M3 else "mxfp4"],
            )
            if scheme.name == "nvfp4":
                adjust = self._dividing_by(f"{name}_global_scale")
        elif not is_packed and (
            codes.dtype == _E4M3 or (codes.dtype == _INT8 and not scale.endswith("_inv"))
        ):
            scheme = SCHEMES["fp8" if codes.dtype == _E4M3 else "int8"]
        else:
            raise _MismatchError(f"no layout that Restride reads has codes of {codes.dtype}")
        if fault := self._config.find_fault(scheme.name):
            raise _MismatchError(fault)
        blocking = _blocking(
            scheme, shape, None if scheme.block else self._block(shape, scales.shape)
        )
        return Decoder(
            blocking, codes, self._scales(scale, blocking), self._zeros(name, blocking), adjust
        )

    def _part(self, name: str) -> Store:
        if name not in self._arrays:
            raise _MismatchError(f"{shown(name)} is missing")
        return self._arrays[name]

    def _unpacked_shape(self, name: str, codes: Store) -> tuple[Shape, int]:
        """Also the bits of a code."""
        stored = self._part(f"{name}_shape")
        if stored.dtype.kind not in "iu" or stored.shape != (len(codes.shape),):
            raise _MismatchError("its weight_shape is not a shape")
        shape = tuple(_values(stored).tolist())
        if not is_shape(shape, 8) or shape[:-1] != codes.shape[:-1]:
            raise _MismatchError(f"its weight_shape is {shape}, but its codes have {codes.shape}")
        widths = self._config.bits or range(1, 9)
        fitting = [bits for bits in widths if -(-shape[-1] * bits // 32) == codes.shape[-1]]
        if not fitting:
            raise _MismatchError(
                f"its shape is {shape}, which does not pack into {codes.shape} as configured"
            )
        if len(fitting) > 1 or fitting[0] not in (4, 8):
            raise _MismatchError(
                f"its codes have {' or '.join(map(str, fitting))} bits, and only 4 and 8 are read"
            )
        return shape, fitting[0]

    def _block(self, shape: Shape, grid: Shape) -> Shape | None:
        """The block that gives so many scales: the one in config.json, or else the plain one."""
        if len(grid) == len(shape) - 1 and grid == shape[:-1]:
            grid = (*grid, 1)
        elif all(n == 1 for n in grid):
            grid = (1,) * len(shape)
        candidates = self._config.blocks
        if len(grid) == len(shape) and all(grid) and not candidates:
            even = [(shape[axis] // grid[axis]) for axis in range(len(shape))]
            is_even = all(
                n and n * count == length
                for n, count, length in zip(even, grid, shape, strict=True)
            )
            candidates = [(_USUAL_BLOCK,) * 2, (1, _USUAL_BLOCK), *([tuple(even)] * is_even)]
        for candidate in candidates:
            block = ((1,) * len(shape) + candidate)[-len(shape) :]
            if (
                tuple(
                    1 if n < 0 else -(-length // n) for length, n in zip(shape, block, strict=True)
                )
                == grid
            ):
                return block
        stated = (
            f" in blocks of {self._config.blocks[0]}, as config.json has it"
            if self._config.blocks
            else ""
        )
        raise _MismatchError(f"scales of shape {grid} do not fit its shape {shape}{stated}")

    def _scales(self, name: str, blocking: Blocking) -> Store:
        scales = self._arrays[name]
        if scales.dtype not in (*FLOATS, _E8M0, BYTE) or not _fills(scales.shape, blocking.grid):
            raise _MismatchError(
                f"it needs scales of shape {blocking.grid}, but they are {scales.dtype} of "
                f"{scales.shape}"
            )
        return _relaid(scales, blocking.grid, _E8M0 if scales.dtype == BYTE else scales.dtype)

    def _zeros(self, name: str, blocking: Blocking) -> Store | None:
        if (zeros := self._arrays.get(f"{name}_zero_point")) is None:
            if self._config.is_asymmetric:
                raise _MismatchError("config.json gives it zero points, which are missing")
            return None
        grid = blocking.grid
        if zeros.dtype == _INT32 and f"{name}_packed" in self._arrays and len(grid) == 2:
            bits = 4 if blocking.scheme.name == "int4" else 8
            if zeros.shape == (-(-grid[0] * bits // 32), grid[1]):
                return _PackedZeros(zeros, grid, bits)
        elif _fills(zeros.shape, grid) and blocking.scheme.block is None:
            return _relaid(zeros, grid, zeros.dtype)
        raise _MismatchError(f"its zero points are {zeros.dtype} of shape {zeros.shape}")

    def _dividing_by(self, name: str) -> Callable[[Parts], Parts]:
        stored = self._part(name)
        if stored.dtype not in FLOATS or not _fills(stored.shape, ()):
            raise _MismatchError(f"{shown(name)} is not one number")
        divisor = converted(_values(stored), FLOAT32).reshape(())
        if not 2.0**-100 < divisor < np.inf:
            raise _MismatchError(f"{shown(name)} is {divisor}")
        return lambda parts: parts._replace(scales=converted(parts.scales, FLOAT32) / divisor)


class _MismatchError(Exception):
    """The message says how a weight's parts disagree."""


class _PackedZeros(Store):
    """Each int32 holds the zero points of several rows, each plus half its range."""

    def __init__(self, words: Store, grid: Shape, bits: int) -> None:
        self.name, self.shape, self.dtype, self.is_concurrent = (
            words.name,
            grid,
            _INT8,
            words.is_concurrent,
        )
        self._words, self._bits = words, bits

    def read(self, block: tuple[slice, ...], scratch: Scratch) -> Any:
        word, place = np.divmod(np.arange(block[0].start, block[0].stop), 32 // self._bits)
        words = self._words.read((slice(int(word[0]), int(word[-1]) + 1), block[1]), scratch)
        codes = (words[word - word[0]] >> (place * self._bits)[:, None]) & (2**self._bits - 1)
        return (codes - 2 ** (self._bits - 1)).astype(_INT8)


def holds_codes(store: Store) -> bool:
    is_narrow = store.dtype.itemsize == 1 and store.dtype.kind != "b"
    return len(store.shape) > 1 and (
        is_narrow or (store.dtype.kind in "iu" and store.dtype.itemsize < 8)
    )


def _blocking(scheme: Scheme, shape: Shape, block: Shape | None) -> Blocking:
    try:
        return blocking_of(scheme, shape, block, "load")
    except ValueError:
        raise _MismatchError(f"{scheme.name} cannot have the shape {shape}") from None


def _fills(shape: Shape, grid: Shape) -> bool:
    return [n for n in shape if n != 1] == [n for n in grid if n != 1]


def _without_offset(parts: Parts) -> Parts:
    return parts._replace(data=(parts.data ^ 0x80).view(_INT8))


def _values(store: Store) -> Any:
    return store.read(whole(store.shape), Scratch())


def _relaid(store: Store, shape: Shape, dtype: DType) -> Store:
    """The same bytes, in C order, with another shape and dtype."""
    if isinstance(store, DenseFile):
        return DenseFile(store.file, store.offset, shape, dtype)
    return InMemory(
        converted(_values(store), None).reshape(-1).view(dtype).reshape(shape), store.name
    )
