"""PyTorch's files. The first byte says whether the rest is the pickle or the whole file."""

import io
import zipfile

from fuzz._files import check_file, zipped
from fuzz.driver import Choices

WORDS = [
    *(b"torch._utils", b"_rebuild_tensor_v3", b"_rebuild_parameter", b"OrderedDict", b"storage"),
    *(b"HalfStorage", b"bfloat16", b"Size", b"Tensor", b"eval", b"K\0", b"J\xff\xff\xff\xff"),
    *(
        b"\x8a\x08" + bytes(7) + b"\x40",
        b"h\0",
        b"h\1",
        b"N",
        b"}",
        b"]",
        b")",
        b"R",
        b"b",
        b"\x85",
    ),
]


def seeds():
    import torch

    base = torch.arange(24.0).reshape(4, 6)
    tagged = base[1]
    tagged.note = 1
    trees = [
        base.T,
        {"a": base, "b": {"c": [base[::2, 1::2], 3, "text"]}, "d": base[0].expand(2, 6)},
        {"p": torch.nn.Parameter(base), "q": base.to(torch.float8_e4m3fn), "t": tagged},
        torch.nn.Linear(2, 2, bias=False).requires_grad_(False).state_dict(),
    ]
    trees[-1]["weight"].zero_()
    for number, tree in enumerate(trees):
        torch.save(tree, whole := io.BytesIO(), pickle_protocol=4 if number == 1 else 2)
        with zipfile.ZipFile(whole) as archive:
            yield bytes([number % 2]) + archive.read("archive/data.pkl")
    yield b"\2" + whole.getvalue()
    torch.save(trees[1], whole := io.BytesIO(), _use_new_zipfile_serialization=False)
    yield b"\2" + whole.getvalue()


def check(data):
    choose = Choices(data)
    way, content = choose.below(3), choose.take(2**15)
    if way < 2:
        storages = {f"m/data/{key}": bytes(range(96)) for key in range(2)}
        content = zipped({"m/data.pkl": content, **storages}, way == 1)
    return check_file("m.pt", content)
