import gc
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import (
    BROKEN,
    INDEX,
    LFS_POINTER,
    field,
    raw,
    write,
    write_index,
    write_shards,
)
from support.cuda import cuda_devices
from support.devices import opencl_devices, values
from support.peak import traced_peak

import restride as rs
from restride._files import loading
from restride._files.formats.index import MAX_INDEX_BYTES

MATRIX = np.arange(12, dtype="f4").reshape(3, 4)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(
    params=["cpu", "opencl", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]
)
def device(request):
    if request.param == "cuda":
        return cuda_devices()[0]
    return rs.Device("cpu") if request.param == "cpu" else opencl_devices()[0]


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize(
    "array",
    [MATRIX, MATRIX.T, MATRIX.astype(">i2"), np.array(2.5), np.zeros((0, 3), "u1")],
    ids=["C", "F", "swapped", "0-d", "empty"],
)
def test_reads_what_numpy_saves(array, dtype, device, monkeypatch):
    monkeypatch.setattr(loading, "MAX_MEMORY", 40)
    np.save("x.npy", array)
    tensor = rs.load("x.npy", dtype=dtype, device=device)
    assert (tensor.device, tensor.dtype.name) == (device, dtype or array.dtype.name)
    assert tensor.shape == array.shape
    assert np.array_equal(values(tensor), array)


@pytest.mark.parametrize("array", [np.array(["a", "βγ"]), np.ones(2, "u1,f8"), np.ones(2, "M8[s]")])
def test_reads_any_plain_dtype(array):
    np.save("x.npy", array)
    np.testing.assert_array_equal(rs.load("x.npy", kind="numpy"), array, strict=True)


def test_dtype_names_raw_elements():
    np.save("x.npy", MATRIX.astype(ml_dtypes.bfloat16))
    assert rs.load("x.npy").dtype == "V2"
    assert rs.load("x.npy", dtype="bfloat16", kind="numpy").tolist() == MATRIX.tolist()
    with pytest.raises(TypeError, match="raw 2-byte elements"):
        rs.load("x.npy", dtype="float16")


def test_dtype_casts_only_the_floats_of_a_checkpoint(device, monkeypatch):
    monkeypatch.setattr(loading, "MAX_MEMORY", 40)
    others = {"i": np.array([2**40 + 1]), "z": np.ones(2, "c8"), "mask": np.array(True)}
    write("m.safetensors", {"w": MATRIX / 3, "none": np.ones((0, 2), "f8"), **others})
    found = rs.load("m.safetensors", dtype="bfloat16", device=device)
    assert {tensor.device for tensor in found.values()} == {device}
    assert values(found["w"]).tobytes() == (MATRIX / 3).astype(ml_dtypes.bfloat16).tobytes()
    assert (found["none"].shape, found["none"].dtype.name) == ((0, 2), "bfloat16")
    assert_same({name: values(found[name]) for name in others}, others)


def test_a_checkpoint_on_a_device_is_saved_as_it_was_loaded(device):
    rs.save("m.safetensors", {"w": MATRIX, "q": MATRIX.astype(ml_dtypes.float8_e5m2)})
    rs.save("again.safetensors", rs.load("m.safetensors", device=device))
    assert Path("again.safetensors").read_bytes() == Path("m.safetensors").read_bytes()


def test_a_kind_that_cannot_be_on_the_device_is_refused():
    np.save("x.npy", MATRIX)
    with pytest.raises(ValueError, match="NumPy array cannot be on opencl"):
        rs.load("x.npy", device=opencl_devices()[0], kind="numpy")
    with pytest.raises(BufferError, match="PyTorch array cannot be on opencl"):
        rs.load("not yet opened.npy", device=opencl_devices()[0], kind="torch")
    with pytest.raises(BufferError, match="cupy"):
        rs.load("x.npy", kind="cupy")


def test_a_stream_to_a_device_takes_little_host_memory(monkeypatch):
    device = opencl_devices()[0]
    monkeypatch.setattr(loading, "MAX_MEMORY", 2**18)
    array = np.arange(2**21, dtype="f4")
    np.save("x.npy", array)
    rs.load("x.npy", device=device, dtype="bfloat16")
    with traced_peak() as peak:
        tensor = rs.load("x.npy", device=device, dtype="bfloat16")
    assert peak.bytes < 2**20
    assert values(tensor).tobytes() == array.astype(ml_dtypes.bfloat16).tobytes()


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("padding", range(3))
def test_every_kind_reads_unaligned_tensors(kind, padding):
    module = pytest.importorskip(kind)
    text = json.dumps({"u": field(shape=(1,), offsets=(0, 1)), "w": field("F32", (3, 4), (1, 49))})
    Path("m.safetensors").write_bytes(raw(text.encode() + b" " * padding, b"\7" + MATRIX.tobytes()))
    found = rs.load("m.safetensors", kind=kind)
    assert isinstance(
        found["w"], getattr(module, {"numpy": "ndarray", "torch": "Tensor"}.get(kind, "Array"))
    )
    assert ((found["w"] * 2).tolist(), found["u"].tolist()) == ((MATRIX * 2).tolist(), [7])


def test_a_dtype_that_the_kind_lacks_names_the_tensor():
    pytest.importorskip("jax")
    write("m.safetensors", {"ids": np.array([2**40])})
    with pytest.raises(TypeError, match=r"(?s)x64.*'ids' of m\.safetensors"):
        rs.load("m.safetensors", kind="jax")


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_write_never_reaches_the_file_or_another_load(kind):
    pytest.importorskip(kind)
    path = Path(write("m.safetensors", {"w": MATRIX}))
    before, (first, second) = path.read_bytes(), (rs.load(path, kind=kind)["w"] for _ in "ab")
    first[:] = -1
    assert (first == -1).all()
    assert (second.tolist(), path.read_bytes()) == (MATRIX.tolist(), before)


@pytest.mark.posix
def test_arrays_outlive_the_replacement_and_the_deletion_of_their_file():
    np.save("x.npy", MATRIX)
    old = rs.load("x.npy")
    rs.save("x.npy", old.transpose())
    new = rs.load("x.npy")
    os.unlink("x.npy")
    assert (old.numpy().tolist(), new.numpy().tolist()) == (MATRIX.tolist(), MATRIX.T.tolist())


@pytest.mark.linux
def test_a_file_larger_than_memory_is_mapped_without_a_descriptor_and_then_unmapped():
    size = 2**39
    with open("sparse.safetensors", "wb") as file:
        file.write(raw({"a": field(shape=(size,), offsets=(0, size))}))
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7")
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    last = rs.load("sparse.safetensors", kind="numpy")["a"][-2:]
    os.unlink("sparse.safetensors")
    assert last.tolist() == [0, 7]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert "sparse.safetensors" in Path("/proc/self/maps").read_text()
    del last
    assert "sparse.safetensors" not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("length", [0x7B, 0x8B1F, 0x280, 0x2020, 0x7B20])
def test_the_content_decides_even_if_the_length_looks_like_another_format(length):
    Path("blob").write_bytes(raw(json.dumps({"a": field()}).encode().ljust(length), b"abcd"))
    assert bytes(rs.load("blob")["a"]) == b"abcd"


@pytest.mark.parametrize("header", [b"{}", b" {}", b'{"__metadata__":null}'])
def test_a_checkpoint_may_be_empty(header):
    Path("m.safetensors").write_bytes(raw(header))
    assert rs.load(b"m.safetensors") == {}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_refusal_names_the_file_the_cause_and_a_cure(kind):
    content, cause = BROKEN[kind]
    Path("m.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=rf"^m\.safetensors .*{cause}") as refusal:
        rs.load("m.safetensors")
    assert "; " in str(refusal.value)
    assert len(str(refusal.value)) < 300


def test_a_file_cut_anywhere_is_refused():
    whole = Path(write("m.safetensors", {"w": MATRIX})).read_bytes()
    for length in range(1, len(whole)):
        Path("m.safetensors").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            rs.load("m.safetensors")


def test_a_changed_byte_is_judged_as_the_library_judges_it():
    safetensors = pytest.importorskip("safetensors")
    arrays = {"w": MATRIX, "e": np.ones(0), "i": np.int8([1, 2])}
    whole = Path(write("m.safetensors", arrays, {"k": "v"})).read_bytes()
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(300):
        content = bytearray(whole)
        content[rng.integers(len(whole) - 50)] = rng.choice(list(b'0189 ,:"[]{}eIU\0\xff'))
        Path("m.safetensors").write_bytes(content)
        try:
            theirs = {k: bytes(t["data"]) for k, t in safetensors.deserialize(bytes(content))}
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = {k: a.tobytes() for k, a in rs.load("m.safetensors", kind="numpy").items()}
        except ValueError:
            ours = None
        assert ours == theirs, content
        verdicts.add(ours is None)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("path", "options", "error", "cause"),
    [
        ("objects.npy", {}, ValueError, "pickled Python objects"),
        ("pointer.bin", {}, ValueError, "Git LFS"),
        ("notes", {}, ValueError, "is not a .npy file, a .safetensors file"),
        ("absent.npy", {}, FileNotFoundError, "absent.npy"),
        (".", {}, IsADirectoryError, "name the .npy"),
        (0, {}, TypeError, "name of a file"),
        ("m.safetensors", {"dtype": "int8"}, TypeError, "floating tensors"),
        ("m.safetensors", {"kind": "pt"}, ValueError, "'torch'"),
        ("m.safetensors", {"device": "tpu"}, ValueError, "no device 'tpu'"),
    ],
)
def test_bad_arguments(path, options, error, cause):
    np.save("objects.npy", np.array([{}]))
    Path("pointer.bin").write_bytes(LFS_POINTER)
    Path("notes").write_text("some notes")
    write("m.safetensors", {"w": MATRIX})
    with pytest.raises(error, match=cause):
        rs.load(path, **options)


# Shards


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_gives_all_the_shards_in_its_order(encoding):
    index, arrays = write_shards("model")
    text = json.dumps(json.loads(index.read_text()), indent=1).replace("\n", "\r\n")
    index.write_bytes(f"\r\n{text}".encode(encoding))
    assert_same(rs.load(index, kind="numpy"), arrays)


def test_a_tensor_that_the_index_leaves_out_is_not_lost():
    _, arrays = write_shards(".")
    index = write_index(".", {"b": "./one.safetensors", "a": "two.safetensors"})
    assert_same(rs.load(index, kind="numpy"), arrays)


@pytest.mark.posix
@pytest.mark.parametrize("is_shared", [False, True])
def test_the_links_of_hugging_faces_cache_are_followed(is_shared):
    repository = Path("hub/models--org--name")
    snapshot = repository / "snapshots/607a30d/text_encoder"
    index, arrays = write_shards(snapshot)
    for folder in (repository / "blobs", Path("hub/blobs/ab")):
        folder.mkdir(parents=True)
    for number, path in enumerate(list(snapshot.iterdir())):
        blob = path.rename(repository / f"blobs/{number}")
        path.symlink_to(f"../../../blobs/{number}")
        if is_shared:
            blob.rename(f"hub/blobs/ab/{number}")
            blob.symlink_to(f"../../blobs/ab/{number}")
    Path("shortcut").symlink_to(snapshot)
    for path in (index, f"shortcut/{INDEX}"):
        assert_same(rs.load(path, kind="numpy"), arrays)

    write("hub/private.safetensors", {"a": arrays["a"]})
    (snapshot / "two.safetensors").unlink()
    (snapshot / "two.safetensors").symlink_to("../../../../private.safetensors")
    with pytest.raises(ValueError, match="leaves its folder"):
        rs.load(index)


@pytest.mark.posix
@pytest.mark.parametrize(
    "name",
    [
        "../outside.safetensors",
        "sub/../../outside.safetensors",
        "{here}/outside.safetensors",
        "..\\outside.safetensors",
        "C:outside.safetensors",
        "nul\0.safetensors",
        "link.safetensors",
        "up/outside.safetensors",
    ],
)
def test_a_shard_may_not_leave_the_folder(name, tmp_path):
    os.makedirs("model/sub")
    write("outside.safetensors", {"a": MATRIX})
    os.symlink("../outside.safetensors", "model/link.safetensors")
    os.symlink("..", "model/up")
    with pytest.raises(ValueError, match="its folder"):
        rs.load(write_index("model", {"a": name.format(here=tmp_path)}))


def test_a_shard_may_be_in_a_subfolder():
    os.mkdir("sub")
    write("sub/..a.safetensors", {"a": MATRIX})
    index = write_index(".", {"a": "sub/..a.safetensors"})
    assert_same(rs.load(index, kind="numpy"), {"a": MATRIX})


@pytest.mark.parametrize(
    ("damage", "error", "cause"),
    [
        (lambda: os.unlink("two.safetensors"), FileNotFoundError, r"missing.*two\.safetensors"),
        (lambda: Path("two.safetensors").write_bytes(LFS_POINTER), ValueError, "two.*Git LFS"),
        (lambda: os.truncate("two.safetensors", 120), ValueError, "two.*cut short"),
        (lambda: write_index(".", {"x": "two.safetensors"}), ValueError, "'x' in two.*not have"),
        (lambda: write_index(".", {"a": INDEX}), ValueError, "not a safetensors file"),
        (lambda: write_index(".", {"a": 1}), ValueError, "no weight_map"),
        (lambda: Path(INDEX).write_text('{"n_layer": 12}'), ValueError, "no weight_map"),
        (lambda: Path(INDEX).write_text("[]"), ValueError, "not a JSON object"),
        (lambda: Path(INDEX).write_bytes(LFS_POINTER), ValueError, "Git LFS"),
        (lambda: os.truncate(INDEX, 30), ValueError, "not JSON at line 1"),
        (lambda: os.truncate(INDEX, MAX_INDEX_BYTES + 1), ValueError, "the limit is"),
    ],
)
def test_a_broken_set_of_shards_is_refused(damage, error, cause):
    write_shards(".")
    damage()
    with pytest.raises(error, match=cause):
        rs.load(INDEX)
