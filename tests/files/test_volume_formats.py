"""Each format against its own library: what that writes is read, and it reads what is written."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.peers import Peer

import restride as rs
from restride._files.stores import hdf5

pytestmark = pytest.mark.usefixtures("here")

zarr, h5py, tifffile, nibabel, netCDF4, xarray = map(
    Peer, ("zarr", "h5py", "tifffile", "nibabel", "netCDF4", "xarray")
)

VOLUME = np.random.default_rng(0).integers(1, 4000, (5, 36, 40), "u2")


def read(path):
    """With the format's own library."""
    file, _, name = path.partition(":")
    if file.endswith(".zarr"):
        return zarr.open_array(file, path=name, mode="r")[...]
    if file.endswith(".h5"):
        with h5py.File(file) as root:
            return root[name or next(iter(root))][...]
    return np.load(file) if file.endswith(".npy") else tifffile.imread(file)


def converted(path, **flags):
    rs.convert_file(path, "out.npy", force=True, **flags)
    return np.load("out.npy")


def in_hdf5(path, data=VOLUME, **options):
    with h5py.File(path, "w", userblock_size=options.pop("userblock", None)) as file:
        file.create_dataset("entry/counts", data=data, **options)


def in_netcdf(path, kind, **options):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, n in zip("tyx", (None, *VOLUME.shape[1:]), strict=True):
            file.createDimension(name, n)
        file.createVariable("v", "i2", tuple("tyx"), **options)[:] = VOLUME


def in_nifti(path, image="Nifti1Image"):
    getattr(nibabel, image)(VOLUME, np.eye(4)).to_filename(path)


def in_tiff(path, **options):
    tifffile.imwrite(path, VOLUME, photometric="minisblack", **options)


SOURCES = {
    "v3.zarr": lambda p: zarr.create_array(p, data=VOLUME, chunks=(2, 16, 16)),
    "v2.zarr": lambda p: zarr.create_array(p, data=VOLUME.astype(">u2"), zarr_format=2, order="F"),
    "shards.zarr": lambda p: zarr.create_array(
        p, data=VOLUME, chunks=(2, 18, 20), shards=(4, 36, 20)
    ),
    "plain.h5": lambda p: in_hdf5(p, VOLUME.astype(">u2")),
    "userblock.h5": lambda p: in_hdf5(p, userblock=1024),
    "GZIP.HDF5": lambda p: in_hdf5(p, chunks=(2, 16, 16), compression="gzip", shuffle=True),
    "lzf.h5": lambda p: in_hdf5(p, compression="lzf", fletcher32=True),
    "plain.tif": in_tiff,
    "BIG.TIFF": lambda p: in_tiff(p, bigtiff=True, byteorder=">"),
    "strips.tif": lambda p: in_tiff(
        p, compression="lzw", predictor=True, rowsperstrip=7, byteorder=">"
    ),
    "tiles.ome.tif": lambda p: in_tiff(p, compression="zlib", tile=(16, 16)),
    "depth.tif": lambda p: in_tiff(p, volumetric=True, tile=(2, 16, 16)),
    "samples.tif": lambda p: in_tiff(p, planarconfig="separate", compression="zstd"),
    "imagej.tif": lambda p: in_tiff(p, imagej=True, truncate=True),
    "one.nii": in_nifti,
    "TWO.NII.GZ": lambda p: in_nifti(p, "Nifti2Image"),
    "pair.hdr": lambda p: in_nifti(p, "Nifti1Pair"),
    "classic.nc": lambda p: in_netcdf(p, "NETCDF3_CLASSIC"),
    "wide.nc": lambda p: in_netcdf(p, "NETCDF3_64BIT_DATA"),
    "four.nc": lambda p: in_netcdf(p, "NETCDF4", zlib=True),
    "packed.npz": lambda p: np.savez_compressed(p, a=np.asfortranarray(VOLUME)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_whole_and_in_parts(name, monkeypatch):
    monkeypatch.setattr(hdf5, "WORTH_SHARING", 0)
    SOURCES[name](name)
    assert [array.shape for array in rs.inspect(name).arrays.values()] == [VOLUME.shape]
    assert_array_equal(converted(name), VOLUME)
    found = converted(name, dtype="f4", crop="1:,3:35:2,-21:", axes=(2, 0, 1), shift=0.5)
    assert_array_equal(
        found, VOLUME[1:, 3:35:2, -21:].transpose(2, 0, 1) + np.float32(0.5), strict=True
    )
    assert_array_equal(converted(name, crop=np.s_[:, 17]), VOLUME[:, 17])


@pytest.mark.parametrize("name", [name for name in SOURCES if "zarr" not in name])
def test_a_cut_file_is_refused(name):
    SOURCES[name](name)
    victim = name.replace(".hdr", ".img")
    before, size = os.listdir(), os.path.getsize(victim)
    for length in (size * 9 // 10, size // 2, 100, 5):
        os.truncate(victim, length)
        with pytest.raises(ValueError, match=rf"^{victim}.*(cut short|damaged|is not a).*; "):
            rs.convert_file(name, "out.zarr" if length == 100 else "out.npy")
        assert os.listdir() == before


def require_writer_of(output):
    for suffix, library in {".zarr": "zarr", ".h5": "h5py", ".tif": "tifffile"}.items():
        if suffix in output:
            pytest.importorskip(library)


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        ("o.zarr", {"chunks": "16,4,-1"}),
        ("o.zarr", {"chunks": (20, 5, 18), "shards": (40, 5, -1)}),
        ("o.zarr:a/b", {"zarr_format": 2}),
        ("o.h5", {}),
        ("o.h5:a/b", {"chunks": 16}),
        ("o.tif", {}),
        ("o.ome.tif", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["u2", ">f4"])
def test_each_library_reads_what_is_written(output, flags, dtype):
    require_writer_of(output)
    np.save("in.npy", VOLUME)
    assert rs.convert_file("in.npy", output, dtype, axes=(2, 0, 1), **flags).notes == []
    assert read(output).dtype.name == np.dtype(dtype).name
    assert_array_equal(read(output), VOLUME.transpose(2, 0, 1))
    assert_array_equal(converted(output), VOLUME.transpose(2, 0, 1))
    assert sorted(os.listdir()) == ["in.npy", output.partition(":")[0], "out.npy"]


@pytest.mark.parametrize("output", ["o.zarr", "o.h5"])
@pytest.mark.parametrize(
    "array",
    [np.array(2.5), np.zeros((0, 3)), np.array([True]), np.array([1j]), np.array([b"ab"])],
    ids=repr,
)
def test_odd_arrays(output, array):
    require_writer_of(output)
    np.save("in.npy", array)
    rs.convert_file("in.npy", output)
    assert_array_equal(converted(output), array, strict=True)


def test_chunks_shards_and_codecs_follow_the_axes():
    codec = zarr.codecs.GzipCodec(level=1)
    options = {"chunks": (1, 18, 20), "shards": (5, 36, 20), "fill_value": 7, "compressors": codec}
    zarr.create_array("in.zarr", data=VOLUME, **options)
    rs.convert_file("in.zarr/", "out.zarr/", axes=(2, 0, 1))
    out = zarr.open_array("out.zarr")
    assert (out.chunks, out.shards) == ((20, 1, 18), (20, 5, 36))
    assert (out.fill_value, out.compressors) == (7, (codec,))
    assert rs.inspect("out.zarr").arrays[""].chunks == (20, 1, 18)


def test_hdf5_keeps_its_compression_and_chunks_that_were_never_written(monkeypatch):
    monkeypatch.setattr(hdf5, "WORTH_SHARING", 0)
    with h5py.File("in.h5", "w") as file:
        options = {"chunks": (2, 16, 16), "compression": "gzip", "shuffle": True, "fillvalue": 9}
        file.create_dataset("x", VOLUME.shape, ">u2", **options)[:2] = VOLUME[:2]
        expected = file["x"][...]
    rs.convert_file("in.h5", "out.h5", axes=(2, 1, 0))
    with h5py.File("out.h5") as file:
        assert (file["x"].chunks, file["x"].compression) == ((16, 16, 2), "gzip")
        assert_array_equal(file["x"][...], expected.T)


def test_hdf5_links_and_virtual_datasets():
    in_hdf5("data.h5")
    layout = h5py.VirtualLayout(VOLUME.shape, "u2")
    layout[...] = h5py.VirtualSource("data.h5", "entry/counts", VOLUME.shape)
    with h5py.File("master.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["external"] = h5py.ExternalLink("data.h5", "entry/counts")
        file["soft"], file["broken"] = h5py.SoftLink("/virtual"), h5py.SoftLink("/nothing")
        file["circle"] = file
    for name in ("virtual", "/external", "soft"):
        assert_array_equal(converted(f"master.h5:{name}"), VOLUME)
    os.unlink("data.h5")
    with pytest.raises(ValueError, match=r"from data\.h5, which is missing"):
        converted("master.h5:virtual")


@pytest.mark.parametrize(
    "options", [{"compression": "jpeg", "tile": (16, 16)}, {"compression": "packbits"}, {}]
)
def test_colour_pages(options):
    pixels = VOLUME[:, :, :39].reshape(5, 1, 36, 13, 3).astype("u1")
    tifffile.imwrite("in.tif", pixels, photometric="rgb", **options)
    rs.convert_file("in.tif", "out.tif", crop="1:4")
    assert_array_equal(read("out.tif"), read("in.tif")[1:4], strict=True)
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].photometric.name == "RGB"


def test_pages_that_a_loop_wrote_make_a_stack():
    with tifffile.TiffWriter("in.tif") as file:
        for plane in VOLUME:
            file.write(plane)
    with pytest.raises(ValueError, match=r"6 arrays \(pages, 0, 1, .* as in in\.tif:pages"):
        converted("in.tif")
    assert_array_equal(converted("in.tif:pages"), VOLUME)
    assert_array_equal(converted("in.tif:3"), VOLUME[3])


def test_pillows_pages_and_masks():
    image = pytest.importorskip("PIL.Image")
    for planes in (VOLUME, VOLUME > 2000):
        first, *rest = map(image.fromarray, planes)
        first.save("in.tif", save_all=True, append_images=rest)
        assert_array_equal(converted("in.tif"), planes, strict=True)


def test_voxel_sizes_go_from_imagej_to_imagej_ome_and_zarr():
    stack, metadata = VOLUME.reshape(5, 2, 18, 40), {"axes": "ZCYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite("in.tif", stack, imagej=True, resolution=(4, 2), metadata=metadata)
    assert not rs.convert_file("in.tif", "out.tif", crop="::2").notes
    with tifffile.TiffFile("out.tif") as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("ZCYX", (4, 2))
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (4, "um")
    rs.convert_file("in.tif", "out.ome.tif", axes=(1, 0, 2, 3))
    with tifffile.TiffFile("out.ome.tif") as file:
        assert file.series[0].axes == "CZYX"
        assert 'PhysicalSizeX="0.25"' in file.ome_metadata
    (note,) = rs.convert_file("out.ome.tif", "out.zarr", axes=(3, 2, 1, 0)).notes
    assert "the rest of the OME-XML" in note
    out = zarr.open_array("out.zarr")
    assert out.metadata.dimension_names == ("x", "y", "z", "c")
    assert (out.attrs["PhysicalSizeZ"], out.attrs["PhysicalSizeYUnit"]) == (2, "µm")


def test_labels_pass_through_every_format_that_holds_them():
    attributes = {"units": "°C", "window": [1, 2.5], "made": {"by": ["=1+1", 2]}}
    zarr.create_array(
        "a.zarr", data=VOLUME, attributes=attributes, dimension_names=["time", "lat", "lon"]
    )
    for src, dst in itertools.pairwise(["a.zarr", "b.tif", "c.zarr"]):
        flags = {"zarr_format": 2} if "zarr" in dst else {}
        assert not rs.convert_file(src, dst, axes=(1, 2, 0), **flags).notes
    assert rs.inspect("c.zarr").metadata == {"axis_names": ["lon", "time", "lat"], **attributes}
    (note,) = rs.convert_file("c.zarr", "d.h5").notes
    assert note.endswith("these are JSON: made")
    with h5py.File("d.h5") as file:
        assert [dim.label for dim in file["data"].dims] == ["lon", "time", "lat"]
        assert (file["data"].attrs["units"], list(file["data"].attrs["window"])) == ("°C", [1, 2.5])
    (note,) = rs.convert_file("d.h5", "e.npy").notes
    assert "axes (lon, time, lat)" in note
    assert "made, units, window" in note
    (note,) = rs.convert_file("a.zarr", "f.zarr", scale=2).notes
    assert "units still says '°C'" in note


def shipped(package, pattern):
    found = sorted(Path(pytest.importorskip(package).__file__).parent.glob(pattern))
    assert found
    return found


def test_the_images_that_nibabel_ships():
    for path in shipped("nibabel", "tests/data/*.nii*"):
        if "dconn" not in path.name:
            assert_array_equal(converted(path), np.asarray(nibabel.load(path).dataobj))


def test_the_affine_still_places_each_voxel():
    (path,) = shipped("nibabel", "tests/data/example4d.nii.gz")
    rs.convert_file(path, "out.zarr", crop="10:20:2,5:,3:9,1", axes=(2, 0, 1))
    out, image = zarr.open_array("out.zarr"), nibabel.load(path)
    assert out.metadata.dimension_names == ("z", "x", "y")
    assert np.allclose(out.attrs["affine"] @ np.array([1, 2, 3, 1]), image.affine @ [14, 8, 4, 1])


@pytest.mark.parametrize(
    ("package", "pattern"), [("scipy", "io/tests/data/*.nc"), ("xarray", "tests/data/*.nc")]
)
def test_the_netcdf_files_that_others_ship(package, pattern):
    for path in shipped(package, pattern):
        with netCDF4.Dataset(path) as file:
            file.set_auto_chartostring(False)
            for name, variable in file.variables.items():
                found, expected = converted(f"{path}:{name}"), variable[...]
                is_float = found.dtype.kind == "f"
                assert_array_equal(found, expected.filled(np.nan) if is_float else expected.data)


def test_the_files_that_h5py_ships():
    for path in shipped("h5py", "tests/data_files/*.h5"):
        with h5py.File(path) as file:
            for name, array in rs.inspect(path).arrays.items():
                if array.dtype.hasobject:
                    with pytest.raises(TypeError, match="not plain values"):
                        converted(f"{path}:{name}")
                else:
                    assert_array_equal(converted(f"{path}:{name}"), file[name][...])


@pytest.mark.parametrize("kind", ["nc", 2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767},
        {"_FillValue": -999.0},
    ],
    ids=["packed", "floats"],
)
@pytest.mark.slow
def test_xarrays_packed_and_missing_values(kind, encoding):
    values = np.where(VOLUME < 500, np.nan, VOLUME / 100 + 260)
    maps = xarray.Dataset({"t2m": (("time", "y", "x"), values, {"units": "K"})}, {"time": range(5)})
    path = "in.nc" if kind == "nc" else "in.zarr"
    options = {"encoding": {"t2m": encoding}} | ({} if kind == "nc" else {"zarr_format": kind})
    (maps.to_netcdf if kind == "nc" else maps.to_zarr)(path, **options)
    with xarray.open_dataset(path) as reopened:
        expected = reopened.t2m.load()
    assert_array_equal(converted(f"{path}:t2m"), expected)
    for version, dtype in itertools.product((2, 3), (None, "f4")):
        report = rs.convert_file(
            f"{path}:t2m", "out.zarr:t2m", dtype, axes=(1, 2, 0), zarr_format=version
        )
        assert "the coordinates in time" in report.notes[-1]
        found = xarray.open_zarr("out.zarr", consolidated=False).t2m
        assert (found.dims, found.attrs) == (("y", "x", "time"), {"units": "K"})
        assert_array_equal(found, expected.transpose(*found.dims).astype(found.dtype))
        shutil.rmtree("out.zarr")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_groups_consolidated_metadata_stays_true(version):
    group = zarr.open_group("g.zarr", zarr_format=version)
    group.create_array("a", data=VOLUME, chunks=(1, 36, 40))
    zarr.consolidate_metadata("g.zarr")
    rs.convert_file("g.zarr", "g.zarr:b/c")
    rs.convert_file("g.zarr/a", "g.zarr/a", chunks=(5, 18, 20), force=True)
    group = zarr.open_consolidated("g.zarr")
    assert (group["a"].chunks, group["b/c"].metadata.zarr_format) == ((5, 18, 20), version)
    assert_array_equal(group["a"][...], VOLUME)


def test_missing_integers_stay_marked_or_become_nan():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("t", 3)
        file.createVariable("marked", "i2", "t", fill_value=-1)[:2] = 5
        file.createVariable("unwritten", "i2", "t")[:2] = 5
    rs.convert_file("in.nc:marked", "out.h5", "i4")
    assert (read("out.h5").tolist(), rs.inspect("out.h5").metadata["_FillValue"]) == (
        [5, 5, -1],
        -1,
    )
    for name in ("in.nc:marked", "in.nc:unwritten", "out.h5"):
        assert_array_equal(converted(name, dtype="f4", scale=2), [10, 10, np.nan])


def test_a_valid_range_in_the_unpacked_units_hides_nothing():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("t", 2)
        for name, limits in {"air": np.float32([150, 350]), "packed": np.int16([-400, 0])}.items():
            variable = file.createVariable(name, "i2", "t")
            variable[:] = [-450, -390]
            variable.setncatts({"scale_factor": 0.5, "add_offset": 475.0, "valid_range": limits})
    assert_array_equal(converted("in.nc:air"), [250, 280])
    assert_array_equal(converted("in.nc:packed"), [np.nan, 280])
    assert not any("missing" in note for note in rs.convert_file("in.nc:air", "air.npy").notes)


def test_integers_are_not_cast_by_way_of_floats():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("t", 1)
        file.createVariable("nanoseconds", "i8", "t")[:] = 2**60 + 1
    assert converted("in.nc", dtype="uint64").tolist() == [2**60 + 1]


@pytest.mark.parametrize("output", ["out.zarr", "out.h5"])
@pytest.mark.parametrize("mark", [np.nan, -9999.0, 0.5])
def test_a_mark_that_integers_cannot_hold_is_left_out(mark, output):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=np.float32([0, 241])).attrs["_FillValue"] = mark
    report = rs.convert_file("in.h5", output, "uint8")
    assert report.notes == ["not carried over: the attribute _FillValue, which uint8 cannot hold"]
    assert (read(output).tolist(), rs.inspect(output).metadata) == ([0, 241], {})


def test_missing_values_that_are_scaled_into_integers_are_said_to_be_zero():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=[-1, 4]).attrs["_FillValue"] = -1
    report = rs.convert_file("in.h5", "out.npy", "uint8", scale=2)
    assert report.notes[0] == "any value marked as missing became 0"
    assert np.load("out.npy").tolist() == [0, 8]


def test_black_is_not_missing_in_ome_zarr():
    group = zarr.open_group("in.zarr", zarr_format=2)
    group.attrs["multiscales"] = [{"version": "0.3", "axes": ["y", "x"]}]
    names = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    group.create_array("0", data=np.eye(2, dtype="u2"), fill_value=0, attributes=names)
    assert_array_equal(converted("in.zarr", dtype="f4"), np.eye(2))


def test_one_length_of_chunks_stops_at_the_end_of_each_axis():
    pytest.importorskip("zarr")
    np.save("in.npy", VOLUME[None, None])
    rs.convert_file("in.npy", "out.zarr", chunks=16, shards=64)
    array = zarr.open("out.zarr")
    assert (array.chunks, array.shards) == ((1, 1, 5, 16, 16), (1, 1, 5, 48, 48))
    assert_array_equal(array[0, 0], VOLUME)


def test_the_header_of_a_nifti_pair_is_not_read_as_its_voxels():
    image = nibabel.Nifti1Pair(VOLUME[:2, :2, :2, None], np.eye(4))
    image.header.set_xyzt_units("mm", "msec")
    nibabel.save(image, "in.hdr")
    assert rs.inspect("in.hdr").metadata["TimeIncrementUnit"] == "ms"
    os.rename("in.hdr", "in.nii")
    with pytest.raises(ValueError, match="header of a pair"):
        converted("in.nii")


def test_coordinates_that_a_dataset_loses_in_its_own_file_are_named():
    with h5py.File("in.nwb", "w") as file:
        file["g/x"], file["t"] = VOLUME, np.arange(5)
        file["g"].attrs["stays"] = 1
        file["g/x"].dims[0].attach_scale(file["t"].make_scale() or file["t"])
    report = rs.convert_file("in.nwb:g/x", "in.nwb:g/x", "f4", force=True)
    assert report.notes == ["not carried over: the coordinates in t"]


def test_tags_that_say_what_values_mean_are_named():
    nodata = (42113, "s", 0, "9999", True)
    tifffile.imwrite("in.tif", VOLUME[0], photometric="miniswhite", extratags=[nodata])
    assert rs.convert_file("in.tif", "out.zarr").notes == [
        "not carried over: that its zero is white; that 9999 marks missing values"
    ]


def test_a_detectors_master_file_needs_its_data_files():
    def add_virtual(file, name, *source):
        layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
        layout[...] = h5py.VirtualSource(*source, VOLUME.shape)
        file.create_virtual_dataset(name, layout)

    with h5py.File("master.h5", "w") as file:
        file["mask"], file["linked"] = VOLUME[0], h5py.ExternalLink("data.h5", "frames")
    assert list(rs.inspect("master.h5").arrays) == ["mask"]
    for path in ("master.h5", "master.h5:linked"):
        with pytest.raises(ValueError, match="linked is a link into data"):
            converted(path)
    with h5py.File("master.h5", "a") as file:
        add_virtual(file, "by_link", ".", "linked")
        add_virtual(file, "direct", "data.h5", "frames")
    h5py.File("data.h5", "w").close()
    for name in ("by_link", "direct"):
        with pytest.raises(ValueError, match="which is missing"):
            converted(f"master.h5:{name}")
    with h5py.File("data.h5", "a") as file:
        file["frames"] = VOLUME
    for name in ("linked", "by_link", "direct"):
        assert_array_equal(converted(f"master.h5:{name}"), VOLUME)


@pytest.mark.parametrize(("version", "metadata"), [(2, ".zarray"), (3, "zarr.json")])
def test_an_unknown_codec_is_not_damage(version, metadata):
    zarr.create_array("in.zarr", data=VOLUME, zarr_format=version)
    path = Path("in.zarr", metadata)
    path.write_text(path.read_text().replace('"zstd"', '"jpeg2k"'))
    with pytest.raises(ValueError, match=r"needs a codec .*jpeg2k"):
        converted("in.zarr")


def test_raw_bytes():
    VOLUME.astype(">u2").tofile("in.raw")
    assert_array_equal(converted("in.raw", input_shape="-1x36x40", input_dtype=">u2"), VOLUME)


def test_one_tensor_of_a_checkpoint_and_all_arrays_of_a_file():
    in_hdf5("in.h5", chunks=True)
    assert_array_equal(rs.load("in.h5", kind="numpy")["entry/counts"], VOLUME)
    rs.convert_file("in.h5", "all.safetensors")
    assert_array_equal(converted("all.safetensors:entry/counts", axes=(2, 1, 0)), VOLUME.T)
