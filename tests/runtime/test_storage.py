"""The gate that every host access passes, and the count of who can reach a storage."""

import asyncio
import pickle

import numpy as np
import pytest
from support.peers import needing

import restride as rs
from restride._runtime.pending import Pending


class LateFill(Pending):
    """Queued work that happens only once somebody waits for it."""

    def __init__(self, tensor):
        super().__init__()
        self._array, self.waits = tensor.numpy(), []
        self._array[...] = 0
        tensor._storage.pending = self

    @property
    def is_done(self):
        return bool(self.waits)

    def wait(self, writes):
        if not self.waits:
            self._array[...] = 7
        self.waits.append(writes)

    def __await__(self):
        yield
        self.wait(True)


def copied_out(tensor):
    target = np.zeros(1, "int32")
    rs.copyto(target, tensor)
    return target


READS = [
    copied_out,
    rs.convert,
    rs.Tensor.to,
    needing("jax", rs.Tensor.jax),
    lambda tensor: [tensor.item()],
    needing("torch", lambda tensor: tensor.torch(copy=True)),
    lambda tensor: rs.asarray(tensor, "int8"),
]
RELEASED_EXPORTS = [
    rs.Tensor.numpy,
    needing("torch", rs.Tensor.torch),
    memoryview,
    np.asarray,
    np.from_dlpack,
]
LASTING_EXPORTS = [lambda tensor: tensor.data_ptr, lambda tensor: tensor.__array_interface__]


@pytest.mark.parametrize("access", READS + RELEASED_EXPORTS)
def test_host_access_waits(access):
    tensor = rs.empty(2, "int32")
    work = LateFill(tensor)
    assert np.asarray(access(tensor[1:])).tolist() == [7]
    assert any(work.waits) == (access not in READS)  # only a writer waits for other readers


@pytest.mark.parametrize(
    "access", [*LASTING_EXPORTS, rs.Tensor.wait, pickle.dumps, lambda t: rs.copyto(t, 1)]
)
def test_other_ways_in_wait_too(access):
    tensor = rs.empty(1, "int32")
    work = LateFill(tensor)
    access(tensor)
    assert work.waits == [True]


def test_looking_at_the_layout_does_not_wait():
    async def main():
        return await tensor

    tensor = rs.empty(2, "int32")
    work = LateFill(tensor)
    assert repr(rs.view(tensor)[None].transpose().reshape(2)).endswith("pending>")
    assert (work.waits, tensor.is_ready) == ([], False)
    assert asyncio.run(main()).is_ready


@pytest.mark.parametrize("export", [*RELEASED_EXPORTS[:3], rs.Tensor.__dlpack__])
def test_a_failed_wait_surfaces_and_exports_nothing(export):
    class Failed:
        def wait(self, writes):
            raise RuntimeError("the copy failed")

    tensor = rs.empty(1, "int32")
    tensor._storage.pending = Failed()
    with pytest.raises(RuntimeError, match="the copy failed"):
        export(tensor)
    assert not tensor._storage.is_reachable


@pytest.mark.parametrize("export", RELEASED_EXPORTS + LASTING_EXPORTS)
def test_an_export_counts_until_it_is_released(export):
    tensor = rs.empty(2, "int32")
    assert not tensor._storage.is_reachable
    exported = export(tensor[1:])
    assert tensor._storage.is_reachable
    del exported
    assert tensor._storage.is_reachable == (export in LASTING_EXPORTS)


def test_foreign_memory_is_reachable_and_a_copy_of_it_is_not():
    tensor = rs.view(np.ones(2))
    assert tensor._storage.is_reachable
    for made in (tensor.to(), rs.convert(tensor), rs.asarray(tensor, copy=True)):
        assert not made._storage.is_reachable
