"""Threads, asyncio, Ctrl-C, exit and fork."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.devices import distinct, filled, opencl_devices, queue_of
from support.system import run_python

import restride as rs
from restride._backends.backlog import Backlogs
from restride._runtime import locking

TESTS = str(Path(__file__).parents[1])


def interrupt(*_):
    raise KeyboardInterrupt


def test_threads_share_tensors_and_streams(pair, small_chunks):
    weights, shared = filled(pair[0], 7, 64, "f4"), rs.Stream(pair[0])
    rows = rs.empty((4, 64), "f4", device=pair[1])

    def work(row):
        for step in range(25):
            stream = (None, shared, rs.Stream(pair[0]))[step % 3]
            mine = rs.view(np.full(64, row + step, "f4"))
            mine = mine.to(pair[0], stream=stream, non_blocking=True)
            rs.copyto(mine[:8], weights[:8], stream=stream, non_blocking=True)
            rs.copyto(rows[row], mine, non_blocking=True)
            found = rows[row].to("cpu", non_blocking=True).numpy()
            assert found.tolist() == [7] * 8 + [row + step] * 56
            if step % 10 == row:
                pair[0].trim()
        return row

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(work, range(4))) == [0, 1, 2, 3]
    finally:
        sys.setswitchinterval(interval)


def test_a_backlog_through_hundreds_of_streams(device, gate):
    tensor = filled(device, 1)
    stalled = gate(device, yields_to_waits=False)
    tensor = tensor.to(non_blocking=True)
    for _ in range(400):
        tensor = tensor.to(stream=rs.Stream(device), non_blocking=True)
    stalled.open()
    assert distinct(tensor.wait()) == {1}


def test_awaiting_leaves_the_loop_free_and_can_be_cancelled(device, gate):
    source = filled(device, 1)

    async def wait_for(awaitable):
        return await awaitable

    async def main():
        stalled = gate(device, yields_to_waits=False)
        result = source.to("cpu", non_blocking=True)
        done = rs.copyto(source, filled("cpu", 2), non_blocking=True)
        cancelled, *tasks = (asyncio.create_task(wait_for(x)) for x in (result, result, done))
        for _ in range(5):
            await asyncio.sleep(0)
        cancelled.cancel()
        assert not any(task.done() for task in tasks)
        stalled.open()
        assert await asyncio.gather(*tasks) == [result, None]
        return result

    assert (distinct(asyncio.run(main())), distinct(source)) == ({1}, {2})


@pytest.mark.parametrize("wait", ["tensor", "stream", "device", "download"])
def test_ctrl_c_ends_a_wait_and_nothing_else(device, gate, monkeypatch, wait):
    stream, source, array = rs.Stream(device), filled(device, 1), np.zeros(256, "i4")
    stalled = gate(stream, yields_to_waits=False)
    result = source.to(stream=stream, non_blocking=True)
    call = {
        "tensor": result.wait,
        "stream": stream.synchronize,
        "device": rs.synchronize,
        "download": lambda: rs.copyto(array, source, stream=stream),
    }[wait]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(locking.time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            call()
    signal.signal(signal.SIGINT, previous)
    stalled.open()
    stream.synchronize()
    assert distinct(result) == {1}
    assert not array.any()  # an interrupted call must not write to it later


def test_ctrl_c_inside_the_driver_frees_no_memory_early(accelerator, gate, monkeypatch):
    stream, source = rs.Stream(accelerator), filled(accelerator, 1)
    backend = queue_of(stream).backend
    copy = backend.copy

    def interrupted(*arguments):
        copy(*arguments)
        raise KeyboardInterrupt

    accelerator.trim()
    stalled = gate(stream, yields_to_waits=False)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(backend, "copy", interrupted)
        source.to(stream=stream, non_blocking=True)
    other = filled(accelerator, 9)
    stalled.open()
    stream.record().wait()
    assert distinct(other) == {9}


def test_ctrl_c_while_a_stream_is_held_does_not_stall_it(accelerator, gate, monkeypatch):
    def hold_and_interrupt(backlogs, queue, entry):
        add(backlogs, queue, entry)
        interrupt()

    stream, other = rs.Stream(accelerator), rs.Stream("cpu")
    stalled = gate(other, yields_to_waits=False)
    with monkeypatch.context() as patch:
        add = Backlogs.add
        patch.setattr(Backlogs, "add", hold_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            stream.wait(other.record())
    stalled.open()
    assert distinct(filled(accelerator, 1).to(stream=stream)) == {1}


def test_ctrl_c_while_a_worker_starts_leaves_one_worker(gate, monkeypatch):
    stream, source, started = rs.Stream("cpu"), filled("cpu", 1), []
    start = threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        if len(started) == 1:
            interrupt()

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        source.to(stream=stream, non_blocking=True)
    stalled, queue = gate(stream), queue_of(stream)
    late = queue.backend.record(queue.native)
    started[0].join(0.1)  # time for it to overtake, if it serves too
    assert not queue.backend.poll(late)
    stalled.open()
    assert distinct(source.to(stream=stream, non_blocking=True)) == {1}


@pytest.mark.slow
def test_ctrl_c_inside_an_upload_that_follows_a_host_thread():
    opencl_devices()
    code = """
        import _thread, faulthandler, functools, operator, signal, restride as rs
        from restride._backends import opencl
        from support.devices import Gate, distinct, filled

        faulthandler.dump_traceback_later(60, exit=True)  # a deadlock here holds the GIL
        signal.signal(signal.SIGINT, signal.default_int_handler)
        host, target = filled("cpu", 1), filled("opencl:0", 0)
        gate = Gate(rs.Device("cpu"))
        host, defer = host.to(non_blocking=True), opencl._defer

        def interrupted(*arguments):
            opencl._defer = defer
            # No bytecode runs between the two calls, as if the signal came inside the back end.
            calls = functools.partial(defer, *arguments), _thread.interrupt_main
            fence, _ = map(operator.call, calls)
            return fence

        opencl._defer = interrupted
        try:
            rs.copyto(target, host, non_blocking=True)
        except KeyboardInterrupt:
            print("interrupted")
        gate.open()
        print(distinct(target))
    """
    assert run_python(code, PYTHONPATH=TESTS).stdout.split() == ["interrupted", "{1}"]


@pytest.mark.slow
def test_exit_finishes_pending_work_and_tells_of_failures(tmp_path):
    opencl_devices()
    code = f"""
        import numpy as np, restride as rs
        from support.devices import Gate, fail_next, filled, gates

        scope = gates()
        scope.__enter__()  # the gates open when exit waits for them
        out = np.memmap({str(tmp_path / "out")!r}, "i8", "w+", shape=(2, 256))
        sources = [filled(device, 3) for device in rs.devices()[:2]]
        stream = rs.Stream("opencl:1")
        doomed = filled("opencl:1", 1)
        fire = fail_next(stream)
        doomed.to(stream=stream, non_blocking=True)
        fire()
        for row, source in zip(out, sources):
            stream = rs.Stream(source.device)
            Gate(stream)
            rs.copyto(row, source, stream=stream, non_blocking=True, borrow=True)
        assert not out.any()
    """
    stderr = run_python(code, PYTHONPATH=TESTS).stderr
    assert np.fromfile(tmp_path / "out", "i8").tolist() == [3] * 512
    assert "exit: a copy that was queued on opencl:1 failed" in stderr


@pytest.mark.slow
def test_exit_while_daemon_threads_copy():
    opencl_devices()
    code = """
        import threading, numpy as np, restride as rs
        running = threading.Barrier(3)

        def work():
            data = rs.view(np.ones(1 << 16, "f4"))
            for step in range(10**9):
                there = data.to("opencl:0", non_blocking=True).to("opencl:1", non_blocking=True)
                there.to("cpu", "f8", non_blocking=step % 2 == 0).wait()
                if step == 3:
                    running.wait()

        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        running.wait()
    """
    assert run_python(code).stderr == ""


@pytest.mark.posix
@pytest.mark.slow
def test_a_forked_child_keeps_the_cpu_and_is_told_about_the_rest():
    opencl_devices()
    code = """
        import os, signal, sys, restride as rs
        from support.devices import Gate, distinct, filled

        device, host = filled("opencl:0", 1), filled("cpu", 2)
        stream, cpu_stream = rs.Stream("opencl:0"), rs.Stream("cpu")
        cpu_stream.record().wait()
        gate = Gate(stream)
        late = device.to("cpu", stream=stream, non_blocking=True)
        if os.fork() == 0:
            signal.alarm(30)
            for use in (device.to, stream.record, lambda: host.to("opencl:1"), late.numpy):
                try:
                    use()
                except RuntimeError as error:
                    print(error)
            print(distinct(host.to(stream=cpu_stream, non_blocking=True)))
            del device, stream, late
            rs.synchronize()
            sys.exit()
        status = os.wait()[1]
        gate.open()
        print(status, distinct(late))
    """
    *refusals, pending, child, parent = run_python(code, PYTHONPATH=TESTS).stdout.splitlines()
    assert ["'spawn'" in refusal for refusal in refusals] == [True] * 3
    assert "still pending when this process was forked" in pending
    assert (child, parent) == ("{2}", "0 {1}")


@pytest.mark.slow
def test_nothing_is_loaded_or_opened_before_it_is_used():
    opencl_devices()
    code = """
        import sys, restride as rs
        rs.synchronize(), rs.Device("cpu"), rs.asarray([1]).to("cpu", non_blocking=True).wait()
        print(*{"pyopencl", "asyncio"} & set(sys.modules), end="|")

        import pyopencl
        opened, make = [], pyopencl.Context
        pyopencl.Context = lambda devices: opened.append(devices[0]) or make(devices)
        for device in rs.devices():
            rs.synchronize(device), device.memory_stats(), device.trim()
        print(len(opened), end="|")
        rs.asarray([1], device="opencl:1").to("cpu", non_blocking=True).item()
        rs.empty(1, "u1", pinned_for="opencl:1"), rs.synchronize()
        print(opened == pyopencl.get_platforms()[0].get_devices()[1:2])
    """
    assert run_python(code).stdout.strip() == "|0|True"


@pytest.mark.parametrize(
    ("missing", "cure"), [("pyopencl", "pip install pyopencl"), ("driver", "pocl-opencl-icd")]
)
@pytest.mark.slow
def test_without_opencl_the_rest_works(missing, cure, tmp_path):
    if missing == "driver":
        opencl_devices()
    code = f"""
        import sys
        if {missing == "pyopencl"}:
            sys.modules["pyopencl"] = None
        import restride as rs
        from restride._cli import main

        assert not [device for device in rs.devices() if "opencl" in str(device)]
        assert rs.asarray([4]).to(stream=rs.Stream("cpu"), non_blocking=True).item() == 4
        try:
            rs.Device("opencl:0")
        except ValueError as error:
            print("error:", error)
        assert main(["info"]) == 0
        assert main(["bench", "--device", "opencl:0"]) == 1
    """
    result = run_python(code, OCL_ICD_VENDORS=str(tmp_path))
    lines = [line for line in result.stdout.splitlines() if cure in line]
    assert [line.split()[0] for line in lines] == ["error:", "opencl"]
    assert cure in result.stderr
