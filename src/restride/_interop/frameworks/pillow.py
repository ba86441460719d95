"""Pillow images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride._interop.frameworks.adapter import Adapter
from restride._interop.request import Request


class Pillow(Adapter):
    class_names = ("PIL.Image",)

    def read(self, x: Any, request: Request) -> NDArray[Any]:
        # Its array interface looks like a view, but describes fresh bytes each time.
        request.allow_copy("is a Pillow image, which only hands out copies of its pixels")
        pixels = np.asarray(x)
        # Mode "1" says True with the byte 255, which is no valid bool in C++ or PyTorch.
        return pixels.view(np.uint8).astype(bool) if pixels.dtype == bool else pixels
