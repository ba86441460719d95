"""The course of a measurement, on an injected clock."""

import itertools
import math
import random
import re
from collections import Counter

import pytest

import restride as rs
from restride._timing import caches, rounds, sampler
from restride._timing.options import Options
from restride._timing.results import Comparison

approx = pytest.approx


def test_the_first_call_and_the_warm_up_are_in_no_sample(clock):
    falling = [0.004 * 0.95**n for n in range(28)]
    timing = rs.timeit(clock.takes(30, *falling))
    assert timing.first == 30
    assert [sample.wall for sample in timing.samples] == approx([falling[-1]] * len(timing.samples))
    assert (timing.enqueue, timing.device, timing.notes) == (timing.wall, None, ())


def test_a_warm_up_that_never_ends_is_noted(clock):
    for options, cure in [({}, "raise max_time"), ({"rounds": 9}, "give a longer warmup")]:
        falling = clock.takes(*(0.01 * 0.98**n for n in range(100)))
        (note,) = rs.timeit(falling, max_time=1, **options).notes
        assert note.endswith(f"steady; {cure}")


def test_a_slow_call_that_is_steady_gets_no_note(clock):
    assert rs.timeit(clock.takes(9, 0.3)).notes == ()


def test_a_second_call_that_compiles_leaves_time_for_samples(clock):
    timing = rs.timeit(clock.takes(0.01, 30, 0.01))
    assert (timing.wall, timing.stopped) == (approx(0.01), "precision")


def test_short_calls_are_batched_and_long_ones_are_not(clock):
    short, long = (rs.timeit(clock.takes(seconds), max_time=0.1) for seconds in (1e-6, 1e-3))
    assert (short.batch, long.batch) == (256, 1)
    assert (short.wall, long.wall) == approx((1e-6, 1e-3))


def test_the_cost_of_waiting_is_reported_and_not_subtracted(clock):
    timing = rs.timeit(clock.takes(3e-5), sync=clock.takes(1e-5), batch=1, rounds=6, warmup=0)
    assert (timing.wall, timing.enqueue, timing.overhead) == approx((4e-5, 3e-5, 1e-5))
    assert "10.0 us is the timer's own" in str(timing)
    assert rs.timeit(clock.takes(3e-5), sync=clock.takes(1e-5)).wall < 3.1e-5


def test_it_stops_on_precision_or_on_time(clock):
    noise = random.Random(1)
    steady = rs.timeit(lambda: clock.advance(noise.gauss(1e-3, 1e-5)))
    assert steady.stopped == "precision"
    assert steady.interval.low < 1e-3 * 1.01
    assert clock.now < 0.5

    clock.now = 0
    wild = rs.timeit(lambda: clock.advance(noise.uniform(0.001, 0.02)))
    assert wild.stopped == "max_time"
    assert 2 <= clock.now < 2.05


def test_a_call_longer_than_max_time_gives_a_time_but_no_interval(clock):
    result = rs.compare({"a": clock.takes(10), "b": clock.takes(20)})
    assert result.ratio("b", "a") == approx((2, 0, math.inf))
    assert result.verdict("b", "a") == "cannot tell"
    assert "raise max_time" in str(result)


def test_fixed_counts_are_exact(clock):
    timing = rs.timeit(clock.takes(1), warmup=4, rounds=7, batch=3)
    assert clock.now == 1 + 4 + 7 * 3
    assert (timing.warmup, len(timing.samples), timing.stopped) == (4, 7, "rounds")


def test_best_and_bandwidth(clock):
    timing = rs.timeit(clock.takes(0.5, 4, 1, 2), warmup=0, rounds=3, nbytes=10)
    assert (timing.best, timing.wall, timing.bandwidth) == (1, 2, 5)


def test_setup_and_eviction_come_before_every_call_and_are_not_timed(clock, monkeypatch):
    log = []

    def step(letter, seconds):
        return lambda *_: (log.append(letter), clock.advance(seconds))

    monkeypatch.setattr(caches.Evictor, "evict", step("e", 0.01))
    timing = rs.timeit(step("c", 1e-6), setup=step("s", 0.01), cold=True)
    assert re.fullmatch("(sec)+", "".join(log))
    assert (timing.wall, timing.batch, timing.cold) == (approx(1e-6), 1, True)


def test_eviction_reads_twice_the_largest_cache(monkeypatch):
    monkeypatch.setattr(caches._platform, "largest_cache", lambda: 2 * 2**20)
    touched = []
    monkeypatch.setattr(caches, "copyto", lambda dst, src: touched.append(dst.nbytes + src.nbytes))
    rs.timeit(lambda: None, cold=True, warmup=0, rounds=1)
    assert touched == [4 * 2**20] * 2


@pytest.mark.parametrize("batch", [1, 4])
def test_freeing_the_result_counts_whatever_the_batch(clock, batch):
    class Result:
        def __del__(self):
            clock.advance(1)

    assert rs.timeit(Result, warmup=0, rounds=2, batch=batch).wall == 1


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_rounds_are_balanced_and_shuffled(clock, count):
    log, names = [], "abcde"[:count]
    fns = {name: lambda name=name: (log.append(name), clock.advance(1)) for name in names}
    rs.compare(fns, warmup=0, rounds=12 * count)
    rounds = [tuple(log[i : i + count]) for i in range(count, len(log), count)]
    places = Counter(pair for order in rounds for pair in enumerate(order))
    neighbours = Counter(pair for order in rounds for pair in itertools.pairwise(order))
    assert list(places.values()) == [12] * count**2
    assert list(neighbours.values()) == [12] * (count * (count - 1))
    assert len({tuple(rounds[i : i + 2 * count]) for i in range(0, len(rounds), 2 * count)}) > 1


def test_the_callers_random_numbers_are_left_alone():
    state = random.getstate()
    rs.compare({"a": int, "b": int}, warmup=0, rounds=2)
    assert random.getstate() == state


def test_a_contender_does_not_pay_for_the_one_before_it(clock):
    last = [None]

    def run(name):
        clock.advance(1e-3 if last[0] == name else 5e-3)
        last[0] = name

    result = rs.compare({name: lambda name=name: run(name) for name in "abc"}, rounds=6)
    assert [sample.wall for t in result.values() for sample in t.samples] == approx([1e-3] * 18)


def test_close_contenders_share_a_batch_size(clock):
    result = rs.compare({"a": clock.takes(99e-6), "b": clock.takes(101e-6)}, rounds=1)
    assert result["a"].batch == result["b"].batch == 4


@pytest.mark.parametrize("options", [{"warmup": 0}, {"warmup": 1, "rounds": 20}, {"max_time": 0.1}])
def test_a_misjudged_batch_size_does_not_part_equals(clock, options):
    fns = {"compiles": clock.takes(1, 0.5, 1e-5), "ready": clock.takes(1e-5)}
    result = rs.compare(fns, sync=clock.takes(1e-6), **options)
    assert result["compiles"].batch == result["ready"].batch >= 16
    assert result.ratio("compiles", "ready") == approx((1, 1, 1))


def test_a_ladder_of_contenders_keeps_its_samples_alike_in_length(clock):
    result = rs.compare({str(n): clock.takes(1e-5 * 1.4**n) for n in range(9)}, rounds=1)
    assert all(2e-4 <= timing.batch * timing.wall < 6e-4 for timing in result.values())


def test_searching_large_results_leaves_time_for_samples(clock, monkeypatch):
    monkeypatch.setattr(sampler, "find_lazy", lambda *_: clock.advance(0.1) or {})
    timing = rs.timeit(clock.takes(0.01), precision=0)
    assert timing.wall == approx(0.01)
    assert len(timing.samples) > 140


def test_a_hopeless_contender_leaves_early(clock):
    fns = {"ours": clock.takes(1), "near": clock.takes(7), "far": clock.takes(9)}
    result = Comparison(rounds.measure(fns, Options(max_time=0, warmup=0, rounds=4, give_up=8)))
    assert [len(timing.samples) for timing in result.values()] == [4, 4, 1]
    assert (result["far"].stopped, result["far"].best) == ("give_up", 9)
    assert result.ratio("far", "ours").estimate == approx(9)


def test_ratios_and_verdicts(clock):
    fns = {"a": clock.takes(0.002), "b": clock.takes(0.001), "c": clock.takes(0.002)}
    result = rs.compare(fns, nbytes={"b": 10**6})
    assert result.ratio("a", "b") == approx((2, 2, 2))
    assert [result.verdict(*pair) for pair in ("ab", "ba", "ac")] == [
        "slower",
        "faster",
        "cannot tell",
    ]
    assert (result["a"].bandwidth, result["b"].bandwidth) == (None, approx(1e9))
    with pytest.raises(KeyError, match="choose from 'a', 'b', 'c'"):
        result.ratio("a", "d")


def test_an_exception_comes_through_with_the_contenders_name():
    with pytest.raises(ZeroDivisionError) as caught:
        rs.compare({"good": int, "bad": lambda: 1 / 0})
    assert caught.value.__notes__ == ["while timing 'bad'"]


def test_work_that_never_ran_is_not_passed_off_as_fast():
    async def coroutine():
        pass

    with pytest.raises(TypeError, match=r"asyncio\.run"):
        rs.timeit(coroutine)
    assert "generator" in rs.timeit(lambda: (x for x in ()), warmup=0, rounds=1).notes[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_time": -1}, ValueError, "max_time is -1"),
        ({"max_time": math.nan}, ValueError, "finite"),
        ({"max_time": None}, TypeError, "pass a number"),
        ({"rounds": 0}, ValueError, "1 or more"),
        ({"warmup": 1.5}, TypeError, "integer"),
        ({"setup": "x = 1"}, TypeError, "lambda"),
        ({"sync": True}, TypeError, "sync must be a function"),
        ({"cold": True, "batch": 2}, ValueError, "leave batch out"),
        ({"nbytes": {"c": 1}}, ValueError, "not being timed"),
        ({"give_up": 8}, TypeError, "no option 'give_up'"),
        ({"number": 5}, TypeError, "no option 'number'; choose from max_time"),
    ],
)
def test_bad_options_are_refused_before_any_call(options, error, message):
    with pytest.raises(error, match=f"^timeit: .*{message}"):
        rs.timeit(pytest.fail, **options)
    with pytest.raises(error, match=f"^compare: .*{message}"):
        rs.compare({"a": pytest.fail, "b": pytest.fail}, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rs.timeit("x @ x"), "not str; pass `lambda"),
        (lambda: rs.compare([int, int]), "map names to functions"),
        (lambda: rs.compare({"a": int}), "use timeit"),
        (lambda: rs.compare({"a": int, 2: int}), "not a string"),
        (lambda: rs.compare({"a": int, "b": 3.0}), "'b' must be a function"),
    ],
)
def test_bad_functions(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
