"""Files for `Trace.load` and `Plan.load`: CSV, profiler JSON, snapshots and our own format.

The first byte picks the reader, and how the rest is encoded or packed. What is accepted must also
come back unchanged from both of our formats, and be solved, reported on and replayed.
"""

import functools
import gzip
import json
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np

from fuzz.driver import Choices, check_refusal
from restride import memory
from restride.memory import Plan, Trace
from restride.memory._planning import report

WORDS = [
    word.encode()
    for word in (
        *["id", "buffer", "lower", "upper", "start", "end", "size", "alignment", "offset", "hint"],
        *["gaps", "2-4", "@0:8", "Total", "1,024", "1.0", "1E+2", "0x", "'", '"', "=", "#", ";"],
        *["\t", "\r", "\r\n", "\ufeff", "\xa0", "\u2212", "\u0663", "\\ud800", "\\u0000", "\\r"],
        *["null", "true", "NaN", "1e999", "-1", "0,", "[]", "{}", '""', "restride-plan", "details"],
        *(str(2**bits + step) for bits in (31, 32, 59, 60, 62, 63, 64) for step in (-1, 0)),
    )
]

READERS = [Trace.load, Plan.load, functools.partial(Trace.load, device="cuda:1")]
FRAMES = [
    bytes,
    functools.partial(gzip.compress, mtime=0),
    lambda data: data.decode(errors="replace").encode("utf-16"),
]
_WARNINGS = (
    "line .* is a row of totals|(?s:the trace covers .*; name a device)"
    "|.* were allocated before the snapshot's history begins"
)


def _step():
    return np.ones(1024) + np.ones(1024)


def _files():
    yield b"id,lower,upper,size\na,0,2,600\nb,1,3,400\nc,2,4,500\n"
    yield b"id,lower,upper,size,alignment,offset,gaps,hint\nw,0,9,64,8,0,,\ns,0,9,16,1,64,2-4@0:8,3"
    yield b'Title\r\n\r\nBuffer;Start;End;Size\r\n"\'=a";0;1;1,024\r\nb;1;2;8.0\r\nTotal;;;1032\r\n'

    changes = [(0, 16, 64), (1, 32, 512), (0, 16, -64), (1, 48, 8)]
    args = [{"Device Type": kind, "Device Id": 1, "Addr": a, "Bytes": b} for kind, a, b in changes]
    events = [{"name": "[memory]", "ts": ts, "args": some} for ts, some in enumerate(args)]
    yield json.dumps({"traceEvents": events}).encode()
    yield gzip.compress(json.dumps(events[:1]).encode(), mtime=0)

    actions = ("alloc", "free_requested", "free_completed", "alloc")
    entries = [{"action": action, "addr": 512, "size": 8, "pool_id": (0, 0)} for action in actions]
    for protocol in (2, 5):
        yield pickle.dumps({"segments": [], "device_traces": [entries[:1], entries]}, protocol)

    with memory.record() as recorded:
        _ = _step()
    rich = Trace([("a", 0, 9, 64, 8, 0), ("b", 0, 9, 16, 1, None, [(2, 4, 0, 8)], 64)])
    for value in (rich, memory.solve(rich), memory.solve(recorded)):
        value.save(path := Path(_scratch().name, "seed.json"))
        yield path.read_bytes()


def seeds():
    for data in _files():
        yield from (bytes([choice]) + data for choice in (0, 1, 2, 3, 6))


@functools.cache
def _scratch():
    # In memory where possible, since a replaced output is flushed.
    return tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)


def check(data):
    choose = Choices(data)
    frame, read = choose.of(*((frame, read) for frame in FRAMES for read in READERS))
    path = Path(_scratch().name, "input")
    path.write_bytes(frame(choose.take()))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _WARNINGS, UserWarning)
            loaded = read(path)
    except ValueError as error:
        check_refusal(error, str(path))
        return False

    loaded.save(saved := path.with_name("saved.json"))
    assert type(loaded).load(saved) == loaded
    trace = loaded.trace if isinstance(loaded, Plan) else loaded
    trace.save(table := path.with_name("saved.csv"))
    assert Trace.load(table).buffers == trace.buffers
    try:
        plan = loaded if isinstance(loaded, Plan) else memory.solve(trace, timeout=0)
    except ValueError as error:
        check_refusal(error, "cannot fit")
        return True
    assert plan.lower_bound <= plan.height
    report.render(plan._content(), "input", None)
    _check_replay(plan)
    return True


def _check_replay(plan):
    try:
        with plan.validate(), plan.replay():
            result = _step()
    except ValueError as error:
        check_refusal(error, "validate")
    except MemoryError as error:
        check_refusal(error, "replay")
    else:
        assert (result == 2).all()
