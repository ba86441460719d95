import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import write
from support.devices import opencl_devices, values
from support.models import block_float8, write_gguf
from support.peak import traced_peak

import restride as rs

pytestmark = pytest.mark.usefixtures("here")

MATRIX = np.arange(12, dtype="f4").reshape(3, 4)


def test_targets_keep_their_dtypes_layouts_and_devices():
    write("m.safetensors", dict.fromkeys(["a", "b.c", "b.d.0", "e"], MATRIX))
    wide = np.zeros((4, 6), "f2")
    on_device = rs.empty((4, 3), "f8", device=opencl_devices()[0]).transpose()
    target = {
        "a": MATRIX * 0,
        "b": {"c": wide[:, ::2].T, "d": [on_device]},
        "e": np.zeros((3, 4), ">i2"),
        "note": "x",
    }
    with pytest.warns(RuntimeWarning, match="floats for 'e'"):
        loaded = rs.load_into(target, "m.safetensors")
    assert (loaded.missing, loaded.unexpected) == ([], [])
    for array in (target["a"], target["b"]["c"], values(on_device), target["e"]):
        assert np.array_equal(array, MATRIX)
    assert not wide[:, 1::2].any()


@pytest.mark.parametrize("saved", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_a_tied_weight_needs_one_of_its_names(saved):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Embedding(3, 4), torch.nn.Linear(4, 3, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(0))
    write("m.safetensors", dict.fromkeys(saved, MATRIX) | {"steps": np.array(2**40)})
    loss = model[1](torch.ones(4, requires_grad=True)).sum()
    assert rs.load_into(model.bfloat16().float(), "m.safetensors").missing == []
    assert model[1].weight is model[0].weight
    assert (model[1].weight.tolist(), model.steps.item()) == (MATRIX.tolist(), 2**40)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_strict_and_rename():
    write("m.safetensors", {"module.a": MATRIX, "module.extra": MATRIX, "skipped": MATRIX})
    target = {"a": MATRIX * 0, "b": MATRIX * 0}

    def rename(name):
        return None if name == "skipped" else name.removeprefix("module.")

    with pytest.raises(ValueError, match=r"lacks 'b', and has the unexpected 'extra'; .*strict"):
        rs.load_into(target, "m.safetensors", rename=rename)
    assert not target["a"].any()
    loaded = rs.load_into(target, "m.safetensors", rename=rename, strict=False)
    assert (loaded.missing, loaded.unexpected) == (["b"], ["extra"])
    assert np.array_equal(target["a"], MATRIX)


def test_it_dequantises_only_where_the_scales_have_no_place():
    arrays, true = block_float8()
    write("m.safetensors", arrays)
    plain = {"l.weight": np.zeros(true.shape, ml_dtypes.bfloat16, "F"), "l.bias": np.zeros(3)}
    rs.load_into(plain, "m.safetensors")
    assert np.array_equal(plain["l.weight"], true.astype(ml_dtypes.bfloat16))
    same = {name: np.zeros_like(array) for name, array in arrays.items()}
    rs.load_into(same, "m.safetensors")
    assert all(same[name].tobytes() == array.tobytes() for name, array in arrays.items())
    with pytest.raises(TypeError, match="no place for its scales"):
        rs.load_into({"l.weight": same["l.weight"]}, "m.safetensors", strict=False)


def test_gguf_is_dequantised():
    q = rs.quantize(np.linspace(-1, 1, 64, dtype="f4").reshape(2, 32), "q8_0")
    write_gguf("m.gguf", {"w": (q.data, "Q8_0")})
    rs.load_into(target := {"w": np.zeros((2, 32), "f2")}, "m.gguf")
    assert np.array_equal(target["w"], rs.dequantize(q, "float16"))


def test_overflow_warns():
    write("m.safetensors", {"a": np.float32([1e6, 1])})
    with pytest.warns(RuntimeWarning, match="1 of the values are out of .* 'a'"):
        rs.load_into({"a": np.zeros(2, "f2")}, "m.safetensors")


@pytest.mark.parametrize("dtype", ["int8", "bool"])
def test_floats_into_integers_warn(dtype):
    write("m.safetensors", {"a": np.float32([0.5, 1]), "b": np.int64([1])})
    with pytest.warns(RuntimeWarning, match="floats for 'a', where the target has integers"):
        rs.load_into({"a": np.zeros(2, dtype), "b": np.zeros(1, dtype)}, "m.safetensors")


def test_there_is_no_second_copy():
    write("m.safetensors", {"a": np.ones(2**22, "f4"), "b": np.ones(2**22, "f4")})
    target = {"a": np.zeros(2**22, "f4"), "b": np.zeros(2**22, "f2")}
    rs.load_into({}, "m.safetensors", strict=False)  # late imports are not copies
    with traced_peak() as peak:
        rs.load_into(target, "m.safetensors")
    assert peak.bytes < 2**22 + 2**20
    assert target["a"].all()
    assert target["b"].all()


@pytest.mark.parametrize(
    ("bad", "options", "cause"),
    [
        (np.zeros((4, 3)), {}, r"\['b'\] has shape \(4, 3\)"),
        (np.zeros((1, 3, 4)), {}, "has shape"),
        (np.broadcast_to(0.0, (3, 4)), {}, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(4), (3, 4), (0, 8)), {}, "overlap"),
        (MATRIX * 0, {"rename": lambda name: "a"}, "get the name 'a'"),
        (MATRIX * 0, {"rename": len}, "return a str"),
        (MATRIX * 0, {"rename": {"a": "b"}}, "must be a function"),
        (MATRIX * 0, {"strict": "no"}, "True or False"),
    ],
)
def test_bad_input_writes_nothing(bad, options, cause):
    write("m.safetensors", {"a": MATRIX, "b": MATRIX + 1})
    target = {"a": MATRIX * 0, "b": bad}
    with pytest.raises((TypeError, ValueError), match=cause):
        rs.load_into(target, "m.safetensors", **options)
    assert not target["a"].any()


def test_what_cannot_be_filled_is_refused():
    torch = pytest.importorskip("torch")
    write("m.safetensors", {"weight": MATRIX})
    hooked = torch.nn.Linear(4, 3, bias=False)
    hooked.register_state_dict_post_hook(
        lambda module, state, *_: state.update(weight=state["weight"] + 0)
    )
    causes = {
        "meta device": torch.nn.Linear(4, 3, device="meta"),
        "gives a copy": hooked,
        "pass it first": "m.safetensors",
    }
    for cause, target in causes.items():
        with pytest.raises(TypeError, match=cause):
            rs.load_into(target, "m.safetensors")
