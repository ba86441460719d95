"""One entry for each scheme. The kernels know only the codes and the rule."""

from enum import IntEnum
from typing import Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from restride._core.dtypes import DType

SchemeName: TypeAlias = Literal[
    "fp8", "int8", "int4", "mxfp8", "mxfp4", "nvfp4", "q8_0", "q4_0",
    "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
]  # fmt: skip

# As in csrc/quantize/kernels.h.
Codes = IntEnum(
    "Codes",
    "INT8 E4M3 INT4 OFFSET_INT4 E2M1 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K",
    start=0,
)
Rule = IntEnum("Rule", "RATIO POWER_OF_TWO TWO_LEVEL GGML", start=0)

BYTE, FLOAT32 = np.dtype("uint8"), np.dtype("float32")
_E4M3, _E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)


class Scheme(NamedTuple):
    name: str
    codes: Codes
    rule: Rule | None  # None if Restride only dequantises it
    data_dtype: DType
    scale_dtype: DType | None  # None if the scales are inside the data
    block: int | None  # along the last axis; None if the caller chooses
    piece: tuple[int, int]  # so many values take so many bytes

    @property
    def keeps_nan(self) -> bool:
        """Whether a NaN makes its own block NaN, and no more."""
        return self.codes == Codes.E4M3 or self.rule == Rule.POWER_OF_TWO


def _ggml(codes: Codes, values: int, size: int, rule: Rule | None = None) -> Scheme:
    return Scheme(codes.name.lower(), codes, rule, BYTE, None, values, (values, size))


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", Codes.E4M3, Rule.RATIO, _E4M3, FLOAT32, None, (1, 1)),
        Scheme("int8", Codes.INT8, Rule.RATIO, np.dtype("int8"), FLOAT32, None, (1, 1)),
        Scheme("int4", Codes.INT4, Rule.RATIO, BYTE, FLOAT32, None, (2, 1)),
        Scheme("mxfp8", Codes.E4M3, Rule.POWER_OF_TWO, _E4M3, _E8M0, 32, (1, 1)),
        Scheme("mxfp4", Codes.E2M1, Rule.POWER_OF_TWO, BYTE, _E8M0, 32, (2, 1)),
        Scheme("nvfp4", Codes.E2M1, Rule.TWO_LEVEL, BYTE, _E4M3, 16, (2, 1)),
        _ggml(Codes.Q8_0, 32, 34, Rule.GGML),
        _ggml(Codes.Q4_0, 32, 18, Rule.GGML),
        _ggml(Codes.Q4_1, 32, 20),
        _ggml(Codes.Q5_0, 32, 22),
        _ggml(Codes.Q5_1, 32, 24),
        _ggml(Codes.Q2_K, 256, 84),
        _ggml(Codes.Q3_K, 256, 110),
        _ggml(Codes.Q4_K, 256, 144),
        _ggml(Codes.Q5_K, 256, 176),
        _ggml(Codes.Q6_K, 256, 210),
    )
}

# int4 as compressed-tensors packs it: each half byte is the code plus 8. Only files use it.
OFFSET_INT4 = SCHEMES["int4"]._replace(codes=Codes.OFFSET_INT4)


def as_scheme(scheme: object, operation: str) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str):
        raise TypeError(f"{operation}: scheme must be a name such as 'fp8', not {scheme!r}")
    if scheme.lower() not in SCHEMES:  # ggml writes its names in capitals
        raise ValueError(
            f"{operation}: there is no scheme {scheme!r}; choose from {', '.join(SCHEMES)}"
        )
    return SCHEMES[scheme.lower()]
