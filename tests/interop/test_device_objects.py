"""PyTorch's and JAX's device objects stand for Restride's devices."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.cuda import cuda_devices
from support.system import run_python

import restride as rs

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")


def jax_gpu(name, ordinal, process_index=0):
    """As jaxlib describes one. Its `id` counts the devices of all processes."""
    client = SimpleNamespace(process_index=lambda: 0)
    facts = {"platform": "gpu", "local_hardware_id": ordinal, "process_index": process_index}
    names = {"__module__": "jaxlib._jax", "__str__": lambda self: name, "client": client}
    return type("Device", (), facts | names)()


@pytest.mark.parametrize(
    "make",
    [lambda: torch.device("cpu"), lambda: torch.device("cpu", 0), lambda: jax.devices("cpu")[0]],
)
def test_every_function_takes_one(make, tmp_path):
    cpu, data = make(), np.arange(3)
    rs.save(tmp_path / "data.npy", data)
    tensors = [
        rs.empty(3, "i8", device=cpu),
        rs.asarray(data, device=cpu),
        rs.view(data).to(cpu, stream=rs.Stream(cpu)),
        rs.to(data, cpu),
        rs.stack([data], device=cpu),
        next(rs.prefetch([data], cpu)),
        rs.load(tmp_path / "data.npy", device=cpu),
    ]
    rs.synchronize(cpu)
    assert {tensor.device for tensor in tensors} == {rs.Device(cpu)} == {rs.Device("cpu")}


@pytest.mark.cuda
def test_gpus_go_by_their_ordinal():
    gpus = cuda_devices()
    last = len(gpus) - 1
    assert rs.Device(torch.device("cuda", last)) is gpus[last]
    assert rs.Device(jax_gpu(f"cuda:{8 + last}", last)) is gpus[last]


@pytest.mark.cuda
def test_no_index_means_pytorchs_current_gpu_and_does_not_start_it(monkeypatch):
    gpus, asked = cuda_devices(), []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: asked.append(1) or len(gpus) - 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert (rs.Device(torch.device("cuda")), asked) == (gpus[0], [])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert rs.Device(torch.device("cuda")) is gpus[-1]


def test_devices_that_restride_lacks():
    for device, message in [
        (torch.device("meta"), "there is no device 'meta:0'; choose from 'cpu'"),
        (torch.device("mps"), "there is no device 'mps:0'"),
        (jax_gpu("rocm:0", 0), "there is no device 'rocm:0'"),
        (jax_gpu("cuda:8", None, process_index=1), "belongs to another process"),
    ]:
        with pytest.raises(ValueError, match=f"^empty: .*{message}"):
            rs.empty(1, "u1", device=device)


def test_no_framework_is_imported_to_find_out():
    code = """
        import sys, restride as rs

        try:
            rs.Device(0)
        except TypeError as error:
            print("JAX's device object" in str(error), {"torch", "jax"} & set(sys.modules))
    """
    assert run_python(code).stdout.split() == ["True", "set()"]
