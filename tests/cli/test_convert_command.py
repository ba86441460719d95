import io
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from restride import _platform

IMAGE = np.arange(24, dtype="u1").reshape(2, 4, 3)
CONVERT = [sys.executable, "-m", "restride", "convert"]


@pytest.fixture(autouse=True)
def image(command):
    np.save("in.npy", IMAGE)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("axes", ["2,0,1", "'2 0 1'", "'(2, 0, 1)'", "2,0,-2"])
def test_transposes_and_casts_silently(command, axes):
    assert command(f"convert in.npy out.npy --axes {axes} --dtype float32 --order F") == (0, "", "")
    result = np.load("out.npy")
    np.testing.assert_array_equal(result, IMAGE.transpose(2, 0, 1).astype("f4"), strict=True)
    assert result.flags.f_contiguous


@pytest.mark.parametrize(
    ("values", "flags", "expected"),
    [
        ([1.5, 2.7, -0.6], "--dtype int8", [1, 2, 0]),
        ([1.5, 2.7, -0.6], "--dtype int8 --rounding nearest", [2, 3, -1]),
        ([300, -1], "--dtype uint8", [44, 255]),
        ([300, -1], "--dtype uint8 --saturate", [255, 0]),
    ],
)
def test_cast_options(command, values, flags, expected):
    np.save("in.npy", values)
    assert command(f"convert in.npy out.npy {flags}").status == 0
    assert np.load("out.npy").tolist() == expected


def test_in_place_needs_force(command):
    assert "--force" in command("convert in.npy in.npy --axes 2,1,0").refusal()
    assert np.array_equal(np.load("in.npy"), IMAGE)
    assert command("convert in.npy in.npy --axes 2,1,0 --force").status == 0
    assert np.array_equal(np.load("in.npy"), IMAGE.T)
    assert os.listdir() == ["in.npy"]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
def test_types_that_npy_cannot_name_make_a_round_trip(command, name):
    values = IMAGE.astype(getattr(ml_dtypes, name))
    status, _, note = command(f"convert in.npy small.npy --dtype {name}")
    assert status == 0
    assert f"--input-dtype {name}" in note
    assert np.load("small.npy").tobytes() == values.tobytes()

    assert "--input-dtype" in command("convert small.npy out.npy --dtype float32").refusal()
    assert command(f"convert small.npy out.npy --dtype float32 --input-dtype {name}") == (0, "", "")
    np.testing.assert_array_equal(np.load("out.npy"), values.astype("f4"), strict=True)


@pytest.mark.parametrize("descr", ["<V2", ">V2", "<i2", ">u2"])
def test_disguised_bfloat16_keeps_its_byte_order(command, descr):
    bits = IMAGE.astype(ml_dtypes.bfloat16).view("u2").astype(f"{descr[0]}u2")
    with open("raw.npy", "wb") as file:
        header = {"descr": descr, "fortran_order": False, "shape": bits.shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bits.data)
    assert command("convert raw.npy turned.npy --axes 2,1,0") == (0, "", "")
    assert command("convert turned.npy out.npy --input-dtype bfloat16 --dtype uint8").status == 0
    assert np.array_equal(np.load("out.npy"), IMAGE.T)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.npy out.npy", "cannot read absent.npy: No such file"),
        ("'two\nlines.npy' out.npy", "two\\nlines.npy"),
        (". out.npy", "cannot read .: Is a directory"),
        pytest.param("pipe out.npy", "pipe is a pipe or a device", marks=pytest.mark.posix),
        ("cut.npy out.npy", "cut.npy is cut short"),
        ("in.npy absent/out.npy", "create its folder"),
        ("in.npy .", "cannot write .: Is a directory"),
        ("in.npy new/", "cannot write new/"),
        pytest.param("in.npy pipe", "pipe is a pipe or a device", marks=pytest.mark.posix),
        ("in.npy out.npy --axes 0,1", "axes"),
        ("in.npy out.npy --axes 0,1,1", "axes"),
        ("in.npy out.npy --dtype float33", "float33"),
        ("in.npy out.npy --dtype object", "cannot hold object"),
        ("in.npy out.npy --input-dtype int8", "says that it holds uint8"),
        ("in.npy out.npy --input-dtype bfloat16", "1-byte elements"),
        ("complex.npy out.npy --dtype float32", "imaginary part"),
        ("words.npy out.npy --dtype datetime64", "no unit"),
        ("words.npy out.npy --dtype float32", "could not convert"),
    ],
)
def test_bad_input_leaves_the_destination_alone(command, line, cause):
    Path("cut.npy").write_bytes(Path("in.npy").read_bytes()[:-1])
    Path("out.npy").write_bytes(b"old")
    np.save("words.npy", ["1", "two"])
    np.save("complex.npy", [1j])
    if "pipe" in line:
        os.mkfifo("pipe")
    before = files()
    assert cause in command(f"convert {line} --force").refusal()
    assert files() == before


@pytest.mark.posix
def test_a_limit_on_file_size_is_one_line(command):
    import resource

    np.save("in.npy", np.ones(2**20, "u1"))
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, previous[1]))
    try:
        outcome = command("convert in.npy out.npy --dtype float32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    assert "cannot write out.npy: File too large" in outcome.refusal()
    assert os.listdir() == ["in.npy"]


@pytest.mark.slow
def test_a_full_disk_is_one_line():
    os.mkdir("disk")
    mount = "mount -t tmpfs -o size=64k tmpfs disk"
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.call([*in_namespace, mount]):
        pytest.skip("cannot mount a small disk here")
    np.save("in.npy", np.ones(2**17, "u1"))
    script = f'{mount}; "$@" in.npy disk/out.npy; echo $?; ls -A disk'
    result = subprocess.run(
        [*in_namespace, script, "sh", *CONVERT], capture_output=True, text=True, check=True
    )
    assert result.stdout == "1\n"
    assert result.stderr.count("\n") == 1
    assert "No space left on device; free some space" in result.stderr


@pytest.mark.parametrize("number", _platform.STOPPING_SIGNALS)
def test_a_signal_leaves_no_partial_file(command, monkeypatch, number):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)  # so that there is something to remove
    monkeypatch.setattr(_platform, "write_at", lambda *args: signal.raise_signal(number))
    previous = signal.signal(number, signal.default_int_handler)  # a CI runner may ignore it
    try:
        status, _, err = command("convert in.npy out.npy")
    finally:
        restored = signal.signal(number, previous)
    assert (status, err) == (128 + number, f"restride convert: stopped by {number.name}\n")
    assert os.listdir() == ["in.npy"]
    assert restored is signal.default_int_handler


def test_a_terminal_gets_a_progress_bar(command, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for name, value in {"TERM": "xterm", "COLUMNS": "100", "TTY_COMPATIBLE": "1"}.items():
        monkeypatch.setenv(name, value)
    with redirect_stderr(Terminal()) as terminal:
        assert command("convert in.npy [red]x.npy").status == 0
    assert "24/24 bytes" in terminal.getvalue()
    assert "[red]x.npy" in terminal.getvalue()


@pytest.mark.parametrize(
    ("array", "dtype", "cause"),
    [
        (np.array(["2020-01-01"], "M8[D]"), "U3", "cannot become <U3"),
        (np.array([1], "m8[W]"), "m8[as]", "cannot become timedelta64[as]"),
        (np.array([(1, 1j)], "i4,c8"), "i4,f4", "imaginary part"),
        (np.array([(1j,)], [("z", "c8")]), "f4", "imaginary part"),
        (np.array([np.inf], "g"), "g --saturate", "infinities"),
    ],
)
def test_a_cast_of_an_odd_dtype_fails_in_one_line(command, array, dtype, cause):
    np.save("in.npy", array)
    assert cause in command(f"convert in.npy out.npy --dtype {dtype}").refusal()
    assert set(files()) == {"in.npy"}


@pytest.mark.parametrize(("dtype", "expected"), [("U", ["(1+2j)"]), ("c8,c8", [(1 + 2j, 1 + 2j)])])
def test_complex_numbers_may_become_anything_that_holds_them(command, dtype, expected):
    np.save("in.npy", [1 + 2j])
    assert command(f"convert in.npy out.npy --dtype {dtype}") == (0, "", "")
    assert np.load("out.npy").tolist() == expected
