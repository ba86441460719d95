import json

import pytest
from support.cuda import cuda_devices

import restride
from restride._cli.bench import gpu

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.filterwarnings("ignore:not timing")]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    cuda_devices()
    monkeypatch.setattr(gpu, "QUICK_SIDE", 64)
    monkeypatch.setattr(gpu, "_LARGEST_BATCH", 2)


def test_json(command):
    status, out, _ = command("bench --quick --device cuda:0 --json")
    cases = json.loads(out)["transfers"]["cases"]
    assert (status, [case["goal"] for case in cases]) == (0, [0.95] * 2 + [2] * 2 + [0.85] * 6)
    for case in cases:
        theirs = case["seconds"].get(case["yardstick"])
        assert case["speed"] == (theirs and theirs / case["seconds"]["restride"])


def test_a_peer_with_a_wrong_result_is_left_out_of_the_table(command, monkeypatch):
    class Idle:
        name, version = "idle", "1"
        upload = download = permute = staticmethod(lambda dst, src: lambda: None)

    monkeypatch.setattr(gpu, "installed_libraries", lambda: [Idle()])
    status, out, _ = command("bench --quick --device cuda:0")
    (row,) = [line.split() for line in out.splitlines() if line.startswith("pinned upload")]
    assert (status, row[4], row[-1]) == (0, "-", "(0.95x)")


def test_a_wrong_result_stops_the_run(command, monkeypatch):
    copyto = restride.copyto
    monkeypatch.setattr(restride, "copyto", lambda dst, src, **options: copyto(dst, 0))
    assert "`pinned upload` differs" in command("bench --quick --device cuda:0").err


def test_narrow_permutes_and_dequantising_are_judged_too(command, capsys):
    report = json.loads(command("bench --quick --device cuda:0 --json").out)["transfers"]
    rows = [*report["narrow"], *report["dequantize"]]
    assert [(row["yardstick"], row["goal"]) for row in rows] == [("driver", 0.85)] * 15
    assert report["dequantize"][0]["bytes"] == 3 * 128 * 256 + 2 * 4
    for row in [*report["cases"], *rows]:
        row["speed"] = None if row["yardstick"] == "torch" else row["goal"]
    rows[-1]["speed"] = 0.84
    gpu.print_report(report)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == "22 of 23 goals are met (2 more need PyTorch); missed: q6_k to f16."
