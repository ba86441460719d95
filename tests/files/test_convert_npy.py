import errno
import itertools
import os
import shutil

import numpy as np
import pytest
from support.peak import traced_peak

from restride import _platform
from restride._files import loop
from restride._files.conversion.convert import convert as convert_with
from restride._files.conversion.options import Options
from restride._files.file import File
from restride._files.stores.dense import DenseFile
from restride._files.stores.store import Scratch

MATRIX = np.arange(1200, dtype="f4").reshape(30, 40)


@pytest.fixture
def convert(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(loop, "_NOT_WORTH_A_THREAD", 200)

    def convert(array, dtype=None, progress=None, **flags):
        np.save(tmp_path / "in.npy", array)
        options = Options(dtype and np.dtype(dtype), force=True, **flags)
        convert_with(str(tmp_path / "in.npy"), str(tmp_path / "out.npy"), options, progress)
        # Windows could not replace a file that the last result still maps.
        mapped = shutil.copy(tmp_path / "out.npy", tmp_path_factory.mktemp("mapped"))
        return np.load(mapped, mmap_mode="r")

    return convert


@pytest.mark.parametrize("max_memory", [100, 1500, 10**6])
@pytest.mark.parametrize(("stored", "order"), list(itertools.product("CF", repeat=2)))
def test_every_permutation_in_blocks_of_any_size(convert, stored, order, max_memory):
    array = np.arange(5 * 7 * 11, dtype=">i2").reshape(5, 7, 11).copy(stored)
    for axes in itertools.permutations(range(3)):
        result = convert(array, "f4", axes=axes, order=order, max_memory=max_memory)
        np.testing.assert_array_equal(result, array.transpose(axes).astype("f4"), strict=True)
        assert result.flags[f"{order}_CONTIGUOUS"]


PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.zeros((0, 3)),
        np.zeros((2, 3), []),
        np.arange(6, dtype=">f8").reshape(2, 3),
        np.arange(6).astype("M8[s]").reshape(2, 3),
        np.array([["a", "βγ"], ["def", ""]]),
        np.arange(6).astype(PADDED).reshape(3, 2),
        np.arange(6, dtype=np.longdouble).reshape(3, 2),
        np.arange(6).reshape((2, *(1,) * 62, 3)),
    ],
    ids=lambda array: f"{array.ndim}-d {array.dtype}",
)
def test_unusual_arrays_keep_their_dtype(convert, array):
    result = convert(array, axes=range(array.ndim)[::-1], max_memory=100)
    assert (result.shape, result.dtype) == (array.T.shape, array.dtype)
    assert np.array_equal(result, array.T)


def test_buffers_stay_within_the_limit(convert):
    array = np.arange(2**21, dtype="u4").reshape(2048, 1024)
    convert(MATRIX)  # late imports are not buffers
    with traced_peak() as peak:
        result = convert(array, axes=(1, 0), max_memory=2**21)
    assert peak.bytes < 2**21 + 2**18
    assert np.array_equal(result, array.T)


def test_progress_counts_up_to_the_total(convert):
    reports = []
    convert(MATRIX, "f8", max_memory=2000, progress=lambda *report: reports.append(report))
    assert len(reports) > 2
    assert reports == sorted(set(reports))
    assert (reports[0], reports[-1]) == ((0, 9600), (9600, 9600))


def test_short_reads_and_writes_are_continued(convert, monkeypatch):
    read_at, write_at = _platform.read_at, _platform.write_at
    monkeypatch.setattr(_platform, "read_at", lambda fd, into, at: read_at(fd, into[:7], at))
    monkeypatch.setattr(_platform, "write_at", lambda fd, data, at: write_at(fd, data[:5], at))
    assert np.array_equal(convert(MATRIX, axes=(1, 0), max_memory=2000), MATRIX.T)


@pytest.mark.parametrize("failing_write", [0, 1])
def test_any_failed_write_leaves_no_output(convert, tmp_path, monkeypatch, failing_write):
    write_at, writes = _platform.write_at, itertools.count()

    def fill_up(*args):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "full")
        return write_at(*args)

    monkeypatch.setattr(_platform, "write_at", fill_up)
    with pytest.raises(OSError, match=r"full.*out\.npy"):
        convert(MATRIX, max_memory=3 * MATRIX.nbytes // 2)  # two blocks, one write each
    assert os.listdir(tmp_path) == ["in.npy"]


@pytest.mark.parametrize(
    ("disturb", "cause"),
    [
        (lambda path: os.truncate(path, 200), "shrank"),
        (lambda path: os.utime(path, (1, 1)), "changed"),
    ],
)
def test_an_input_that_is_being_written_is_refused(convert, tmp_path, disturb, cause):
    with pytest.raises(ValueError, match=cause):
        convert(MATRIX, max_memory=2000, progress=lambda *_: disturb(tmp_path / "in.npy"))
    assert os.listdir(tmp_path) == ["in.npy"]


@pytest.mark.posix  # NTFS would write 8 GiB of zeros
def test_offsets_past_4_gib(tmp_path):
    with open(tmp_path / "sparse", "w+b") as file:
        store = DenseFile(File("sparse", file.fileno()), 64, (3, 2**31), np.dtype("u2"))
        block = (slice(1, 3), slice(5, 7))
        store.write(block, np.arange(8, dtype="u1"))
        os.lseek(file.fileno(), 64 + 2**33 + 10, os.SEEK_SET)
        assert os.read(file.fileno(), 4) == bytes([4, 5, 6, 7])
        back = store.read(block, Scratch())
    assert back.tobytes() == bytes(range(8))
