"""The native path of `convert` and `copyto`, against the general one and against NumPy."""

import itertools
import math
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from support.calls import (
    any_shape,
    is_in_torch,
    layout_of,
    maybe_tensor,
    pick,
    random_array,
    random_cast,
    random_name,
)
from support.oracle import assert_same_values, expected_cast
from support.peers import Peer

import restride as rs
from restride._core import _native
from restride._core.dtypes import ENGINE_DTYPES

torch = Peer("torch")


def native_convert(
    x, dtype=None, axes=None, order="C", scale=None, shift=None, saturate=False, rounding="trunc"
):
    return _native.convert_if_plain(x, dtype, axes, order, scale, shift, saturate, rounding)


def native_copyto(
    dst, src, casting="same_kind", scale=None, shift=None, saturate=False, rounding="trunc"
):
    return _native.copy_if_plain(dst, src, casting, saturate, rounding, scale, shift)


@pytest.mark.parametrize("seed", range(4))
def test_convert_agrees_with_the_general_path(general, seed):
    rng = np.random.default_rng(seed)
    for case in range(150):
        shape = any_shape(rng)
        axes = rng.permutation(len(shape)) if rng.random() < 0.7 else np.arange(len(shape))
        source, target, given, plain = random_cast(rng, tuple(shape[axis] for axis in axes))
        array = random_array(rng, shape, source)[0]
        x = maybe_tensor(rng, array) if is_in_torch(target) else array
        given["axes"] = pick(rng, [tuple(axes.tolist()), list(axes), (axes - len(axes)).tolist()])
        given["order"] = pick(rng, ["C", "C", "F", "K", rng.permutation(len(shape)).tolist()])
        given["dtype"] = None if target == source and case % 2 else random_name(rng, target)

        ours, theirs = native_convert(x, **given), general.convert(x, **given)
        assert ours is not None, case
        assert layout_of(ours) == layout_of(theirs), case
        ours, theirs = rs.view(ours).numpy(), rs.view(theirs).numpy()
        expected = expected_cast(array.transpose(axes), target, **plain)
        assert_same_values(ours, expected, case)
        assert_same_values(theirs, expected, case)
        assert ours.size == 0 or ours.ctypes.data % 64 == 0


@pytest.mark.parametrize("seed", range(4))
def test_copyto_agrees_with_the_general_path(general, seed):
    rng = np.random.default_rng(seed)
    for case in range(150):
        shape = any_shape(rng)
        source, target, given, plain = random_cast(rng, shape)
        narrow = tuple(n if rng.random() < 0.9 else 1 for n in shape[int(rng.random() < 0.1) :])
        array = random_array(rng, narrow, source)[0]
        into, memory = random_array(rng, shape, target, may_repeat=False)
        dst, src, before = maybe_tensor(rng, into), maybe_tensor(rng, array), memory.copy()
        expected = expected_cast(np.broadcast_to(array, shape), target, **plain)

        assert native_copyto(dst, src, "unsafe", **given), case
        assert_same_values(into, expected, case)
        ours, memory[:] = memory.copy(), before
        general.copyto(dst, src, casting="unsafe", **given)
        assert_same_values(into, expected, case)
        assert memory.tobytes() == ours.tobytes(), case  # the gaps too


def outcome(copyto, dtype, src, casting):
    dst = np.zeros(3, dtype)
    try:
        with warnings.catch_warnings(action="error"):
            return dst.tobytes() if copyto(dst, src, casting=casting) else None
    except (TypeError, OverflowError, Warning):
        return "refused"


def test_numbers_and_strict_rules_agree_with_the_general_path(general):
    edges = [
        sign * 2**bits + step
        for bits in (3, 4, 7, 8, 31, 63)
        for sign in (1, -1)
        for step in (0, -1)
    ]
    arrays = [np.ones((1, 1, 3), dtype) for dtype in ("<i2", ">i2", "f4")]
    sources = [
        0,
        0.1,
        1e300,
        True,
        np.float64(0.1),
        np.int8(-3),
        np.complex64(1j),
        np.timedelta64(2),
    ]
    taken = 0
    for dtype in (*ENGINE_DTYPES, ">i2"):
        for src, casting in itertools.product(
            [*edges, *arrays, *sources], ["same_kind", "no", "equiv"]
        ):
            if (ours := outcome(native_copyto, dtype, src, casting)) is not None:
                assert ours == outcome(general.copyto, dtype, src, casting), (dtype, src, casting)
                taken += 1
    assert taken > 400


def test_memory_maps_lists_of_factors_and_arrays_of_axes(tmp_path):
    mapped = np.memmap(tmp_path / "file", "float32", "w+", shape=(2, 3))
    assert native_copyto(mapped, X, scale=[1, 0.5, np.float32(2)], shift=(1, 2, 3))
    result = native_convert(mapped, axes=np.array([0, 1])[::-1])
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, (X * [1, 0.5, 2] + [1, 2, 3]).T)


def test_overlapping_sides_and_factors_are_read_first():
    rng = np.random.default_rng(0)
    for _ in range(300):
        side = int(rng.integers(2, 40))
        square = rng.normal(size=(side, side)).astype(pick(rng, ["f4", "f8"]))
        views = [square, square.T, square[::-1], square[:, ::-1], square[1], square[:, :1]]
        dst, src, scale = pick(rng, views[:4]), pick(rng, views), pick(rng, [*views, -1.0, None])
        expected = np.broadcast_to(src if scale is None else src * scale, dst.shape).copy()
        assert native_copyto(dst, src, scale=scale)
        np.testing.assert_array_equal(dst, expected)


@pytest.mark.parametrize("dtype", ["M8[s]", "U3", "S1", "longdouble", "i2,f8", "int2"])
def test_other_dtypes_move_as_bytes(dtype):
    x = np.tri(2, 3, dtype=int).astype(dtype)
    result = native_convert(x, axes=(1, 0))
    assert (result.dtype, result.tolist()) == (x.dtype, x.T.tolist())
    assert native_convert(x, saturate=True) is None
    assert native_convert(x, scale=2) is None


X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"axes": axes} for axes in [(0,), (0, 0), (0, 2), (-3, 0), (0.0, 1), {0, 1}, (2**64, 0)]),
        *({"order": order} for order in ["A", "c", None, (1, 1), 0]),
        *({"dtype": dtype} for dtype in ["float33", [1], "3f4", 7]),
        *({"dtype": dtype} for dtype in ([torch.Tensor, torch.qint8] if torch else [])),
        *({"scale": scale} for scale in [1j, "2", np.ones(2), np.ones((1, 2, 3)), np.str_("2")]),
        {"shift": np.ma.masked_array([1, 2, 3], [0, 1, 0])},
        {"dtype": "complex64", "scale": 2},
        {"saturate": 1},
        {"rounding": "up"},
    ],
    ids=str,
)
def test_invalid_calls_are_left_to_python(arguments):
    assert native_convert(X, **arguments) is None
    with pytest.raises((TypeError, ValueError), match=r"^convert: "):
        rs.convert(X, **arguments)


def test_copies_that_need_a_word_or_an_order_touch_nothing():
    dst = np.zeros((2, 3), "int32")
    frozen, repeated = dst.view(), np.lib.stride_tricks.as_strided(dst, (2, 3), (0, 4))
    frozen.flags.writeable = False
    assert not native_copyto(dst, X + 1)
    assert not native_copyto(dst, X + 1j, "unsafe")
    assert not native_copyto(dst, X.T + 1, "unsafe")
    assert not native_copyto(frozen, dst + 1)
    assert not native_copyto(repeated, dst + 1)
    assert not native_copyto(rs.view(dst), dst + 1)
    assert not native_copyto(dst, rs.view(dst + 1))
    assert not native_copyto(dst, dst + 1, scale=rs.view(dst + 1))
    assert not native_copyto(np.zeros(2, "m8"), np.ones(2, "m8[ms]"))
    assert not dst.any()


def test_a_result_that_is_too_large_is_left_to_python():
    for length in (2**50, 2**62):
        assert native_convert(np.broadcast_to(np.int8(0), (length,)), "complex128") is None


def freed(start):
    whole = torch.ones(8)
    part = whole[start : start + 3]
    whole.untyped_storage().resize_(0)
    return part


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, requires_grad=True),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: torch.ones(3, dtype=torch.complex64).conj().imag,
        lambda: torch.ones(3).as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(3).to_sparse(),
        lambda: torch._efficientzerotensor(3),
        lambda: torch._to_functional_tensor(torch.ones(3)),
        lambda: torch.ones(3).to_mkldnn() if torch.backends.mkldnn.is_available() else freed(1),
        lambda: torch.nested.as_nested_tensor([torch.ones(3)]),
        lambda: torch.ones(3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        lambda: freed(0),
        lambda: freed(2),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_unusual_tensors_are_left_to_python(make):
    tensor, plain = make(), torch.zeros(3, dtype=torch.complex64)
    assert native_convert(tensor) is None
    assert native_convert(np.ones(3), scale=tensor) is None
    assert not native_copyto(plain, tensor)
    assert not native_copyto(tensor, np.ones(3, "float32"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_watched_calls_are_left_to_python():
    from torch.autograd import forward_ad
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    plain, taken = torch.ones(3), []

    def call(x):
        taken.extend([native_convert(x) is not None, native_copyto(np.ones(3), x)])
        return x + 1

    for mode in (TorchFunctionMode, TorchDispatchMode):
        with mode():
            taken.append(native_convert(plain) is not None)
    with forward_ad.dual_level():
        call(forward_ad.make_dual(plain, plain))
    torch.vmap(call)(torch.ones(2, 3))
    torch.jit.trace(call, plain, check_trace=False)
    assert taken == [False] * 8
    call(plain)
    assert taken[8:] == [True, True]


def test_parameters_are_plain_without_grad_mode_and_writes_are_seen():
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    with torch.no_grad():
        result = native_convert(weight, "bf16")
        assert native_copyto(weight, np.full(3, 2.0))
    assert (type(result), result.requires_grad, result.tolist()) == (torch.Tensor, False, [1, 1, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        untracked = torch.zeros(3)
        assert native_copyto(untracked, weight)
    assert untracked.tolist() == [2, 2, 2]


def test_a_lazy_clone_gets_memory_of_its_own_before_it_is_written():
    original = torch.zeros(3)
    clone = original._lazy_clone()
    assert native_copyto(clone, np.ones(3))
    assert (original.tolist(), clone.tolist()) == ([0, 0, 0], [1, 1, 1])


def test_results_own_pooled_memory_and_give_it_back():
    x, before = np.ones(1 << 17, "uint8"), _native.pool_stats()[0]
    tracemalloc.start()
    try:
        array = native_convert(x)
        assert tracemalloc.get_traced_memory()[0] >= x.nbytes
    finally:
        tracemalloc.stop()
    tensor = native_convert(torch.from_numpy(x))
    assert array.flags.owndata
    assert array.base is None
    assert _native.pool_stats()[0] >= before + 2 * x.nbytes
    array.resize(1 << 18, refcheck=False)
    assert array.sum() == tensor.sum() == x.size
    del array, tensor
    assert _native.pool_stats()[0] <= before


def test_calls_leak_no_reference():
    tensor, dtype, factor = torch.ones(2, 3), np.dtype(">f4"), np.float16(2)
    watched = [X, tensor, tensor.untyped_storage(), dtype, factor]
    before = list(map(sys.getrefcount, watched))
    for _ in range(10):
        native_convert(X, dtype, scale=factor, shift=tensor)
        native_convert(tensor, dtype)
        native_copyto(tensor, X, shift=math.pi)
    assert list(map(sys.getrefcount, watched)) == before
