"""Removes each ordering guard in turn, and checks that an everyday test then fails.

    python tests/guards.py [NAME ...]

It edits the source in place and puts it back, so run nothing else in this checkout meanwhile.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_PATIENCE = 180  # seconds. Some guards prevent a deadlock.

RACES, TREES, SCALING = "copy/test_races.py", "copy/test_trees.py", "copy/test_scaling.py"
INTERRUPTS, FAILURES = "copy/test_interrupts.py", "copy/test_failures.py"
THREADS, CUDA = "copy/test_threaded_programs.py", "interop/test_cuda_exchange.py"
HOST, STACK, POOLS = "copy/test_host.py", "copy/test_stack.py", "copy/test_pools.py"
WARM, STREAMS = "copy/test_warm.py", "interop/test_pytorch_streams.py"
LIBRARIES = "interop/test_gpu_libraries.py"


class Guard(NamedTuple):
    module: str
    text: str  # its first occurrence goes
    replacement: str
    tests: str

    @property
    def path(self):
        return ROOT / "src" / "restride" / f"{self.module}.py"


def _in(module, **guards):
    return {name: Guard(module, *rest) for name, rest in guards.items()}


GUARDS = {
    **_in(
        "_runtime/queue",
        read_after_write=("causes += (source.write,)", "pass", RACES),
        write_after_write=("causes += (target.write,)", "pass", RACES),
        write_after_read=("*(target.reads.values() if target else ())", "", RACES),
        after_table=("() if after is DONE else (after,)", "()", SCALING),
        note_read=("source.reads[self] = event", "pass", RACES),
        note_write=("target.write, target.reads = event, {}", "pass", RACES),
        keep_alive=("event._kept = dst, src, more, kept, arguments", "pass", RACES),
        across_drivers=("if not self.backend.follow(", "if None is self.backend.follow(", RACES),
        pass_failures_on=("failure = cause._failure or failure", "pass", FAILURES),
        interrupted_command=("event._fence or self._fence_of(event)", "event._fence", INTERRUPTS),
        drop_after_lock=("locking.drop_later(event._kept)", "pass", INTERRUPTS),
        poll_before_fork=("        reap_all()\n", "        pass\n", INTERRUPTS),
        written_at_fork=("storage.pending.write = _fail_at", "_ = _fail_at", INTERRUPTS),
    ),
    **_in(
        "_runtime/pending",
        host_after_write=("self.write.wait()", "pass", RACES),
        host_after_reads=("read._finish()", "pass", RACES),
    ),
    **_in(
        "_runtime/locking",
        turns=("if len(_turns) > 1:", "if False:", THREADS),
        turn_after_reader=("writes & _storages(its_reads) or ", "", THREADS),
        turn_after_writer=(" or (reads | writes) & _storages(its_writes)", "", THREADS),
        handler_in_lock=("if _holder is not None:", "if False:", INTERRUPTS),
        pause_collector=("gc.disable()", "pass", INTERRUPTS),
        handler_in_turn=("raise _interruption_error(operation)", "continue", INTERRUPTS),
    ),
    **_in(
        "_runtime/pool",
        consumers_fence=("block.home = self._released", "pass", POOLS),
    ),
    **_in(
        "_runtime/external",
        released_export=("own.submit(own.backend.record, (), storage, None)", "pass", CUDA),
        unknown_stream=("storage.settle(True)", "pass", CUDA),
        hand_over=("queue.join(event)", "pass", CUDA),
        follow_default=("queue.join(newest)", "pass", STREAMS),
        default_follows=("follow_default(context, context.queue)", "pass", STREAMS),
        lasting_stream=("stream.is_lent or ", "", STREAMS),
        adopted_block=("queue.submit(queue.backend.record, (), storage, None)", "pass", LIBRARIES),
    ),
    **_in(
        "_runtime/stream",
        unfenced_work=("fence_the_unfenced(context)", "pass", STREAMS),
    ),
    **_in(
        "_copy/warm",
        constant_options=("all(map(_is_constant, parts))", "True", WARM),
        own_stream=(" and queue.backend is context.backend", "", WARM),
        busy_host_tensor=("if storage.pending is not None and", "if False and", WARM),
        staging_in_use=("target, None, loan)", "target, None, None)", WARM),
        warm_download=("event.wait()", "pass", WARM),
        warm_after_default=("external.follow_default(context, queue)", "pass", STREAMS),
        warm_overlap=("elif nearest < dst - src < farthest:", "elif False:", STREAMS),
        warm_keep_alive=(
            "(command, dst, src), None, None, kept",
            "(command, dst, src), *[None] * 3",
            STREAMS,
        ),
    ),
    **_in(
        "_copy/export",
        lent_result=("hand_over_on(storage, consumer", "(storage, consumer", LIBRARIES),
    ),
    **_in(
        "_api/any_array",
        donation=("result.wait()", "pass", LIBRARIES),
    ),
    **_in(
        "_copy/run",
        blocking=("if not call.non_blocking:", "if False:", RACES),
        exposed_source=("(source.is_host and source.is_reachable) or ", "", RACES),
        exposed_target=(" or (target.is_host and target.is_reachable)", "", RACES),
        exported_meanwhile=("if is_deferred and not may_defer(copy, call):", "if False:", RACES),
        private_upload=("if call.non_blocking and array is copy.src", "if False and array", RACES),
        stream_of_host_copy=("queue.newest._finish()", "pass", RACES),
        sources_stream=("event = queues[1].join(event)", "pass", RACES),
        lend=("lends = not is_deferred", "lends = False and not is_deferred", RACES),
        overlap=("overlaps = to is origin", "overlaps = False", "copy/test_routes.py"),
        follow_others=("if target.external_streams or source.external_streams:", "if 0:", CUDA),
        hold_back_dst=("external.hold_others_back(target, operation)", "pass", CUDA),
        hold_back_src=("external.hold_others_back(source, operation)", "pass", CUDA),
        flush=("external.flush(call.stream)", "pass", CUDA),
        unmended=("keep_failed(pending, failed)", "pass", FAILURES),
        partly_mended=("return target.nbytes in (None, copy.dst.nbytes)", "return 1", FAILURES),
    ),
    **_in(
        "_copy/steps",
        host_after_table=("after.wait()", "pass", SCALING),
        host_reads=("source.settle(False)", "pass", RACES),
        host_writes=("target.settle(True)", "pass", RACES),
        stream_covers_helper=('if drain.name == "unpack":', "if False:", RACES),
        outlast=("        _outlast(queue, event)", "        pass", RACES),
        outlast_interrupt=("_outlast(queue, queue.join())", "pass", INTERRUPTS),
    ),
    **_in(
        "_copy/host",
        stacked_source=("tensor._storage.settle(writes)", "pass", STACK),
        together=("        storage.settle(writes)", "        pass", HOST),
    ),
    **_in(
        "_copy/batch",
        sources_first=("src=_snapshot(copies[index].src, call)", "", TREES),
        writers_in_order=("ordered.add(index)", "pass", TREES),
        own_source=("elif is_src and index in writers:", "elif False:", HOST),
        aliases=("index in ordered and is_exposed(copy)", "False", TREES),
        one_event=("if len(events) > 1 and queues:", "if False:", TREES),
    ),
    **_in(
        "_copy/allocation",
        pinned_results=("context_of(device).pinned.mark_shared(storage.owner)", "pass", POOLS),
    ),
}


def is_caught(guard):
    source = guard.path.read_text("utf-8")
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-xq",
        "-m",
        "not slow",
        f"tests/{guard.tests}",
    ]
    try:
        guard.path.write_text(source.replace(guard.text, guard.replacement, 1))
        compile(guard.path.read_text("utf-8"), guard.path, "exec")
        result = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return True
    finally:
        guard.path.write_text(source)
    return result.returncode == 1 or result.returncode < 0  # a test failed, or crashed


if __name__ == "__main__":
    missed = []
    for name in sys.argv[1:] or GUARDS:
        missed += [] if is_caught(GUARDS[name]) else [name]
        print(name, "MISSED" if name in missed else "caught", flush=True)
    sys.exit(bool(missed))
