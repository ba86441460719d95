"""What a user does with a fresh install. It needs nothing else, and mypy checks it there too."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, assert_type

import numpy as np

import restride as rs


def command(*arguments: str | Path) -> str:
    program = Path(sysconfig.get_path("scripts"), "restride")
    return subprocess.run(
        [program, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


assert Path(rs.__file__).is_relative_to(sysconfig.get_path("platlib")), rs.__file__

frames = np.random.default_rng(0).integers(0, 256, (8, 224, 224, 3), "uint8")
wanted = frames.transpose(0, 3, 1, 2)
planes = rs.convert(frames, "bfloat16", axes=(0, 3, 1, 2))
assert (planes.dtype.name, planes.flags.c_contiguous) == ("bfloat16", True)
assert np.array_equal(planes, wanted)

tensor = rs.view(planes)
assert np.shares_memory(tensor.numpy(), planes)

plan = rs.memory.solve(rs.memory.Trace([("a", 0, 2, 600), ("b", 1, 3, 400), ("c", 2, 4, 500)]))
assert plan.height == 1000

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    rs.save(folder / "frames.npy", frames)
    command("convert", folder / "frames.npy", folder / "planes.npy", "--axes", "0,3,1,2")
    assert np.array_equal(np.load(folder / "planes.npy"), wanted)

    plan.save(folder / "plan.csv")
    command("plan", folder / "plan.csv", "-o", folder / "again.csv", "--html", folder / "plan.html")
    assert "</html>" in (folder / "plan.html").read_text("utf-8")

assert rs.__version__ in command("info")

if TYPE_CHECKING:
    assert_type(tensor.shape, tuple[int, ...])  # from the extension module's stub
    assert_type(tensor.to("cpu").device, rs.Device)
    assert_type(plan.height, int)
    rs.convert(frames, rounding="up")  # type: ignore[call-overload]
    rs.no_such_name()  # type: ignore[attr-defined]
