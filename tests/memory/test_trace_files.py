import gzip
import json
import os
import pickle
import tracemalloc

import pytest

from restride.memory import Plan, Trace, _buffers, solve
from restride.memory._formats import files, table

CLEAN = "id,lower,upper,size\nä,0,2,1024\nb,1,3,2000000\n"
ROWS = [("ä", 0, 2, 1024), ("b", 1, 3, 2_000_000)]
RICH = [
    ("=1+1", 0, 9, 64, 16, 32, [(1, 2), (3, 5, 8, 16)]),
    ('a,"b"\nc\rd', -3, 4, 8, 1, None, [(-2, -1)], 7),
    ("'-x", 2, 2, 0),
]


@pytest.fixture
def load(tmp_path):
    def load(content, kind=Trace, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return kind.load(path, **options)

    return load


def spans(trace):
    return [buffer[1:4] for buffer in trace.buffers]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Buffers by size,,,\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        'Size,Note,Buffer ID,Begin,END\n"1,024",x,ä,0,1\n"2,000,000.00",,b,1,2',
        "id;start;upper;size\nä;0,0;2,00;1\xa0024\nb;1.0;3;2.000.000\n",
        "id,lower,upper,size,alignment,offset,gaps,hint\nä,0,2,0x400,,,,-1\nb,1,3,2.000000E+06\n",
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(load, content):
    assert load(content) == load(CLEAN) == Trace(ROWS)


def test_a_row_of_totals_is_no_buffer(load):
    for row in ("Total,1,5,2001024", "SUM:,,,2001024"):
        with pytest.warns(UserWarning, match="line 4 is a row of totals"):
            assert load(CLEAN + row) == Trace(ROWS)
    assert load(CLEAN + "sum,2,4,2001024").buffers[-1].id == "sum"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,0,1,-5", "the size -5 is negative"),
        ("c,5,1,8", "the lifetime is reversed"),
        ("a,0,1,8", "the id 'a' is a duplicate of the one at line 2"),
        (",0,1,8", "the id is empty"),
        ("c,0,1", "for size but found an empty cell"),
        ("c,0,1,1.5", "for size but found '1.5'"),
        ("c,0,1,1.000", "may be a fraction or thousands"),
        ("c,0,1,1.23E+11", "may have been rounded"),
        (f"c,0,1,{2**63}", r"under 2\*\*62"),
        (f"c,0,1,{2**61}", r"more than 2\*\*60 bytes"),
        ("c,0,1,8,0", "the alignment 0 is not positive"),
        ("c,0,1,8,1,-1", "the offset is negative"),
        ("c,0,4,8,1,,3-Jan", "expected gaps such as"),
        ("c,0,4,8,1,,3-5", "outside the lifetime"),
        ("c,0,4,8,1,,0-2 1-3", "overlaps the one before"),
        ("c,0,4,8,1,,0-2@4:9", "keep them within 0:8"),
        ("c,0,4,8,1,,,9", "expected 7 cells but found 8"),
    ],
)
def test_a_bad_row_is_named_with_its_line(load, row, message):
    with pytest.raises(ValueError, match=f"input: line 4: .*{message}"):
        load(f"id,lower,upper,size,alignment,offset,gaps\na,0,1,8\n\n{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nid,lower,size\na,0,1\n", "line 2: the column 'upper' is missing"),
        ("id,lower,upper,end,size\n", "line 1: the columns 'upper' and 'end' both"),
        ("a,0,1,8\n", "line 1: expected the header"),
        ("", "it is empty"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "gzip data is damaged"),
        ('{"traceEvents": [\n{', "line 2: the JSON is damaged"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"traceEvents": []}', "profile_memory=True"),
        ('[{"name": "[memory]"}]', "event 0: expected ts"),
        ('{"format": "restride-trace", "version": 2}', "upgrade Restride"),
        ('{"format": "restride-trace", "version": 1}', "'buffers' is missing"),
        (pickle.dumps({"device_traces": [[]]}), "_record_memory_history"),
        (pickle.dumps({"device_traces": [[1]]}), r"device_traces\[0\]"),
        (pickle.dumps({"device_traces": []})[:-3], "not a pickle of plain values"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_refused(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_limits(load, monkeypatch):
    with pytest.raises(ValueError, match="more than 2,000,000 buffers"):
        load("id,lower,upper,size\n" + "x\n" * 2_000_100)
    for module in (_buffers, table):
        monkeypatch.setattr(module, "MAX_BUFFERS", 3)
    with pytest.raises(ValueError, match="more than 3 buffers"):
        Trace(iter(lambda: ("a", 0, 1, 1), None))
    assert load(CLEAN + ",,,\n" * 100) == Trace(ROWS)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match="which is the limit"):
        load(gzip.compress(bytes(1001), mtime=0))


@pytest.mark.parametrize(
    ("record", "error"),
    [(("a", 0, 1), TypeError), (("a", 0, 1.5, 1), TypeError), (("a", 0, 1, -1), ValueError)],
)
def test_a_bad_record_is_named(record, error):
    with pytest.raises(error, match="Trace: buffer 1: "):
        Trace([("fine", 0, 1, 1), record])


@pytest.mark.parametrize("name", ["file.json", "file.json.gz", "file.csv", "file"])
def test_round_trip(tmp_path, name):
    trace, path = Trace(RICH), tmp_path / name
    trace.save(path)
    assert Trace.load(path) == trace
    plan = solve(trace)
    plan.save(path)
    loaded = Plan.load(path)
    assert (loaded.offsets, spans(loaded.trace)) == (plan.offsets, spans(trace))
    assert loaded == plan or name == "file.csv"


def test_ids_stay_text_in_a_spreadsheet(tmp_path):
    Trace([("=1+1", 0, 1, 1), (-5, 0, 1, 1)]).save(tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "id,lower,upper,size\n'=1+1,0,1,1\n-5,0,1,1\n"


def test_version_1_still_opens(load):
    plan = load(
        '{"format":"restride-plan","version":1,"buffers":{"id":["a","b"],"lower":[0,1],'
        '"upper":[4,2],"size":[5,5],"alignment":[4,4],"offset":[0,null],"hint":[null,8],'
        '"gaps":[[[2,3,0,1]],[]]},"details":{"k":[1]},"offsets":[0,8],"lower_bound":13}',
        Plan,
    )
    assert plan.trace.buffers == [
        ("a", 0, 4, 5, 4, 0, ((2, 3, 0, 1),), None),
        ("b", 1, 2, 5, 4, None, (), 8),
    ]
    assert (plan.offsets, plan.is_optimal, plan.trace._details) == ((0, 8), True, {"k": [1]})


@pytest.mark.slow
def test_a_real_profiler_trace(tmp_path):
    import torch

    earlier = torch.empty(77)
    with torch.profiler.profile(profile_memory=True) as profile:
        a, b = torch.empty(1000), torch.empty(2000)
        del a, earlier
        c = torch.empty(500)
        del b
    del c
    profile.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    trace = Trace.load(tmp_path / "trace.json.gz")
    assert spans(trace) == [(0, 2, 4000), (1, 4, 8000), (3, 5, 2000)]
    assert solve(trace).height == 12_000


def test_a_profile_of_two_devices(load):
    def event(time, kind, size):
        args = {"Addr": 64, "Bytes": size, "Device Type": kind, "Device Id": kind - 1}
        return {"name": "[memory]", "ts": time, "args": args}

    text = json.dumps([event(3, 1, -900), event(1, 0, 10), event(2, 1, 900), event(4, 1, 50)])
    with pytest.warns(UserWarning, match="cuda:0 allocates most"):
        assert spans(load(text)) == [(0, 1, 900), (2, 3, 50)]
    assert spans(load(text, device="cpu")) == [(0, 1, 10)]
    with pytest.raises(ValueError, match="no allocations on cuda:1; choose from cpu, cuda:0"):
        load(text, device="cuda:1")


def test_a_snapshot(load):
    steps = [
        ("free_completed", 9),
        ("segment_alloc", 1),
        ("alloc", 1),
        ("free_requested", 1),
        ("alloc", 2),
        ("free_completed", 1),
    ]
    entries = [{"action": a, "addr": at, "size": 100 * at, "stream": 0} for a, at in steps]
    snapshot = {"segments": [], "device_traces": [[], [*entries, {"action": "oom", "size": 5}]]}
    with pytest.warns(UserWarning, match="^900 bytes on cuda:1 were allocated before"):
        trace = load(pickle.dumps(snapshot))
    assert spans(trace) == [(1, 3, 100), (2, 4, 200)]
    assert trace.buffers[0].alignment == 512


def test_a_snapshot_runs_no_code(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match="mkdir, which could run code"):
        load(pickle.dumps({"device_traces": [[MakesFolder()]]}))
    assert not (tmp_path / "made").exists()


def test_a_snapshot_reports_the_blocks_that_are_older_than_its_history(load):
    states = ["active_allocated", "inactive", "active_allocated", "active_pending_free"]
    blocks = [{"size": 1024, "requested_size": 1000, "state": state} for state in states]
    segments = [{"device": device, "address": 4096, "blocks": blocks} for device in (0, 1)]
    history = [{"action": "alloc", "addr": 4096 + 2048, "size": 1000}]
    with pytest.warns(UserWarning, match="^2,000 bytes on cuda:0"):
        assert len(load(pickle.dumps({"segments": segments, "device_traces": [history]})).buffers)


@pytest.mark.parametrize("name", ['say "hi"', "C:\\data\\x", "ends with \\", '{"a": [1}'])
def test_a_profile_whose_names_are_not_escaped(load, name):
    def memory(time, size):
        args = {"Addr": 64, "Bytes": size, "Device Type": 0, "Device Id": -1}
        return {"ph": "i", "name": "[memory]", "ts": time, "args": args}

    events = [memory(1, 10), {"ph": "X", "name": "NAME", "args": {"dims": [[]]}}, memory(2, -10)]
    text = json.dumps({"traceEvents": events, "traceName": "NAME"}, indent=1).replace("NAME", name)
    assert spans(load(text)) == [(0, 1, 10)]
    with pytest.raises(ValueError, match="cut short"):
        load(text[: text.rindex("[memory]")].rpartition("}")[0] + "}")


@pytest.mark.slow
def test_a_real_profile_with_a_quote_and_a_backslash(tmp_path):
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        for name in ('say "hi"', "C:\\data\\"):
            with torch.profiler.record_function(name):
                torch.empty(1000)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert spans(Trace.load(tmp_path / "trace.json")) == [(0, 1, 4000), (2, 3, 4000)]


@pytest.mark.parametrize("header", ["id,lower,upper,size{}", "id,lower,upper,size{},offset"])
def test_empty_columns_take_no_memory(load, header):
    text = header.format("," * 16_380) + "".join(f"\n{i},0,1,8" for i in range(2000))
    tracemalloc.start()
    try:
        assert len(load(text).buffers) == 2000
        assert tracemalloc.get_traced_memory()[1] < 100 * len(text)
    finally:
        tracemalloc.stop()


def test_gaps_that_look_like_a_formula_stay_text(tmp_path):
    trace = Trace([("a", -9, 4, 8, 1, None, [(-5, -3), (1, 2)])])
    trace.save(tmp_path / "trace.csv")
    assert (tmp_path / "trace.csv").read_text().endswith(",'-5--3 1-2\n")
    assert Trace.load(tmp_path / "trace.csv").buffers == trace.buffers
