import os
from contextlib import redirect_stdout

import pytest

import restride
from restride._core import _native


def test_version(command):
    assert command("--version") == (0, f"restride {restride.__version__}\n", "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [("", "convert"), ("convert", "--axes"), ("bench", "--quick"), ("info", "RESTRIDE_ISA")],
)
def test_help(command, line, expected):
    status, out, _ = command(f"{line} --help")
    assert status == 0
    assert expected in out


def test_no_command_lists_the_commands(command):
    status, _, err = command("")
    assert status == 2
    assert "bench" in err


@pytest.mark.parametrize(
    "line",
    [
        "transmute",
        "convert only.npy",
        "convert a.npy -",
        "convert a.npy b.npy --forc",
        "convert a.npy b.npy --axes one,two",
        "convert a.npy b.npy --order K",
        "bench --threads 0",
    ],
)
def test_usage_errors_are_one_line(command, line):
    assert "--help" in command(line).refusal(status=2)


def test_info(command):
    status, out, _ = command("info")
    facts = {line[:17].strip(): line[17:] for line in out.splitlines()}
    assert status == 0
    assert facts["restride"] == restride.__version__
    assert facts["instruction set"].split()[0] == _native.isa()
    assert facts["threads"].split()[0] == str(restride.get_num_threads())


def test_a_closed_pipe_is_silent(command):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing flushes again, as Python does at exit, and must not raise either.
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        assert command("info") == (141, "", "")


@pytest.mark.linux
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_is_one_line(command):
    with open("/dev/full", "w") as full, redirect_stdout(full):
        assert "No space left" in command("info").refusal()
