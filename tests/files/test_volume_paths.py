"""The names and the locks that other libraries' files meet, where the systems differ."""

import errno
import gc
import os
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.peers import Peer

import restride as rs
from restride._files.formats.libraries import writing

zarr, h5py, netCDF4 = map(Peer, ("zarr", "h5py", "netCDF4"))

VOLUME = np.arange(24, dtype="i4").reshape(2, 3, 4)
KINDS = ["NETCDF4", "NETCDF3_CLASSIC"]


@pytest.fixture(autouse=True)
def volume(here):
    np.save("in.npy", VOLUME)


def converted(path):
    rs.convert_file(path, "out.npy", force=True)
    return np.load("out.npy")


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def in_netcdf(path, kind):
    with netCDF4.Dataset("plain.nc", "w", format=kind) as file:
        for name, n in zip("zyx", VOLUME.shape, strict=True):
            file.createDimension(name, n)
        file.createVariable("v", "i4", tuple("zyx"))[:] = VOLUME
    os.renames("plain.nc", path)
    return path


@pytest.mark.parametrize("folder", ["mes données", "体 積"])
class TestAPathOutsideAscii:
    @pytest.mark.parametrize("kind", KINDS)
    def test_netcdf(self, folder, kind):
        assert_array_equal(converted(in_netcdf(f"{folder}/é.nc", kind)), VOLUME)

    @pytest.mark.parametrize(
        ("peer", "name"), [("zarr", "é.ZARR:a/é"), ("h5py", "é.h5:a/é"), ("tifffile", "é.tif")]
    )
    def test_what_is_written_is_read(self, folder, peer, name):
        pytest.importorskip(peer)
        os.mkdir(folder)
        rs.convert_file("in.npy", path := os.path.abspath(folder) + os.sep + name)
        rs.convert_file(path, path, force=True)
        assert_array_equal(converted(path), VOLUME)


@pytest.mark.parametrize(("peer", "file"), [("zarr", "a.zarr"), ("h5py", "a.h5")])
def test_an_array_is_read_by_the_name_that_wrote_it(peer, file):
    pytest.importorskip(peer)
    rs.convert_file("in.npy", path := f"{file}:{os.path.join('day', 'x')}")
    assert list(rs.inspect(path).arrays) == ["day/x"]
    assert_array_equal(converted(path), VOLUME)


def test_a_file_behind_a_link_is_closed_at_once():
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("x", data=VOLUME, chunks=True)
    with h5py.File("master.h5", "w") as file:
        file["external"] = h5py.ExternalLink("data.h5", "x")
    gc.disable()
    try:
        assert_array_equal(converted("master.h5"), VOLUME)
        h5py.File("data.h5", "r+").close()
    finally:
        gc.enable()
    with h5py.File("data.h5") as file:
        theirs = file["x"]
        rs.inspect("master.h5")
        assert_array_equal(theirs[...], VOLUME)


def test_a_file_that_a_writer_has_locked_is_not_called_damaged():
    h5py.File("a.h5", "w").close()
    code = "import h5py; file = h5py.File('a.h5', 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as writer:
        writer.stdout.readline()
        try:
            with pytest.raises(ValueError, match="is open in a program that writes to it"):
                rs.inspect("a.h5")
        finally:
            writer.communicate(b"\n")


@pytest.mark.parametrize(
    "text",
    [
        f"write failed, errno = {errno.ENOSPC}, error message = ...",
        pytest.param(f"[os_error_code='{errno.ENOSPC}']", marks=pytest.mark.posix),
        pytest.param("[os_error_code='112']", marks=pytest.mark.windows),
    ],
)
def test_a_librarys_full_disk_is_found(text):
    with pytest.raises(OSError, match=r"(?i)space|full") as caught, writing():
        raise ValueError(text)
    assert caught.value.errno == errno.ENOSPC


def test_a_librarys_error_without_a_number_keeps_its_words():
    with pytest.raises(OSError, match="unable to lock"), writing():
        raise OSError("unable to lock file, errno = 0")


@contextmanager
def read_only(path):
    os.chmod(path, stat.S_IREAD)
    yield
    os.chmod(path, stat.S_IWRITE)


@pytest.mark.windows
class TestOnWindows:
    @pytest.mark.parametrize("kind", KINDS)
    def test_netcdf_on_a_drive_without_short_names(self, monkeypatch, kind):
        monkeypatch.setattr("restride._platform.windows.files._short_path", lambda path: path)
        assert_array_equal(converted(in_netcdf("mes données/é.nc", kind)), VOLUME)
        with pytest.raises(ValueError, match="outside Windows' code page; copy the file"):
            converted(in_netcdf("体積ሀ.nc", kind))

    @pytest.mark.parametrize(
        "output",
        [
            "nul.zarr",
            "a?.zarr",
            "g.zarr:con",
            "g.zarr:12:30",
            "g.zarr:C:x",
            "g.zarr:a./b",
            "n.zarr:a.",
        ],
    )
    def test_a_zarr_name_that_no_folder_can_have(self, output):
        zarr.open_group("g.zarr")
        before = everything()
        with pytest.raises(ValueError, match=r"Windows .*; choose another name"):
            rs.convert_file("in.npy", output)
        assert everything() == before

    @pytest.mark.parametrize(("hold", "why"), [(open, "open or mapped"), (read_only, "read-only")])
    def test_a_zarr_array_that_cannot_be_deleted_stays(self, monkeypatch, hold, why):
        monkeypatch.setattr("restride._platform.windows.files._PATIENCE", 0.05)
        zarr.create_array("a.zarr", data=VOLUME + 1)
        before, cause = everything(), rf"a\.zarr: zarr\.json is in it, and it is {why}"
        with hold("a.zarr/zarr.json"), pytest.raises(PermissionError, match=cause):
            rs.convert_file("in.npy", "a.zarr", force=True)
        assert everything() == before
