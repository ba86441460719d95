import copy
import functools
import inspect
import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.peers import Peer
from support.replay import N, chain, counts
from support.system import run_python

import restride as rs
from restride import memory
from restride._core import _native
from restride.memory._replay import repertoire
from restride.memory._replay.repertoire import MOST_PLANS

torch = Peer("torch")


def double(x):
    return np.add(np.add(x, 0), x)


def outcome(step, *args):
    step(*args)
    return step.last_replay and counts(step.last_replay)


@pytest.fixture
def solves(monkeypatch):
    """A list that grows with each search."""
    calls, search = [], repertoire.search
    monkeypatch.setattr(repertoire, "search", lambda *args: calls.append(1) or search(*args))
    return calls


def test_a_steady_step_is_replayed_from_its_third_call(solves):
    step = memory.planned(chain)
    assert [outcome(step) for _ in range(6)] == [None, None] + [(3, 0, 1)] * 4
    assert (step() == 4).all()
    assert len(solves) == 1


def test_a_step_that_takes_two_calls_to_settle_is_replayed_by_its_fourth():
    sizes = itertools.chain([3 * N, 2 * N], itertools.repeat(N))
    step = memory.planned(lambda: chain(next(sizes)))
    assert [outcome(step) for _ in range(4)][-1] == (3, 0, 1)


@pytest.mark.parametrize("given_as", ["array", "tree", "number", "closure"])
def test_shapes_that_take_turns_each_get_a_plan(given_as, solves):
    function, argument = {
        "array": (lambda x: chain(x.size), np.empty),
        "tree": (lambda batch: chain(len(batch["x"][0])), lambda n: {"x": [torch.empty(n)]}),
        "number": (chain, int),
        "closure": (lambda _: chain(n), lambda _: None),
    }[given_as]
    step, outcomes = memory.planned(function), []
    for n in [N, 2 * N, 3 * N] * 6:
        outcomes.append(outcome(step, argument(n)))
    assert outcomes[9:] == [(3, 0, 1)] * 9
    assert len(solves) <= 4


def test_a_counter_or_a_name_does_not_make_a_call_new():
    step = memory.planned(lambda number, name: chain())
    assert [outcome(step, i, f"{i}.png") for i in range(4)][-1] == (3, 0, 1)


def test_plans_are_bounded_and_share_one_arena():
    step, cpu = memory.planned(double), rs.Device("cpu")
    before = cpu.memory_stats().allocated
    arrays = [np.ones(N + 512 * i) for i in range(MOST_PLANS + 4)]
    for x in arrays:
        assert [outcome(step, x) for _ in range(4)][-1] == (1, 0, 1)
    assert cpu.memory_stats().allocated - before < 1.5 * arrays[-1].nbytes
    assert outcome(step, arrays[4]) == (1, 0, 1)
    assert outcome(step, arrays[3]) is None


def test_more_shapes_than_plans_do_not_solve_on_every_call(solves, monkeypatch):
    monkeypatch.setattr(repertoire, "_SOLVING_SHARE", 0)
    step = memory.planned(double)
    for x in [np.ones(N + i) for i in range(MOST_PLANS + 4)] * 5:
        step(x)
    assert len(solves) == MOST_PLANS


def test_shapes_that_never_repeat_run_on_the_heap_and_leave_the_plans(solves):
    step, steady = memory.planned(double), np.ones(N)
    assert [outcome(step, steady) for _ in range(3)][-1] == (1, 0, 1)
    assert not any(outcome(step, np.ones(600 + i)) for i in range(600))
    assert outcome(step, steady) == (1, 0, 1)
    assert len(solves) == 1


def test_sizes_that_follow_the_data_go_back_to_the_heap_until_they_settle(solves):
    step = memory.planned(chain)
    outcomes = [outcome(step, n) for n in random.Random(0).sample(range(N, 2 * N), 30)]
    assert not any(outcomes[15:])
    assert len(solves) == 2
    assert [outcome(step, 3 * N) for _ in range(4)][-1] == (3, 0, 1)


def test_a_step_that_starts_to_keep_a_temporary_is_planned_again():
    kept, step = [], memory.planned(lambda keep: chain(N, kept.append if keep else None))
    assert [outcome(step, 0) for _ in range(4)][-1] == (3, 0, 1)
    assert [outcome(step, 1) for _ in range(4)][-1] == (0, 0, 4)
    assert [set(x) for x in kept] == [{1}, {2}, {3}] * 4


def test_a_temporary_that_is_kept_for_good_costs_only_a_few_calls():
    kept, step = [], memory.planned(lambda keep: chain(N, kept.append if keep else None))
    assert [outcome(step, keep) for keep in [0, 0, 0, 1] + [0] * 6][-1] == (3, 0, 1)
    assert [set(x) for x in kept] == [{1}, {2}, {3}]


def test_a_call_that_raises_teaches_nothing(solves):
    step = memory.planned(lambda divisor: 1 / divisor * chain().sum())
    for _ in range(4):
        with pytest.raises(ZeroDivisionError):
            step(0)
        assert step(1) == 4 * N
    assert counts(step.last_replay) == (4, 0, 0)
    assert len(solves) == 1


def test_ctrl_c_during_the_search_reaches_the_caller(monkeypatch):
    step, search = memory.planned(chain), repertoire.search
    step()
    with monkeypatch.context() as patch:
        patch.setattr(repertoire, "search", lambda *args: (search(*args)[0], KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            step()
    assert [outcome(step) for _ in range(2)][-1] == (3, 0, 1)


def test_a_step_inside_another_belongs_to_the_outer_plan():
    inner = memory.planned(chain)
    outer = memory.planned(lambda: inner().sum() + inner().sum())
    assert [outcome(outer) for _ in range(4)][-1] == (8, 0, 0)
    assert inner.last_replay is None
    with memory.record() as trace:
        outer()
    assert len(trace.buffers) == 8


def test_threads_may_share_a_step():
    step = memory.planned(double)

    def work(value):
        return all((step(np.full(N + value % 3, value)) == 2 * value).all() for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))
    assert [outcome(step, np.full(N, 0)) for _ in range(4)][-1] == (1, 0, 1)


def test_it_decorates_methods_and_keeps_the_signature():
    class Model:
        @memory.planned
        def forward(self, x, *, times=2):
            """Scales x."""
            return double(x) * times

    model = Model()
    assert [model.forward(np.ones(N), times=3)[0] for _ in range(4)] == [6] * 4
    assert model.forward.last_replay.hits > 0
    assert str(inspect.signature(model.forward)) == "(x, *, times=2)"
    assert (Model.forward.__name__, Model.forward.__doc__) == ("forward", "Scales x.")


def test_in_a_class_it_binds_self_only_if_the_step_would():
    class Steps:
        static = memory.planned(staticmethod(chain))
        partial = memory.planned(functools.partial(chain, N))
        cached = memory.planned(functools.cache(lambda self: self))

    steps = Steps()
    assert (steps.static(7).size, steps.partial().size, steps.cached()) == (7, N, steps)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("what", ["module", "method"])
def test_a_copy_of_a_planned_model_has_its_own_weights(duplicate, what):
    model, x = torch.nn.Linear(8, 8), torch.ones(N, 8)
    if what == "method":
        model.forward = memory.planned(model.forward)
    step = memory.planned(model) if what == "module" else model
    before = [step(x).sum().item() for _ in range(3)]
    twin = duplicate(step)
    torch.nn.init.zeros_(model.weight)
    assert [twin(x).sum().item() for _ in range(3)] == before != [step(x).sum().item()] * 3
    assert (twin if what == "module" else twin.forward).last_replay.misses == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile_may_be_inside_or_outside():
    def function(x):
        return (x * 2 + 1).sum()

    compiled = functools.partial(torch.compile, backend="eager", fullgraph=True)
    outside, inside = memory.planned(compiled(function)), memory.planned(function)
    for step in (outside, compiled(inside)):
        assert [step(torch.ones(N)).item() for _ in range(4)] == [3 * N] * 4
    assert (outside.last_replay.hits, inside.last_replay) == (2, None)


def test_odd_arguments_do_no_harm():
    class Shapeless:
        @property
        def shape(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    step = memory.planned(lambda *_: chain())
    step(np.array(["a"], np.dtypes.StringDType(na_object=[])))
    odd = loop, Shapeless(), {1, 2}, np.ndarray, list(range(5000)), np.float32(1), b"", object()
    assert [outcome(step, *odd) for _ in range(3)][-1] == (3, 0, 1)


def test_without_room_for_an_arena_the_step_runs_unplanned(monkeypatch):
    step, arena = memory.planned(chain), _native.Arena
    step(), step()
    monkeypatch.setattr(_native, "Arena", lambda _: arena(2**60))
    with pytest.warns(RuntimeWarning, match="refused an arena.*runs unplanned"):
        assert (step() == 4).all()
    assert step.last_replay is None


def test_what_is_not_a_step_is_refused():
    async def coroutine():
        pass

    with pytest.raises(TypeError, match="expected a function but found int"):
        memory.planned(3)
    for deferred in (coroutine, lambda: (yield)):
        with pytest.raises(TypeError, match="runs none of its body"):
            memory.planned(deferred)


@pytest.mark.linux
@pytest.mark.slow
def test_the_heap_does_not_keep_the_recorded_calls_results():
    result = run_python("""
    import numpy as np
    from restride import memory

    def resident_mib():
        return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) // 1024

    @memory.planned
    def step():
        np.ones(2**19)
        gradients.clear()
        gradients.extend(np.ones(2**13) for _ in range(1024))
        kept.append(gradients[-1])  # at the top of the heap, which then cannot shrink by itself

    gradients, kept, before = [], [], resident_mib()
    for _ in range(5):
        step()
    print(resident_mib() - before)
    """)
    assert int(result.stdout) < 64 + 32


def test_a_planned_model_keeps_its_attributes():
    class Model(torch.nn.Linear):
        config = "small"

        def generate(self, x):
            return self(x) + 1

    model = Model(2, 2)
    step, x = memory.planned(model), torch.ones(2)
    assert (step.config, step.weight is model.weight) == ("small", True)
    assert torch.equal(step.generate(x), step(x) + 1)
    assert (step.eval() is step, model.training) == (True, False)
    step.config = "large"
    assert model.config == "large"
    assert type(copy.deepcopy(step)) is type(step)
    assert not hasattr(step, "missing")
