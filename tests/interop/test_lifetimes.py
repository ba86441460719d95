"""Who keeps memory alive, and that everything is given back."""

import ctypes
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from support import capsules
from support.exchange import Offers, aligned
from support.peers import Peer, needing
from support.system import run_python

import restride as rs

torch = Peer("torch")

EXPORTS = {
    "index": lambda tensor: tensor[1:],
    "numpy": lambda tensor: tensor.numpy()[1:],
    "torch": needing("torch", lambda tensor: tensor.torch()[1:]),
    "buffer": memoryview,
    "np.asarray": np.asarray,
    "np.from_dlpack": np.from_dlpack,
    "unused legacy capsule": lambda tensor: tensor.__dlpack__(),
    "unused capsule": lambda tensor: tensor.__dlpack__(max_version=(1, 0)),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_keeps_the_owner_alive_and_no_longer(export):
    owner = np.arange(4.0)
    watcher, exported = weakref.ref(owner), EXPORTS[export](rs.view(owner))
    del owner
    assert watcher() is not None
    del exported
    assert watcher() is None


def test_jax_keeps_the_owner_alive():
    pytest.importorskip("jax")
    owner = aligned()
    watcher, exported = weakref.ref(owner), rs.view(owner).jax(copy=False)
    del owner
    gc.collect(0)  # JAX lets go of Python objects when the collector runs
    assert watcher() is not None
    assert exported[0, 0] == 1


def test_an_owner_that_holds_its_own_view_is_collected():
    array = np.ones(2)
    owner = Offers(__array_interface__=array.__array_interface__)
    owner.tensor = rs.view(owner)
    watcher = weakref.ref(owner.tensor)
    del owner
    gc.collect()
    assert watcher() is None


@pytest.mark.posix
def test_a_deleter_may_run_without_the_gil_on_a_thread_that_python_never_saw():
    owner = np.ones(2)
    watcher, struct = weakref.ref(owner), capsules.take(rs.view(owner).__dlpack__())
    del owner
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    assert (
        libc.pthread_create(ctypes.byref(thread), None, struct.deleter, ctypes.byref(struct)) == 0
    )
    assert libc.pthread_join(thread, None) == 0
    assert watcher() is None


@pytest.mark.parametrize("peers", [("jax", "pyarrow", "torch"), ()], ids=["peers", "alone"])
def test_exit_is_clean_with_live_arrays_and_busy_daemon_threads(peers):
    for peer in peers:
        pytest.importorskip(peer)
    with_peers = """
        import jax.numpy as jnp, numpy as np, pyarrow as pa, torch, restride as rs
        made = [np.ones(64, "f4"), torch.ones(64), jnp.ones(64), pa.array([1], "i4"), bytearray(4)]
        views = [rs.view(x) for x in made]
        alive = [(t.numpy(), t.torch(), t.jax(), memoryview(t), t.__dlpack__()) for t in views]
    """
    alone = """
        import numpy as np, restride as rs
        alive = [(t.numpy(), memoryview(t), t.__dlpack__()) for t in [rs.view(bytearray(4))]]
    """
    code = """
        import threading, time
        alive.append(alive)

        def work():
            big = rs.empty((512, 512), "f4")
            while True:
                np.from_dlpack(rs.convert(big, axes=(1, 0)))
                rs.view(np.ones(3).__dlpack__())
                rs.Device("cpu").trim()

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
    """
    assert run_python((with_peers if peers else alone) + code).stderr == ""


def test_import_and_use_load_no_framework():
    code = """
        import sys, restride as rs
        rs.convert(rs.view(b"ab"), "bfloat16").like([]), rs.asarray([1]), rs.devices()
        print(*{"torch", "jax", "pyarrow", "PIL", "pandas", "numpy.ma"} & set(sys.modules))
    """
    assert run_python(code).stdout.strip() == ""


def test_a_round_trip_through_numpy_or_a_capsule_comes_home():
    tensor = rs.empty((4, 6), "int8")
    for back in (rs.view(tensor.numpy()[1:]), rs.view(tensor[1:].__dlpack__())):
        assert back._storage is tensor._storage
        assert (back.data_ptr, back.readonly) == (tensor.data_ptr + 6, False)


def test_a_long_chain_of_owners_unwinds_without_overflowing_the_stack():
    first = np.ones(2)
    watcher, x = weakref.ref(first), first
    for _ in range(30_000):
        x = np.from_dlpack(rs.view(x))
    del first, x
    assert watcher() is None


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.mark.linux
@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.unsanitized
def test_round_trips_leave_memory_and_reference_counts_flat(count):
    array, tensor, data = aligned(dtype="bfloat16"), torch.ones(4, 6), bytearray(8)
    plain = aligned()
    described = Offers(__array_interface__=plain.__array_interface__)
    refused = Offers(__dlpack__=np.ones(2, "g").__dlpack__)

    def rarer_trips():
        rs.view(np.from_dlpack(rs.view(plain)[::-1])).__dlpack__()
        memoryview(rs.view(data)), rs.view(described).numpy(), rs.convert(tensor)
        pickle.loads(pickle.dumps(rs.view(array), 5))
        for fail in (lambda: rs.view(refused), lambda: memoryview(rs.view(array))):
            try:
                fail()
            except BufferError:
                continue
            raise AssertionError

    def run(count):
        for _ in range(count // 100):
            rarer_trips()
            for _ in range(100):
                rs.view(rs.view(array).torch()).numpy()
        gc.collect()
        sys._clear_type_cache()  # it keeps the names that were looked up
        watched = (array, tensor, data, plain, described, array.dtype, plain.dtype, rs.Tensor)
        return list(map(sys.getrefcount, watched)), sys.getallocatedblocks(), resident_bytes()

    (counts, blocks, resident), after = run(5_000), run(count)
    assert after[0] == counts
    assert after[1] - blocks < 100
    assert after[2] - resident < 512 << 10  # the smallest leak in C is 32 bytes a trip
