"""torchvision, which `make tools` installs in a folder of its own.

Its compiled operators do not load beside a CPU-only build of PyTorch, and then its import fails.
So would that of transformers' models, if they could see it.
"""

import functools
import sys
from pathlib import Path

import pytest
import torch

_APART = Path(torch.__file__).parents[4] / "apart"  # in the environment that has PyTorch
_stand_ins = torch.library.Library("torchvision", "FRAGMENT")


@functools.cache
def import_torchvision():
    sys.path.append(str(_APART))
    try:
        return pytest.importorskip("torchvision")
    except RuntimeError:  # its Python half needs no more than the names of two operators
        for name in ("nms", "qnms"):
            _stand_ins.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        return pytest.importorskip("torchvision")
