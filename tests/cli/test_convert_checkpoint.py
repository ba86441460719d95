import errno
import json
import os
import signal
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import (
    BROKEN,
    INDEX,
    contents,
    field,
    raw,
    read_metadata,
    read_raw,
    write,
    write_shards,
)
from support.peak import traced_peak

import restride as rs
from restride import _platform
from restride._core import _native
from restride._files import loop, runs
from restride._files.formats import interface
from restride._files.formats.interface import FLOATS
from restride._files.losses import Losses

CONVERT = "convert in.safetensors out.safetensors"
# To NumPy it is the long double, where that has 16 bytes.
_F16_REFUSAL = "write float16" if hasattr(np, "float128") else "'f16' is not a dtype"


def count_overflows(values, result):
    losses = Losses()
    losses.watcher(["x"])((slice(0, len(values)),), values, result)
    return losses.overflows["x"]


def test_only_floats_are_cast_and_the_bits_are_pytorchs(command, monkeypatch):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    monkeypatch.setattr(loop, "PIECE_BYTES", 200)
    w = torch.randn(31, 17, generator=torch.Generator().manual_seed(0))
    floats = {"w": w, "half": w.half(), "fp8": w.to(torch.float8_e4m3fn), "0-d": torch.tensor(0.1)}
    floats["empty"] = torch.ones(0, 3)
    others = {"ids": torch.arange(5) + 2**40, "mask": w > 0, "z": torch.tensor([1 + 1j])}
    theirs.save_file(floats | others, "in.safetensors", {"format": "pt", "note": "naïve"})
    theirs.save_file({k: t.bfloat16() for k, t in floats.items()} | others, "theirs.safetensors")
    assert command(f"{CONVERT} --dtype bfloat16") == (0, "", "")
    assert read_raw("out.safetensors") == read_raw("theirs.safetensors")
    assert read_metadata("out.safetensors") == {"format": "pt", "note": "naïve"}


def test_block_scaled_tensors_pass_through_with_a_note(command):
    fields = {"q": field("F4", (8,)), "s": field("F8_E8M0", (2,), (4, 6))}
    fields["six"] = field("F6_E3M2", (4,), (6, 9))
    Path("in.safetensors").write_bytes(raw(fields, bytes(range(247, 256))))
    status, _, note = command(f"{CONVERT} --dtype float16 --saturate")
    assert status == 0
    assert "as they are (1 F4, 1 F8_E8M0, 1 F6_E3M2)" in note
    assert read_raw("out.safetensors") == read_raw("in.safetensors")
    assert read_metadata("out.safetensors") is None


@pytest.mark.parametrize(
    ("flags", "fate", "result"),
    [
        ("--dtype float16", "now infinite; pass --saturate", np.inf),
        ("--dtype float16 --saturate", "clamped", 65504),
        ("--dtype float8_e4m3fn", "now NaN", np.nan),
    ],
)
def test_overflows_are_reported_by_tensor(command, monkeypatch, flags, fate, result):
    monkeypatch.setattr(loop, "PIECE_BYTES", 8)
    arrays = {"fine": [1, np.inf, np.nan], "a\x1b": [1e5, 0, 0, -7e4, 1], "b": [1e9]}
    write("in.safetensors", {name: np.float32(values) for name, values in arrays.items()})
    status, _, err = command(f"{CONVERT} {flags}")
    summary, *tensors = err.splitlines()
    assert status == 0
    assert "3 of the values overflowed" in summary
    assert fate in summary
    assert tensors == ["  2 in 'a\\x1b'", "  1 in 'b'"]
    np.testing.assert_equal(float(rs.load("out.safetensors")["b"].item()), result)


def test_the_report_is_short_for_many_tensors(command):
    write("in.safetensors", {f"t{i}": np.float32([1e6]) for i in range(25)})
    lines = command(f"{CONVERT} --dtype float16").err.splitlines()
    assert (len(lines), lines[-1]) == (12, "  the rest in 15 more")


@pytest.mark.parametrize("target", [d for d in FLOATS if d != "f8"], ids=str)
@pytest.mark.parametrize("saturate", [False, True])
def test_a_value_overflows_when_it_rounds_past_the_largest(target, saturate):
    largest = float(ml_dtypes.finfo(target).max)
    half_step = largest * float(ml_dtypes.finfo(target).eps) / 5  # a little under
    for sign in (1, -1):
        for value, count in {
            largest: 0,
            largest + half_step: 0,
            largest * 1.2: 1,
            np.inf: 0,
        }.items():
            values = np.array([0, sign * value, -1])
            assert count_overflows(values, rs.convert(values, target, saturate=saturate)) == count


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_losses_are_counted_for_every_pair_of_floats(source):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, 5003 * source.itemsize, np.uint8).view(source)
    values[::7] = [0.0, -0.0] * 357 + [0.0]
    before = rs.convert(values, "f8")
    for target in FLOATS:
        result, losses = rs.convert(values, target), Losses()
        after = rs.convert(result, "f8")
        losses.watcher(["x"])((slice(0, len(values)),), values, result)
        assert losses.underflows["x"] == ((before != 0) & (after == 0)).sum()
        assert losses.overflows["x"] == (np.isfinite(before) & ~np.isfinite(after)).sum()


def test_memory_does_not_grow_with_a_tensor(command, monkeypatch):
    monkeypatch.setattr(loop, "PIECE_BYTES", 2**17)
    write("in.safetensors", {"w": np.ones(2**22, "f4")})
    with traced_peak() as peak:
        assert command(f"{CONVERT} --dtype float16").status == 0
    assert peak.bytes < 2**21
    assert read_raw("out.safetensors")["w"][2] == np.ones(2**22, "f2").tobytes()


def test_shards_keep_their_tensors_and_their_metadata(command):
    index, arrays = write_shards("in")
    assert command(f"convert {index} {INDEX} --dtype float16") == (0, "", "")
    one, two = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert json.loads(Path(INDEX).read_text()) == {
        "metadata": {"total_size": 46, "total_parameters": 11},
        "weight_map": {"b": one, "c": one, "a": two},
    }
    assert read_raw(one)["c"] == ("F16", (2, 2), arrays["c"].astype("f2").tobytes())
    assert read_raw(two) == read_raw("in/two.safetensors")
    assert read_metadata(two) == {"format": "pt", "part": "2"}

    before = contents(".")
    assert f"{INDEX} exists" in command(f"convert {INDEX} {INDEX} --dtype float32").refusal()
    assert contents(".") == before
    assert command(f"convert {INDEX} {INDEX} --dtype float32 --force").status == 0
    assert (read_raw(one)["c"][0], set(contents("."))) == ("F32", set(before))


def test_shards_are_joined_and_split(command, monkeypatch):
    index, _ = write_shards("in")
    assert command(f"convert {index} all.safetensors") == (0, "", "")
    expected = read_raw("in/one.safetensors") | read_raw("in/two.safetensors")
    assert read_raw("all.safetensors") == expected
    assert read_metadata("all.safetensors") == {"format": "pt", "part": "2"}

    monkeypatch.setattr(interface, "SHARD_BYTES", 32)
    assert command(f"convert all.safetensors {INDEX}") == (0, "", "")
    assert [read_raw(path) for path in sorted(Path().glob("model-*"))] == [
        {name: expected[name]} for name in "bac"
    ]


def test_metadata_is_never_dropped_to_join_shards(command):
    index, arrays = write_shards(".")
    write("two.safetensors", {"a": arrays["a"]}, {"format": "np"})
    assert "disagree on the metadata 'format'" in command(f"convert {index} x").refusal()


@pytest.mark.parametrize("appears_late", [False, True])
def test_a_shard_in_the_way_is_kept(command, monkeypatch, appears_late):
    index, _ = write_shards("in")
    taken = Path("model-00002-of-00002.safetensors")
    monkeypatch.setattr(os, "dup", lambda fd, dup=os.dup: taken.write_bytes(b"theirs") and dup(fd))
    if not appears_late:
        taken.write_bytes(b"theirs")
    assert f"{taken} exists" in command(f"convert {index} {INDEX}").refusal()
    assert contents(".") == {taken.name: b"theirs"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("one.safetensors out.safetensors --dtype int8", "floating tensors"),
        ("one.safetensors out.safetensors --dtype '>f4'", "floating tensors"),
        ("one.safetensors out.safetensors --axes 1,0", "--axes is for .npy"),
        ("one.safetensors out.safetensors --order F", "--order is for .npy"),
        ("one.safetensors out.safetensors --input-dtype f4", "--input-dtype is for .npy"),
        ("one.safetensors out.safetensors --dtype f8", "bits or bytes"),
        ("one.safetensors out.safetensors --dtype f16", _F16_REFUSAL),
        ("one.safetensors out.PT", "what a .PT file does"),
        ("one.safetensors config.json", "what a .json file does"),
        ("x.npy out.npz", "what a .npz file does"),
        ("one.safetensors out.npy", "out.npy cannot hold"),
        ("one.safetensors absent/out.safetensors", "create its folder"),
        (f"one.safetensors absent/{INDEX}", "create its folder"),
        ("x.npy out.safetensors", "end it in .npy"),
        (
            f"{INDEX} out.safetensors",
            "cannot read two.safetensors: model.safetensors.index.json names",
        ),
        *((f"{kind}.safetensors out.safetensors", BROKEN[kind][1]) for kind in ("lfs", "gap")),
    ],
)
def test_bad_input_leaves_the_destination_alone(command, line, cause):
    write_shards(".")
    os.rename("two.safetensors", "out.safetensors")
    np.save("x.npy", [1])
    for kind in ("lfs", "gap"):
        Path(f"{kind}.safetensors").write_bytes(BROKEN[kind][0])
    before = contents(".")
    assert cause in command(f"convert {line} --force").refusal()
    assert contents(".") == before


@pytest.mark.parametrize("output", ["out.safetensors", INDEX])
def test_ctrl_c_leaves_no_output(command, monkeypatch, output):
    index, _ = write_shards("in")
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)  # so that there is something to remove
    monkeypatch.setattr(_platform, "write_at", lambda *args: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    try:
        assert command(f"convert {index} {output} --dtype float16").status == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert os.listdir() == ["in"]


def test_an_input_that_is_cut_meanwhile_is_an_error_and_not_a_crash(command, monkeypatch):
    write("in.safetensors", {"a": np.ones(9), "b": np.ones(9)})
    monkeypatch.setattr(runs, "SMALL_BYTES", 0)  # so that there is a second read
    write_at = _platform.write_at
    monkeypatch.setattr(
        _platform, "write_at", lambda *a: os.truncate("in.safetensors", 9) or write_at(*a)
    )
    assert "shrank" in command(CONVERT).refusal()
    assert os.listdir() == ["in.safetensors"]


@pytest.fixture
def many_threads(monkeypatch):
    monkeypatch.setattr(_native, "threads", lambda: 4)
    monkeypatch.setattr(loop, "PIECE_BYTES", 64)


@pytest.mark.usefixtures("many_threads")
def test_threads_share_the_pieces_and_their_overflows_add_up(command):
    arrays = {f"w{n}": np.arange(n, dtype="f4") * 100 for n in (0, 1, 33, 700, 2000)}
    write("in.safetensors", arrays | {"ids": np.arange(301, dtype="u2")})
    status, _, err = command(f"{CONVERT} --dtype float16 --saturate")
    assert (status, err.splitlines()[1:]) == (0, ["  1,344 in 'w2000'", "  44 in 'w700'"])
    found = read_raw("out.safetensors")
    assert found["ids"][2] == np.arange(301, dtype="u2").tobytes()
    for name, array in arrays.items():
        assert found[name][2] == array.clip(max=65504).astype("f2").tobytes()


@pytest.mark.usefixtures("many_threads")
@pytest.mark.parametrize("fails_on_main", [True, False])
def test_a_failure_on_any_thread_stops_them_all(command, monkeypatch, fails_on_main):
    write("in.safetensors", {"w": np.ones(2**16, "f4")})
    write_at, failed, written = _platform.write_at, threading.Event(), []

    def write_or_fail(*args):
        if (threading.current_thread() is threading.main_thread()) == fails_on_main:
            failed.set()
            raise OSError(errno.ENOSPC, "full")
        failed.wait()
        threading.Event().wait(0.01)
        written.append(write_at(*args))  # which would raise on a file that is already closed
        return written[-1]

    monkeypatch.setattr(_platform, "write_at", write_or_fail)
    assert "free some space" in command(f"{CONVERT} --dtype float16").refusal()
    assert os.listdir() == ["in.safetensors"]
    assert len(written) < 2**10  # of 2**12


@pytest.mark.parametrize(
    ("source", "output", "files"),
    [("x.npy", "out.npy", 1), (f"in/{INDEX}", "out.safetensors", 1), (f"in/{INDEX}", INDEX, 3)],
)
def test_it_waits_for_the_disk_only_to_replace_a_file(command, monkeypatch, source, output, files):
    write_shards("in")
    np.save("x.npy", [1])
    flushed = []
    monkeypatch.setattr(os, "fsync", flushed.append)
    assert (command(f"convert {source} {output} --force").status, flushed) == (0, [])
    assert command(f"convert {source} {output} --force").status == 0
    assert len(flushed) >= files


def test_a_write_error_that_shows_only_at_a_close_leaves_no_output(command, monkeypatch):
    def close(fd, close=os.close):
        monkeypatch.setattr(os, "close", close)
        close(fd)
        raise OSError(errno.EDQUOT, "over quota")

    write("in.safetensors", {"w": np.ones(3)})
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)  # as on NFS
    monkeypatch.setattr(os, "close", close)
    assert "over quota" in command(CONVERT).refusal()
    assert os.listdir() == ["in.safetensors"]
