"""The same bits as each format's own library. gguf is also the oracle of test_kernels.py."""

import numpy as np
import pytest
from support.oracle import assert_same_values
from support.quantizing import ANY_BLOCK, F32, weights

import restride as rs

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow  # the libraries take seconds to import

SHAPES = [(1, 32), (3, 96), (70, 160), (130, 1056), (2, 5, 64)]


def as_torch(array):
    return rs.view(array).torch()


def assert_same(ours, theirs):
    ours, theirs = (rs.view(x).numpy() for x in (ours, theirs))
    assert_same_values(ours, theirs.view(ours.dtype).reshape(ours.shape))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_mx_is_torchaos(isa, scheme, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    element = torch.float8_e4m3fn if scheme == "mxfp8" else torch.float4_e2m1fn_x2
    rng = np.random.default_rng(0)
    for shape in SHAPES * 3:
        x = as_torch(weights(rng, shape, dtype, -90, 110))
        scales, data = to_mx(x, element, 32, ScaleCalculationMode.FLOOR)
        q = rs.quantize(x, scheme)
        assert_same(q.scales, scales)
        assert_same(q.data, data)
        theirs = rs.Quantized(scheme, shape, data, scales)
        for target in (torch.float32, torch.bfloat16):
            assert_same(rs.dequantize(theirs, target), to_dtype(data, scales, element, 32, target))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nvfp4_is_torchaos(isa, dtype):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    rng = np.random.default_rng(1)
    for shape in [*SHAPES[1:-1], (5, 48)] * 4:
        lowest = int(rng.integers(-60, 60))
        x = as_torch(weights(rng, shape, dtype, lowest, lowest + 18))
        x[0, 0] = 2.0**lowest  # torchao fails on zeros alone
        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
        q = rs.quantize(x, "nvfp4")
        assert_same(q.global_scale, theirs.per_tensor_scale)
        assert_same(q.scales, theirs.scale)
        assert_same(q.data, theirs.qdata)
        for target in (torch.float32, torch.bfloat16, torch.float16):
            assert_same(rs.dequantize(q, target), theirs.dequantize(target))


STRATEGIES = {
    None: {"strategy": "tensor"},
    (1, -1): {"strategy": "channel"},
    (1, 32): {"strategy": "group", "group_size": 32},
    (128, 128): {"strategy": "block", "block_structure": [128, 128]},
}


def arguments_for(scheme, block, **more):
    from compressed_tensors.quantization import QuantizationArgs

    kind = "float" if scheme == "fp8" else "int"
    return QuantizationArgs(num_bits=int(scheme[-1]), type=kind, **STRATEGIES[block], **more)


def ranges_of(x, block):
    """What an observer would have seen."""
    lengths = [n if b == -1 else b for n, b in zip(x.shape, block or x.shape, strict=True)]
    highest, lowest = (torch.max_pool2d(y[None], lengths, ceil_mode=True)[0] for y in (x, -x))
    return -lowest, highest


def packed(codes):
    nibbles = codes.view(torch.uint8) & 15
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


@pytest.mark.parametrize("block", STRATEGIES, ids=str)
@pytest.mark.parametrize("scheme", ANY_BLOCK)
def test_float_scales_are_compressed_tensors(isa, scheme, block):
    """It gets float32: in a narrower dtype it would round each quotient twice."""
    from compressed_tensors.quantization import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    rng, arguments = np.random.default_rng(2), arguments_for(scheme, block)
    for shape in [(256, 384), (130, 160)]:
        for dtype in ("bfloat16", "float16", "float32"):
            x = as_torch(weights(rng, shape, dtype, highest=6))
            scales, zeros = calculate_qparams(*ranges_of(x.float(), block), arguments)
            codes = quantize(x.float(), scales, None, arguments, arguments.pytorch_dtype())
            q = rs.quantize(x, scheme, block=block)
            assert_same(q.scales, scales)
            assert_same(q.data, packed(codes) if scheme == "int4" else codes.contiguous())
            assert_same(rs.dequantize(q), dequantize(codes, scales, zeros, arguments).contiguous())


@pytest.mark.parametrize("block", [None, (1, -1), (1, 32)], ids=str)
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_zero_points_are_compressed_tensors(isa, scheme, block):
    from compressed_tensors.quantization import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = arguments_for(scheme, block, symmetric=False)
    x = as_torch(np.random.default_rng(3).normal(1, 1, (70, 160)).astype(F32))
    scales, zeros = calculate_qparams(*ranges_of(x, block), arguments)
    codes = quantize(x, scales, zeros, arguments, torch.int8)
    assert zeros.any()
    data = packed(codes) if scheme == "int4" else codes
    q = rs.Quantized(scheme, x.shape, data, scales, block=block, zeros=zeros)
    assert_same(rs.dequantize(q), dequantize(codes, scales, zeros, arguments))
