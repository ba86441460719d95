"""Checks a model's config.json against its tensors, and brings it up to date."""

import re
from collections.abc import Iterator
from typing import Any

from restride._core.dtypes import DType
from restride._files.models import Weights
from restride._files.quantization_config import KEYS
from restride._files.selection import DTYPE_KEYS, MODEL_DTYPES

_DEEPEST = 4


def check_config(weights: Weights) -> None:
    """Only what is sure to stop the model from loading."""
    config, arrays, fault = weights.config or {}, weights.contents.arrays, None
    stated = weights.quantization
    if (stated.schemes and not weights.scaled.weights) and not stated.refusal:
        fault = f"it says that the weights are quantised ({stated.method}), but none has scales"
    if embedding := arrays.get("model.embed_tokens.weight"):
        rows, columns = (*embedding.shape, 0, 0)[:2]
        tokens, width, layers = map(config.get, ("vocab_size", "hidden_size", "num_hidden_layers"))
        found = {
            match[1] for name in arrays if (match := re.match(r"model\.layers\.(\d+)\.", name))
        }
        is_plain = embedding.dtype in MODEL_DTYPES.values()
        if is_plain and (
            (type(tokens) is int and rows < tokens) or (type(width) is int and columns != width)
        ):
            fault = f"it has {tokens} tokens of width {width}, but the embedding {embedding.shape}"
        elif type(layers) is int and 0 < len(found) < layers:
            fault = f"it has {layers} layers, but the weights have {len(found)}"
    if fault:
        raise ValueError(
            f"the config.json beside {weights.path} disagrees with the tensors: {fault}; "
            "download the model again, or convert that file alone"
        )


def updated(
    config: dict[str, Any],
    dtype: DType | None,
    is_dequantized: bool,
    quantization: dict[str, Any] | None,
) -> dict[str, Any]:
    """A copy. The configs of a model's parts, such as `text_config`, change with it."""
    config = _copied(config, 0)
    for level in _levels(config):
        if is_dequantized:
            for key in KEYS:
                level.pop(key, None)
        if dtype is not None and dtype in MODEL_DTYPES.values():
            keys = [
                key
                for key in DTYPE_KEYS
                if level.get(key) and str(level[key]).startswith(("float", "bfloat"))
            ]
            is_unstated = level is config and not keys and "model_type" in config
            level.update(dict.fromkeys(DTYPE_KEYS if is_unstated else keys, dtype.name))
    if quantization is not None:
        config[KEYS[0]] = quantization
    return config


def _is_part(key: str, value: object) -> bool:
    return (
        isinstance(value, dict)
        and key not in KEYS
        and (key.endswith("_config") or "model_type" in value)
    )


def _copied(config: dict[str, Any], depth: int) -> dict[str, Any]:
    return {
        k: _copied(v, depth + 1) if _is_part(k, v) and depth < _DEEPEST else v
        for k, v in config.items()
    }


def _levels(config: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    yield config
    for key, value in config.items():
        if _is_part(key, value) and depth < _DEEPEST:
            yield from _levels(value, depth + 1)
