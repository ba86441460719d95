""".npz files. The first byte says whether the rest is a member or the whole file."""

import io

import numpy as np

from fuzz._files import check_file, zipped
from fuzz.driver import Choices

WORDS = [
    b"PK\1\2",
    b"PK\6\6",
    b"\xff" * 4,
    b"'O'",
    b"'>f2'",
    b"'V0'",
    b"True",
    b"()",
    b"(0,)",
    b"a.npy",
]


def seeds():
    arrays = {"a": np.arange(6.0).reshape(2, 3).T, "b": np.arange(9, dtype=">i2")}
    for number, array in enumerate(arrays.values()):
        np.save(member := io.BytesIO(), array)
        yield bytes([number]) + member.getvalue()
        yield b"\2" + zipped({"a.npy": member.getvalue(), "b.npy": member.getvalue()}, number)
    np.savez_compressed(whole := io.BytesIO(), **arrays)
    yield b"\2" + whole.getvalue()


def check(data):
    choose = Choices(data)
    way, content = choose.below(3), choose.take(2**15)
    return check_file("m.npz", content if way == 2 else zipped({"a.npy": content}, way == 1))
