"""Small models' folders, written without Restride."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

from support.checkpoints import write

CONFIG = {"model_type": "llama", "torch_dtype": "float32", "vocab_size": 8, "hidden_size": 64}
LINEAR = [f"model.layers.0.{name}.weight" for name in ("self_attn.q_proj", "mlp.up_proj")]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def plain_weights():
    rng = np.random.default_rng(0)
    shapes = {
        "model.embed_tokens.weight": (8, 64),
        **dict(zip(LINEAR, [(64, 64), (96, 64)], strict=True)),
        "model.layers.0.mlp.gate.weight": (4, 64),
        "model.norm.weight": (64,),
        "lm_head.weight": (8, 64),
    }
    return {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}


def block_float8(shape=(200, 300)):
    """The tensors of a layer `l`, and its true weight."""
    rng = np.random.default_rng(0)
    codes = (rng.standard_normal(shape) * 100).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(1e-4, 3e-4, [-(-n // 128) for n in shape]).astype("f4")
    true = codes.astype("f4") * scales.repeat(128, 0).repeat(128, 1)[: shape[0], : shape[1]]
    return {"l.weight": codes, "l.weight_scale_inv": scales, "l.bias": np.ones(3, "f4")}, true


def write_model(folder, arrays=None, name="model.safetensors", **config):
    arrays = plain_weights() if arrays is None else arrays
    Path(folder).mkdir(parents=True, exist_ok=True)
    write(Path(folder, name), arrays, {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(CONFIG | config))
    Path(folder, "tokenizer.json").write_text("{}")
    return arrays


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def tree(folder):
    paths = sorted(Path(folder).rglob("*"))
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths
    }


def write_gguf(path, tensors, **options):
    """`tensors` maps names to arrays, or to pairs of bytes and ggml's name for their type."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "naïve"])
    writer.add_float32("epsilon", 0.5)
    for name, tensor in tensors.items():
        array, scheme = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=scheme and gguf.GGMLQuantizationType[scheme])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
