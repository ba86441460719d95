import itertools
import math
import threading
from collections import Counter

import numpy as np
import pytest
from support.devices import opencl_devices, values
from support.peak import traced_peak

import restride as rs
from restride._files import loop

zarr, h5py = pytest.importorskip("zarr"), pytest.importorskip("h5py")

VOLUME = np.arange(1, 1 + 6 * 8 * 10, dtype="u2").reshape(6, 8, 10)
KINDS = ["map", "fortran map", "zarr", "zarr shards", "h5py", "h5py chunks"]


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_NOT_WORTH_A_THREAD", 0)
    names = map(str, itertools.count())

    def make(kind, data, chunks=(3, 4, 5)):
        name = next(names)
        if kind.endswith("map"):
            path, is_fortran = tmp_path / f"{name}.npy", kind != "map"
            store = np.lib.format.open_memmap(path, "w+", data.dtype, data.shape, is_fortran)
            store[...] = data
            return store
        if kind.startswith("h5py"):
            options = {"chunks": chunks, "compression": "gzip"} if kind != "h5py" else {}
            return file.create_dataset(name, data=data, **options)
        shards = tuple(2 * n for n in chunks) if kind != "zarr" else None
        return zarr.create_array(tmp_path / name, data=data, chunks=chunks, shards=shards)

    with h5py.File(tmp_path / "stores.h5", "w") as file:
        yield make


@pytest.fixture
def traffic(monkeypatch):
    """How often each chunk of a Zarr store on disk is read and written, by its folder."""
    counts = {"get": {}, "set": {}}

    def counting(method, real):
        async def counted(store, key, *args, **options):
            if key.startswith("c/"):
                counts[method].setdefault(store.root, Counter())[key] += 1
            return await real(store, key, *args, **options)

        return counted

    for method in counts:
        real = getattr(zarr.storage.LocalStore, method)
        monkeypatch.setattr(zarr.storage.LocalStore, method, counting(method, real))
    return lambda method, array: counts[method].pop(array.store.root, Counter())


@pytest.mark.parametrize("source", KINDS)
def test_every_pair_of_stores(make, source):
    src, rng = make(source, VOLUME.astype(">u2")), np.random.default_rng(KINDS.index(source))
    for target in KINDS:
        axes = rng.permutation(3)
        expected = VOLUME.transpose(axes).astype("f4")
        dst = make(target, np.zeros_like(expected), (3, 3, 4))
        memory = {"zarr shards": 9000, "zarr": 4000}.get(target, 1200 + 1000 * ("zarr" in source))
        rs.copy_chunked(dst, src, axes=axes, max_memory=memory)
        np.testing.assert_array_equal(dst[...], expected, strict=True)


@pytest.mark.parametrize(("memory", "is_enough"), [(9000, True), (2200, False)])
def test_chunks_are_written_once_and_read_once_if_memory_allows(make, traffic, memory, is_enough):
    src, dst = make("zarr", VOLUME, (1, 8, 10)), make("zarr", VOLUME.T * 0, (5, 4, 6))
    traffic("set", dst)
    rs.copy_chunked(dst, src, axes=(2, 1, 0), max_memory=memory)
    reads, writes = traffic("get", src), traffic("set", dst)
    assert (len(reads), len(writes)) == (src.nchunks, dst.nchunks)
    assert set(writes.values()) == {1}
    assert (set(reads.values()) == {1}) == is_enough
    assert not traffic("get", dst)
    assert np.array_equal(dst[...], VOLUME.T)


def test_a_zarr_shard_is_written_once(make, traffic):
    dst = make("zarr shards", VOLUME * 0, (2, 2, 2))
    traffic("set", dst)
    rs.copy_chunked(dst, VOLUME, max_memory=800)
    assert set(traffic("set", dst).values()) == {1}


@pytest.mark.parametrize("kind", ["zarr", "h5py chunks"])
@pytest.mark.slow
def test_memory_stays_within_the_limit(make, kind):
    volume = np.random.default_rng(0).integers(2**16, size=(128, 128, 256), dtype="u2")
    src, dst = make(kind, volume, (16, 64, 64)), make(kind, volume.T * 0, (32, 64, 32))
    with traced_peak() as peak:
        rs.copy_chunked(dst, src, axes=(2, 1, 0), max_memory=2**22)
    assert peak.bytes < 2**22
    assert np.array_equal(dst[...], volume.T)


@pytest.mark.slow
def test_tiny_chunks_count_against_the_limit_too():
    src = zarr.create_array({}, shape=2000, chunks=(1,), dtype="u1", fill_value=7)
    dst = np.zeros(2000, "u1")
    rs.copy_chunked(dst[:1], dst[-1:])  # late imports are not buffers
    with traced_peak() as peak:
        rs.copy_chunked(dst, src, max_memory=2**21)
    assert peak.bytes < 2**21
    assert (dst == 7).all()


def test_a_store_may_keep_the_blocks_that_it_is_given():
    dst = zarr.create_array({}, shape=VOLUME.shape, dtype="u2", chunks=(1, 8, 10), compressors=None)
    src = VOLUME.copy()
    rs.copy_chunked(dst, src, max_memory=1000)
    src[...] = 0
    assert np.array_equal(dst[...], VOLUME)


@pytest.mark.parametrize("shape", [(), (1,), (6,), (10, 1, 1), (8, 1), (10, 8, 6)])
def test_scale_and_shift_broadcast_against_the_whole_result(make, shape):
    scale = np.linspace(0.1, 0.9, math.prod(shape)).reshape(shape)
    options = {"axes": (2, 1, 0), "scale": scale, "shift": -3, "rounding": "nearest"}
    exact = VOLUME.T.astype("f4") * scale.astype("f4") + np.float32(-3)
    dst = make("h5py chunks", np.zeros(VOLUME.T.shape, "u1"))
    rs.copy_chunked(dst, VOLUME, max_memory=400, **options)
    assert np.array_equal(dst[...], np.rint(exact).clip(0, 255))


def test_saturate(make):
    dst = make("map", VOLUME.astype("u1"))
    rs.copy_chunked(dst, VOLUME, saturate=True, max_memory=100)
    assert np.array_equal(dst, VOLUME.clip(0, 255))


@pytest.mark.parametrize("kind", ["map", "zarr", "h5py"])
@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_no_axes_and_no_elements(make, kind, shape):
    chunks = (1,) * len(shape)
    src, dst = make(kind, np.full(shape, 7), chunks), make(kind, np.zeros(shape), chunks)
    rs.copy_chunked(dst, src)
    np.testing.assert_array_equal(dst[...], np.full(shape, 7.0), strict=True)


def test_tensors_of_any_library_and_device(make):
    torch = pytest.importorskip("torch")
    on_device = rs.empty(VOLUME.T.shape, "f4", device=opencl_devices()[0])
    rs.copy_chunked(on_device, make("h5py chunks", VOLUME), axes=(2, 1, 0), max_memory=1000)
    assert np.array_equal(values(on_device), VOLUME.T)
    tensor = torch.zeros(VOLUME.shape, dtype=torch.int32)
    rs.copy_chunked(tensor, on_device, axes=(2, 1, 0), max_memory=1000)
    assert np.array_equal(tensor, VOLUME)
    assert tensor._version > 0


def test_an_unknown_store_is_only_sliced_and_only_on_the_callers_thread(make):
    class Store:
        shape, dtype = VOLUME.shape, VOLUME.dtype

        def __init__(self, data):
            self.data, self.threads = data, set()

        def __getitem__(self, index):
            return self.data[index]

        def __setitem__(self, index, values):
            self.threads.add(threading.current_thread())
            self.data[index] = values

        def __array__(self, *args, **options):
            pytest.fail("all of it was loaded")

    dst = Store(VOLUME * 0)
    rs.copy_chunked(dst, Store(VOLUME), max_memory=200)
    assert np.array_equal(dst.data, VOLUME)
    assert dst.threads == {threading.current_thread()}


def test_progress_is_drawn_only_when_asked(capsys):
    rs.copy_chunked(VOLUME * 0, VOLUME)
    assert capsys.readouterr() == ("", "")
    rs.copy_chunked(VOLUME * 0, VOLUME, progress=True, max_memory=100)
    out, err = capsys.readouterr()
    assert (out, "960/960 bytes" in err) == ("", True)


def opened_again(store):
    if isinstance(store, np.memmap):
        return np.load(store.filename, mmap_mode="r")
    if isinstance(store, h5py.Dataset):
        return store.file[store.name]
    return zarr.open_array(store.store.root, mode="r")


@pytest.mark.parametrize("kind", ["map", "zarr", "h5py"])
def test_a_store_can_be_scaled_in_place_but_not_transposed(make, kind):
    square = VOLUME[:, :6, :6]
    store = make(kind, square, (3, 3, 3))
    for src in (store, opened_again(store)):
        with pytest.raises(ValueError, match="share their storage"):
            rs.copy_chunked(store, src, axes=(2, 1, 0))
        rs.copy_chunked(store, src, scale=2, max_memory=600)
    assert np.array_equal(store[...], square * 4)


def test_parts_of_one_file_may_not_overlap(make):
    store = make("map", VOLUME)
    with pytest.raises(ValueError, match="share their storage"):
        rs.copy_chunked(store[1:], opened_again(store)[:-1])
    rs.copy_chunked(store[3:], opened_again(store)[:3])
    assert np.array_equal(store[3:], VOLUME[:3])


@pytest.mark.parametrize(
    ("src", "options", "cause"),
    [
        (VOLUME.T, {}, "pass the axes"),
        (VOLUME[:1], {}, "make dst that shape"),
        (VOLUME, {"axes": (0, 1)}, "3-d"),
        (VOLUME, {"max_memory": 100}, "raise max_memory"),
        (VOLUME, {"max_memory": "a lot"}, "number of bytes"),
        (VOLUME, {"max_memory": 0}, "number of bytes"),
        (VOLUME, {"progress": "yes"}, "True or False"),
        (VOLUME, {"rounding": "up"}, "rounding"),
        (VOLUME, {"scale": np.ones(8)}, "does not broadcast"),
        (VOLUME, {"shift": 1j}, "real number"),
        (VOLUME * 1j, {}, "imaginary part"),
        (VOLUME.astype(object), {}, "not plain values"),
        (np.ma.masked_less(VOLUME, 5), {}, "mask"),
        (None, {}, "src must be an array"),
    ],
)
def test_bad_input_writes_nothing(make, src, options, cause):
    dst = make("h5py chunks", VOLUME * 0)
    with pytest.raises((TypeError, ValueError), match=cause):
        rs.copy_chunked(dst, src, **options)
    assert not dst[...].any()


def test_a_destination_that_cannot_be_written(make, tmp_path):
    with h5py.File(tmp_path / "closed.h5", "w") as file:
        file["x"] = VOLUME
    with h5py.File(tmp_path / "closed.h5") as file:
        for dst in (file["x"], *(opened_again(make(kind, VOLUME)) for kind in ("map", "zarr"))):
            with pytest.raises(ValueError, match="dst is read-only"):
                rs.copy_chunked(dst, VOLUME)
    with pytest.raises(TypeError, match="dst must be an array"):
        rs.copy_chunked(VOLUME.tolist(), VOLUME)
    with pytest.raises(ValueError, match="overlap one another"):
        rs.copy_chunked(np.lib.stride_tricks.as_strided(np.zeros(1), (9,), (0,)), np.ones(9))


def test_an_error_in_the_last_write_is_raised(make, monkeypatch):
    dst = make("zarr", VOLUME)

    def fail(*args):
        raise OSError("the disk is full")

    monkeypatch.setattr(type(dst), "__setitem__", fail)
    with pytest.raises(OSError, match="disk is full"):
        rs.copy_chunked(dst, VOLUME)


@pytest.mark.parametrize(
    "options",
    [{}, {"shards": (4, 4)}, {"zarr_format": 2}, {"config": {"write_empty_chunks": True}}],
    ids=str,
)
@pytest.mark.parametrize("fill", [0.0, 7.0, np.nan, None])
def test_zarr_stores_the_chunks_that_it_would_by_itself(options, fill):
    for odd in (fill or 0.0, -0.0, np.nan, 1.0):
        data = np.full((3, 4), 2.0)
        data[:2, 2:] = fill or 0.0
        data[1, 3] = odd
        stored = [{}, {}]
        ours, theirs = (
            zarr.create_array(
                s, shape=(3, 4), chunks=(2, 2), dtype="f8", fill_value=fill, **options
            )
            for s in stored
        )
        rs.copy_chunked(ours, data)
        theirs[...] = data
        assert ours[...].tobytes() == theirs[...].tobytes()
        sizes = [{key: len(value) for key, value in store.items()} for store in stored]
        assert sizes[0] == sizes[1]


def test_zarr_is_spared_its_search_for_empty_chunks(make, monkeypatch):
    dst, data = make("zarr", VOLUME), VOLUME - 1  # its first corner is the fill value
    monkeypatch.setattr(zarr.core.buffer.NDBuffer, "all_equal", None)
    rs.copy_chunked(dst, data)
    np.testing.assert_array_equal(dst[...], data)


def test_paths_groups_and_closed_files_are_explained(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=VOLUME)
        causes = [("x.zarr", "path"), (tmp_path, "path"), (file, "group"), (zarr.group(), "group")]
        for x, cause in causes:
            with pytest.raises(TypeError, match=f"src is a {cause}"):
                rs.copy_chunked(dataset, x)
            with pytest.raises(TypeError, match=f"dst is a {cause}"):
                rs.copy_chunked(x, dataset)
    with pytest.raises(ValueError, match="src is in an HDF5 file that is closed"):
        rs.copy_chunked(VOLUME.copy(), dataset)
    with pytest.raises(ValueError, match="closed"):
        rs.save(tmp_path / "x.npy", dataset)
