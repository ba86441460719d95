"""Which of a checkpoint's arrays are taken, which are dequantised, and which are cast to what."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from restride._core.cast import Cast, CastOptions
from restride._core.dtypes import DType
from restride._files.formats.interface import FLOATS, shown
from restride._files.models import Weights
from restride._files.stores.quantized import Decoder, Undecodable
from restride._files.stores.store import Store, Transposed
from restride._quantize.schemes import FLOAT32

Matcher = Callable[[str], bool]

DTYPE_KEYS = ("dtype", "torch_dtype")  # of config.json
MODEL_DTYPES: dict[str, DType] = {
    dtype.name: dtype for dtype in map(np.dtype, ("f2", ml_dtypes.bfloat16, "f4", "f8"))
}

_FLOATS = frozenset([*FLOATS, *(dtype.newbyteorder() for dtype in FLOATS)])


class Wishes(NamedTuple):
    """`dtype` and `saturate` are for the floating tensors that are not to `keep`."""

    dtype: DType | None = None
    saturate: bool = False
    keep: Matcher | None = None
    only: Matcher | None = None
    dequantize: bool = False

    @property
    def cast(self) -> Cast:
        return Cast(None, CastOptions(self.saturate))


@dataclass
class Selection:
    arrays: dict[str, Store]
    dtypes: dict[str, DType]  # of those that are cast or dequantised
    unscaled: list[str]  # codes that are cast, or taken, without their scales


def select(weights: Weights, wishes: Wishes) -> Selection:
    """Patterns match names with the prefix, but the names here are without it."""
    arrays, prefix, dtype = weights.contents.arrays, weights.prefix, wishes.dtype
    casts = dtype is not None or wishes.saturate
    if wishes.dequantize:
        arrays = dequantized(weights)
    if wishes.only is not None:
        arrays = {name: store for name, store in arrays.items() if wishes.only(prefix + name)}
    dtypes: dict[str, DType] = {}
    if casts:
        kept = set() if wishes.dequantize else weights.scaled.scales
        if wishes.keep is not None:
            kept |= {name for name in arrays if wishes.keep(prefix + name)}
        dtypes = {
            name: store.dtype if dtype is None else dtype
            for name, store in arrays.items()
            if store.dtype in _FLOATS
            and name not in kept
            and (dtype is not None or not store.scheme)
        }
    if wishes.dequantize or weights.contents.format == "gguf":
        arrays = dict(arrays)
        for name, store in arrays.items():
            if store.scheme and (
                wishes.dequantize or name in dtypes or isinstance(store, Undecodable)
            ):
                to = dtypes.setdefault(name, stated_dtype(weights.config) or FLOAT32)
                arrays[name] = decoding_to(store, FLOAT32 if wishes.saturate else to)

    def is_cast(codes: str) -> bool:
        own = arrays[codes].dtype
        return own.itemsize == 1 and dtypes.get(codes, own) != own

    unscaled = []
    if not wishes.dequantize and (casts or wishes.only is not None):
        for weight in weights.scaled.weights.values():
            codes, *scales = weight.parts
            if codes in arrays and (is_cast(codes) or not all(name in arrays for name in scales)):
                unscaled.append(codes)
        unscaled += (name for name in weights.scaled.orphans if name in arrays and is_cast(name))
    return Selection(arrays, dtypes, unscaled)


def dequantized(weights: Weights, raw: Collection[str] = ()) -> dict[str, Store]:
    """Each quantised weight, but for those to stay `raw`, takes the place of its parts."""
    scaled, stated = weights.scaled, weights.quantization
    wanted = {name: weight for name, weight in scaled.weights.items() if name not in raw}
    if stated.refusal and (wanted or not raw):
        raise ValueError(
            f"{weights.path} is quantised with {stated.refusal}, which Restride cannot dequantise; "
            "use the library that wrote it, or download the model's plain weights"
        )
    by_codes = {weight.parts[0]: name for name, weight in wanted.items()}
    dropped = {part for weight in wanted.values() for part in weight.parts}
    dropped.update(() if raw else scaled.extras)
    arrays = {}
    for name, store in weights.contents.arrays.items():
        if name in by_codes:
            if by_codes[name] != name and by_codes[name] in weights.contents.arrays:
                raise ValueError(
                    f"{weights.path} has {shown(by_codes[name])} both plain and quantised; "
                    "download the model again"
                )
            arrays[by_codes[name]] = wanted[by_codes[name]].decode()
        elif name not in dropped:
            arrays[name] = store
    if scaled.orphans:
        raise lacks_scales(scaled.orphans[0], weights)
    return arrays


def lacks_scales(name: str, weights: Weights) -> ValueError:
    return ValueError(
        f"{shown(name)} of {weights.path} is {weights.contents.arrays[name].dtype}, but its scales "
        "are missing; download the whole model again, and name its folder"
    )


def decoding_to(store: Store, dtype: DType) -> Store:
    """A quantised store that gives `dtype`, or float32 if a cast might lose values to count."""
    if isinstance(store, Undecodable):
        raise store.refusal()
    if isinstance(store, Transposed):
        return Transposed(decoding_to(store.base, dtype), store.axes)
    assert isinstance(store, Decoder)
    return store.giving(dtype if dtype == MODEL_DTYPES["bfloat16"] else FLOAT32)


def stated_dtype(config: dict[str, Any] | None) -> DType | None:
    names = (str((config or {}).get(key)) for key in DTYPE_KEYS)
    return next((MODEL_DTYPES[name] for name in names if name in MODEL_DTYPES), None)


def describe_unscaled(names: list[str], path: str, flag: str) -> str:
    more = f" and {len(names) - 1:,} more" * (len(names) > 1)
    return (
        f"{path} is quantised, and without their scales {shown(names[0])}{more} do not hold the "
        f"true weights; pass {flag} to apply the scales"
    )


def check_float(dtype: DType, subject: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(
            f"{subject} casts a checkpoint's floating tensors, and cannot make them {dtype}; "
            f"choose from {', '.join(dtype.name for dtype in FLOATS)}"
        )
