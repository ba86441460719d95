import contextvars
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.devices import gates
from support.peers import Peer
from support.replay import N, chain, counts, overlap, plan_of, span
from support.system import run_python

import restride as rs
from restride import memory

torch = Peer("torch")

MiB = 1 << 20


def replayed(plan, step, *args):
    with plan.replay() as replay:
        result = step(*args)
    return result, replay


def allocated():
    gc.collect(0)
    return rs.Device("cpu").memory_stats().allocated


def test_temporaries_lie_at_their_offsets_each_time():
    plan, runs = plan_of(chain), [[], []]
    for starts in runs:
        result, replay = replayed(plan, chain, N, lambda x, to=starts: to.append(span(x)[0]))
        assert (result == 4).all()
        assert counts(replay) == (3, 0, 1)
        assert (replay.hit_bytes, replay.miss_bytes) == (24 * N, 0)
    assert runs[0] == runs[1]
    assert len({start - offset for start, offset in zip(runs[0], plan.offsets, strict=False)}) == 1
    assert all(start % 64 == 0 for start in runs[0])
    assert "3 hits (196,608 bytes), 0 misses (0 bytes), 1 results (65,536 bytes)" in repr(replay)


def test_results_outlive_later_steps_and_the_plan():
    plan, before = plan_of(chain), allocated()
    results = [replayed(plan, chain)[0] for _ in range(3)]
    for value, result in enumerate(results):
        result += value
    del plan
    assert allocated() == before + 3 * 8 * N
    assert [set(result) for result in results] == [{4}, {5}, {6}]


@pytest.mark.linux
@pytest.mark.unsanitized
def test_a_replayed_step_takes_no_page_faults():
    import resource

    plan, faults = plan_of(chain, 5 * MiB), []
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        replayed(plan, chain, 5 * MiB)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    assert faults[-1] < 16  # fresh memory would take at least 80, even in huge pages


@pytest.mark.parametrize(
    ("sizes", "hits", "misses"),
    [
        ([1, 2, 9, 4, 5], 4, 1),  # changed
        ([1, 2, 9, 3, 4, 5], 5, 1),  # added
        ([1, 3, 4, 5], 3, 1),  # skipped
        ([1, 2, 3, 4, 5, 5], 5, 1),
        ([7, 8, 9], 0, 3),
    ],
)
def test_a_step_that_departs_misses_and_rejoins(sizes, hits, misses):
    def step(sizes):
        return [np.full(size * N, size).sum() for size in sizes]

    result, replay = replayed(plan_of(step, [1, 2, 3, 4, 5]), step, sizes)
    assert result == step(sizes)
    assert counts(replay) == (hits, misses, 0)


def test_a_kept_temporary_holds_its_place_until_it_is_dropped():
    plan, kept = plan_of(chain), []
    assert counts(replayed(plan, chain, N, kept.append)[1]) == (2, 1, 1)
    assert counts(replayed(plan, chain)[1]) == (0, 3, 1)
    assert [set(x) for x in kept] == [{1}, {2}, {3}]
    kept.clear()
    assert counts(replayed(plan, chain)[1]) == (3, 0, 1)


@pytest.mark.linux
@pytest.mark.unsanitized
def test_a_temporary_that_outlives_the_plan_holds_only_its_own_pages():
    import resource

    def step(kept):
        large, small = np.ones(4 * MiB), np.full(N + 1, 7.0)
        kept.append(small)
        return large.sum()

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    plan, kept, before = plan_of(lambda: step([])), [], allocated()
    assert replayed(plan, step, kept)[1].hits == 2
    with_arena = resident()
    del plan
    assert resident() < with_arena - 24 * MiB
    assert (kept.pop() == 7).all()
    assert allocated() == before


def test_an_exception_keeps_its_frames_arrays_safe():
    def fail(x):
        raise ArithmeticError(x)

    plan = plan_of(chain)
    with pytest.raises(ArithmeticError) as caught:
        replayed(plan, chain, N, fail)
    result, replay = replayed(plan, chain)
    assert replay.misses == 2
    assert (set(caught.value.args[0]), set(result)) == ({1}, {4})


def test_a_pending_transfer_keeps_its_place():
    stream, targets = rs.Stream("cpu"), [rs.empty(N, "float64") for _ in range(2)]

    def step(non_blocking):
        options = {"stream": stream, "non_blocking": non_blocking, "borrow": True}
        for value, target in enumerate(targets):
            rs.copyto(target, np.full(N, value + 10.0 * non_blocking), **options)

    plan = plan_of(step, False)
    assert plan.height == 8 * N
    with gates() as gate:
        gate(stream)
        assert counts(replayed(plan, step, True)[1]) == (1, 1, 0)
        assert [set(target.numpy()) for target in targets] == [{10}, {11}]


def test_other_threads_requests_are_misses():
    def step():
        with ThreadPoolExecutor(1) as pool:
            arrays = [np.full(N, 1.0)]
            arrays.append(pool.submit(contextvars.copy_context().run, np.full, N, 2.0).result())
            arrays.append(pool.submit(torch.full, (N,), 3.0).result())
            arrays.append(pool.submit(rs.convert, arrays[1]).result())
        return [float(array.mean()) for array in arrays]

    result, replay = replayed(plan_of(step), step)
    assert result == [1, 2, 3, 2]
    assert counts(replay) == (1, 3, 0)


def test_threads_and_nested_blocks_replay_one_plan_at_once():
    plan, barrier = plan_of(chain), threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(replayed, plan, chain, N, lambda _: barrier.wait(30)) for _ in range(3)]
        runs = [run.result() for run in runs]
    outer = replayed(plan, chain, N, lambda _: runs.append(replayed(plan, chain)))
    for result, replay in [*runs, outer]:
        assert (set(result), counts(replay)) == ({4}, (3, 0, 1))


def test_blocks_may_end_out_of_order_and_on_another_thread():
    def generator():
        with plan.replay() as replay:
            yield np.full(N, 5.0), replay

    def scenario():
        first, second = generator(), generator()
        (a, early), (b, late) = next(first), next(second)
        thread = threading.Thread(target=first.close)
        thread.start()
        thread.join()
        c = torch.zeros(N)
        second.close()
        torch.zeros(N), np.zeros(N)
        assert (counts(early), counts(late)) == ((1, 0, 0), (1, 1, 0))
        assert not overlap(a, b)
        assert (set(a), set(b), c.sum()) == ({5}, {5}, 0)

    plan = plan_of(chain)
    contextvars.copy_context().run(scenario)


@pytest.mark.parametrize("count", [600, N + 1, pytest.param(33 * MiB + 1, marks=pytest.mark.slow)])
def test_zeros_are_zero_in_a_used_place_and_in_a_used_block(count):
    def step():
        np.full(count, 7.0)
        assert not np.zeros(count).any()
        return np.zeros(count)

    plan = plan_of(step)
    for _ in range(3):
        result, replay = replayed(plan, step)
        assert counts(replay) == (2, 0, 1)
        assert not result.any()
        result[:] = 9
        del result


def test_zeroed_results_do_not_pile_up_in_the_pool():
    plan, cpu = plan_of(np.zeros, MiB), rs.Device("cpu")
    replayed(plan, np.zeros, MiB)
    before = cpu.memory_stats().reserved
    for _ in range(5):
        replayed(plan, np.zeros, MiB)
    assert cpu.memory_stats().reserved <= before


@pytest.mark.parametrize("after", [0, 10, N // 2, 3 * N])
@pytest.mark.parametrize("make", [np.array, rs.convert])
def test_a_resized_array_leaves_the_arena_and_its_neighbour_alone(make, after):
    start = np.arange(N)

    def step():
        resized, neighbour = make(start), np.full(N, 3)
        resized.resize(after, refcheck=False)
        successor = np.full(N, 4)
        assert (set(neighbour), set(successor)) == ({3}, {4})
        return resized

    result, replay = replayed(plan_of(step), step)
    assert replay.misses == 0
    assert np.array_equal(result, np.concatenate([start, np.zeros(2 * N, int)])[:after])


def test_arrays_that_grow_and_object_arrays_are_right():
    def step():
        names = np.empty(N, object)
        assert set(names) == {None}
        names[:] = "text"
        strings = np.array(["a" * 40] * 1000, "T")
        return np.fromiter(range(50_000), int).sum(), np.loadtxt(["1 2"] * 3000).sum(), strings[-1]

    plan = plan_of(step)
    assert replayed(plan, step)[0] == replayed(plan, step)[0] == step()


def test_a_request_that_no_machine_can_serve_raises_as_usual():
    plan = plan_of(chain)
    with plan.replay():
        with pytest.raises(MemoryError):
            np.empty(2**60, "uint8")
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(2**60, dtype=torch.uint8)


def test_a_plan_replays_after_saving_and_copying(tmp_path):
    plan = plan_of(chain)
    replayed(plan, chain)
    plan.save(tmp_path / "plan.json")
    plan.trace.save(tmp_path / "trace.json")
    solved = memory.solve(memory.Trace.load(tmp_path / "trace.json"))
    for again in (memory.Plan.load(tmp_path / "plan.json"), solved, copy.deepcopy(plan)):
        assert counts(replayed(again, chain)[1]) == (3, 0, 1)


@pytest.mark.parametrize("method", ["validate", "replay"])
def test_a_plan_without_its_requests_is_refused(method):
    plan = memory.solve(memory.Trace([("a", 0, 1, 8192)]))
    with pytest.raises(ValueError, match=rf"{method}: .*memory\.record"), getattr(plan, method)():
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    "edit",
    [
        {"bytes": [8 * N + 1] * 4},
        {"bytes": [-1] * 4},
        {"bytes": [2**70] * 4},
        {"bytes": None},
        {"source": ["numpy"]},
        {"source": ["jax"] * 4},
        {"results": [4]},
    ],
)
def test_edited_requests_are_refused(edit):
    plan = plan_of(chain)
    plan.trace._details["requests"] |= edit
    with pytest.raises(ValueError, match="record the step again"), plan.replay():
        pytest.fail("the block ran")


def test_an_arena_that_cannot_be_had_is_named():
    plan = plan_of(lambda: np.empty(N).size)
    with pytest.raises(MemoryError, match="replay: the system refused an arena of"):
        replayed(memory.Plan(plan.trace, [2**59]), chain)


@pytest.mark.posix
@pytest.mark.slow
def test_fork_and_exit_in_the_middle_of_a_replay():
    result = run_python("""
    import os, sys, threading, numpy as np
    from restride import memory

    def step(between=lambda: None):
        x = np.full(10_000, 1.0)
        between()
        return np.add(x, 1).sum(), x

    with memory.record() as trace:
        step()
    plan = memory.solve(trace)

    def spin():
        while True:
            with plan.replay():
                step()

    threading.Thread(target=spin, daemon=True).start()
    children = []
    for _ in range(5):
        with plan.replay() as replay:
            total, kept = step(lambda: children.append(os.fork()))
        if not children[-1]:
            kept[:] = 9
            with plan.replay():
                seen = total, step()[0], replay.hits + replay.misses  # the fork ended that replay
                os._exit(0 if seen == (20_000, 20_000, 1) and (kept == 9).all() else 1)
        assert os.waitpid(children[-1], 0)[1] == 0
        assert (kept == 1).all()
        del kept
    unfinished = plan.replay()
    unfinished.__enter__()
    kept = step()
    assert "torch" not in sys.modules
    """, PYTHONWARNINGS="ignore::DeprecationWarning")  # fmt: skip
    assert result.stderr == ""
