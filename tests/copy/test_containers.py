"""Trees with dataclasses, registered pytrees, tensor subclasses and objects that hide arrays."""

import dataclasses
import types
import warnings
from collections.abc import Mapping

import jax
import numpy as np
import pytest
import torch
from support.devices import distinct, values
from support.vision import import_torchvision
from torch.utils import _pytree

import restride as rs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: object
    name: str = "a"


@dataclasses.dataclass
class Derived:
    x: object

    def __post_init__(self):
        self.twice = self.x * 2  # a Tensor could not


class ForTorch:
    def __init__(self, x, name="a"):
        self.x, self.name = x, name


@jax.tree_util.register_pytree_node_class
class ForJax(ForTorch):
    def tree_flatten(self):
        return [self.x], self.name

    @classmethod
    def tree_unflatten(cls, name, parts):
        return cls(*parts, name)


_pytree.register_pytree_node(
    ForTorch, lambda node: ([node.x], node.name), lambda parts, name: ForTorch(*parts, name)
)
CLASSES = [Batch, ForTorch, ForJax]


@pytest.mark.parametrize("container", CLASSES)
def test_a_kind_opens_containers_and_keeps_their_type(device, container):
    def load(buffer=np.zeros(4)):  # noqa: B008
        for i in range(4):
            buffer[...] = i
            yield {"batch": container(buffer, "b")}

    batches = [tree["batch"] for tree in rs.prefetch(load(), device, kind="tensor")]
    assert [distinct(batch.x) for batch in batches] == [{0}, {1}, {2}, {3}]
    assert {(type(b), b.name, b.x.device) for b in batches} == {(container, "b", device)}
    back = rs.to(batches[3], "cpu", "f4", kind="torch")
    assert (type(back), back.x.dtype, back.x.tolist()) == (container, torch.float32, [3] * 4)


@pytest.mark.parametrize("container", CLASSES)
def test_without_a_kind_they_pass_through_with_a_warning(container):
    tree = {"batch": container(np.ones(2))}
    for move in (rs.to, lambda tree: next(rs.prefetch([tree], "cpu"))):
        with pytest.warns(UserWarning, match=r"at \['batch'\] holds arrays.*kind='tensor'"):
            assert move(tree)["batch"] is tree["batch"]
    assert rs.to([settings := container(3)])[0] is settings


@pytest.mark.parametrize("container", CLASSES)
def test_copyto_fills_them(device, container):
    there = rs.to(container(np.zeros(3)), device, kind="tensor")
    rs.copyto(there, container(np.ones(3)))
    rs.copyto([container(back := np.zeros(3)), container(7)], [there, None])
    rs.copyto([there, container((1, 2))], [there, container(())])  # settings need not match
    assert back.tolist() == values(there.x).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"but src\[0\] of NoneType"):
        rs.copyto([there], [None])


def test_paths_name_attributes():
    moved = rs.to([Derived(np.ones(2))], dtype="f2", keep="*.twice", kind="numpy")[0]
    assert (moved.x.dtype, moved.twice.dtype, moved.twice.tolist()) == ("f2", "f8", [2, 2])
    with pytest.raises(ValueError, match=r"at \[0\]\.x, dst has shape"):
        rs.copyto([Batch(np.ones(2))], [{"name": "", "x": np.ones(3)}])


@pytest.mark.parametrize(
    ("leaf", "cure"),
    [
        (torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(1, 1))), "state_dict"),
        (types.SimpleNamespace(inner=[{"x": np.ones(1)}]), "a dict or a dataclass"),
        (np.array([np.ones(1), np.ones(2)], object), "a dict or a dataclass"),
    ],
    ids=["module", "namespace", "ragged"],
)
def test_arrays_that_are_out_of_reach_are_reported(leaf, cure):
    for kind in (None, "torch"):
        with pytest.warns(UserWarning, match=f"^to: the .* holds arrays.*{cure}") as caught:
            assert rs.to(leaf, kind=kind) is leaf
        assert caught[0].filename == __file__
    if not isinstance(leaf, np.ndarray):
        with pytest.warns(UserWarning, match=r"at \[1\] holds arrays, which are not copied"):
            rs.copyto([np.ones(1), leaf], [np.ones(1), leaf])


def test_other_objects_pass_quietly():
    others = [types.SimpleNamespace(a=np.float32(1)), np, rs.to, {1}, torch.float32, ..., Batch]
    assert rs.to(others, kind="torch") == others


def test_text_passes_through_a_kind_and_is_not_overwritten():
    def load(names=np.array(["a.png"])):  # noqa: B008
        for name in ("a.png", "b.png"):
            names[0] = name
            yield {"names": names, "when": np.zeros(1, "M8[s]"), "x": np.ones(1, "f4")}

    for transform in (None, lambda batch: batch | {"more": rs.asarray(["c"])}):
        batches = list(rs.prefetch(load(), "cpu", transform=transform, kind="torch"))
        assert [batch["names"].tolist() for batch in batches] == [["a.png"], ["b.png"]]
        assert (batches[0]["when"].dtype, type(batches[0]["x"])) == ("M8[s]", torch.Tensor)


def test_a_mapping_without_a_truth_value_is_filled():
    class Rows(Mapping):
        def __init__(self, **items):
            self._items = items

        def __getitem__(self, key):
            return self._items[key]

        def __iter__(self):
            return iter(self._items)

        def __len__(self):
            return len(self._items)

        def __bool__(self):
            raise RuntimeError("ambiguous")

    rs.copyto(dst := Rows(x=np.zeros(2)), Rows(x=np.ones(2)))
    assert dst["x"].tolist() == [1, 1]


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_rounded_counter_is_reported(device, non_blocking):
    state = {"state": {0: {"step": torch.tensor(1001.0), "loss": torch.tensor(0.1)}}}
    for tree in (state, rs.to(state, device)):
        with pytest.warns(UserWarning, match=r"\['step'\] looks like a counter.*keep='\*\.step'"):
            rs.to(tree, dtype="bfloat16", non_blocking=non_blocking)
        kept = rs.to(tree, dtype="bfloat16", keep="*.step", non_blocking=non_blocking)
        assert kept["state"][0]["step"].item() == 1001


class Boxes(torch.Tensor):
    pass


def test_a_subclass_keeps_its_class_and_attributes(device):
    boxes, weight = torch.ones(2, 4).as_subclass(Boxes), torch.nn.Parameter(torch.ones(1))
    boxes.canvas = (8, 8)
    moved = rs.to([boxes, weight], dtype="f2", kind="torch")
    assert ([*map(type, moved)], moved[0].canvas) == ([Boxes, torch.Tensor], (8, 8))

    def transform(tree):
        back = rs.to(tree, "cpu")
        return back | {"first": back["boxes"][0]}

    (batch,) = rs.prefetch([{"boxes": boxes}], device, transform=transform, kind="torch")
    assert ([*map(type, batch.values())], batch["boxes"].canvas) == ([Boxes, torch.Tensor], (8, 8))


@pytest.mark.slow
def test_torchvision_still_flips_the_boxes():
    with warnings.catch_warnings(action="ignore"):
        import_torchvision()
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    sample = {
        "image": tv_tensors.Image(torch.rand(3, 8, 10)),
        "boxes": tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(8, 10)),
    }
    (batch,) = rs.prefetch([sample], "cpu", kind="torch")
    flipped = v2.RandomHorizontalFlip(1)(batch)
    assert flipped["boxes"].tolist() == [[7, 2, 9, 4]]
    assert torch.equal(flipped["image"], sample["image"].flip(-1))


@pytest.mark.slow
def test_the_containers_of_transformers():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    tree = [BatchEncoding({"input_ids": np.ones((1, 3), int)}), BaseModelOutput(torch.ones(2))]
    encoding, output = rs.to(tree, dtype="f2", kind="torch")
    assert (type(encoding), encoding.input_ids.dtype) == (BatchEncoding, torch.int64)
    assert (type(output), output.last_hidden_state.dtype) == (BaseModelOutput, torch.float16)
    assert output[0] is output.last_hidden_state
