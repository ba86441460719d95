"""What a small call on a device costs its caller.

    python benchmarks/device_calls.py opencl
    python benchmarks/device_calls.py cuda

The first compares Restride with pyopencl on "opencl:0". A "busy" device is still at earlier work.
On an "idle" one, a call may also have to wake the driver's thread.

The second needs no GPU: it makes real PyTorch tensors over the memory of the CUDA test driver, and
compares with PyTorch on the CPU.
While a call is timed the driver does nothing, so its own time is left out.
"""

import functools
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import restride as rs

BURST, TURNS = 50, 200

OPENCL = {
    "rs.copyto(t, x, non_blocking=True)": "cl.enqueue_copy(queue, a, x, is_blocking=False)",
    "rs.copyto(u, t, non_blocking=True)": "cl.enqueue_copy(queue, b, a)",
    "v.to(device, non_blocking=True)": "cl.enqueue_copy(queue, new(), x, is_blocking=False)",
    "rs.convert(t)": "cl.enqueue_copy(queue, new(), a)",
    "rs.convert(t, scale=2.0)": "array * 2.0",
    "rs.copyto(t, x)": "cl.enqueue_copy(queue, a, x)",
    "rs.copyto(y, t)": "cl.enqueue_copy(queue, y, a)",
}
CUDA = {
    "rs.copyto(u, t, non_blocking=True)": "y.copy_(x)",
    "rs.copyto(u, t_T, non_blocking=True)": "y.copy_(x_T)",
    "rs.copyto(u, x, non_blocking=True)": "y.copy_(x)",
    "rs.convert(t)": "x.clone()",
    "rs.convert(t, axes=(1, 0))": "x_T.contiguous()",
    "rs.convert(t, torch.float16)": "x.to(torch.float16)",
    "rs.convert(t, scale=0.5)": "x * 0.5",
}


def race(statements: list[str], names: dict[str, Any], settle: Callable[[], None]) -> list[float]:
    """Microseconds: the mean over a burst, in the best of many turns."""
    timers = [timeit.Timer(each, "import gc; gc.enable()", globals=names) for each in statements]
    best = [float("inf")] * len(timers)
    for _ in range(TURNS):
        for index, timer in enumerate(timers):
            best[index] = min(best[index], timer.timeit(BURST) / BURST * 1e6)
            settle()
    return best


def opencl() -> None:
    import pyopencl as cl
    import pyopencl.array

    from restride._runtime.device import context_of

    device, x = rs.Device("opencl:0"), np.ones((16, 16), "float32")
    backend: Any = (context := context_of(device)).backend
    queue, events, gates = cl.CommandQueue(backend.context), [], []

    def new() -> Any:
        return cl.Buffer(backend.context, cl.mem_flags.READ_WRITE, x.nbytes)

    def settle() -> None:
        while gates:
            gates.pop().set_status(cl.command_execution_status.COMPLETE)
        queue.finish(), rs.synchronize(), events.clear()

    def stall() -> None:
        settle()
        gates.append(cl.UserEvent(backend.context))
        events.extend(cl.enqueue_barrier(q, gates) for q in (queue, context.queue.native))

    names = {
        "rs": rs,
        "cl": cl,
        "queue": queue,
        "device": device,
        "new": new,
        "keep": events.append,
    }
    names |= {"x": x, "y": x.copy(), "v": rs.view(x), "a": new(), "b": new()}
    names |= {"t": rs.view(x).to(device), "u": rs.view(x).to(device)}
    names["array"] = pyopencl.array.to_device(queue, x)
    print("| Restride | Device | µs | pyopencl | µs | Ratio |\n|---|---|--:|---|--:|--:|")
    for ours, theirs in OPENCL.items():
        blocks = ours.startswith("rs.copyto") and "non_blocking" not in ours
        for state, between in {"idle": settle, **({} if blocks else {"busy": stall})}.items():
            # Dropping the event of one of pyopencl's transfers would wait for it.
            first, second = race([f"keep({ours})", f"keep({theirs})"], names, between)
            settle()
            peer = f"`{theirs}` | {second:.1f} | {first / second:.1f}"
            print(f"| `{ours}` | {state} | {first:.1f} | {peer} |")


def cuda() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import pytest
    import torch
    from cuda_driver import control
    from support import stand_ins
    from support.cuda import load_test_driver

    from restride._interop.frameworks.pytorch import PyTorch

    load_test_driver()
    torch.set_num_threads(1)
    allocator, empty_strided = PyTorch.allocator, torch.empty_strided
    library, x = stand_ins.NativePyTorch(pytest.MonkeyPatch()), torch.ones(16, 16)
    on_gpu = {"dtype": x.dtype, "device": torch.device("cuda:0")}
    t, u = (torch.empty_strided(x.shape, x.stride(), **on_gpu) for _ in range(2))

    def allocate_on_both(*arguments: Any) -> Callable[[], Any]:
        """This PyTorch cannot allocate on a GPU. So a call pays for doing that on the CPU."""
        real: Any = allocator(*arguments)
        result, options = real(), real.keywords | {"device": torch.device("cpu")}
        on_cpu = functools.partial(empty_strided, *real.args, **options)
        return lambda: (on_cpu(), result)[1]

    PyTorch.allocator = allocate_on_both  # type: ignore[method-assign]
    torch._C._cuda_getCurrentRawStream = {0: 0}.get  # native, as the real one is
    names = {"rs": rs, "torch": torch, "x": x, "y": x.clone(), "x_T": x.T, "t": t, "u": u}
    names["t_T"] = library.wrap(t.data_ptr(), (16, 16), (4, 64), 0, x.dtype)
    print("| Restride | Driver calls | µs | PyTorch on the CPU | µs | Ratio |")
    print("|---|--:|--:|---|--:|--:|")
    for ours, theirs in CUDA.items():
        for _ in range(8):
            control.run_pending()
            before = control.count("calls")
            exec(ours, names)
        calls = control.count("calls") - before
        with control.configured(skips_work=1):
            first, second = race([ours, theirs], names, lambda: None)
        rs.synchronize()
        peer = f"`{theirs}` | {second:.1f} | {first / second:.1f}"
        print(f"| `{ours}` | {calls} | {first:.1f} | {peer} |")


if __name__ == "__main__":
    parts = {"opencl": opencl, "cuda": cuda}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]]()
