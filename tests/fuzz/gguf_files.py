"""GGUF files. Each input gets a tail of data, so that changed tensors still fit."""

from pathlib import Path

import numpy as np
from support.models import write_gguf

from fuzz._files import check_file, scratch

WORDS = [b"general.alignment", b"split.count", b"\xff" * 8, b"\x09\0\0\0", b"\x0c\0\0\0", bytes(8)]


def seeds():
    path = Path(scratch().name, "seed.gguf")
    for tensors in (
        {"a": np.ones((2, 3), "f4"), "b": (np.ones((2, 34), "u1"), "Q8_0")},
        {"k": (np.ones((1, 144), "u1"), "Q4_K"), "i": np.ones(2, "i8")},
    ):
        write_gguf(path, tensors)
        yield path.read_bytes()[:-96]


def check(data):
    return check_file("m.gguf", data[: 2**15] + bytes(range(256)))
