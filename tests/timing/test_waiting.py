"""The clock stops only after pending work."""

import collections
import dataclasses
import functools
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support.clock import WORK, assert_waited
from support.devices import fail_next, filled, opencl_devices, queue_of
from support.system import run_python

import restride as rs
from restride._timing import lazy, sampler

timeit = functools.partial(rs.timeit, warmup=0, rounds=2, batch=1)


def stall(where, later):
    queue = queue_of(where)
    later(queue.backend.hold(queue.native))


# Restride's streams


@pytest.mark.parametrize("is_side_stream", [False, True])
@pytest.mark.parametrize("index", [0, 1])
def test_opencl_streams(later, index, is_side_stream):
    device = opencl_devices()[index]
    stream = rs.Stream(device) if is_side_stream else None
    src, dst = filled(device, 7), filled(device, 0)

    def copy():
        stall(stream or device, later)
        rs.copyto(dst, src, stream=stream, non_blocking=True)

    assert_waited(timeit(copy), f"Restride's streams on {device}")


def test_opencl_streams_give_the_device_time(later):
    device = opencl_devices()[1]
    stream, src, dst = rs.Stream(device), filled(device, 7), filled(device, 0)

    def copy():
        stall(stream, later)
        rs.copyto(dst, src, stream=stream, non_blocking=True)

    assert timeit(copy).device >= 0.019  # the gate's delay, which has no upper bound
    assert timeit(int).device is None


def test_a_host_stream(later):
    stream = rs.Stream("cpu")
    timing = timeit(lambda: (stall(stream, later), stream.record()))
    assert_waited(timing, "Restride's streams on cpu")


def test_earlier_work_and_the_setups_work_are_not_timed(clock, later):
    stream = rs.Stream(opencl_devices()[0])

    def queue_work():
        stall(stream, functools.partial(later, at_once=True))
        stream.record()

    queue_work()
    for timing in (timeit(clock.takes(1)), timeit(clock.takes(1), setup=queue_work)):
        assert (timing.first, timing.wall) == (1, 1)


@pytest.mark.parametrize("kind", ["cpu", "opencl"])
def test_a_queued_copy_that_fails_is_raised(later, kind):
    device = "cpu" if kind == "cpu" else opencl_devices()[0]
    stream, src, dst = rs.Stream(device), filled(device, 7), filled(device, 0)
    fails = iter([False, True])

    def copy():
        if next(fails):
            later(fail_next(stream))
        rs.copyto(dst, src, stream=stream, non_blocking=True)

    with pytest.raises(RuntimeError, match="a copy that was queued"):
        timeit(copy)


@pytest.mark.slow
def test_it_loads_no_library_and_opens_no_device():
    opencl_devices()
    run_python("""
        import sys
        import restride as rs

        rs.timeit(int, max_time=0)
        assert not {"torch", "jax", "pyopencl", "cuda", "mlx", "cupy"} & set(sys.modules)
        x = rs.asarray([1.0], device="opencl:1")
        rs.timeit(lambda: x.to(non_blocking=True), max_time=0, cold=True)
        assert rs.Device("opencl:0")._context is None
    """)


@pytest.mark.slow
def test_it_does_not_start_jax():
    run_python("""
        import jax, restride as rs

        rs.timeit(int, max_time=0)
        assert not jax._src.xla_bridge.backends_are_initialized()
    """)


# Lazy results


@pytest.mark.parametrize("is_returned", [True, False])
def test_jax(clock, monkeypatch, is_returned):
    """The gate is a callback behind a product, and opens when somebody blocks."""
    import jax

    x, state = jax.numpy.ones((700, 700)), {}
    square, block = jax.jit(lambda x: x @ x), type(x).block_until_ready

    def pass_gate(x):
        state["gate"].wait(1)  # if the product is over already, JAX runs this in line
        clock.advance(WORK)
        return x

    gated = jax.jit(lambda x: jax.pure_callback(pass_gate, x[0, 0], x[0, 0]))

    def step():
        state["gate"] = threading.Event()
        state["y"] = gated(square(x))
        return {"outputs": [state["y"]]} if is_returned else None

    state["gate"] = threading.Event()
    state["gate"].set()
    gated(square(x)).block_until_ready()
    monkeypatch.setattr(type(x), "block_until_ready", lambda y: state["gate"].set() or block(y))
    timing = timeit(step, rounds=5)
    assert {timing.first, *(sample.wall for sample in timing.samples)} == {WORK}
    assert min(sample.enqueue for sample in timing.samples) < WORK
    assert timing.waited_for == ("JAX arrays" + " that were not returned" * (not is_returned),)


def test_a_function_that_may_drop_its_jax_arrays_gets_a_note():
    import jax

    x = jax.numpy.ones(4)
    (note,) = timeit(lambda: (x + x).delete()).notes
    assert "if it uses JAX" in note
    assert timeit(lambda: x + x).notes == timeit(int).notes == ()


def test_a_donated_jax_array_is_passed_over():
    import jax

    step, state = jax.jit(lambda x: x + 1, donate_argnums=0), [jax.numpy.zeros(8)]

    def run():
        state[0] = step(state[0])
        return state[0]

    timeit(run, batch=4)
    assert state[0][0] == 9


@pytest.fixture
def cl():
    opencl_devices()
    import pyopencl.array

    return pyopencl


def own_queue(cl, index=0, **options):
    device = cl.get_platforms()[0].get_devices()[index]
    return cl.CommandQueue(cl.Context([device]), **options)


@pytest.mark.parametrize("kind", ["events", "queues", "arrays"])
def test_pyopencl(cl, later, kind):
    queue = own_queue(cl, 1)
    array = cl.array.to_device(queue, np.zeros(4))

    def enqueue():
        gate = cl.UserEvent(queue.context)
        event = cl.enqueue_barrier(queue, [gate])
        later(lambda: gate.set_status(cl.command_execution_status.COMPLETE))
        return {"events": event, "queues": queue, "arrays": array}[kind]

    timing = timeit(enqueue)
    assert_waited(timing, f"pyopencl {kind}")
    assert timing.device is None


def test_profiled_events_give_the_device_time(cl):
    queue = own_queue(cl, properties=cl.command_queue_properties.PROFILING_ENABLE)
    a, b = (cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 2**16) for _ in range(2))
    events = []
    timing = timeit(lambda: events.append(cl.enqueue_copy(queue, a, b)) or events[-1], batch=3)
    own = [(event.profile.end - event.profile.start) / 1e9 for event in events[-3:]]
    assert timing.samples[-1].device == pytest.approx(sum(own) / 3)
    assert sum(lazy._without_overlap([(5, 9), (0, 6), (1, 2), (20, 21)])) == 10


def test_mlx_computes_every_call_of_a_batch(tmp_path):
    mx = pytest.importorskip("mlx.core")
    x, results = mx.ones(4), []

    def is_computed(array):
        mx.export_to_dot(str(tmp_path / "graph"), array)
        return "Add" not in (tmp_path / "graph").read_text()

    assert not is_computed(x + 1)
    timing = timeit(lambda: results.append(x + 1) or (results[-1],), batch=3)
    assert timing.waited_for == ("MLX arrays",)
    assert [is_computed(result) for result in results] == [True] * 7


class Lazy:
    def __init__(self, clock):
        self.block_until_ready = clock.takes(WORK, 0)

    def block_until_ready(self):
        pass


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def in_a_cycle(value):
    nest = [value]
    nest.append(nest)
    return nest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (1, [{"a": {x}}]),
        lambda x: collections.deque([collections.OrderedDict(a=x)]),
        lambda x: SimpleNamespace(a=Slotted(x)),
        lambda x: np.array([None, x]),
        lambda x: functools.reduce(lambda inner, _: [inner], range(5000), x),
        in_a_cycle,
    ],
)
def test_results_are_found_anywhere(clock, wrap):
    assert_waited(timeit(lambda: wrap(Lazy(clock))), "JAX arrays")


def test_a_function_that_turns_lazy_has_its_batch_taken_again(clock):
    calls = iter(range(100))
    timing = timeit(lambda: Lazy(clock) if next(calls) else None, batch=4)
    assert [sample.wall for sample in timing.samples] == [WORK, WORK]


def test_searching_a_finished_result_is_not_timed(clock, monkeypatch):
    monkeypatch.setattr(sampler, "find_lazy", lambda *_: clock.advance(WORK) or {})
    assert timeit(clock.takes(1)).wall == 1


def test_sync(clock):
    queued = []
    timing = timeit(
        lambda: queued.append(1), sync=lambda: queued and clock.advance(queued.pop() * WORK)
    )
    assert_waited(timing, "sync()")


# Devices that cannot be waited for


@pytest.mark.slow
def test_a_tensor_on_pytorchs_lazy_device_is_downloaded():
    run_python("""
        import torch, torch._lazy.metrics, torch._lazy.ts_backend
        import restride as rs

        torch._lazy.ts_backend.init()
        x = torch.ones(4, device="lazy")
        timing = rs.timeit(lambda: [x + x], warmup=0, rounds=4, batch=1)
        assert timing.waited_for == ("a download from lazy:0",)
        count = torch._lazy.metrics.counter_value
        assert count("UncachedCompile") + count("CachedCompile") == 5
    """)


def test_finished_arrays_need_no_wait():
    import torch

    arrays = [np.ones(2), torch.ones(2), torch.ones(2, device="meta"), rs.view(b"a"), np, int]
    assert timeit(lambda: arrays).waited_for == ()


def test_any_other_array_on_a_device_is_downloaded(clock):
    class Remote:
        def __dlpack_device__(self):
            return 7, 0  # Vulkan

        def __dlpack__(self, *, max_version, dl_device, copy):
            assert dl_device == (1, 0)
            clock.advance(WORK)

    class Old(Remote):
        def __dlpack__(self):
            pass

    class Readable(Old):
        def __array__(self, dtype=None, copy=None):
            clock.advance(WORK)
            return np.ones(1)

    assert_waited(timeit(Remote), "a download of Remote")
    assert_waited(timeit(Readable), "a download of Readable")
    with pytest.raises(TypeError, match="pass sync="):
        timeit(Old)


# Stand-ins for accelerators


class Accelerator:
    """Two devices, of which `synchronize` opens the one that it is given, as PyTorch's does."""

    def __init__(self, clock):
        self.clock, self.open, self.queued = clock, set(), collections.Counter()

    def launch(self, index):
        self.open.add(index)
        self.queued[index] += WORK

    def synchronize(self, index=0):
        self.open.add(index)
        self.clock.advance(self.queued.pop(index, 0))

    def is_initialized(self):
        return bool(self.open)

    def device_count(self):
        return 2

    def memory_reserved(self, index=0):
        return int(index in self.open)

    current_allocated_memory = memory_reserved


@pytest.mark.parametrize(("kind", "index"), [("cuda", 1), ("xpu", 1), ("npu", 1), ("mps", 0)])
def test_pytorchs_accelerators(clock, monkeypatch, kind, index):
    accelerator = Accelerator(clock)
    torch = SimpleNamespace(
        _C=SimpleNamespace(
            _get_privateuse1_backend_name=lambda: "npu",
            _cuda_hasPrimaryContext=accelerator.open.__contains__,
        ),
        backends=SimpleNamespace(mps=SimpleNamespace(is_available=lambda: kind == "mps")),
        **{kind: accelerator},
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert timeit(int).waited_for == ()
    assert not accelerator.open
    assert_waited(timeit(lambda: accelerator.launch(index)), f"{kind}:{index}")
    assert accelerator.open == {index}


def test_cupy_without_cuda(clock):
    device = SimpleNamespace(id=1, synchronize=clock.takes(WORK))
    ndarray = type("ndarray", (), {"__module__": "cupy", "device": device})
    assert_waited(timeit(lambda: [ndarray(), ndarray()]), "CuPy's device 1")
