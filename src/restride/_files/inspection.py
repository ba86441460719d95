"""What a file's headers say."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.formats.labels import plain_attributes
from restride._files.formats.names import choose
from restride._files.models import Weights
from restride._files.stores.quantized import Decoder


class ArrayInfo(NamedTuple):
    """`scheme` is set for the codes of a quantised weight, and `chunks` where a format has them."""

    shape: Shape
    dtype: DType
    scheme: str | None
    chunks: Shape | None


@dataclass(frozen=True)
class FileInfo:
    """A file's `format`, such as "safetensors", its `metadata`, and its `arrays` by name."""

    format: str
    metadata: dict[str, Any]
    arrays: dict[str, ArrayInfo]


def describe(opened: list[Weights], only: str | None = None) -> FileInfo:
    """The metadata of a single array has its attributes and the names of its axes."""
    arrays: dict[str, ArrayInfo] = {}
    metadata: dict[str, Any] = {}
    for weights in opened:
        schemes = _schemes(weights)
        for name, store in weights.contents.arrays.items():
            stored = store.data if isinstance(store, Decoder) else store
            scheme = store.scheme or schemes.get(name)
            arrays[weights.prefix + name] = ArrayInfo(
                store.shape, stored.dtype, scheme, stored.chunks
            )
        for shard in weights.contents.shards:
            metadata |= {
                key: value for key, value in (shard.metadata or {}).items() if key not in metadata
            }
    contents = opened[0].contents
    if only is not None or (len(arrays) == 1 and not contents.absent):
        owner = next((each for each in opened if (only or "").startswith(each.prefix)), opened[0])
        name = choose(owner.contents, owner.path, only and only.removeprefix(owner.prefix))
        labels, key = owner.contents.labels(name), owner.prefix + name
        arrays = {key: arrays[key]}
        metadata |= {"axis_names": list(labels.axes)} if labels.axes else {}
        metadata |= plain_attributes(labels.attributes)
    return FileInfo(contents.format, metadata, arrays)


def _schemes(weights: Weights) -> dict[str, str | None]:
    schemes: dict[str, str | None] = {}
    for weight in weights.scaled.weights.values():
        schemes[weight.parts[0]] = weights.quantization.method or "unknown"
        with suppress(ValueError):
            schemes[weight.parts[0]] = weight.decode().scheme
    return schemes
