"""The native paths of `stack`, and of `to` and `copyto` on trees."""

import subprocess
import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from support.calls import (
    REAL_DTYPES,
    is_in_torch,
    layout_of,
    maybe_tensor,
    pick,
    random_array,
    random_cast,
    random_dtype,
    random_name,
)
from support.layouts import random_shape
from support.oracle import assert_same_values, expected_cast
from support.peers import Peer

import restride as rs
from restride._core import _native
from restride._core.dtypes import ENGINE_DTYPES, NARROW_DTYPES
from restride._core.layout import memory_order

torch = Peer("torch")

CLASSES = {
    None: rs.Tensor,
    "tensor": rs.Tensor,
    "numpy": np.ndarray,
    "torch": torch and torch.Tensor,
}
FLOATS = [d for d in REAL_DTYPES if "float" in d.name and d not in NARROW_DTYPES]
VALUES = [None, 3, 0.5, "text", b"bytes", True, np.float32(2), (0.9, 0.999)]


def native_stack(
    arrays,
    dtype=None,
    axes=None,
    scale=None,
    shift=None,
    saturate=False,
    rounding="trunc",
    kind=None,
):
    return _native.stack_if_plain(arrays, dtype, axes, scale, shift, saturate, rounding, kind, None)


def native_to(tree, dtype=None, saturate=False, kind=None):
    return _native.to_if_plain(tree, dtype, saturate, kind, ())


def native_copyto(dst, src, casting="same_kind", scale=None, shift=None):
    return _native.copy_tree_if_plain(dst, src, casting, False, "trunc", scale, shift)


def as_numpy(x):
    return rs.view(x).numpy()


def random_tree(rng, count):
    """A function that puts `count` leaves into one structure, among other values."""
    if count == 1 and rng.random() < 0.7:
        return next
    cuts = np.sort(rng.integers(0, count + 1, 2))
    parts = [random_tree(rng, n) for n in np.diff([0, *cuts, count]) if n]
    value, branch = pick(rng, VALUES), pick(rng, [dict, OrderedDict, list, tuple])

    def build(leaves):
        items = [*(part(leaves) for part in parts), value]
        return branch(enumerate(items) if issubclass(branch, dict) else items)

    return build


def paired(model, tree):
    """The leaves of `tree`, by the number that `model` has in their place."""
    if isinstance(model, range):
        return {model.stop: tree}
    assert type(tree) is type(model)
    if any(model is value for value in VALUES):
        assert tree is model
        return {}
    keys = list(model) if isinstance(model, dict) else range(len(model))
    assert len(tree) == len(model)
    assert not isinstance(model, dict) or list(tree) == keys
    return {i: leaf for key in keys for i, leaf in paired(model[key], tree[key]).items()}


@pytest.mark.parametrize("seed", range(3))
def test_stack_agrees_with_numpy_and_the_general_path(general, seed):
    rng = np.random.default_rng(seed)
    for case in range(100):
        shape, count = random_shape(rng, 500), int(pick(rng, [1, 2, 3, 9]))
        axes = rng.permutation(len(shape) + 1) if case % 3 else np.arange(len(shape) + 1)
        source, target, given, plain = random_cast(rng, tuple((count, *shape)[i] for i in axes))
        arrays = [random_array(rng, shape, source)[0] for _ in range(count)]
        kind = pick(rng, [*CLASSES][: 4 if is_in_torch(target) else 3])
        items = pick(rng, [list, tuple])(maybe_tensor(rng, array) for array in arrays)

        result = native_stack(items, random_name(rng, target), list(axes), **given, kind=kind)
        assert type(result) is CLASSES[kind], case
        theirs = general.stack(items, target, axes=axes, **given, kind=kind)
        assert layout_of(result) == layout_of(theirs), case
        result = as_numpy(result)
        assert (result.dtype, result.flags.c_contiguous) == (target, True), case
        stacked = np.stack(arrays, dtype=source).transpose(axes)
        assert_same_values(result, expected_cast(stacked, target, **plain), case)


@pytest.mark.parametrize("seed", range(3))
def test_to_agrees_with_numpy_and_the_general_path(general, seed):
    rng = np.random.default_rng(seed)
    for case in range(40):
        count, kind = int(rng.integers(1, 12)), pick(rng, [*CLASSES][: 4 if torch else 3])
        dtypes = [d for d in ENGINE_DTYPES if d not in NARROW_DTYPES]
        dtypes = dtypes if kind == "torch" else [random_dtype(rng, dtypes) for _ in range(9)]
        arrays = [
            random_array(rng, random_shape(rng, 3000) or (1,), pick(rng, dtypes))[0]
            for _ in range(count)
        ]
        build, dtype, saturate = random_tree(rng, count), pick(rng, [None, *FLOATS]), case % 3 == 0
        tree = build(maybe_tensor(rng, array) for array in arrays)

        model = build(map(range, range(count)))
        results = paired(model, native_to(tree, dtype, saturate, kind))
        theirs = paired(model, general.to(tree, None, dtype, saturate=saturate, kind=kind))
        for i, array in enumerate(arrays):
            assert type(results[i]) is CLASSES[kind], case
            result = as_numpy(results[i])
            is_float = "float" in array.dtype.name
            assert result.dtype == (dtype if is_float and dtype is not None else array.dtype), case
            assert result.ctypes.data % 64 == 0
            order = memory_order("K", array.shape, array.strides, "to")
            assert result.transpose(order).flags.c_contiguous, case
            assert_same_values(
                result, expected_cast(array, result.dtype, saturate and is_float), case
            )
            assert layout_of(results[i]) == layout_of(theirs[i]), case
            assert as_numpy(theirs[i]).tobytes() == result.tobytes(), case


@pytest.mark.parametrize("seed", range(3))
def test_copyto_on_trees_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    for case in range(40):
        count = int(rng.integers(1, 12))
        shapes = [random_shape(rng, 3000) for _ in range(count)]
        sources = [random_array(rng, s, random_dtype(rng, REAL_DTYPES))[0] for s in shapes]
        targets = [random_array(rng, s, random_dtype(rng, REAL_DTYPES), False)[0] for s in shapes]
        sources[0] = pick(rng, [sources[0], targets[0]])  # in place
        factors = {
            name: pick(rng, [None, None, 0.1, 3, np.float32(2)]) for name in ("scale", "shift")
        }
        pairs = list(zip(targets, sources, strict=True))
        expected = [expected_cast(src.copy(), dst.dtype, **factors) for dst, src in pairs]
        build = random_tree(rng, count)
        dst, src = (build(maybe_tensor(rng, x) for x in side) for side in (targets, sources))

        assert native_copyto([dst], (src,), "unsafe", **factors), case
        for target, values in zip(targets, expected, strict=True):
            assert_same_values(target, values, case)


def test_large_batches_share_out_their_parts():
    rng, threads = np.random.default_rng(0), _native.threads()
    arrays = [rng.random(n, "float32") for n in [1 << 20, 0, *rng.integers(1, 2000, 2000)]]
    _native.set_threads(3, False)
    try:
        results = native_to(arrays, "float64", kind="numpy")
    finally:
        _native.set_threads(threads, True)
    np.testing.assert_array_equal(np.concatenate(results), np.concatenate(arrays))


def test_results_are_private_and_a_state_dict_keeps_its_order_and_metadata():
    state = OrderedDict(a=np.ones(2), b=np.ones(5000), c=np.ones(3))
    state.move_to_end("a")
    state._metadata = {"version": 2}
    moved = native_to(state, "float32")
    assert (list(moved), moved._metadata) == (["b", "c", "a"], {"version": 2})
    assert type(state["a"]) is np.ndarray
    assert not any(tensor._storage.is_reachable for tensor in moved.values())
    assert [moved[key]._storage.nbytes for key in "abc"] == [128, 20_000, 128]


def test_writes_to_tensors_in_a_tree_are_seen():
    tensors = [torch.zeros(2), torch.zeros(3)]
    assert native_copyto(tensors, [np.ones(2), np.ones(1)])
    assert [tensor._version for tensor in tensors] == [1, 1]


def doubling(depth):
    return [doubling(depth - 1)] * 2 if depth else [1]


def holding_itself():
    tree = dict.fromkeys(range(20_000))
    return tree.setdefault("self", tree)


X, EMPTY = np.arange(6.0), np.empty(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [X, X],
        lambda: [X, X[1:3]],
        lambda: [EMPTY, EMPTY],
        lambda: [X, rs.view(X.copy())],
        lambda: [X, object()],
        lambda: [X, np.array([None])],
        lambda: [X, np.ma.masked_array(X.copy())],
        lambda: [X, torch.ones(2, requires_grad=True)],
        lambda: [X, np.ones(2, "longdouble")],
        lambda: namedtuple("Pair", "x y")(X, 1),
        lambda: doubling(30),
        holding_itself,
    ],
)
def test_unusual_trees_are_left_to_python(make):
    assert native_to(make(), "float32") is None


def test_tangled_or_unequal_trees_are_left_untouched():
    a, b = np.zeros(6), np.full(6, 9.0)
    frozen = np.broadcast_to(0.0, 6)
    for dst, src in [
        ([a, b], [b, a]),
        ([a, a[1:]], [X, X[1:]]),
        ([a, b], [X, a]),
        ([a, b], [X, b[::-1]]),
        ([a, frozen], [X, X]),
        ([a, np.lib.stride_tricks.as_strided(b, strides=(0,))], [X, X]),
        ([a, b], [X, X[1:]]),
        ([a, b], [X, X + 1j]),
        ([a, b], [X]),
        ([a, None], [X, X]),
        ([a, b], [X, None]),
        ([a, np.zeros(1, "int8")], [X, 128]),
        ({"a": a}, {"b": X}),
        ({"a": a}, {"a": X, "b": X}),
        ({0: a}, [X]),
        ([1], [1]),
        (doubling(30), doubling(30)),
    ]:
        assert not native_copyto(dst, src)
    assert not native_copyto([a], [X], scale=X)
    assert (a.tolist(), b.tolist()) == ([0] * 6, [9] * 6)


@pytest.mark.parametrize(
    "arrays",
    [[], [X, X[1:]], [X, X.astype("f4")], [X, [0] * 6], [X, rs.view(X)], X, [np.ones((1,) * 64)]],
)
def test_unusual_stacks_are_left_to_python(arrays):
    assert native_stack(arrays) is None


def test_batches_leak_no_reference():
    tensor, key = torch.ones(6, dtype=torch.float64), object()
    tree = {key: (X, [tensor, key is None]), "state": OrderedDict(empty=EMPTY)}
    watched = [X, tensor, key, tree, tree[key], tree["state"], tensor.untyped_storage()]
    before = list(map(sys.getrefcount, watched)), _native.pool_stats()[0]
    for kind in CLASSES:
        assert native_copyto(native_to(tree, kind="numpy"), tree)
        assert native_to([tree, np.ones(1 << 14)], kind=kind) is not None
        assert native_to([tree, key], kind=kind) is None
        assert native_stack([X, tensor] * 2000, kind=kind) is not None
    assert list(map(sys.getrefcount, watched)) == before[0]
    assert _native.pool_stats()[0] <= before[1]


ADDED_MEMORY = """
import numpy as np, restride as rs
from restride._core import _native

def status(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024

def added(call):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = status("VmRSS")
    kept.append(call())
    print((status("VmHWM") - before) / len(rows))

rows = list(np.ones((300_000, 8), "float32"))
slots = list(np.ones((300_000, 8), "float64"))
parts, kept = tuple(zip(slots, rows)), [rs.stack, rs.to]
added(lambda: _native.copy_together(parts, False, False))
added(lambda: rs.stack(rows))
added(lambda: rs.copyto(slots, rows))
added(lambda: rs.to(rows))
"""


@pytest.mark.linux
@pytest.mark.unsanitized
def test_tiny_rows_take_little_memory():
    """For each row of 32 bytes, `np.stack` takes about 200, and so does a loop of `astype`."""
    found = subprocess.check_output([sys.executable, "-c", ADDED_MEMORY]).split()
    assert (np.array(found, float) < [40, 100, 150, 300]).all(), found
