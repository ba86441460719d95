import collections
import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest
from support.checkpoints import read_metadata
from support.devices import opencl_devices, values
from support.system import run_python

import restride as rs
from restride._files.stores import strided

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("here")

BASE = torch.arange(120.0).reshape(4, 5, 6)
VIEWS = {
    "whole": BASE,
    "tied": BASE,
    "permuted": BASE.permute(2, 0, 1),
    "row": BASE[2],
    "gaps": BASE[1:, ::2, 1::3].mT,
    "broadcast": BASE[0, 0].expand(3, 6),
    "0-d": BASE[1, 2, 3],
    "empty": BASE[:0],
    "parameter": torch.nn.Parameter(torch.ones(2)),
    "ids": torch.arange(3) + 2**40,
}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        bits = [t.detach().contiguous().reshape(-1).clone() for t in (found[name], tensor)]
        assert not tensor.numel() or torch.equal(*(t.view(torch.uint8) for t in bits)), name


def rezip(change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile("m.bin") as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile("m.bin", "w", method) as new:
        for name, data in members.items():
            if data is not None:
                new.writestr(name, data)


@pytest.mark.parametrize("way", ["zip", "protocol 5", "old", "deflated"])
def test_views_and_ties_load_and_convert(way, monkeypatch):
    monkeypatch.setattr(strided, "_LONGEST_READ", 50)
    protocol = 5 if way == "protocol 5" else 2
    torch.save(
        VIEWS, "m.bin", pickle_protocol=protocol, _use_new_zipfile_serialization=way != "old"
    )
    if way == "deflated":
        rezip(method=zipfile.ZIP_DEFLATED)
    found = rs.load("m.bin", kind="torch")
    assert_same(found, VIEWS)
    assert found["tied"] is found["whole"]
    halves = {k: t.half() if t.is_floating_point() else t for k, t in VIEWS.items()}
    assert_same(rs.load("m.bin", kind="torch", dtype="fp16"), halves)
    rs.convert_file("m.bin", "m.safetensors", "fp16")
    theirs = pytest.importorskip("safetensors.torch").load_file("m.safetensors")
    assert_same({name: theirs[name] for name in VIEWS}, halves)
    on_device = rs.load("m.bin", device=opencl_devices()[0])
    assert all(np.array_equal(values(on_device[k]), t.detach()) for k, t in VIEWS.items())


def test_every_dtype():
    names = (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
    )
    names += " complex64 complex128 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
    tensors = {name: torch.tensor([1, 2, 4]).to(getattr(torch, name)) for name in names.split()}
    torch.save(tensors, "m.pt")
    assert_same(rs.load("m.pt", kind="torch"), tensors)


def test_nested_names_are_joined_and_plain_values_become_metadata():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    groups = [{"lr": 0.1, "betas": (0.9, None)}]
    torch.save(
        {"model": model.state_dict(), "state": {7: [BASE]}, "epoch": 3, "g": groups}, "m.pth"
    )
    expected = {f"model.{k}": t for k, t in model.state_dict().items()} | {"state.7.0": BASE}
    assert_same(rs.load("m.pth", kind="torch"), expected)
    rs.convert_file("m.pth", "m.safetensors")
    plain = {"epoch": "3", "g.0.lr": "0.1", "g.0.betas.0": "0.9", "g.0.betas.1": "null"}
    assert read_metadata("m.safetensors") == plain | {"format": "pt"}


def test_a_lone_tensor_is_one_array():
    torch.save(BASE.mT, "x.pt")
    assert torch.equal(rs.load("x.pt", kind="torch"), BASE.mT)
    rs.convert_file("x.pt", "x.npy", "int16", axes=(1, 0, 2))
    assert np.array_equal(np.load("x.npy"), BASE.mT.transpose(0, 1))


def test_shards():
    homes = {name: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, name in enumerate(VIEWS)}
    for home in set(homes.values()):
        torch.save({name: VIEWS[name] for name in homes if homes[name] == home}, home)
    Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same(rs.load(".", kind="torch"), VIEWS)
    rs.convert_file(".", "out")
    assert rs.inspect(".").format == "pytorch"
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert sorted(os.listdir("out")) == [*shards, "model.safetensors.index.json"]
    assert_same({name: rs.load("out", kind="torch")[name] for name in VIEWS}, VIEWS)


def test_a_file_from_a_big_endian_machine():
    torch.save({"w": BASE}, "m.bin")
    swapped = {"m/byteorder": b"big", "m/data/0": BASE.numpy().astype(">f4").tobytes()}
    rezip(swapped.get)
    assert_same(rs.load("m.bin", kind="torch"), {"w": BASE})
    rs.convert_file("m.bin", "m.safetensors")
    assert_same(rs.load("m.safetensors", kind="torch"), {"w": BASE})


@pytest.mark.slow
def test_pytorch_is_not_imported():
    torch.save(VIEWS, "m.bin")
    run_python("""
        import sys, restride
        assert restride.load("m.bin")["row"].shape == (5, 6)
        assert "torch" not in sys.modules
    """)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


def doubling():
    tree = [BASE]
    for _ in range(60):
        tree = [tree, tree]
    return tree


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (MakesFolder(), r"names 'posix\.mkdir'"),
        (torch.nn.ReLU(), "names 'torch.nn.modules.activation.ReLU'"),
        (np.ones(2), "names 'numpy"),
        (BASE.to_sparse(), "sparse"),
        (torch.tensor([1j]).conj(), "conjugate"),
        ({(1, 2): BASE}, "keys are neither"),
        ({"a.b": BASE, "a": {"b": BASE}}, "two values called 'x.a.b'"),
        (torch.ones(1).expand(2**40), "repeats 4 bytes"),
        (containing_itself, "hold themselves"),
        (doubling, "without end"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_nothing_else_is_read_or_run(value, cause):
    torch.save({"x": value() if isinstance(value, FunctionType) else value}, "m.bin")
    with pytest.raises(ValueError, match=rf"^m\.bin .*{cause}.*; "):
        rs.convert_file("m.bin", "m.safetensors")
    assert os.listdir() == ["m.bin"]


@pytest.mark.parametrize(
    ("member", "data", "cause"),
    [
        ("m/data/0", bytes(479), "past the end of its storage"),
        ("m/data/0", None, "storage of 'w' is missing"),
        ("m/data.pkl", pickle.dumps({"a": 1})[:-2], "pickle cannot be read"),
        ("m/data.pkl", b"\x80\x02Nr\xff\xff\xff\xff\x8d" + b"\x7f" * 8, "pickle cannot be read"),
        ("m/data.pkl", b"\x80\x02})" + b"\x85" * 10**4 + b"Ns.", "keys are neither"),
        ("m/data.pkl", None, "zip archive"),
    ],
    ids=range(6),
)
def test_a_lying_file_is_refused(member, data, cause):
    torch.save({"w": BASE}, "m.bin")
    rezip({member: data}.get)
    with pytest.raises(ValueError, match=cause):
        rs.load("m.bin")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cut_anywhere_is_refused(is_zip):
    torch.save(
        {"w": BASE[0, 0].clone()}, whole := io.BytesIO(), _use_new_zipfile_serialization=is_zip
    )
    for length in range(0, whole.tell(), 7):
        Path("m.bin").write_bytes(whole.getvalue()[:length])
        with pytest.raises(ValueError, match=r"^m\.bin .*; "):
            rs.load("m.bin")


@pytest.mark.parametrize("data", [pickle.dumps({2**70: 1}, 2), b"}p%d\n." % 2**70])
def test_keys_that_could_share_a_hash_are_refused(data):
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("m/data.pkl", data)
    with pytest.raises(ValueError, match="key of more than 64 bits"):
        rs.inspect("m.pt")


def test_a_small_pickle_cannot_fill_memory_by_using_its_values_again():
    pairs = [[i, i] for i in range(100)]

    class Again:
        def __reduce__(self):
            return collections.OrderedDict, (pairs,)

    for count in (1, 2):
        with zipfile.ZipFile("m.pt", "w") as archive:
            archive.writestr("m/data.pkl", pickle.dumps([Again() for _ in range(count)], 2))
        if count == 1:  # as Python 2 wrote it
            assert rs.inspect("m.pt").metadata["0.99"] == "99"
    with pytest.raises(ValueError, match="pickle cannot be read"):
        rs.inspect("m.pt")
