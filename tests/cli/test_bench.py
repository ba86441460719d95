import contextlib
import dataclasses
import io
import json
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.clock import inject_clock

import restride
from restride._cli import bench
from restride._cli.bench.peers import Peer, Way
from restride._cli.bench.workload import Workload, bytes_read

CASES = """\
name,shape,dtype,index,axes,to
matrix,40 30,bfloat16,,1 0,bfloat16
planes,8 6 3,uint8,,2 0 1,uint8
swap,8 6 3,uint8,: : ::-1,,uint8
mirror,8 6 3,uint8,: ::-1,,uint8
rotate,8 6 3,uint8,::-1,1 0 2,uint8
rotate back,8 6,float64,: ::-1,1 0,float64
cast,100,float32,::2,,float8_e4m3fn
[/bold] :smile:,4 4,>i2,,,float32
"""


@pytest.fixture(autouse=True)
def numpy_alone(command, monkeypatch):
    Path("cases.csv").write_text(CASES)
    for module in ("torch", "jax", "cv2"):
        monkeypatch.setitem(sys.modules, module, None)


def test_json(command):
    threads = restride.get_num_threads()
    status, out, err = command("bench --cases cases.csv --only ROTATE --threads 1 --json")
    report = json.loads(out)
    assert (status, err) == (0, "")
    assert (report["format_version"], report["threads"]) == (1, 1)
    assert report["machine"]["isa"] in report["machine"]["supported_isas"]
    assert list(report["versions"]) == ["restride", "numpy"]
    first, second = report["cases"]
    assert (first["name"], first["index"], first["axes"]) == ("rotate", "::-1", [1, 0, 2])
    assert first["ratios"]["numpy"] == first["seconds"]["numpy"] / first["seconds"]["memcpy"]
    mean = (first["ratios"]["restride"] * second["ratios"]["restride"]) ** 0.5
    assert report["summary"]["restride"]["geometric_mean"] == pytest.approx(mean)
    assert restride.get_num_threads() == threads


def test_the_table_shows_names_as_typed(command):
    status, out, _ = command("bench --cases cases.csv")
    assert status == 0
    assert "[/bold] :smile:" in out
    assert "geometric mean" in out


@pytest.mark.slow
def test_quick_runs_some_of_the_builtin_cases(command, monkeypatch):
    small = [
        dataclasses.replace(c, shape=(3,) * min(len(c.shape), 6)) for c in bench.builtin_cases()
    ]
    monkeypatch.setattr(bench, "builtin_cases", lambda: small)
    monkeypatch.setattr(bench.transfers, "SIDE", 64)
    monkeypatch.setattr(bench.gpu, "QUICK_SIDE", 64)
    report = json.loads(command("bench --quick --json").out)
    assert tuple(case["name"] for case in report["cases"]) == bench.QUICK_CASES
    assert {case["size"] for case in report["sizes"]} == {1 << 10, 16 << 10, 256 << 10, 4 << 20}
    assert ("transfers" in report) == (len(restride.devices()) > 1)


def test_sized_cases_are_near_their_sizes():
    for size, case in bench.sized_cases(bench.SIZES):
        assert math.prod(case.shape) * case.dtype.itemsize == pytest.approx(size, rel=0.1), case


def test_a_whole_run_times_sizes_too_and_the_chart_draws_them(command, monkeypatch):
    monkeypatch.setattr(bench, "builtin_cases", lambda: bench.read_cases("cases.csv")[:1])
    monkeypatch.setattr(bench, "SIZES", (1 << 10, 4 << 10))
    monkeypatch.setattr(restride, "devices", lambda: [restride.Device("cpu")])
    report = json.loads(command("bench --threads 1 --json").out)
    assert [case["name"] for case in report["cases"]] == ["matrix"]
    assert [case["size"] for case in report["sizes"]] == [1024, 4096] * 6

    first = report["sizes"][0]
    first["ratios"] = {"restride": 1.0, "numpy": 8.0, "torch": 4.0}
    with contextlib.redirect_stdout(io.StringIO()) as out:
        bench.print_table(report)
    assert re.search(rf"{first['name']} +0\.25 ", out.getvalue())

    chart = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "chart.py")["draw"](report)
    lines = ElementTree.fromstring(chart).findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [2] * 3 * 6


def test_a_wrong_result_stops_the_run(command, monkeypatch):
    monkeypatch.setattr(restride, "copyto", lambda *args, **kwargs: None)
    assert "`matrix` differs from NumPy's" in command("bench --cases cases.csv").refusal()


@pytest.mark.parametrize(("call", "why"), [(lambda: None, "differs"), (lambda: 1 / 0, "by zero")])
@pytest.mark.filterwarnings("default")
def test_a_peer_that_is_wrong_or_fails_is_not_timed(command, monkeypatch, call, why):
    peers = [*bench.installed_peers(1), Peer("idle", "1", lambda work: iter([Way(call)]))]
    monkeypatch.setattr(bench, "installed_peers", lambda threads: peers)
    status, out, err = command("bench --cases cases.csv --only matrix --json")
    assert status == 0
    assert "idle" not in json.loads(out)["summary"]
    assert why in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cases absent.csv", "cannot read absent.csv"),
        ("--only nothing", "choose from: matrix f32 power of two"),
        ("--cases huge.csv", "smaller shape"),
    ],
)
def test_refusals(command, flags, cause):
    Path("huge.csv").write_text("shape\n10000000 10000000\n")
    assert cause in command(f"bench {flags}").refusal()


@pytest.mark.slow
def test_installed_peers_give_right_results():
    # Apart, because the run changes the settings of PyTorch and JAX.
    line = [sys.executable, "-m", "restride", "bench", "--cases", "cases.csv", "--quick", "--json"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    report = json.loads(result.stdout)
    able = {"restride": 8, "numpy": 8, "torch": 3, "jax": 7, "opencv": 6}
    assert "restride bench: warning" not in result.stderr
    for name in report["versions"]:
        assert report["summary"][name]["cases"] == able[name]


def test_a_peers_best_round_and_best_way_count_and_the_hopeless_leave(command, monkeypatch):
    clock = inject_clock(monkeypatch)
    copyto, hopeless = restride.copyto, []

    def costing(tick, function):
        return lambda *args, **options: (function(*args, **options), tick())

    def ways(work):
        def copy():
            np.copyto(work.out, work.view)

        yield Way(costing(clock.takes(1, 1, 5, 3, 4), copy))  # a check, a first call, the rounds
        yield Way(costing(clock.takes(6), copy))
        yield Way(costing(lambda: hopeless.append(clock.advance(17)), copy))

    monkeypatch.setattr(Workload, "memcpys", lambda *_: [clock.takes(1)])
    monkeypatch.setattr(restride, "copyto", costing(clock.takes(2), copyto))
    monkeypatch.setattr(bench, "installed_peers", lambda threads: [Peer("peer", "1", ways)])
    (case,) = json.loads(command("bench --cases cases.csv --only matrix --json").out)["cases"]
    assert list(case["seconds"].items()) == [("memcpy", 1), ("restride", 2), ("peer", 3)]
    assert len(hopeless) == 3


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (np.s_[:, ::-1], 16384),
        (np.s_[::2, ::2], 8192),
        (np.s_[:, 0], 16 * 64),
        (np.s_[0, :17], 128),
    ],
)
def test_reads_are_counted_in_cache_lines(index, expected):
    assert bytes_read(np.zeros((16, 256), "f4")[index]) == expected
