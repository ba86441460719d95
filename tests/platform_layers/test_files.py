"""Files, where the systems differ."""

import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import restride as rs
from restride import _platform
from restride._files.atomic import Drafts
from restride._files.file import InputFile

INDEX = "m.safetensors.index.json"
ARRAYS = {name: np.full(2**14, number, "f4") for number, name in enumerate("abc")}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def command(*words, **environment):
    arguments = [sys.executable, "-m", "restride", *words]
    return subprocess.run(arguments, capture_output=True, env=os.environ | environment)


def test_line_ends_and_control_z_are_data():
    data = np.frombuffer(b"\r\n\n\x1a\r" * 100, "u1")
    rs.save("a.npy", data)
    rs.convert_file("a.npy", "b.npy")
    assert np.load("b.npy").tobytes() == data.tobytes()


def test_runs_are_read_without_moving_the_stream():
    Path("a").write_bytes(data := np.random.default_rng(0).bytes(2**18))
    found = {}

    def read(start):
        for _ in range(50):
            file.read_runs([start], memoryview(run := bytearray(100)))
            found[start] = found.get(start, True) and run == data[start : start + 100]

    with InputFile("a") as file:
        threads = [threading.Thread(target=read, args=[start]) for start in (7, 2**17)]
        for thread in threads:
            thread.start()
        streamed = b"".join(iter(lambda: file.stream.read(1000), b""))
        for thread in threads:
            thread.join()
    assert (streamed, found) == (data, {7: True, 2**17: True})


@pytest.mark.slow  # where the file system writes the zeros
def test_offsets_beyond_32_bits():
    fd = _platform.open_descriptor("a", os.O_RDWR | os.O_CREAT)
    try:
        _platform.resize(fd, 2**32 + 8)
        assert _platform.write_at(fd, memoryview(b"far"), 2**32 + 5) == 3
        found = memoryview(bytearray(9))
        assert bytes(found[: _platform.read_at(fd, found, 2**32 + 4)]) == b"\0far"
        assert _platform.read_at(fd, found, 2**32 + 8) == 0
    finally:
        os.close(fd)
        os.unlink("a")


@pytest.mark.parametrize("name", ["m.safetensors", INDEX, "."])
def test_a_checkpoint_converts_onto_itself(name):
    saved = "model.safetensors" if name == "." else name
    rs.save(saved, ARRAYS, **({"shard_size": 2**16} if name == INDEX else {}))
    before = set(everything())
    rs.convert_file(name, name, "float16", force=True)
    assert set(everything()) == before
    found = rs.load(saved, kind="numpy")
    assert [(a.dtype.name, a[-1]) for a in found.values()] == [("float16", n) for n in range(3)]


def test_a_new_file_is_not_deleted_under_another_spelling():
    Path("Old").write_bytes(b"old")
    with Drafts(overwrite=True) as drafts:
        drafts.add("old", 3).write(b"new")
        drafts.obsolete.append("Old")
        drafts.commit()
    assert list(everything().values()) == [b"new"]


def test_a_folder_may_end_in_either_separator():
    rs.save("m.safetensors", ARRAYS)
    rs.convert_file("m.safetensors", "out/")
    assert os.listdir("out") == ["model.safetensors"]


def test_an_old_index_cannot_have_files_elsewhere_deleted():
    rs.save("m.safetensors", ARRAYS)
    os.mkdir("out")
    index = {"weight_map": {"a": "..\\m.safetensors"}}
    Path("out/model.safetensors.index.json").write_text(json.dumps(index))
    rs.convert_file("m.safetensors", "out", force=True)
    assert sorted(os.listdir()) == ["m.safetensors", "out"]


def test_the_command_takes_spaces_and_accents_whatever_the_encoding():
    (folder := Path("Mes données à 体積")).mkdir()
    np.save(folder / "entrée été.npy", cube := np.arange(24, dtype="f4").reshape(2, 3, 4))
    paths = folder / "entrée été.npy", folder / "résultat ü.npy"
    done = command("convert", *paths, "--axes", "2,0,1", "--dtype", "float16")
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(
        np.load(paths[1]), cube.transpose(2, 0, 1).astype("f2"), strict=True
    )

    rs.save(folder / "m.safetensors", {"体é": cube})
    done = command("inspect", folder / "m.safetensors", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0, done.stderr
    assert b"\\u4f53\xe9" in done.stdout


@pytest.mark.windows
class TestOnWindows:
    @pytest.fixture(autouse=True)
    def little_patience(self, monkeypatch):
        monkeypatch.setattr("restride._platform.windows.files._PATIENCE", 0.05)

    def test_a_mapped_file_is_refused_until_its_arrays_are_gone(self):
        rs.save("m.safetensors", ARRAYS)
        before, loaded = everything(), rs.load("m.safetensors", kind="numpy")
        loaded["a"] += 5
        with pytest.raises(PermissionError, match=r"open or mapped.*delete the arrays") as caught:
            rs.save("m.safetensors", loaded)
        assert caught.value.filename == "m.safetensors"
        assert everything() == before
        del caught
        loaded = {name: array.copy() for name, array in loaded.items()}
        rs.save("m.safetensors", loaded)
        assert rs.load("m.safetensors", kind="numpy")["a"][0] == 5

    @pytest.mark.parametrize("shard_size", [2**16, 2**20])
    def test_one_open_shard_leaves_all_as_they_were(self, shard_size):
        rs.save(INDEX, ARRAYS, shard_size=2**16)
        before = everything()
        with open("m-00003-of-00003.safetensors", "rb"):  # noqa: SIM117
            with pytest.raises(PermissionError, match=r"open or mapped.*m-00003"):
                rs.save(INDEX, {k: a + 1 for k, a in ARRAYS.items()}, shard_size=shard_size)
        assert everything() == before

    def test_a_file_that_is_held_for_a_moment_is_replaced(self, monkeypatch):
        rs.save("a.npy", ARRAYS["a"])
        monkeypatch.setattr("restride._platform.windows.files._PATIENCE", 60)
        with open("a.npy", "rb") as held:
            monkeypatch.setattr("time.sleep", lambda seconds: held.close())
            rs.save("a.npy", ARRAYS["b"])
        assert np.load("a.npy")[0] == 1

    def test_a_new_file_that_is_held_for_a_moment_gets_its_name(self, monkeypatch):
        monkeypatch.setattr("restride._platform.windows.files._PATIENCE", 60)
        with Drafts(overwrite=False) as drafts:
            (draft := drafts.add("a", 3)).write(b"new")
            with open(draft.hidden, "rb") as held:
                monkeypatch.setattr("time.sleep", lambda seconds: held.close())
                drafts.commit()
                assert held.closed
        assert everything() == {"a": b"new"}

    def test_a_new_file_needs_no_hard_link(self, monkeypatch):
        def deny(*paths):
            raise PermissionError(errno.EACCES, "Access is denied")

        monkeypatch.setattr(os, "link", deny)
        np.save("a.npy", ARRAYS["b"])
        rs.convert_file("a.npy", "b.npy")
        assert (sorted(os.listdir()), np.load("b.npy")[0]) == (["a.npy", "b.npy"], 1)

    def test_a_read_only_file_is_refused(self):
        rs.save("a.npy", ARRAYS["a"])
        os.chmod("a.npy", 0o444)
        with pytest.raises(PermissionError, match="read-only"):
            rs.save("a.npy", ARRAYS["b"])
        assert (os.listdir(), np.load("a.npy")[0]) == (["a.npy"], 0)

    @pytest.mark.parametrize(
        ("name", "reason"),
        [
            ("nul.npy", "the name nul for a device"),
            ("Com1.v2.npy", "the name Com1 for a device"),
            ("12:30.npy", "no ':' in a name"),
            ("why?.npy", r"no '\?' in a name"),
            ("a.npy.", "drop the dot"),
        ],
    )
    def test_names_that_would_not_be_files(self, name, reason):
        np.save("console.npy", ARRAYS["a"])
        with pytest.raises(ValueError, match=reason):
            rs.convert_file("console.npy", name)
        assert os.listdir() == ["console.npy"]
