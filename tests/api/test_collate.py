"""`stack` as a collate function: trees, `pad`, and shared memory in a worker."""

import collections
import dataclasses
import functools
import os
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from support.calls import maybe_tensor, pick
from support.devices import opencl_devices, values
from support.oracle import assert_same_values, expected_cast
from torch.nn.utils.rnn import pad_sequence
from torch.utils import _pytree
from torch.utils.data import DataLoader, default_collate

import restride as rs
from restride._core import _native

Pair = collections.namedtuple("Pair", "weight mask")


@dataclasses.dataclass
class Sample:
    x: object
    note: object = None


def sample(i, side=4):
    rng = np.random.default_rng(i)
    image = rng.integers(256, size=(side, side, 3), dtype="u1")
    rest = Pair(i / 2, torch.tensor([True, i % 2 == 0]))
    return {"image": image, "label": i, "name": f"{i}.png", "rest": rest, "ids": np.arange(3) + i}


def assert_same_tree(found, wanted):
    (ours, our_shape), (theirs, their_shape) = map(_pytree.tree_flatten, (found, wanted))
    assert our_shape == their_shape
    for one, other in zip(ours, theirs, strict=True):
        if other is None or isinstance(other, str):
            assert one == other
        else:
            assert_same_values(np.asarray(one), np.asarray(other))


@pytest.mark.parametrize(
    ("kind", "result"), [("torch", torch.Tensor), ("numpy", np.ndarray), (None, rs.Tensor)]
)
def test_trees_give_what_default_collate_gives(kind, result):
    samples = [sample(0), dict(reversed(sample(1).items())), sample(2)]
    batch = rs.stack(samples, kind=kind)
    assert_same_tree(batch, default_collate(samples))
    assert {type(leaf) for leaf in _pytree.tree_leaves(batch)} == {result, str}
    images, labels = rs.stack([(each["image"], each["label"]) for each in samples], kind=kind)
    assert (images.shape, np.asarray(labels).tolist()) == ((3, 4, 4, 3), [0, 1, 2])


def test_other_leaves_and_containers():
    batch = rs.stack([Sample([1, 2]), Sample([3, 4])], kind="jax")
    assert (isinstance(batch.x, jax.Array), batch.x.tolist(), batch.note) == (
        True,
        [[1, 2], [3, 4]],
        None,
    )
    numbers, names = rs.stack([(0.5, np.array(["a"])), (2, np.array(["bc"]))], kind="torch")
    assert (numbers.tolist(), names.tolist()) == ([0.5, 2], [["a"], ["bc"]])
    assert rs.stack(["a", "b"], kind="torch") == ["a", "b"]
    there = rs.stack([sample(0), sample(1)], device=(device := opencl_devices()[0]))
    assert (there["label"].device, values(there["label"]).tolist()) == (device, [0, 1])
    with pytest.raises(TypeError, match=r"at \['id'\], with x64 off"):
        rs.stack([{"id": 2**40}], kind="jax")


def test_without_a_kind_what_numpy_reads_as_one_array_stays_one():
    for samples in ([(1, 2), (3, 4)], [(np.ones(2), [0, 1])] * 3, ["a", "bc"]):
        np.testing.assert_array_equal(rs.stack(samples).numpy(), np.stack(samples), strict=True)
    assert rs.stack([[None, 1.0]], "f4").shape == (1, 2)
    assert [x.tolist() for x in rs.stack([(1, 2), (3, 4)], kind="numpy")] == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"dtype": "f4", "axes": (0, 3, 1, 2), "scale": 0.5}, {"image"}),
        ({"dtype": "f2", "scale": 0.5}, {"image"}),
        ({"dtype": "f2"}, {"image", "weight"}),
        ({"dtype": "i4"}, {"image", "label", "ids"}),
    ],
)
def test_options_leave_labels_tokens_and_masks_alone(options, changed):
    samples = [{**sample(i), **sample(i)["rest"]._asdict(), "rest": None} for i in range(2)]
    batch = rs.stack(samples, kind="numpy", **options)
    for name in ("image", "label", "ids", "weight", "mask"):
        plain = np.stack([each[name] for each in samples])
        assert_same_values(batch[name], rs.convert(plain, **options) if name in changed else plain)


def test_a_subclass_stays_if_the_samples_agree():
    class Tagged(torch.Tensor):
        pass

    items = [torch.ones(2).as_subclass(Tagged) for _ in range(2)]
    items[0].tag = items[1].tag = "a"
    assert rs.stack(items, kind="torch").tag == "a"
    items[1].tag = "b"
    assert type(rs.stack(items, kind="torch")) is torch.Tensor


def test_pad_on_any_axes_with_any_options():
    rng = np.random.default_rng(0)
    for _ in range(150):
        ndim, ragged_axes = rng.integers(1, 4), pick(rng, [1, 1, 3])
        shapes = [
            [rng.integers(5) if a < ragged_axes else 3 for a in range(ndim)] for _ in range(4)
        ]
        arrays = [rng.integers(99, size=shape).astype("u1") for shape in shapes]
        full, options = (4, *np.max(shapes, 0)), {}
        axes = pick(rng, [None, None, tuple(rng.permutation(ndim + 1).tolist())])
        scale = pick(rng, [None, np.float32(2).item(), rng.random(full, "f4")])
        wanted = np.full(full, -1, "f2")
        for index, array in enumerate(arrays):
            where = (index, *map(slice, array.shape))
            factor = scale[where] if isinstance(scale, np.ndarray) else scale
            wanted[where] = expected_cast(array, wanted.dtype, scale=factor)
        order = axes or range(ndim + 1)
        options["scale"] = scale.transpose(order) if isinstance(scale, np.ndarray) else scale
        options["device"] = pick(rng, [None, None, None, opencl_devices()[0]])
        items = [maybe_tensor(rng, array) for array in arrays] if rng.random() < 0.3 else arrays
        found = rs.stack(items, "f2", axes=axes, pad=-1, **options)
        assert_same_values(values(found), wanted.transpose(order))


def random_samples(rng, count, is_ragged, depth=0):
    """What each of `count` samples has in one place."""
    sort = pick(rng, ["dict", "tuple", "list"] * (depth < 2) + ["array"] * 2 + ["value"] * depth)
    if sort == "value":
        make = pick(rng, [int, float, bool, str, np.int16, np.float32, lambda _: None])
        return [make(number) for number in rng.integers(3, size=count)]
    if sort == "array":
        longest, dtype = rng.integers(1, 5, rng.integers(4)), pick(rng, ["u1", "i8", "f2", "f4"])
        shapes = [rng.integers(longest + 1) if i and is_ragged else longest for i in range(count)]
        arrays = [np.array(rng.integers(99, size=shape[::-1]), dtype).T for shape in shapes]
        return [torch.from_numpy(x) if rng.random() < 0.5 else x for x in arrays]
    places = [random_samples(rng, count, is_ragged, depth + 1) for _ in range(rng.integers(1, 4))]
    if sort == "list":  # one that starts with a number is an array
        return [[(), *parts] for parts in zip(*places, strict=True)]
    rows = list(zip(*places, strict=True))
    if sort == "tuple":
        return rows
    return [dict(list(enumerate(row))[:: pick(rng, [1, -1])]) for row in rows]


def test_plain_samples_are_collated_natively_as_python_would(general):
    rng = np.random.default_rng(0)
    for _ in range(150):
        pad, kind = pick(rng, [None, 0, 7, 7.0]), pick(rng, ["numpy", "torch", "tensor"])
        samples = random_samples(rng, rng.integers(1, 5), pad is not None)
        found = _native.collate_if_plain(samples, kind, pad, None)
        wanted = general.stack(samples, kind=kind, pad=pad)
        assert found is not None
        assert_same_tree(found, wanted)
        assert [*map(type, _pytree.tree_leaves(found))] == [*map(type, _pytree.tree_leaves(wanted))]


@pytest.mark.parametrize(
    "samples",
    [
        [{"a": 1}, {"a": 1.5}],
        [{"a": 1}, {"a": 2**63}],
        [{"a": 1}, {"b": 1}],
        [{"a": 1}, {"a": 1, "b": 1}],
        [(1, 2), (1,)],
        [(1, 2), [1, 2]],
        [{"a": np.ones(2)}, {"a": np.ones(3)}],
        [{"a": np.ones(2)}, {"a": np.ones(2, "f4")}],
        [{"a": [1, 2]}],
        [functools.reduce(lambda inner, _: (inner, inner), range(30), None)],
    ],
)
def test_the_native_path_leaves_other_samples_to_python(samples):
    assert _native.collate_if_plain(samples, "numpy", None, None) is None


@pytest.mark.parametrize(("dtype", "pad"), [("u1", 256), ("i4", 0.5), ("?", 2), ("f4", 1e39)])
def test_a_pad_never_becomes_another_value(dtype, pad):
    with pytest.raises(ValueError, match="cannot hold"):
        rs.stack([np.ones(2, dtype), np.ones(1, dtype)], pad=pad)
    with pytest.raises(ValueError, match="cannot hold"):
        rs.stack([np.ones(2), np.ones(1)], "float4_e2m1fn", pad=np.nan)


def test_token_rows_as_pad_sequence_gives_them():
    rows = [torch.arange(n) for n in (3, 0, 5000)]
    wanted = pad_sequence(rows, batch_first=True, padding_value=-100)
    for given in (rows, [row.tolist() for row in rows]):
        found = rs.stack(given, kind="torch", pad=-100)
        assert (found.dtype, found.tolist()) == (wanted.dtype, wanted.tolist())


@pytest.mark.parametrize(
    ("second", "options", "error", "message"),
    [
        (
            {"a": [Sample(np.ones(3, "u1"))]},
            {},
            ValueError,
            r"arrays\[1\]\['a'\]\[0\].x has shape \(3,\).*pad=0",
        ),
        ({"a": [Sample(np.ones((1, 1)))]}, {"pad": 0}, ValueError, r"\[0\].x has shape.*one rank"),
        (
            {"a": [Sample(np.ones(3, "u1"))]},
            {"pad": -1},
            ValueError,
            r"\[0\].x, pad is -1, which uint8",
        ),
        ({"a": [Sample(np.ones(3, "u1"))]}, {"pad": "x"}, TypeError, "pad must be a number"),
        ({"b": 1}, {}, ValueError, r"arrays\[1\]\['a'\] is missing and arrays\[0\]\['b'\]"),
        ({"a": []}, {}, ValueError, r"arrays\[0\]\['a'\] has 1 items but arrays\[1\]\['a'\] has 0"),
        ({"a": [3]}, {}, ValueError, r"of type Sample but arrays\[1\]\['a'\]\[0\] of int"),
        ({"a": [Sample(None)]}, {}, ValueError, r"arrays\[1\]\['a'\]\[0\].x of NoneType"),
        ({"a": [Sample(np.ones(2, "u1"))]}, {"axes": (0, 2, 1)}, ValueError, "no array in the"),
    ],
)
def test_bad_samples_are_named_with_their_path(second, options, error, message):
    with pytest.raises(error, match=f"^stack: .*{message}"):
        rs.stack([{"a": [Sample(np.ones(2, "u1"))]}, second], **options)


def is_in_shared_memory(array):
    address = rs.view(array).data_ptr
    with open("/proc/self/maps") as maps:
        for span, flags, *_ in map(str.split, maps):
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                return flags.endswith("s")


def collate_and_look(samples, kind):
    batch = rs.stack(samples, kind=kind, pad=0)
    return batch, is_in_shared_memory(batch["image"]), np.arange(3), rs.asarray([1, 2])


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "kind",
    ["torch", None, "numpy"],
)
def test_a_workers_batch_is_made_in_shared_memory_and_arrives_there(kind):
    samples = [sample(i, side) for i, side in enumerate([100, 100, 4, 4, 90, 100])]
    collate = functools.partial(collate_and_look, kind=kind)
    loader = DataLoader(samples, 2, num_workers=1, collate_fn=collate)
    for index, (batch, was_shared, array, tensor) in enumerate(list(loader)):
        wanted = rs.stack(samples[2 * index : 2 * index + 2], kind=kind, pad=0)
        assert_same_tree(batch, wanted)
        assert type(batch["image"]) is type(wanted["image"])
        assert (was_shared, is_in_shared_memory(batch["label"])) == (True, True)
        assert (array.tolist(), tensor.numpy().tolist()) == ([0, 1, 2], [1, 2])


def keep_many_stacks(samples):
    def stack(value, kind):
        return rs.stack([np.full(2, value)], "f4" if value % 2 else None, kind=kind)

    def refuse(size):
        raise RuntimeError("unable to allocate shared memory")

    before, kinds = len(os.listdir("/proc/self/fd")), [None, "numpy", "torch"]
    kept = [stack(value, kinds[value % 3]) for value in range(150)]
    opened = len(os.listdir("/proc/self/fd")) - before
    are_right = [np.asarray(x).tolist() for x in kept] == [[[i, i]] for i in range(150)]
    are_right &= [type(x) for x in kept] == [rs.Tensor, np.ndarray, torch.Tensor] * 50
    kept.clear()
    shares_again = is_in_shared_memory(stack(0, "torch"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "_new_shared", refuse)
        return opened, are_right, shares_again, stack(7, None)


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_neither_runs_out_of_files_nor_needs_shared_memory():
    loader = DataLoader([0], num_workers=1, collate_fn=keep_many_stacks)
    ((opened, are_right, shares_again, unshared),) = loader
    assert opened < 40
    assert (are_right, shares_again, unshared.numpy().tolist()) == (True, True, [[7, 7]])


@pytest.mark.slow
def test_the_training_example_reaches_pytorchs_loss_and_would_notice_another(monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/training.py"))
    flags = ["--photos", "128", "--epochs", "2", "--device", str(opencl_devices()[0])]
    example["main"](flags)
    assert "match bit for bit" in capsys.readouterr().out
    monkeypatch.setattr(rs, "to", functools.partial(rs.to, dtype="bfloat16"))
    with pytest.raises(SystemExit, match="differ"):
        example["main"](flags)


@pytest.mark.parametrize("pair", [(1, "x"), ("x", {"b": np.ones(1)}), (None, 1), (1.5, (1, 2))])
def test_leaves_of_different_sorts_are_refused(pair):
    with pytest.raises(ValueError, match=r"arrays\[0\]\['a'\] is of type .* but arrays\[2\]"):
        rs.stack([{"a": pair[0]}, {"a": pair[0]}, {"a": pair[1]}], kind="torch")


def test_a_pad_may_be_rounded_but_not_overflow():
    rows = [np.ones(2, "f2"), np.ones(1, "f2")]
    for pad in (0.1, -np.inf, np.nan):
        np.testing.assert_equal(rs.stack(rows, kind="numpy", pad=pad)[1, 1], np.float16(pad))
    with pytest.raises(ValueError, match="which float16 cannot hold"):
        rs.stack(rows, pad=-1e9)
    with pytest.raises(ValueError, match="which float4_e2m1fn cannot hold"):
        rs.stack(rows, "float4_e2m1fn", pad=-100)


@pytest.mark.parametrize("step", [1, -1])
def test_which_leaves_are_cast_does_not_depend_on_the_first_sample(step):
    def stacked(values, *dtype, **options):
        samples = [{"x": np.ones(2, "u1"), "y": y} for y in values[::step]]
        return rs.stack(samples, *dtype, kind="numpy", pad=0, **options)["y"][::step].tolist()

    assert stacked([[], [8]], "f4", scale=0.5) == [[0], [8]]
    assert stacked([np.array([]), np.array([8])], "f4", scale=0.5) == [[0], [8]]
    assert stacked([[1], [0.5]], "f4", scale=0.5) == [[0.5], [0.25]]
    assert stacked([1, 0.5], "i4") == [1, 0.5]


def test_numbers_for_jax_are_cast_once():
    assert rs.stack([2.0**24 + 1], "int32", kind="jax").tolist() == [2**24 + 1]


def test_a_list_that_only_starts_with_a_number_is_a_container():
    for label, rest in [
        rs.stack([[1, "a"], [2, "b"]], kind="torch"),
        rs.stack([[1, torch.ones(3)], [2, torch.ones(3)]], kind="torch"),
    ]:
        assert (label.tolist(), len(rest)) == ([1, 2], 2)


@pytest.mark.parametrize("count", [1, 2])
def test_a_shape_is_a_tuple_of_numbers(count):
    samples = [{"size": torch.Size([4, 5])}] * count
    found = rs.stack(samples, kind="torch")["size"]
    assert [x.tolist() for x in found] == [x.tolist() for x in default_collate(samples)["size"]]


@pytest.mark.parametrize("pair", [([1], np.array([3])), (range(2), np.arange(2))])
def test_without_a_kind_a_list_beside_an_array_is_one_array(pair):
    assert_same_values(rs.stack([pair] * 2).numpy(), np.array([pair] * 2))
