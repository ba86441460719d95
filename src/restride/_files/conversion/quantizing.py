"""Quantises a model's linear layers, in the layouts of compressed-tensors."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from restride._core.dtypes import DType
from restride._core.layout import Shape
from restride._files.blocks import whole
from restride._files.formats.interface import shown
from restride._files.loop import Copy, copy_all
from restride._files.selection import MODEL_DTYPES, Matcher
from restride._files.stores.quantized import Encoder, Largest
from restride._files.stores.store import Store
from restride._quantize.schemes import BYTE, FLOAT32, OFFSET_INT4, SCHEMES, Scheme

MAX_MEMORY = 2**26


class _Layout(NamedTuple):
    scheme: Scheme
    format: str
    groups: tuple[int, ...]  # the first that divides every row is taken; -1 is a whole row
    arguments: dict[str, Any]


_PACKED = "pack-quantized"
LAYOUTS = {
    "fp8": _Layout(
        SCHEMES["fp8"], "float-quantized", (-1,), {"type": "float", "strategy": "channel"}
    ),
    "int8": _Layout(
        SCHEMES["int8"], "int-quantized", (-1,), {"type": "int", "strategy": "channel"}
    ),
    "int4": _Layout(OFFSET_INT4, _PACKED, (128, 64, 32), {"type": "int", "strategy": "group"}),
    "mxfp4": _Layout(
        SCHEMES["mxfp4"],
        "mxfp4-pack-quantized",
        (32,),
        {"type": "float", "strategy": "group", "scale_dtype": "torch.uint8"},
    ),
    "nvfp4": _Layout(
        SCHEMES["nvfp4"],
        "nvfp4-pack-quantized",
        (16,),
        {"type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
}

# A checkpoint does not say what its layers are, so their names have to.
_EMBEDDING = r"\w*(embed|emb_)\w*|\w*_emb|emb|wte|wpe|shared|\w*relative_attention_bias|\w*codebook"
_HEAD = r"\w*head|output|classifier|score|qa_outputs|vocab_projector|predictions\.decoder"
_ROUTER = r"gate|router(\.\w+)?|\w*expert_gate|gate\.wg"
_NOT_LINEAR = re.compile(
    rf"(^|\.)({_EMBEDDING}|{_HEAD}|{_ROUTER}|\w*norm\w*)(\.\d+)?$", re.IGNORECASE
)
# Heads that are tied to the embedding are linear layers that a checkpoint does not list.
_TIED_HEADS = ("lm_head", "proj_out", "vocab_projector", "predictions.decoder", "lm_head.decoder")
# Their layers are not nn.Linear but its transpose, which transformers does not load quantised.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
# Servers fuse these layers, which then need one global scale.
_FUSED = re.compile(r"(?<=\.)(?:([qkv]_proj)|gate_proj|up_proj)\.weight$")


class Quantizer:
    """Picks the weights, says what tensors each becomes, and then fills those."""

    def __init__(
        self,
        scheme: str,
        arrays: Mapping[str, Store],
        config: Mapping[str, Any],
        keep: Matcher,
        path: str,
    ) -> None:
        self._layout, self._path = LAYOUTS[scheme], path
        if config.get("model_type") in _CONV1D_MODELS:
            raise ValueError(
                f"{path} is a {config['model_type']} model, whose Conv1D layers transformers "
                "cannot "
                "load quantised; make it smaller with --dtype bf16"
            )
        matrices = {
            n: s for n, s in arrays.items() if len(s.shape) == 2 and f".{n}".endswith(".weight")
        }
        linear = {n: s for n, s in matrices.items() if _is_linear(n, s, config) and not keep(n)}
        smallest = abs(self._layout.groups[-1])
        has_experts = any(".experts." in name for name in linear)
        if scheme == "nvfp4" and has_experts:
            raise ValueError(
                f"{path} has experts, whose nvfp4 weights transformers loads without their global "
                "scales; choose int4 or mxfp4"
            )
        if scheme == "int8" and has_experts:
            # transformers takes integer experts only if they are packed into words.
            self._layout, smallest = self._layout._replace(format=_PACKED), 4
        self.sources = {name: s for name, s in linear.items() if s.shape[1] % smallest == 0}
        if not self.sources:
            raise ValueError(
                f"{path} has no linear layer's weight that {scheme} can hold, outside --keep; "
                "`restride inspect` lists its tensors"
            )
        widths = {store.shape[1] for store in self.sources.values()}
        self._group = next(n for n in self._layout.groups if all(w % n == 0 for w in widths))
        self.untouched = [name for name in matrices if name not in self.sources]
        self.notes = []
        if odd := [name for name in linear if name not in self.sources]:
            self.notes.append(
                f"{len(odd):,} of the weights, such as {shown(odd[0])}, were not quantised, since "
                f"their rows are not multiples of {smallest} long"
            )
        if fused := [name for name, s in arrays.items() if len(s.shape) == 3 and "expert" in name]:
            self.notes.append(
                f"{len(fused):,} tensors of stacked experts, such as {shown(fused[0])}, were not "
                "quantised"
            )
        self._encoders: dict[str, Encoder] = {}

    @property
    def needed_dtype(self) -> DType | None:
        """compressed-tensors decodes 4-bit floats to bfloat16, whatever the rest of a model is."""
        return MODEL_DTYPES["bfloat16"] if self._layout.scheme.name.endswith("fp4") else None

    def parts_of(self, name: str) -> dict[str, tuple[Shape, DType]]:
        """By what each adds to the weight's name. The codes come first, and then the scales."""
        (rows, columns), scheme = self.sources[name].shape, self._layout.scheme
        grid = rows, 1 if self._group < 0 else columns // self._group
        match scheme.name:
            case "int8" if self._layout.format == _PACKED:
                return {
                    "_packed": ((rows, columns // 4), np.dtype("i4")),
                    "_scale": (grid, FLOAT32),
                    "_shape": ((2,), np.dtype("i8")),
                }
            case "fp8" | "int8":
                return {"": ((rows, columns), scheme.data_dtype), "_scale": (grid, FLOAT32)}
            case "int4":
                # So many scales are worth narrowing, where that cannot cost them their range.
                dtype = self.sources[name].dtype
                return {
                    "_packed": ((rows, columns // 8), np.dtype("i4")),
                    "_scale": (grid, dtype if dtype == MODEL_DTYPES["bfloat16"] else FLOAT32),
                    "_shape": ((2,), np.dtype("i8")),
                }
        parts: dict[str, tuple[Shape, DType]] = {
            "_packed": ((rows, columns // 2), BYTE),
            "_scale": (grid, BYTE),
        }
        if scheme.name == "nvfp4":
            parts |= {"_scale": (grid, SCHEMES["fp8"].data_dtype), "_global_scale": ((1,), FLOAT32)}
        return parts

    def copies(self, places: Mapping[str, Mapping[str, Store]]) -> list[Copy]:
        """`places` has those of `parts_of`, for each weight."""
        for name, source in self.sources.items():
            data, scales, *_ = places[name].values()
            subject = f"{shown(name)} of {self._path}"
            self._encoders[name] = Encoder(
                source, subject, self._layout.scheme, self._group, data, scales
            )
        if self._layout.scheme.name == "nvfp4":
            self._find_largest()
        return [Copy(encoder, self.sources[name]) for name, encoder in self._encoders.items()]

    def finish(self, places: Mapping[str, Mapping[str, Store]]) -> dict[str, float]:
        """Once the copies are done. Returns each weight's relative error."""
        for name, encoder in self._encoders.items():
            # The layout divides by its global scale.
            for end, values in {
                "_shape": encoder.shape,
                "_global_scale": [1 / encoder.global_scale],
            }.items():
                if place := places[name].get(end):
                    place.write(whole(place.shape), np.array(values, place.dtype))
        return {name: encoder.error for name, encoder in self._encoders.items()}

    def config(self, new_names: Mapping[str, str]) -> dict[str, Any]:
        """The quantization_config of config.json."""
        layout = self._layout
        weights = {
            "num_bits": 8 // layout.scheme.piece[0],
            **layout.arguments,
            "symmetric": True,
            "dynamic": False,
        }
        if self._group > 0:
            weights["group_size"] = self._group
        quantized = [f".{new_names[name]}" for name in self.sources]
        heads = [
            head
            for head in _TIED_HEADS
            if not any(n.endswith(f".{head}.weight") for n in quantized)
        ]
        left = dict.fromkeys(
            [*(new_names[name].removesuffix(".weight") for name in self.untouched), *heads]
        )
        # A class with a head puts its own name in front of those in a checkpoint without one.
        ignore = [f"re:(.*\\.)?{re.escape(module)}$" for module in left]
        group = {
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": None,
            "format": layout.format,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": layout.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", *ignore],
        }

    def _find_largest(self) -> None:
        sinks = {name: Largest(source) for name, source in self.sources.items()}
        copy_all([Copy(sink, self.sources[name]) for name, sink in sinks.items()], MAX_MEMORY)
        families: dict[str, list[str]] = {}
        for name, sink in sinks.items():
            if not np.isfinite(sink.value):
                raise self._encoders[name].refusal()
            family = _FUSED.sub(lambda found: "attention" if found[1] else "mlp", name)
            families.setdefault(family, []).append(name)
        for names in families.values():
            for name in names:
                self._encoders[name].largest = max(sinks[each].value for each in names)


def _is_linear(name: str, store: Store, config: Mapping[str, Any]) -> bool:
    is_float = store.dtype.newbyteorder("=") in MODEL_DTYPES.values()
    has_row_per_token = store.shape[0] == config.get("vocab_size") and not re.search(
        r"\.\d+\.", name
    )
    module = name.removesuffix("weight").removesuffix(".")
    return (
        is_float and all(store.shape) and not has_row_per_token and not _NOT_LINEAR.search(module)
    )
