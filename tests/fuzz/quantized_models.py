"""Quantised models. An input is JSON: a quantization_config, and each tensor's dtype and shape."""

import json
import math
from pathlib import Path

import numpy as np

import restride as rs
from fuzz._files import check_path, scratch
from restride._files.formats.safetensors import DTYPES

WORDS = [
    word.encode()
    for word in (
        *DTYPES,
        *("null", "true", "[]", "{}", "-1", "0", "16", "32", "1e999", "block", "tensor", "float"),
        *("l.weight", "l.weight_packed", "l.weight_zero_point", "l.weight_scale_inv", "l.qweight"),
    )
]


def _groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


def seeds():
    packed = {
        "l.weight_packed": ["I32", 8, 4],
        "l.weight_scale": ["BF16", 8, 2],
        "l.weight_shape": ["I64", 2],
    }
    fp4 = {
        "l.weight_packed": ["U8", 8, 16],
        "l.weight_scale": ["F8_E4M3", 8, 2],
        "l.weight_global_scale": ["F32", 1],
    }
    for config, tensors in [
        (
            {"quant_method": "fp8", "weight_block_size": [3, 16]},
            {"l.weight": ["F8_E4M3", 8, 32], "l.weight_scale_inv": ["F32", 3, 2]},
        ),
        (
            None,
            {
                "l.weight": ["I8", 8, 32],
                "l.weight_scale": ["F16", 8, 1],
                "l.weight_zero_point": ["I8", 8, 1],
            },
        ),
        (_groups(num_bits=4, group_size=16), packed | {"l.weight_zero_point": ["I32", 1, 2]}),
        (None, packed),
        (_groups(num_bits=4, type="float", group_size=16), fp4),
        ({"quant_method": "mxfp4"}, {"e_blocks": ["U8", 2, 3, 1, 16], "e_scales": ["U8", 2, 3, 1]}),
    ]:
        yield json.dumps([config, tensors]).encode()


def _tensor(name, code, *shape):
    if name.endswith("_shape") and shape == (2,):
        return np.array([8, 32]).astype(DTYPES[code])
    if math.prod(n or 1 for n in map(int.__abs__, shape)) > 2**12:
        raise ValueError
    return np.ones(shape, DTYPES[code])


def check(data):
    folder = Path(scratch().name, "model")
    folder.mkdir(exist_ok=True)
    try:
        config, tensors = json.loads(data)
        arrays = {name: _tensor(name, *layout) for name, layout in tensors.items()}
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        rs.save(folder / "model.safetensors", arrays)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False
    return check_path(folder)
