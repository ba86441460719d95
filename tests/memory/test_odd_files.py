"""What the fuzzer of traces has found, and others of the same kinds."""

import json
import pickle
import random

import pytest
from support.system import run_python

from restride.memory import Trace
from restride.memory._formats.pickles import plain_values

STORED = {"id": ["a"], "lower": [0], "upper": [1], "size": [1]}
ARGS = {"Addr": 64, "Bytes": 8, "Device Type": 1, "Device Id": 0}


def stored(**changes):
    return json.dumps({"format": "restride-trace", "version": 1, "buffers": STORED | changes})


def profile(time=0, **changes):
    return json.dumps([{"name": "[memory]", "ts": time, "args": ARGS | changes}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (stored(lower=[""]), "expected an integer for lower but found ''; give one"),
        (stored(gaps=[7]), "its gaps are malformed; give"),
        *((stored(id=[name]), "; rename it") for name in ("", " a", "a\xa0", "\ud800")),
        (stored().replace('trace"', 'plan","offsets":[0,8]'), "found 2; give one a buffer"),
        (profile(float("nan")), "event 0: expected ts"),
        (profile(**{"Device Id": []}), "event 0: expected ts"),
        (f'{{"a": {"1" * 5000}}}', "thousands of digits; check"),
    ],
    ids=lambda text: text[-24:],
)
def test_a_refusal_has_a_cure(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        Trace.load(tmp_path / "file")


@pytest.mark.parametrize("name", ["sum", "Grand total:", "'sum", "a;=1", "a\t=1"])
def test_an_id_comes_back_from_a_csv(tmp_path, name):
    trace = Trace([("a", 0, 1, 4), ("b", 0, 2, 4), (name, 0, 3, 8)])
    trace.save(path := tmp_path / "a.csv")
    assert Trace.load(path) == trace
    assert "=" not in name or f'"{name}"' in path.read_text()


def test_a_buffer_called_sum_is_kept_unless_every_column_adds_up(tmp_path):
    (tmp_path / "a.csv").write_text("id,lower,upper,size\na,0,1,4\nb,0,2,4\nsum,1,3,8\n")
    assert len(Trace.load(tmp_path / "a.csv").buffers) == 3


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_keeps_all_but_its_tuples(protocol):
    rng = random.Random(0)
    values = [[rng.getrandbits(n * 8) - 9, "\x85t\xe9" * n, n / 3, None] for n in range(300)]
    document = {"values": values * 2, "flags": [True, False]}
    tuples = [(1,) * n for n in range(1, 6)]
    assert plain_values(pickle.dumps([tuples, document], protocol)) == [[None] * 5, document]


@pytest.mark.slow
def test_a_pickle_cannot_crash_hang_or_fill_memory(tmp_path):
    files = {
        "deep": b"\x80\4}N" + b"\x85" * 500_000 + b"Ns.",
        "doubling": b"\x80\4}N" + b"2\x86" * 100 + b"Ns.",
        "index": b"\x80\4Nr\xff\xff\xff\x07.",
        "length": b"\x80\5\x96" + (2**32).to_bytes(8, "little"),
        "repeats": pickle.dumps({"device_traces": [[{"action": ""}] * 50_000] * 50_000}),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    result = run_python(f"""
    import pathlib, tracemalloc
    from restride.memory import Trace

    tracemalloc.start()
    for path in pathlib.Path({str(tmp_path)!r}).iterdir():
        try:
            Trace.load(path)
        except ValueError as error:
            print(error)
    assert tracemalloc.get_traced_memory()[1] < 2**26
    """)
    assert len(result.stdout.splitlines()) == len(files)
