"""Small versions of the files that the manual's examples read, by name."""

from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import write, write_shards
from support.models import write_model


def _array(path):
    np.save(path, np.arange(60, dtype="f4").reshape(4, 5, 3))


def _checkpoint(path):
    write(path, {"c_fc.weight": np.ones((4, 6), "f4")})


def _scan(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("counts", data=np.ones((4, 70, 70), "u2"), chunks=(1, 70, 70))


def _counts(path):
    pytest.importorskip("zarr").create_array(path, data=np.ones((4, 6, 8), "u2"), chunks=(2, 3, 4))


def _stack(path):
    options = {"resolution": (4, 4), "metadata": {"axes": "ZYX", "spacing": 2, "unit": "um"}}
    pixels = np.ones((6, 80, 70), "u2")
    pytest.importorskip("tifffile").imwrite(path, pixels, imagej=True, **options)


def _maps(path):
    with pytest.importorskip("netCDF4").Dataset(path, "w") as file:
        for name, length in {"time": 24, "lat": 20, "lon": 30}.items():
            file.createDimension(name, length)
        file.createVariable("t2m", "f4", ("time", "lat", "lon"), chunksizes=(1, 20, 30))[:] = 280


def _buffers(path):
    Path(path).write_text("id,lower,upper,size\na,0,2,600\nb,1,3,400\nc,2,4,500\n")


def _model(path):
    torch = pytest.importorskip("torch")
    program = torch.export.export(torch.nn.Conv2d(3, 1, 1), (torch.ones(1, 3, 224, 224),))
    torch.export.save(program, path)


def _state_dict(path):
    torch = pytest.importorskip("torch")
    torch.save({"module.weight": torch.ones(2)}, path)


SAMPLES = {
    "buffers.csv": _buffers,
    "counts.zarr": _counts,
    "ct.raw": lambda path: np.ones((5, 64, 64), ">i2").tofile(path),
    "f32.npy": _array,
    "hwc.npy": _array,
    "maps.nc": _maps,
    "model/": write_model,
    "model.safetensors": _checkpoint,
    "model.safetensors.index.json": lambda path: write_shards(Path(path).parent),
    "pytorch_model.bin": _state_dict,
    "resnet.pt2": _model,
    "scan.h5": _scan,
    "stack.tif": _stack,
    "volume.npy": _array,
}
