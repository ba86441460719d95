"""Restride under PyTorch's compiler, tracers, `vmap` and autograd."""

import io
import sys

import numpy as np
import pytest
import torch
from support.system import run_python
from torch.fx.experimental.proxy_tensor import make_fx

import restride as rs

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:.*registered as constants"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
MEAN = torch.tensor([1.0, 2.0, 3.0]).reshape(3, 1, 1)
OPTIONS = [
    {},
    {"dtype": "bf16", "axes": (2, 0, 1), "scale": 1 / 255, "shift": MEAN},
    {"dtype": torch.int8, "axes": [-1, 1, 0], "order": "K", "scale": 3, "rounding": "nearest"},
    {"dtype": np.float16, "order": "F", "scale": [1e5, 2, 3], "saturate": True},
    {"dtype": "float64", "order": (1, 0, 2), "shift": np.arange(3.0)},
]


def image(seed, height=4):
    return torch.rand(height, 5, 3, generator=torch.Generator().manual_seed(seed)) * 50


def assert_same(found, wanted):
    assert (found.dtype, found.stride()) == (wanted.dtype, wanted.stride())
    assert torch.equal(found, wanted)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def new_compiler():
    yield
    torch.compiler.reset()


TRACERS = {
    "jit": lambda f, x: torch.jit.trace(f, x),
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Call(f), (x,)).module(),
}
COMPILERS = {
    "compile": lambda f, x: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "strict": lambda f, x: torch.export.export(Call(f), (x,), strict=True).module(),
}


@pytest.mark.parametrize(
    "how", [*TRACERS, "compile", pytest.param("strict", marks=pytest.mark.slow)]
)
def test_a_graph_uses_its_input(how):
    def step(x):
        patches = rs.rearrange(x, "(h p) w c -> h (p c) w", "float16", p=2, scale=0.5)
        return patches, *(rs.convert(x, **options) for options in OPTIONS[: 4 + (how != "strict")])

    graph = (TRACERS | COMPILERS)[how](step, image(0))
    for found, wanted in zip(graph(image(1)), step(image(1)), strict=True):
        assert_same(found, wanted)


OTHERS = {
    "copyto": lambda x: (rs.copyto(out := torch.empty(4, 5, 3), x + 1), out * 2)[1],
    "stack": lambda x: rs.stack([x, x + 1], "f2", kind="torch") * 2,
    "to": lambda x: rs.to({"x": x + 1}, dtype="f2", kind="torch")["x"] * 2,
    "view": lambda x: rs.view(x + 1).to(None, "f2").torch() * 2,
    "quantize": lambda x: rs.dequantize(rs.quantize(x + 1, "int8")) * 2,
    "numpy": lambda x: torch.from_numpy(rs.convert(np.ones(3), "f4", scale=x[0, 0])) * 2,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_break_a_compiled_graph_and_refuse_a_trace(name):
    assert_same(torch.compile(OTHERS[name], backend="eager")(image(1)), OTHERS[name](image(1)))
    for trace in TRACERS.values():
        with pytest.raises(TypeError, match="being traced"):
            trace(OTHERS[name], image(0))


def test_fullgraph_says_what_it_can_hold():
    with pytest.raises(Exception, match="only for convert and rearrange"):
        torch.compile(OTHERS["stack"], fullgraph=True, backend="eager")(image(0))


def test_a_mode_that_only_looks_on_changes_nothing():
    from torch.utils.flop_counter import FlopCounterMode

    for mode in (FlopCounterMode(display=False), torch.device("cpu")):
        for step in (OTHERS["stack"], lambda x: rs.convert(x, **OPTIONS[1])):
            x = image(0)
            with mode:
                found = step(x)
            assert_same(found, step(x))


@pytest.mark.parametrize(
    "options",
    [
        {"axes": (2, 0, 1), "scale": MEAN, "shift": 2},
        {"axes": (1, 2, 0), "order": "F", "scale": [1, 2]},
        {"dtype": "complex128"},
    ],
)
def test_the_gradient_is_the_reverse_conversion(options):
    x = image(0, 2).double().requires_grad_()

    def step(x):
        return rs.convert(x, **options)

    checks = {"check_forward_ad": True, "check_batched_grad": False}
    assert torch.autograd.gradcheck(step, x, **checks)
    assert torch.autograd.gradgradcheck(step, x, fast_mode=True)


@pytest.mark.slow
def test_gradients_through_casts_and_transforms():
    def ours(x):
        return rs.rearrange(x, "h w c -> c (h w)", "bfloat16", scale=0.5).float().square().sum()

    def theirs(x):
        return (x.permute(2, 0, 1).flatten(1) * 0.5).bfloat16().float().square().sum()

    x = image(0).requires_grad_()
    wanted = torch.autograd.grad(theirs(x), x)[0]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for step in (ours, compiled):
        assert torch.equal(torch.autograd.grad(step(x), x)[0], wanted)
    assert torch.equal(torch.vmap(torch.func.grad(ours))(x.detach()[None])[0], wanted)
    assert not rs.convert(x, "int32").requires_grad
    with pytest.raises(ValueError, match="scale requires grad"):
        rs.convert(x, scale=x)


@pytest.mark.parametrize("places", [(0, None), (2, 1), (None, 0)])
def test_vmap_over_the_source_and_a_factor(places):
    def step(x, scale):
        return rs.convert(x, "f2", axes=(1, 0, 2), order="F", scale=scale)

    samples = [
        (image(i * (places[0] is not None)), MEAN.flatten() + i * (places[1] is not None))
        for i in range(2)
    ]
    columns = zip(zip(*samples, strict=True), places, strict=True)
    batch = [each[0] if at is None else torch.stack(each, at) for each, at in columns]
    wanted = torch.stack([step(*sample) for sample in samples])
    assert torch.equal(torch.vmap(step, places)(*batch), wanted)


@pytest.mark.slow
def test_a_list_of_tensors_keeps_its_gradients_and_compiles():
    def join(*rows):
        return rs.rearrange(rows, "n w -> (w n)", "float64", scale=2)

    rows = torch.ones(2), torch.ones(2, requires_grad=True)
    for function in (join, torch.compile(join, fullgraph=True, backend="aot_eager")):
        (gradient,) = torch.autograd.grad(function(*rows) @ torch.arange(4.0).double(), rows[1])
        assert gradient.tolist() == [2, 6]


def test_opcheck():
    x = image(0).requires_grad_()
    rs.convert(x)
    for arguments in [
        (x, torch.float16, [2, 0, 1], [0, 1, 2], MEAN, torch.tensor(1), True, False),
        (x.detach()[:, ::2], torch.uint8, [1, 0, 2], None, None, None, False, True),
        (x, torch.float32, [0, 1, 2], [2, 1, 0], None, None, False, False),
    ]:
        results = torch.library.opcheck(torch.ops.restride.convert.default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_inductor_with_lengths_that_change():
    def step(x):
        return rs.convert(x + 1, **OPTIONS[1]).float() + 1

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for height in (4, 7):
        assert torch.equal(compiled(image(1, height)), step(image(1, height)))


@pytest.mark.slow
def test_a_new_process_compiles_and_loads_an_export(tmp_path):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Call(lambda x: rs.convert(x, "f2")), (image(0),)), saved)
    (tmp_path / "model.pt2").write_bytes(saved.getvalue())
    run_python(f"""
        import torch, restride
        model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        assert model(torch.ones(4, 5, 3)).dtype == torch.half
    """)
    run_python("""
        import sys, restride as rs
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(2, 3, requires_grad=True)
        for function in (rs.convert, rs.rearrange):
            arguments = ["a b -> b a"] * (function is rs.rearrange)
            assert torch.compile(function, backend="eager")(x, *arguments, "f2").grad_fn
        assert torch.compile(rs.stack, backend="eager")([x, x]).shape == (2, 2, 3)
        step = torch.compile(lambda x: rs.convert(x, "f2") + 1, fullgraph=True, backend="eager")
        assert step(x).tolist() == [[2] * 3] * 2
    """)


def test_a_program_may_block_pytorch_after_it_has_compiled(monkeypatch):
    pytest.importorskip("torch._dynamo")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert rs.convert([1, 2], "f4").tolist() == [1, 2]
