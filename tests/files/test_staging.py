"""Rechunking by way of a temporary file, and what else `copy_chunked` learns from a store."""

import errno
import math
import os
import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.peak import traced_peak
from support.peers import Peer

import restride as rs
from restride._files import staging
from restride._files.file import File
from restride._files.stores import nifti
from restride._files.stores import zarr as zarr_stores

pytestmark = pytest.mark.usefixtures("here")

zarr, netCDF4, nibabel, xarray = map(Peer, ("zarr", "netCDF4", "nibabel", "xarray"))

MAPS = np.random.default_rng(0).random((96, 32, 40), "f4")


class Chunked:
    """Counts how often each chunk is read and written."""

    def __init__(self, data, chunks):
        self.data, self.chunks, self.shape, self.dtype = data, chunks, data.shape, data.dtype
        self.reads, self.writes = np.zeros((2, *-(-np.array(data.shape) // chunks)), int)

    def _cells(self, block):
        pairs = zip(block, self.chunks, strict=True)
        return tuple(slice(part.start // n, -(-part.stop // n)) for part, n in pairs)

    def __getitem__(self, block):
        self.reads[self._cells(block)] += 1
        return self.data[block]

    def __setitem__(self, block, values):
        self.writes[self._cells(block)] += 1
        self.data[block] = values


def maps_and_series():
    return Chunked(MAPS, (1, 32, 40)), Chunked(np.zeros_like(MAPS), (96, 4, 4))


@pytest.fixture
def temporary_files(monkeypatch):
    made, real = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **k: made.append(real(**k)) or made[-1])
    return made


def test_maps_become_series_with_each_chunk_moved_once(temporary_files):
    src, dst = maps_and_series()
    rs.copy_chunked(dst, src, max_memory="80kB", temp_dir=".")
    assert_array_equal(dst.data, MAPS)
    assert {*src.reads.flat, *dst.writes.flat} == {1}
    assert not dst.reads.any()
    assert [file.closed for file in temporary_files] == [True]
    assert not os.listdir()


def test_no_file_is_made_where_it_would_not_read_less(temporary_files):
    for memory in (MAPS.nbytes * 3 // 2, MAPS.nbytes * 4):
        src, dst = maps_and_series()
        rs.copy_chunked(dst, src, max_memory=memory)
        assert src.reads.max() <= 2
    assert not temporary_files


def test_any_chunks_axes_and_casts(monkeypatch, temporary_files):
    monkeypatch.setattr(staging, "_WORTH_A_FILE", -math.inf)
    monkeypatch.setattr("restride._files.stores.tiled._TILE_BYTES", 64)
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = rng.integers(1, 14, rng.integers(1, 5))
        axes, data = rng.permutation(len(shape)), rng.integers(99, size=shape, dtype="i2")
        scale = rng.integers(1, 3, shape[axes][-1])
        src = Chunked(data, tuple(rng.integers(1, 5, len(shape)).tolist()))
        result = np.zeros(shape[axes], rng.choice(["u1", "f8"]))
        dst = Chunked(result, tuple(rng.integers(1, 4, len(shape)).tolist()))
        rs.copy_chunked(dst, src, axes=axes, scale=scale, max_memory=int(rng.integers(6000, 9000)))
        assert_array_equal(result, data.transpose(axes) * scale)
        assert {*src.reads.flat, *dst.writes.flat} == {1}
    assert len(temporary_files) == 40


def test_too_little_temporary_space(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    src, dst = maps_and_series()
    with pytest.raises(OSError, match=r"1,000 bytes free, and it needs 491,520; give temp_dir"):
        rs.copy_chunked(dst, src, max_memory="80kB", temp_dir=".")
    assert not src.reads.any()
    assert not dst.writes.any()
    with pytest.warns(UserWarning, match=r"takes \d+ passes.* give temp_dir"):
        rs.copy_chunked(dst, src, max_memory="80kB")
    assert_array_equal(dst.data, MAPS)
    with pytest.raises(ValueError, match="not a folder"):
        rs.copy_chunked(dst, src, temp_dir="absent")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_the_file_goes_after_a_failure(monkeypatch, temporary_files, error):
    def fail(file, *args):
        with file.opened():
            raise error

    monkeypatch.setattr(File, "write_runs", fail)
    src, dst = maps_and_series()
    with pytest.raises(type(error), match="give temp_dir" if error.args else None):
        rs.copy_chunked(dst, src, max_memory="80kB", temp_dir=".")
    assert temporary_files[0].closed
    assert not os.listdir()


@pytest.mark.slow
def test_both_stages_stay_within_the_limit(temporary_files):
    data = np.random.default_rng(0).integers(2**16, size=(256, 128, 256), dtype="u2")
    src = zarr.create_array("in", data=data, chunks=(1, 128, 256))
    dst = zarr.create_array("out", shape=data.T.shape, dtype="u2", chunks=(16, 16, 256))
    with traced_peak() as peak:
        rs.copy_chunked(dst, src, axes=(2, 1, 0), max_memory=2**22)
    assert peak.bytes < 2**22
    assert temporary_files
    assert_array_equal(dst[...], data.T)


def test_only_a_limit_that_was_given_refuses_large_shards():
    options = {"chunks": (64,) * 3, "shards": (1024,) * 3}
    dst = zarr.create_array("out", shape=MAPS.shape, dtype="f4", **options)
    with pytest.raises(ValueError, match="raise max_memory"):
        rs.copy_chunked(dst, MAPS, max_memory="1GiB")
    rs.copy_chunked(dst, MAPS)
    assert_array_equal(dst[...], MAPS)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0)])
def test_a_compressed_nifti_is_read_once(monkeypatch, axes):
    nibabel.Nifti1Image(MAPS, np.eye(4)).to_filename("in.nii.gz")
    starts, read = [], nifti.Gzipped.read_runs
    monkeypatch.setattr(
        nifti.Gzipped, "read_runs", lambda f, at, to: read(f, at, to) or starts.extend(at)
    )
    dst = np.zeros(MAPS.transpose(axes).shape, "f4")
    rs.copy_chunked(dst, nibabel.load("in.nii.gz").dataobj, axes=axes, max_memory="80kB")
    assert_array_equal(dst, MAPS.transpose(axes))
    assert len(starts) > 8
    assert starts == sorted(set(starts))


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz", "in.nii.bz2"])
def test_a_scaled_nifti_gives_its_values(name):
    nibabel.Nifti1Image(MAPS[:3] * 0.65 + 0.25, np.eye(4), dtype="i2").to_filename(name)
    image = nibabel.load(name)
    rs.save("out.npy", image.dataobj)
    assert_array_equal(np.load("out.npy"), image.get_fdata(), strict=True)
    with pytest.raises(TypeError, match=r"src\.dataobj"):
        rs.copy_chunked(MAPS[:3].copy(), image)


def test_a_store_whose_slices_change_their_dtype_is_not_saved_wrongly():
    class Fickle(Chunked):
        def __getitem__(self, block):
            return self.data[block] / 2 if self.data[block].size > 1 else self.data[block]

    src = Fickle(np.arange(6), (2,))
    with pytest.raises(TypeError, match="a slice of it has float64"):
        rs.save("out.npy", src)
    rs.copy_chunked(dst := np.zeros(6), src)
    assert_array_equal(dst, np.arange(6) / 2)


@pytest.fixture
def netcdf():
    with netCDF4.Dataset("maps.nc", "w") as file:
        for name, n in zip("tyx", MAPS.shape, strict=True):
            file.createDimension(name, n)
        yield file


def test_netcdf_packs_and_unpacks_as_it_does_by_itself(netcdf):
    ours, theirs = (netcdf.createVariable(name, "i2", tuple("tyx")) for name in "ab")
    ours.scale_factor = theirs.scale_factor = 0.01
    theirs[:] = values = MAPS.astype("f8") + 280
    rs.copy_chunked(ours, values)
    assert_array_equal(ours[:], theirs[:])
    rs.save("out.npy", ours)
    assert_array_equal(np.load("out.npy"), theirs[:].data, strict=True)
    ours[5, 6, 7] = np.ma.masked
    with pytest.raises(ValueError, match=r"masked value at \(5, 6, 7\).*set_auto_maskandscale"):
        rs.copy_chunked(values, ours, max_memory=10**5)
    ours.set_auto_maskandscale(False)
    rs.copy_chunked(values, ours)
    assert values[5, 6, 7] == -32767
    with pytest.raises(TypeError, match="src is a group"):
        rs.copy_chunked(values, netcdf)


def test_netcdfs_and_xarrays_chunks_are_seen(netcdf, monkeypatch):
    pytest.importorskip("dask")
    variable = netcdf.createVariable("v", "f4", tuple("tyx"), chunksizes=(96, 4, 4))
    variable[:] = MAPS
    netcdf.sync()
    counter, read = Chunked(MAPS, (96, 4, 4)), zarr_stores.Sliced._read

    def counting(store, block, scratch):
        counter[block]
        return read(store, block, scratch)

    monkeypatch.setattr(zarr_stores.Sliced, "_read", counting)
    with xarray.open_dataarray("maps.nc") as lazy:
        for count, src in enumerate((variable, lazy), 1):
            rs.copy_chunked(dst := np.zeros_like(MAPS), src, max_memory="100kB")
            assert_array_equal(dst, MAPS)
            assert set(counter.reads.flat) == {count}
        for dst in (lazy, lazy.chunk()):
            with pytest.raises(TypeError, match="lazy DataArray, which stores nothing"):
                rs.copy_chunked(dst, MAPS)
    rs.copy_chunked(dst := xarray.DataArray(np.zeros_like(MAPS)), MAPS)
    assert_array_equal(dst, MAPS)


def test_a_data_array_is_not_transposed_onto_itself():
    square = MAPS[0, :, :32].copy()
    labelled = xarray.DataArray(square)
    for dst, src in ((labelled, labelled.T), (square.T, labelled), (labelled.variable, square.T)):
        with pytest.raises(ValueError, match="share their storage"):
            rs.copy_chunked(dst, src, max_memory=500)
    assert_array_equal(square, MAPS[0, :, :32])


def test_losses_are_counted_with_each_values_own_scale(temporary_files):
    zarr.create_array("in.zarr", data=MAPS, chunks=(1, 32, 40))
    scale = np.repeat([512.0, 1.0], 48)
    flags = {"axes": (1, 2, 0), "chunks": (4, 4, -1), "max_memory": "50kB"}
    report = rs.convert_file("in.zarr", "out.zarr", "u1", scale=scale, **flags)
    assert temporary_files
    assert report.overflows == {"": (MAPS[:48] >= 0.5).sum()}
    expected = np.minimum(MAPS.transpose(1, 2, 0) * scale, 255).astype("u1")
    assert_array_equal(zarr.open("out.zarr")[...], expected)


@pytest.mark.parametrize(
    "reopen",
    [
        rs.load,
        lambda path: rs.load(path, kind="numpy"),
        lambda path: rs.view(np.load(path, mmap_mode="r")),
        lambda path: memoryview(np.load(path, mmap_mode="r")[:]),
    ],
)
@pytest.mark.parametrize("lists_maps", [True, False])  # only Linux does
def test_a_file_is_not_transposed_onto_itself(reopen, lists_maps, monkeypatch):
    if not lists_maps:
        monkeypatch.setattr("restride._files.stores.maps._MAPS", "absent")
    np.save("square.npy", square := MAPS[0, :, :32])
    dst = np.load("square.npy", mmap_mode="r+")
    with pytest.raises(ValueError, match="share their storage"):
        rs.copy_chunked(dst, reopen("square.npy"), axes=(1, 0))
    rs.copy_chunked(dst, reopen("square.npy"), scale=2, max_memory=500)
    assert_array_equal(dst, square * 2)


def test_tensorstore_arrays():
    tensorstore = pytest.importorskip("tensorstore")
    zarr.create_array("in", data=MAPS, chunks=(8, 32, 40))
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": os.path.abspath("in")}}
    src = tensorstore.open(spec, read=True).result()
    dst = tensorstore.open(
        {"driver": "zarr3", "kvstore": "memory://"},
        create=True,
        dtype="float64",
        shape=(40, 32, 90),
    ).result()
    rs.copy_chunked(dst, src[6:], axes=(2, 1, 0))
    assert_array_equal(dst.read().result(), MAPS[6:].T)
    with pytest.raises(ValueError, match="read-only"):
        rs.copy_chunked(src, MAPS)


@pytest.mark.parametrize(
    "options", [{"shards": (96, 32, 20)}, {"zarr_format": 2, "order": "F"}], ids=str
)
def test_tensorstore_stores_the_chunks_that_zarr_would(options, monkeypatch):
    pytest.importorskip("tensorstore")
    data = np.where(np.arange(40) < 20, MAPS, 7).astype(">f4" if "order" in options else "f4")
    ours, theirs = (
        zarr.create_array(
            p, shape=data.shape, dtype=data.dtype, chunks=(50 - 2, 16, 20), fill_value=7, **options
        )
        for p in "ab"
    )
    theirs[...] = data
    with monkeypatch.context() as patch:
        patch.setattr(zarr_stores, "WORTH_TENSORSTORE", 0)
        patch.setattr(zarr.Array, "__getitem__", None)
        patch.setattr(zarr.Array, "__setitem__", None)
        rs.copy_chunked(ours, theirs)
    assert_array_equal(ours[...], data)
    files = [sorted(name for *_, names in os.walk(p) for name in names) for p in "ab"]
    assert files[0] == files[1]


def test_rectilinear_chunks():
    class Rectilinear(zarr.Array):
        """As from version 3.2 on."""

        read_chunk_sizes = write_chunk_sizes = ((48, 48), (32,), (20, 20))

        @property
        def chunks(self):
            raise NotImplementedError

    array = zarr.create_array({}, shape=MAPS.shape, dtype="f4", chunks=(48, 32, 20))
    store = Rectilinear(array.async_array)
    rs.copy_chunked(store, MAPS)
    rs.copy_chunked(dst := np.zeros_like(MAPS), store)
    assert_array_equal(dst, MAPS)
