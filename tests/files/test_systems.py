"""Caches, limits and file systems."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import INDEX, contents, read_raw, write, write_index, write_shards
from support.models import tree, write_model
from support.system import run_python

import restride as rs
from restride._files import loading

pytestmark = pytest.mark.usefixtures("here")

ONES = {"a": np.ones(3, "f4")}
SNAPSHOT = Path("hub/models--org--name/snapshots/607a30d")


def move_to_blobs():
    (blobs := SNAPSHOT.parents[1] / "blobs").mkdir()
    for number, path in enumerate(sorted(SNAPSHOT.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    return blobs


@pytest.mark.posix
@pytest.mark.parametrize("way", ["save", "file", "folder", "through a link"])
def test_a_caches_blob_is_never_rewritten(way):
    write_model(SNAPSHOT)
    before, path = contents(blobs := move_to_blobs()), SNAPSHOT / "model.safetensors"
    if way == "through a link":
        (path := Path("mine.safetensors")).symlink_to(SNAPSHOT / "model.safetensors")
    if way in ("file", "folder"):
        rs.convert_file(*[path if way == "file" else SNAPSHOT] * 2, "fp16", force=True)
    else:
        rs.save(path, {"a": np.ones(1, "f2")})
    assert contents(blobs) == before
    assert {tensor.dtype.name for tensor in rs.load(path).values()} == {"float16"}


@pytest.mark.posix
def test_a_snapshot_converts_into_real_files():
    write_model(SNAPSHOT)
    move_to_blobs()
    assert rs.convert_file(SNAPSHOT, "out").notes == []
    assert set(tree("out")) == set(tree(SNAPSHOT))
    assert not any(path.is_symlink() for path in Path("out").iterdir())


@pytest.mark.posix
@pytest.mark.parametrize("cache", ["snapshot", "blobs", "plain", "objects"])
def test_a_folder_of_links_into_one_cache_loads(cache):
    _, arrays = write_shards(SNAPSHOT if cache in ("snapshot", "blobs") else "cache")
    if cache in ("snapshot", "blobs"):
        move_to_blobs()
    os.mkdir("mine")
    for path in list((SNAPSHOT if SNAPSHOT.exists() else Path("cache")).iterdir()):
        target = path.resolve() if cache == "blobs" else path
        if cache == "objects":
            os.renames(path, target := Path("annex/objects", path.name, "data"))
        Path("mine", path.name).symlink_to(target.absolute())
    assert list(rs.load("mine")) == list(rs.load(f"mine/{INDEX}")) == list(arrays)


def test_a_load_with_a_dtype_maps_nothing():
    write("m.safetensors", {"same": np.ones(2**14, "f2"), "ids": np.arange(2**14)})
    found = rs.load("m.safetensors", dtype="fp16", kind="numpy")
    Path("m.safetensors").write_bytes(bytes(os.path.getsize("m.safetensors")))
    assert (found["same"][-1], found["ids"][-1]) == (1, 2**14 - 1)


def test_keep_saturate_and_names():
    write("m.safetensors", {"a.w": np.float32([1e6]), "a.norm": np.float32([1e6]), "b": np.ones(1)})
    found = rs.load(
        "m.safetensors", dtype="fp16", saturate=True, keep="*norm", names=["a.*"], kind="tensor"
    )
    assert {k: (t.dtype.name, t.item()) for k, t in found.items()} == {
        "a.norm": ("float32", 1e6),
        "a.w": ("float16", 65504),
    }


def test_jax_gets_the_integers_that_fit_narrowed():
    pytest.importorskip("jax")
    write(
        "m.safetensors", {"count": np.array(7), "ids": np.uint64([2**32 - 1]), "none": np.int64([])}
    )
    found = {k: (a.dtype.name, a.tolist()) for k, a in rs.load("m.safetensors", kind="jax").items()}
    assert found == {"count": ("int32", 7), "ids": ("uint32", [2**32 - 1]), "none": ("int32", [])}


@pytest.mark.slow
def test_a_header_of_38_mb():
    write("m.safetensors", ONES, {"long": "x" * 38 * 10**6})
    rs.convert_file("m.safetensors", "n.safetensors")
    assert len(rs.inspect("n.safetensors").metadata["long"]) == 38 * 10**6


@pytest.mark.linux
def test_no_count_of_shards_meets_a_limit(monkeypatch):
    import resource

    monkeypatch.setattr(loading, "_MOST_MAPS", 20)
    arrays = {str(n): np.full(4, n, "f4") for n in range(120)}
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, before[1]))
    try:
        rs.save(INDEX, arrays, shard_size=16)
        rs.convert_file(INDEX, INDEX, "fp16", force=True)
        rs.convert_file(".", "out")
        found = rs.load("out", kind="numpy")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert {k: a.tolist() for k, a in found.items()} == {k: a.tolist() for k, a in arrays.items()}
    assert (len(os.listdir("out")), len(os.listdir())) == (121, 122)


def test_many_tiny_tensors_of_mixed_dtypes():
    rng = np.random.default_rng(0)
    dtypes = rng.choice(["f4", "f4", "f4", "f2", "f8", "i4", "?"], 300)
    arrays = {
        f"t{i}": (rng.random(rng.integers(4, size=i % 3)) * 9).astype(d).T
        for i, d in enumerate(dtypes)
    }
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    rs.save("m.safetensors", arrays)
    rs.convert_file("m.safetensors", "n.safetensors", "fp16", keep="t1*")
    loaded, converted = (
        rs.load("m.safetensors", dtype="fp16", keep="t1*", kind="numpy"),
        read_raw("n.safetensors"),
    )
    for name, array in arrays.items():
        expected = array.astype("f2") if array.dtype.kind == "f" and name[1] != "1" else array
        np.testing.assert_array_equal(loaded[name], expected, strict=True)
        assert converted[name][1:] == (expected.shape, expected.tobytes())


def unsupported(*args, **options):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_a_file_system_without_ftruncate_or_rename(monkeypatch):
    for call in ("ftruncate", "posix_fallocate", "fsync", "replace"):
        monkeypatch.setattr(os, call, unsupported, raising=False)
    rs.save("m.safetensors", ONES)
    assert rs.load("m.safetensors", kind="numpy")["a"].tolist() == [1, 1, 1]
    before = contents(".")
    with pytest.raises(OSError, match=r"refuses to rename .*; write to a local disk"):
        rs.save("m.safetensors", {})
    assert contents(".") == before


@pytest.mark.linux
def test_no_shard_has_a_name_while_they_are_flushed(monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append(os.listdir()))
    rs.save(INDEX, dict.fromkeys("abcdef", ONES["a"]), shard_size=12)
    assert seen == [[]] * 7


def test_an_index_may_name_a_variant():
    rs.save("model.safetensors.index.fp16.json", ONES)
    assert "model.fp16-00001-of-00001.safetensors" in os.listdir()
    assert list(rs.load(".")) == ["a"]


def test_a_deeply_nested_field_does_not_grow():
    write("a.safetensors", ONES)
    for deep in ("[" * 800 + "1," * 40_000 + "1" + "]" * 800, '{"a":' * 800 + "1" + "}" * 800):
        index = write_index(".", {"a": "a.safetensors"}, deep=json.loads(deep))
        rs.convert_file(index, "out.safetensors.index.json", force=True)
        text = Path("out.safetensors.index.json").read_text()
        assert len(text) < 2 * len(deep)
        assert json.loads(text)["deep"] == json.loads(deep)
        assert list(rs.load("out.safetensors.index.json")) == ["a"]


def test_swapped_dates_without_a_unit_convert_unchanged():
    with open("in.npy", "wb") as file:
        header = {"descr": ">M8", "fortran_order": False, "shape": (1,)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(range(8)))
    rs.convert_file("in.npy", "out.npy")
    assert Path("out.npy").read_bytes().endswith(bytes(range(8)))


@pytest.mark.slow
def test_load_gives_tensors_as_a_programs_first_call():
    np.save("x.npy", np.ones((2, 3)))
    run_python("import restride; assert restride.load('x.npy').transpose().shape == (3, 2)")
