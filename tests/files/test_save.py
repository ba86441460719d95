import errno
import itertools
import json
import os
import signal
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import INDEX, contents, field, raw, read_metadata, read_raw
from support.devices import opencl_devices
from support.peak import traced_peak
from support.system import run_python

import restride as rs
from restride import _platform
from restride._files import saving
from restride._files.formats import interface, safetensors

CUBE = np.arange(60, dtype="f4").reshape(3, 4, 5)
PATHS = ["x.npy", "x.safetensors", INDEX]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(interface, "SHARD_BYTES", 500)


def save(path, array):
    rs.save(path, array if path.endswith(".npy") else dict.fromkeys("abc", array))


def sources():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    zarr = pytest.importorskip("zarr")
    turned = CUBE.transpose(2, 0, 1)
    yield from [(x, x) for x in (CUBE, CUBE.T, CUBE[::-1, :, ::2], CUBE[0, 0, 0], CUBE[:0])]
    yield np.broadcast_to(CUBE[0], CUBE.shape), np.stack([CUBE[0]] * 3)
    yield CUBE.astype(">f4"), CUBE
    yield torch.nn.Parameter(torch.from_numpy(CUBE)).permute(2, 0, 1), turned
    yield torch.tensor([1j]).conj(), np.complex64([-1j])
    yield jnp.asarray(CUBE), CUBE
    yield rs.view(CUBE).to(opencl_devices()[0]).transpose((2, 0, 1)), turned
    yield zarr.create_array({}, data=CUBE, chunks=(2, 2, 2)), CUBE
    yield [[1, 2]], np.array([[1, 2]])


def test_any_array_in_any_layout(monkeypatch):
    monkeypatch.setattr(saving, "MAX_MEMORY", 400)
    theirs = pytest.importorskip("safetensors.numpy")
    for x, expected in sources():
        rs.save("x.npy", x)
        rs.save("x.SafeTensors", {"x": x})
        for found in (np.load("x.npy"), theirs.load_file("x.SafeTensors")["x"]):
            assert (found.shape, found.dtype.name) == (expected.shape, expected.dtype.name)
            assert np.array_equal(found, expected)


def test_every_dtype_keeps_its_bits_both_ways():
    rng, fields, data = np.random.default_rng(0), {}, b""
    for code in safetensors.DTYPES:
        size = safetensors.count_bits(code, (3, 4)) // 8
        fields[code] = field(code, (3, 4), (len(data), len(data) + size))
        data += rng.integers(2 if code == "BOOL" else 256, size=size, dtype="u1").tobytes()
    Path("in.safetensors").write_bytes(raw(fields, data))
    for options in ({}, {"device": opencl_devices()[0]}):
        rs.save("out.safetensors", rs.load("in.safetensors", **options))
        assert read_raw("out.safetensors") == read_raw("in.safetensors")
    assert len(fields) == 22


def test_pytorchs_dtypes_mean_the_same_to_us_and_to_the_library():
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    names = [d.name for d in safetensors.DTYPES.values() if hasattr(torch, d.name)]
    bits = torch.arange(32, dtype=torch.uint8).reshape(2, 16)
    tensors = {n: bits.clone().view(getattr(torch, n)) for n in [*names, "float4_e2m1fn_x2"]}
    tensors["bool"] = bits > 9
    theirs.save_file(tensors, "theirs.safetensors")
    rs.save("ours.safetensors", tensors)
    assert read_raw("ours.safetensors") == read_raw("theirs.safetensors")
    for found in (
        theirs.load_file("ours.safetensors"),
        rs.load("theirs.safetensors", kind="torch"),
    ):
        for name, tensor in tensors.items():
            assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8))


@pytest.mark.parametrize(
    ("dtype", "codes", "packed"),
    [("float4_e2m1fn", [1, 15, 2, 0], "f102"), ("float6_e2m3fn", [1, 63, 2, 33], "c12f84")],
)
def test_narrow_floats_are_packed_from_the_lowest_bit(dtype, codes, packed):
    rs.save("x.safetensors", {"x": np.uint8(codes).view(getattr(ml_dtypes, dtype))})
    assert read_raw("x.safetensors")["x"][2].hex() == packed
    assert rs.load("x.safetensors", dtype="f4", kind="numpy")["x"].view("u1").tolist() == codes


def test_names_order_and_metadata_are_kept_and_tensors_aligned():
    names = ["", "z", 'a"b\\c\n', "重み😀", "../x", "dtype", "\0"]
    arrays = {n: np.ones(3, d) for n, d in zip(names, itertools.cycle(["u1", "f8", "f2"]))}
    metadata = {"format": "pt", "naïve\n": '{"a": "😀"}', "": ""}
    rs.save("x.safetensors", arrays, metadata=metadata)
    assert (set(read_raw("x.safetensors")), read_metadata("x.safetensors")) == ({*names}, metadata)
    found = rs.load("x.safetensors", kind="numpy")
    assert list(found) == names
    assert all(array.flags.aligned for array in found.values())


@pytest.mark.parametrize("path", PATHS[1:])
def test_nothing_can_be_saved(path):
    rs.save(path, {})
    assert rs.load(path) == {}


def test_tied_tensors_are_written_under_each_name():
    rs.save("x.safetensors", {"embedding": CUBE, "head": CUBE, "row": CUBE[1]})
    found = {name: data for name, (_, _, data) in read_raw("x.safetensors").items()}
    assert found == {"embedding": CUBE.tobytes(), "head": CUBE.tobytes(), "row": CUBE[1].tobytes()}


def test_a_transposed_array_is_never_copied_whole(monkeypatch):
    monkeypatch.setattr(saving, "MAX_MEMORY", 2**20)
    array = np.arange(2**21, dtype="u4").reshape(1024, -1).T
    with traced_peak() as peak:
        rs.save("x.npy", array)
    assert peak.bytes < 2**20 + 2**18
    assert np.array_equal(np.load("x.npy"), array)


@pytest.mark.parametrize(
    ("path", "arrays", "metadata", "cause"),
    [
        ("x.pt", {"a": CUBE}, None, "names no format"),
        ("x.npy", {"a": CUBE}, None, "one array"),
        ("x.npy", CUBE, {}, "no metadata"),
        ("x.npy", np.array([{}]), None, "pickled"),
        ("x.npy", np.ma.masked_array([1], [True]), None, "mask"),
        ("x.safetensors", CUBE, None, "dict of arrays"),
        ("x.safetensors", {1: CUBE}, None, "must be a str"),
        ("x.safetensors", {"__metadata__": CUBE}, None, "reserves"),
        ("x.safetensors", {"\udc80": CUBE}, None, "UTF-8 cannot encode"),
        ("x.safetensors", {"a": {"b": CUBE}}, None, "flat"),
        ("x.safetensors", {"a": CUBE, "b": None}, None, r"arrays\['b'\] must be an array"),
        ("x.safetensors", {"a": CUBE, "b": np.ones(1, "c16")}, None, "'b'.*complex128"),
        ("x.safetensors", {"a": np.ones(3, ml_dtypes.float4_e2m1fn)}, None, "inside a byte"),
        ("x.safetensors", {"a": CUBE}, {"step": 1}, "'step': 1"),
        ("x.safetensors", {"a": CUBE}, "text", "must be a dict"),
        (INDEX, {"a": CUBE}, {"long": "x" * 2000}, "the limit is"),
    ],
)
def test_bad_input_writes_nothing(path, arrays, metadata, cause, monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_HEADER_BYTES", 1000)
    with pytest.raises((TypeError, ValueError), match=cause):
        rs.save(path, arrays, metadata=metadata)
    assert os.listdir() == []


def test_a_missing_folder_is_named():
    with pytest.raises(FileNotFoundError, match=r"absent/x\.npy"):
        rs.save("absent/x.npy", CUBE)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("call", ["write_at", "fsync"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=repr)
def test_a_failure_leaves_the_old_files_and_nothing_else(path, call, error, monkeypatch):
    save(path, CUBE)
    before, real, calls = (
        contents("."),
        getattr(_platform if call == "write_at" else os, call),
        itertools.count(),
    )

    def fail(*args):
        if next(calls) == (path == INDEX):
            raise error
        return real(*args)

    monkeypatch.delattr(os, "O_TMPFILE", raising=False)  # so that there is something to remove
    monkeypatch.setattr(_platform if call == "write_at" else os, call, fail)
    with pytest.raises(type(error)):
        save(path, -CUBE)
    assert contents(".") == before


@pytest.mark.posix
def test_ctrl_c_waits_for_the_writer_before_its_file_is_closed(monkeypatch):
    write_at, outcomes, interrupted = _platform.write_at, [], threading.Event()

    def slow_write(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait()
        threading.Event().wait(0.02)
        outcomes.append(write_at(*args))
        return outcomes[-1]

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(_platform, "write_at", slow_write)
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            rs.save("x.npy", np.ones(2**19, "u1"))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (outcomes, os.listdir()) == ([2**19], [])


@pytest.mark.slow
def test_a_checkpoint_can_be_saved_while_python_exits():
    run_python(f"""
        import atexit, numpy, restride
        atexit.register(lambda: restride.save({INDEX!r}, {{"a": numpy.ones(2**17)}}))
    """)
    assert rs.load(INDEX, kind="numpy")["a"].sum() == 2**17


# Shards


def test_shards_are_named_and_indexed_as_hugging_face_does():
    arrays = {"a": CUBE, "b": CUBE, "big": np.ones(100), "c": CUBE}
    rs.save(INDEX, arrays, metadata={"format": "pt"})
    one, two, three = (f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))
    homes = {"a": one, "b": one, "big": two, "c": three}
    index = json.loads(Path(INDEX).read_text())
    assert index == {"metadata": {"total_size": 1520}, "weight_map": homes}
    assert set(os.listdir()) == {INDEX, one, two, three}
    for name, home in homes.items():
        assert read_raw(home)[name][2] == arrays[name].tobytes()
        assert read_metadata(home) == {"format": "pt"}


def test_saving_again_removes_the_old_shards_and_spares_other_files():
    save(INDEX, CUBE)
    Path("model-00007-of-00009.safetensors").write_bytes(b"not of this index")
    rs.save(INDEX, {"a": CUBE})
    shards = ["model-00001-of-00001.safetensors", "model-00007-of-00009.safetensors"]
    assert sorted(os.listdir()) == [*shards, INDEX]


@pytest.mark.posix
def test_a_shard_that_is_a_link_is_replaced_and_not_followed():
    Path("blob").write_bytes(b"shared")
    os.symlink("blob", "model-00001-of-00001.safetensors")
    rs.save(INDEX, {"a": CUBE})
    assert Path("blob").read_bytes() == b"shared"
    assert np.array_equal(rs.load(INDEX)["a"], CUBE)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_crash_at_any_step_would_never_mix_old_and_new_shards(has_links, monkeypatch):
    save(INDEX, np.full(100, 1.0))
    names, seen, replace = set(os.listdir()), [], os.replace

    def look_and_replace(*args):
        try:
            seen.append({array[0] for array in rs.load(INDEX, kind="numpy").values()})
        except FileNotFoundError:
            seen.append(None)
        replace(*args)

    def refuse(*args, **options):
        raise OSError(errno.EPERM, "no hard links")

    if not has_links:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "replace", look_and_replace)
    save(INDEX, np.full(100, 2.0))
    assert seen == [{1}, *[{2} if has_links else None] * 4]
    assert set(os.listdir()) == names
    assert {array[0] for array in rs.load(INDEX, kind="numpy").values()} == {2}


@pytest.mark.parametrize("path", PATHS)
def test_even_a_new_file_is_on_disk_before_it_has_its_name(path, monkeypatch):
    was_named = []
    monkeypatch.setattr(os, "fsync", lambda fd: was_named.append(os.path.exists(path)))
    save(path, CUBE)
    assert set(was_named) == {False}


def test_only_an_index_is_written_to_json():
    with pytest.raises(ValueError, match=r"config\.json would not hold"):
        rs.save("config.json", {"a": CUBE})
    assert not os.listdir()
