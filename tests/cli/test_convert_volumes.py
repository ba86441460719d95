"""The command on volumes: its flags, its refusals, and what a failure leaves."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.peers import Peer

import restride as rs
from restride._files import loop

zarr, h5py, tifffile = map(Peer, ("zarr", "h5py", "tifffile"))

VOLUME = np.arange(6 * 8 * 10, dtype="u2").reshape(6, 8, 10)


@pytest.fixture(autouse=True)
def volume(command):
    np.save("in.npy", VOLUME)


@pytest.fixture
def collections(command):
    with h5py.File("scan.h5", "w") as file:
        file["entry/counts"], file["entry/dark"] = VOLUME, VOLUME[0]
        file["entry/counts"].attrs["units"] = "counts"
    group = zarr.open_group("group.zarr")
    group["a"], group["b"] = VOLUME, VOLUME[0]


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_a_stack_becomes_a_chunked_volume(command):
    tifffile.imwrite("stack.tif", VOLUME)
    assert command("convert stack.tif volume.zarr --axes 2,0,1 --chunks 64,64,64") == (0, "", "")
    assert_array_equal(zarr.open_array("volume.zarr")[...], VOLUME.transpose(2, 0, 1))
    assert "10 x 6 x 8  uint16  64 x 64 x 64" in command("inspect volume.zarr").out


@pytest.mark.usefixtures("collections")
def test_one_dataset_is_scaled(command):
    status, _, err = command("convert scan.h5:entry/counts scan.npy --dtype float32 --scale 0.001")
    assert_array_equal(np.load("scan.npy"), VOLUME * np.float32(0.001), strict=True)
    assert status == 0
    assert "note: not carried over: the attribute units" in err
    assert "entry/dark" in command("inspect scan.h5").out
    assert '"units": "counts"' in command("inspect scan.h5:entry/counts --json").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dtype u8", "note: --dtype u8 is uint64, since NumPy's short names count bytes"),
        ("--scale 1/4", "lost their fractions; pass --dtype float32"),
        ("--dtype uint8 --scale 0.5", ""),
        ("--dtype uint8 --shift -10", "warning: 224 of the values were outside the range of uint8"),
        ("--shift=-1,0,0,0,0,0,0,0,0,-10 --order F", "warning: 2 of the values were outside"),
        ("--dtype float16 --scale 1000", "warning: 414 of the values overflowed float16"),
        ("--dtype float32 --scale 1e-60", "warning: 479 of the values were too small"),
    ],
)
def test_what_is_said_of_the_values(command, flags, words):
    status, _, err = command(f"convert in.npy out.npy {flags}")
    assert (status, bool(err)) == (0, bool(words))
    assert words in err


@pytest.mark.usefixtures("collections")
def test_bad_input_is_one_line_and_changes_nothing(command):
    VOLUME.tofile("in.raw")
    np.savez("two.npz", a=VOLUME, b=VOLUME)
    shutil.copytree("group.zarr/a", "cut.zarr")
    os.truncate("cut.zarr/c/0/0/0", 50)
    os.makedirs("photos.zarr/holiday")
    zarr.open_group("nested.zarr")["day/a"] = VOLUME
    shutil.copy("scan.h5", "scan.dat")
    with tifffile.TiffWriter("two.tif") as tiff:
        tiff.write(VOLUME)
        tiff.write(VOLUME[0])
    Path("notes.h5").write_text("not HDF5")
    Path("page.tif").write_text("<!DOCTYPE html>")
    refusals = {
        "scan.h5 o.npy": "(entry/counts, entry/dark); name one, as in scan.h5:entry/counts",
        "group.zarr o.h5": "2 arrays (a, b)",
        "two.npz o.zarr": "2 arrays (a, b)",
        "scan.h5:entry/drak o.npy": "no array 'entry/drak'; choose from entry/dark, entry/counts",
        "group.zarr:c o.npy": "choose from a, b",
        "in.npy:a o.npy": "leave out :a",
        "absent.h5:a o.npy": "cannot read absent.h5: No such file",
        "cut.zarr o.zarr": "cut.zarr is cut short or damaged",
        "page.tif o.npy": "a web page",
        "in.raw o.npy": "--input-shape and --input-dtype",
        "in.raw o.npy --input-shape 6,8,10": "add --input-dtype",
        "in.raw o.npy --input-shape 6,8,11 --input-dtype u2": "has 960 bytes",
        "in.npy o.npy --input-shape=-1 --input-dtype u1": "leave out --input-shape",
        **{f"in.npy o.{end}": "would not hold" for end in ("png", "FITS", "wav", "nii.gz", "nc")},
        "in.npy o.npy:a": "leave out :a",
        "photos.zarr o.npy": "is not a Zarr store",
        "in.npy o.tif:a": "leave out :a",
        "in.npy o.zarr:../a": "cannot name an array",
        "in.npy absent/o.zarr": "create its folder",
        "in.npy o.npy --chunks 2": "--chunks is for .zarr or .h5",
        "in.npy o.h5 --shards 2": "--shards is for .zarr",
        "in.npy o.zarr --order F": "--order is for .npy",
        "in.npy o.zarr --chunks 2,2": "one for each of its axes",
        "in.npy o.zarr --chunks 0": "positive lengths",
        "in.npy o.zarr --chunks 2 --shards 3": "a multiple",
        "in.npy o.zarr --shards 2 --zarr-format 2": "no shards",
        "in.npy o.zarr --max-memory 100": "raise --max-memory",
        "in.npy o.zarr --temp-dir absent": "not a folder",
        **{f"in.npy o.{end} --dtype bf16": "cannot hold bfloat16" for end in ("zarr", "h5", "tif")},
        "in.npy o.ome.tif --dtype int64": "plain .tif",
        "in.npy o.tif --crop 0,0": "cannot have shape (10,)",
        "in.npy o.npy --crop 6:": "leaves nothing of axis 0",
        "in.npy o.npy --crop ::-1": "positive :STEP",
        "in.npy o.npy --crop 0,0,0,0": "give fewer",
        "in.npy o.npy --scale 1/0": "give a number",
        "in.npy scan.h5": "scan.h5 exists; pass --force",
        "in.npy scan.h5:entry/dark": "scan.h5:entry/dark exists; pass --force",
        "in.npy group.zarr:a": "group.zarr:a exists; pass --force",
        "in.npy scan.h5 --force": "--force would delete",
        "in.npy group.zarr --force": "--force would delete",
        "in.npy nested.zarr:day --force": "is a group",
        "in.npy two.tif --force": "--force would delete; choose another name",
        "scan.dat:entry/dark scan.dat --force": "--force would delete; choose another name",
        "in.npy notes.h5:a --force": "is not HDF5",
        "in.npy o.mat:a": "would not hold",
        "in.npy scan.h5:entry --force": "is a group",
        "in.npy scan.h5:entry/dark/a --force": "not a group",
        "in.npy group.zarr:a/b --force": "is an array",
        "in.npy photos.zarr --force": "is not Zarr",
    }
    before = everything()
    for line, cause in refusals.items():
        assert cause in command(f"convert {line}").refusal(), line
        assert everything() == before, line


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("zarr", "in.npy o.zarr", "zarr"),
        ("h5py", "in.npy o.h5", "hdf5"),
        ("tifffile", "in.npy o.tif", "tiff"),
        ("nibabel", "x.nii o.npy", "nifti"),
        ("netCDF4", "x.nc o.npy", "netcdf"),
    ],
)
def test_a_missing_extra_is_named(command, monkeypatch, module, line, extra):
    Path("x.nii").write_bytes(Path("x.nc").write_bytes(b"CDF\1").to_bytes(400))
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {module}` (the {extra} extra)" in command(f"convert {line}").refusal()


def test_too_little_space(command, monkeypatch):
    zarr.create_array("maps.zarr", data=np.ones((32, 64, 64), "f4"), chunks=(1, 64, 64))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    before = everything()
    line = command("convert maps.zarr o.zarr --chunks=-1,8,8 --max-memory 120kB").refusal()
    assert "100 bytes free, and it needs 524,288; give --temp-dir" in line
    for output in ("o.h5", "o.tif"):
        assert "free some space" in command(f"convert in.npy {output}").refusal()
    assert everything() == before


@pytest.mark.usefixtures("collections")
def test_arrays_are_added_and_replaced_beside_the_others(command):
    for line in (
        "in.npy scan.h5:new/volume",
        "scan.h5:entry/counts scan.h5:entry/counts --force --axes 2,1,0 --chunks 4",
        "in.npy group.zarr:new/volume",
        "group.zarr:a group.zarr:a --force --axes 2,1,0",
    ):
        assert command(f"convert {line}") == (0, "", "")
    with h5py.File("scan.h5") as file:
        for root, turned, other in (
            (file, "entry/counts", "entry/dark"),
            (zarr.open("group.zarr"), *"ab"),
        ):
            assert_array_equal(root["new/volume"][...], VOLUME)
            assert_array_equal(root[turned][...], VOLUME.T)
            assert_array_equal(root[other][...], VOLUME[0])
    assert sorted(os.listdir()) == ["group.zarr", "in.npy", "scan.h5"]


@pytest.mark.usefixtures("collections")
@pytest.mark.parametrize("stop", ["full disk", "Ctrl-C"])
def test_a_failure_after_the_last_write_changes_nothing(command, monkeypatch, stop):
    def fail(mover):
        mover._finish_writing()
        if stop == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(loop._Mover, "finish", fail)
    previous, before = signal.signal(signal.SIGINT, signal.default_int_handler), everything()
    outputs = "o.zarr o.h5 o.tif scan.h5:x scan.h5:entry/dark group.zarr:x/y group.zarr:b"
    try:
        for output in outputs.split():
            status = command(f"convert in.npy {output} --force").status
            assert (status, everything()) == (130 if stop == "Ctrl-C" else 1, before)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("collections")
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    "file", [pytest.param("scan.h5", marks=pytest.mark.posix), "new.h5", "group.zarr", "new.zarr"]
)
def test_an_array_that_another_command_adds_meanwhile_is_kept(command, monkeypatch, file, force):
    def add_theirs(mover):
        monkeypatch.setattr(loop._Mover, "finish", finish)
        finish(mover)
        rs.convert_file("in.npy", f"{file}:day/theirs")

    finish = loop._Mover.finish
    monkeypatch.setattr(loop._Mover, "finish", add_theirs)
    status = command(f"convert in.npy {file}:day/ours" + " --force" * force).status
    names = [name for name in rs.inspect(file).arrays if name.startswith("day/")]
    is_zarr = file.endswith(".zarr")
    assert (status, names) == ((0, ["day/ours", "day/theirs"]) if is_zarr else (1, ["day/theirs"]))
    assert not list(Path().glob(".restride*"))


@pytest.mark.usefixtures("collections")
def test_nothing_is_added_to_a_read_only_file(command, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root may write any file
    assert "scan.h5 is read-only" in command("convert in.npy scan.h5:new").refusal()


@pytest.mark.posix
@pytest.mark.parametrize("output", ["o.h5", "o.h5 --chunks 16", "o.tif", "o.zarr --chunks 32"])
def test_a_librarys_failed_write_is_one_line(command, monkeypatch, output):
    import resource

    for peer in ("h5py", "tifffile", "zarr", "tensorstore"):
        pytest.importorskip(peer)
    monkeypatch.setattr("restride._files.stores.zarr.WORTH_TENSORSTORE", 0)
    np.save("in.npy", np.random.default_rng(0).random((64, 64, 64)))
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, previous[1]))
    try:
        outcome = command(f"convert in.npy {output}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    assert f"cannot write {output.split()[0]}: File too large; " in outcome.refusal()
    assert os.listdir() == ["in.npy"]


@pytest.mark.parametrize("program", [["-m", "restride"], ["restride"]], ids=["module", "script"])
def test_ctrl_c_while_the_command_starts(program):
    """A NumPy that presses Ctrl-C as it is imported stands in for a slow one."""
    os.mkdir("slow")
    Path("slow/numpy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    Path("restride").write_text("from restride._cli import main")
    Path("slow/sitecustomize.py").write_text(
        "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    path = os.pathsep.join(filter(None, ("slow", os.environ.get("PYTHONPATH"))))
    line = [sys.executable, *program, "info"]
    result = subprocess.run(line, capture_output=True, env=os.environ | {"PYTHONPATH": path})
    assert (result.returncode, result.stderr) == (130, b"")


def test_a_name_that_gives_no_format_gets_a_note(command):
    tifffile.imwrite("in.tif", VOLUME, photometric="minisblack")
    status, _, note = command("convert in.tif volume.zar")
    assert status == 0
    assert "volume.zar gives no format, so it is a .npy file" in note
    assert_array_equal(np.load("volume.zar"), VOLUME)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [("--shift -inf", "--shift=VALUE"), ("--quantise fp8", "see `restride convert --help`")],
)
def test_a_mistyped_flag_gets_its_own_cure(command, flags, cure):
    assert cure in command(f"convert in.npy o.zarr {flags}").refusal(status=2)
