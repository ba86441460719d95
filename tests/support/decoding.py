"""Random quantised arrays in random layouts, and the check that a device decodes as the host."""

import numpy as np

import restride as rs
from restride._backends.contract import Placement
from restride._core import _native
from restride._quantize.blocks import blocking_of
from restride._quantize.kernel import plan_decoding
from restride._quantize.schemes import SCHEMES, Rule
from support.oracle import assert_same_values, native


def random_bits(rng, shape, dtype):
    dtype = np.dtype(dtype)
    return rng.integers(256, size=(*shape, dtype.itemsize), dtype="u1").view(dtype)[..., 0]


def random_quantized(rng, name, shape, block=None, scales=None, zeros=None):
    """Any bits at all, so that subnormals, infinities and NaNs are among the scales."""
    scheme = SCHEMES[name]
    blocking = blocking_of(scheme, shape, block, "test")
    parts = {"data": random_bits(rng, blocking.data_shape, scheme.data_dtype)}
    if scheme.scale_dtype is not None:
        parts["scales"] = random_bits(rng, blocking.scales_shape, scales or scheme.scale_dtype)
    if zeros is not None:
        parts["zeros"] = random_bits(rng, blocking.scales_shape, zeros)
    if scheme.rule == Rule.TWO_LEVEL:
        parts["global_scale"] = np.array(rng.normal(), "f4")
    return rs.Quantized(name, shape, block=block, **parts)


def with_parts(q, change):
    parts = {name: part for name, part in q._parts._asdict().items() if part is not None}
    changed = {name: change(part) for name, part in parts.items()}
    return rs.Quantized(q.scheme, q.shape, block=q.block, **changed)


def on_device(q, device):
    return with_parts(q, lambda part: rs.view(part).to(device))


def scattered(rng, array, device):
    """The same values on the device, in another order, with gaps, and perhaps not aligned."""
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else range(array.ndim)
    strides, step = [0] * array.ndim, array.itemsize
    for axis in reversed(order):
        strides[axis] = step * int(rng.choice([1, 1, 1, 1, 2, -1]))
        step = abs(strides[axis]) * array.shape[axis] + int(rng.choice([0, 0, 0, 1, 16]))
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
    margin = int(rng.choice([0, 0, 1, array.itemsize, 48]))
    offset = margin - sum(reach for reach in reaches if reach < 0)
    memory = random_bits(rng, (margin + sum(map(abs, reaches)) + array.itemsize,), "u1")
    np.ndarray(array.shape, array.dtype, memory, offset, strides)[...] = array
    storage = rs.view(memory).to(device)._storage
    return _native.make_tensor(storage, array.dtype, array.shape, tuple(strides), offset, False)


def all_bytes(tensor):
    size = tensor._storage.nbytes
    whole = _native.make_tensor(tensor._storage, np.dtype("u1"), (size,), None, 0, False)
    return whole.to("cpu").numpy()


def check_dense(q, device, dtype, axes=None):
    found = rs.dequantize(on_device(q, device), dtype, axes=axes)
    assert (str(found.device), found.is_contiguous) == (str(device), True)
    expected = rs.dequantize(q, dtype, axes=axes)
    assert_same_values(found.to("cpu").numpy(), expected, f"{q} to {dtype}, axes {axes}")


def check_scattered(rng, q, device, dtype):
    """Also that no byte beside the result changes."""
    axes = tuple(rng.permutation(len(q.shape)).tolist())
    expected = rs.dequantize(q, dtype, axes=axes)
    out = scattered(rng, random_bits(rng, expected.shape, dtype), device)
    there, before = with_parts(q, lambda part: scattered(rng, part, device)), all_bytes(out)
    assert rs.dequantize(there, axes=axes, out=out) is out
    after, context = all_bytes(out), f"{q} to {dtype}, axes {axes}, strides {out.strides}"
    old, new = (np.ndarray(out.shape, dtype, x, out._offset, out.strides) for x in (before, after))
    assert_same_values(new, native(expected), context)
    old.view(f"V{old.itemsize}")[...] = new.view(f"V{old.itemsize}")
    assert np.array_equal(before, after), context


def check_random_case(rng, name, device):
    scheme = SCHEMES[name]
    shape = [int(rng.choice([1, 2, 3, 4, 8, 12])) for _ in range(rng.integers(0, 4))]
    shape = (*shape, int(rng.choice([1, 2, 3, 8, 12])) * (scheme.block or scheme.piece[0]))
    options = {}
    if scheme.rule == Rule.RATIO:
        options["block"] = tuple(int(rng.choice([1, 1, 2, 3, 4, 8, -1])) for _ in shape)
        options["scales"] = rng.choice(["f4", "f2", "bfloat16", "f8", ">f4"])
        options["zeros"] = rng.choice([None, None, "i1", "u1", "f2", ">u4"])
    dtype = rng.choice(["f4", "f2", "bfloat16", "bfloat16", "f8", ">f2", "float8_e5m2"])
    check_scattered(rng, random_quantized(rng, name, shape, **options), device, np.dtype(dtype))


def plan_dense(q, dtype, axes=None):
    """The arrays that the kernel takes, with the host's result first, and its launches."""
    expected = rs.dequantize(q, dtype, axes=axes)
    extra = q.global_scale if q.zeros is None else q.zeros
    factors = () if q.scales is None else (q.scales, q.scales if extra is None else extra)
    scheme, shape, _, lengths, grid, _ = q._blocking
    seen = [expected if axes is None else expected.transpose(np.argsort(axes)), q.data]
    seen += (np.broadcast_to(part, grid) for part in factors)
    places = [Placement(array.dtype, array.strides, 0) for array in seen]
    launches = plan_decoding(scheme, shape, lengths, extra is not None, False, *places)
    return (expected, q.data, *factors), launches


def check_in_exact_buffers(runner, q, dtype, axes=None):
    """With nothing of the runtime in between, so that a step past any end is out of bounds."""
    (expected, *parts), launches = plan_dense(q, dtype, axes)
    buffers = [runner.allocate(expected.nbytes), *(runner.upload(x.reshape(-1)) for x in parts)]
    runner.launch(launches, *buffers, offsets=(0,) * len(buffers))
    found = runner.download(buffers[0]).view(dtype).reshape(expected.shape)
    assert_same_values(found, expected, f"{q} to {dtype}, axes {axes}")
