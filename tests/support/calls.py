"""Random arguments for whole calls: arrays and tensors, dtypes by any name, and factors."""

import numpy as np

from restride._core.dtypes import ENGINE_DTYPES, SHORT_NAMES
from support.layouts import random_shape, random_strides
from support.peers import Peer

torch = Peer("torch")

REAL_DTYPES = [dtype for dtype in ENGINE_DTYPES if dtype.kind != "c"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_array(rng, shape, dtype, may_repeat=True):
    """Random bytes in a random layout, and the memory around them."""
    strides = random_strides(rng, shape, dtype.itemsize, may_repeat)
    reaches = [max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True)]
    memory = np.frombuffer(bytearray(rng.bytes(sum(map(abs, reaches)) + dtype.itemsize)), "uint8")
    if dtype.kind == "b":
        memory &= 1
    offset = -sum(reach for reach in reaches if reach < 0)
    return np.ndarray(shape, dtype, memory, offset, strides), memory


def is_in_torch(dtype):
    return bool(torch) and dtype.isnative and dtype.name not in ("float4_e2m1fn", "int4", "uint4")


def maybe_tensor(rng, array):
    """Now and then, a PyTorch tensor over the same memory."""
    fits = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (fits and is_in_torch(array.dtype) and array.size) or rng.random() < 0.4:
        return array
    bits = array.view("complex128" if array.itemsize == 16 else f"i{array.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def random_dtype(rng, dtypes):
    dtype = pick(rng, dtypes)
    return dtype.newbyteorder() if dtype.kind in "iuf" and rng.random() < 0.05 else dtype


def random_name(rng, dtype):
    if not is_in_torch(dtype):
        return dtype
    short = [short for short, name in SHORT_NAMES.items() if name == dtype.name]
    return pick(rng, [dtype, dtype.name, dtype.type, getattr(torch, dtype.name), *short])


def random_factor(rng, shape):
    """A factor as a caller gives it, and as NumPy takes it."""
    if rng.random() < 0.5:
        numbers = [None, 0.1, -3, 2**53 + 2**29 + 1, True, np.float32(0.3), np.float64(1e-40)]
        number = pick(rng, [*numbers, np.int64(7), np.uint8(200), np.float16(0.1)])
        return number, number
    shape = tuple(n if rng.random() < 0.5 else 1 for n in shape[rng.integers(len(shape) + 1) :])
    dtype = random_dtype(rng, [*REAL_DTYPES, *map(np.dtype, ["f4", "f8"] * 8)])
    array = random_array(rng, shape, dtype)[0]
    return maybe_tensor(rng, array), array


def random_cast(rng, shape):
    """Two dtypes, the options as a caller gives them, and the options for the oracle."""
    is_scaled = rng.random() < 0.5
    source = random_dtype(rng, REAL_DTYPES if is_scaled else ENGINE_DTYPES)
    targets = ENGINE_DTYPES[-2:] if source.kind == "c" else REAL_DTYPES
    target = source if rng.random() < 0.3 else random_dtype(rng, targets)
    given = {"saturate": bool(rng.random() < 0.3), "rounding": pick(rng, ["trunc", "nearest"])}
    plain = dict(given)
    for name in ("scale", "shift") if is_scaled else ():
        given[name], plain[name] = random_factor(rng, shape)
    return source, target, given, plain


def any_shape(rng):
    shape = random_shape(rng, 3000 if rng.random() < 0.95 else 40_000)
    return (*shape[1:], 0) if rng.random() < 0.03 else shape


def layout_of(x):
    return (
        type(x),
        x.dtype,
        tuple(x.shape),
        x.stride() if torch and torch.is_tensor(x) else x.strides,
    )
