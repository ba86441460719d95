"""What a model's config.json says about its quantised weights."""

from dataclasses import dataclass, field
from typing import Any

from restride._core.layout import Shape
from restride._files.formats.interface import shown

KEYS = ("quantization_config", "compression_config")

# The schemes of each method that is read. compressed-tensors lists its own.
_METHODS = {"fp8": ["fp8"], "fbgemm_fp8": ["fp8"], "mxfp4": ["mxfp4"], "compressed-tensors": []}


@dataclass
class QuantizationConfig:
    """An empty list means that it does not say."""

    method: str | None = None
    refusal: str | None = None  # why these weights cannot be dequantised, after "is quantised with"
    schemes: list[str] = field(default_factory=list)
    blocks: list[Shape] = field(default_factory=list)  # of the last two axes
    bits: list[int] = field(default_factory=list)  # of integer codes
    is_asymmetric: bool = False  # every weight has zero points

    def find_fault(self, scheme: str) -> str | None:
        if self.schemes and scheme not in self.schemes:
            return f"it is {scheme}, but config.json has only {' and '.join(self.schemes)}"
        return None


def read_quantization(config: dict[str, Any] | None) -> QuantizationConfig:
    """Never raises, since most uses of a model need none of this."""
    holders = [config or {}, *(v for v in (config or {}).values() if isinstance(v, dict))]
    fields = next((each[key] for each in holders for key in KEYS if each.get(key)), None)
    if fields is None:
        return QuantizationConfig()
    try:
        method = str(fields.get("quant_method", "a method that config.json does not name"))
        found = QuantizationConfig(method, schemes=list(_METHODS.get(method, ())))
        if method not in _METHODS:
            found.refusal = shown(method)
        elif method == "compressed-tensors":
            _read_groups(fields, found)
        elif fields.get("weight_block_size") is not None:
            found.blocks = [_block(*fields["weight_block_size"])]
    except (AttributeError, LookupError, TypeError, ValueError):
        return QuantizationConfig("unknown", "a quantization_config that makes no sense")
    return found


def _read_groups(fields: dict[str, Any], found: QuantizationConfig) -> None:
    if fields.get("transform_config"):
        found.refusal = "compressed-tensors' rotations"
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        found.refusal = "a sparse layout of compressed-tensors"
    if "marlin" in str(fields.get("format")):
        found.refusal = "Marlin's layout"
    groups = [
        group["weights"]
        for group in (fields.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    found.is_asymmetric = bool(groups) and not any(each.get("symmetric", True) for each in groups)
    for weights in groups:
        bits, group = int(weights.get("num_bits", 8)), weights.get("group_size") or -1
        if weights.get("type", "int") == "int":
            found.bits.append(bits)
            found.schemes.append(f"int{bits}")
        else:
            found.schemes.append(
                {16: "nvfp4", 32: "mxfp4"}.get(group, "fp4") if bits == 4 else f"fp{bits}"
            )
        if bits not in (4, 8) or weights.get("type", "int") not in ("int", "float"):
            found.refusal = (
                f"compressed-tensors' {shown(weights.get('type', 'int'))} codes of {bits} bits"
            )
        structure = weights.get("block_structure")
        if weights.get("strategy") == "block":
            found.blocks.append(
                _block(
                    *(map(int, structure.split("x")) if isinstance(structure, str) else structure)
                )
            )
        else:
            is_whole = weights.get("strategy", "tensor" if group == -1 else "group") == "tensor"
            found.blocks.append(_block(-1 if is_whole else 1, group))
    found.bits = sorted(set(found.bits))
    found.schemes = sorted(set(found.schemes))


def _block(rows: Any, columns: Any) -> Shape:
    if not all(type(n) is int and (n > 0 or n == -1) for n in (rows, columns)):
        raise ValueError
    return rows, columns
