"""With NumPy as the oracle. tests/files/test_real_models.py has the layouts' own libraries."""

import os

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import read_raw, write, write_index
from support.models import CONFIG, FP8, LINEAR, block_float8, config_of, write_model

import restride as rs
from restride._files import loop

ERRORS = {"fp8": 0.03, "int8": 0.007, "int4": 0.12, "mxfp4": 0.13, "nvfp4": 0.11}
CODES = np.ones((4, 32), "i1")
SCALES = np.ones((4, 1), "f4")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(loop, "PIECE_BYTES", 2000)


def test_block_float8_gives_the_true_weights_and_no_scales(command):
    arrays, true = block_float8()
    write_model("in", arrays | {"l.input_scale": np.ones(1, "f4")}, quantization_config=FP8)
    status, _, note = command("convert in out --dequantize --dtype bf16")
    assert (status, "1 scales of activations" in note) == (0, True)
    found = read_raw("out/model.safetensors")
    assert set(found) == {"l.weight", "l.bias"}
    assert found["l.weight"] == ("BF16", true.shape, true.astype(ml_dtypes.bfloat16).tobytes())
    assert config_of("out") == CONFIG | {"torch_dtype": "bfloat16"}
    assert np.array_equal(rs.load("in", dequantize=True, names="*weight")["l.weight"], true)
    assert rs.inspect("in").arrays["l.weight"].scheme == "fp8"


def test_a_weight_and_its_scale_may_be_in_different_shards(command):
    arrays, true = block_float8()
    homes = {name: f"{i}.safetensors" for i, name in enumerate(arrays)}
    for name, home in homes.items():
        write(home, {name: arrays[name]})
    write_index(".", homes)
    assert command("convert . out --dequantize") == (0, "", "")
    assert np.array_equal(rs.load("out")["l.weight"], true)
    assert len(os.listdir("out")) == 3


def test_without_dequantize_a_file_warns_and_a_folder_is_refused(command):
    arrays, _ = block_float8()
    write_model("in", arrays, quantization_config=FP8)
    assert "pass --dequantize" in command("convert in out --dtype bf16").refusal()
    assert "quantised already" in command("convert in out --quantize int4").refusal()
    assert os.listdir() == ["in"]
    status, _, warning = command("convert in/model.safetensors x.safetensors --dtype bf16")
    assert (status, "warning" in warning, "--dequantize" in warning) == (0, True, True)
    for options in ({"dtype": "bf16"}, {"names": "*weight"}):
        with pytest.warns(UserWarning, match="dequantize=True"):
            rs.load("in", **options)
    assert command("convert in copy --shard-size 1KB") == (0, "", "")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bf16"])
@pytest.mark.parametrize(
    "scale", ["l.weight_scale_inv", "l.weight_scale", "l.scale_weight", "l.scale"]
)
def test_scales_are_never_cast(command, dtype, scale):
    arrays, _ = block_float8()
    arrays[scale] = arrays.pop("l.weight_scale_inv")
    write("in.safetensors", arrays | {"l.input_scale": np.float32([1e-5]), "norm.scale": SCALES})
    assert command(f"convert in.safetensors out.safetensors --dtype {dtype}").status == 0
    before, after = read_raw("in.safetensors"), read_raw("out.safetensors")
    assert {name for name in before if after[name][0] == "F32"} == {scale, "l.input_scale"}
    assert after[scale] == before[scale]


def test_a_scale_is_not_cast_in_a_shard_that_lacks_its_weight(command):
    write("in.safetensors", {"l.weight_scale_inv": SCALES * 1e-4})
    assert command("convert in.safetensors out.safetensors --dtype fp8").status == 0
    assert read_raw("out.safetensors") == read_raw("in.safetensors")


@pytest.mark.parametrize("scheme", ERRORS)
def test_quantising_takes_the_linear_layers_and_reports_their_errors(command, scheme):
    arrays = write_model("in")
    report = rs.convert_file("in", "out", quantize=scheme)
    back = rs.load("out", dequantize=True, dtype="fp32", kind="numpy")
    assert set(back) == set(arrays)
    assert config_of("out")["torch_dtype"] == ("bfloat16" if "fp4" in scheme else "float32")
    assert {name for name in arrays if not np.array_equal(back[name], arrays[name])} == {*LINEAR}
    for name in LINEAR:
        error = np.linalg.norm(back[name] - arrays[name]) / np.linalg.norm(arrays[name])
        assert report.errors[name] == pytest.approx(error, rel=1e-4)
        assert error < ERRORS[scheme]
    status, _, err = command(
        f"convert out again --dequantize --quantize {scheme} --keep '*q_proj*'"
    )
    assert (status, len(err.splitlines())) == (0, 2)
    assert err.endswith(f"% in '{LINEAR[1]}'\n")
    assert any("q_proj" in name for name in config_of("again")["quantization_config"]["ignore"])


@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused(command, scheme, value):
    write_model("in", {"a.weight": np.float32([[1] * 31 + [value]])})
    assert "'a.weight' of in" in command(f"convert in out --quantize {scheme}").refusal()
    assert os.listdir() == ["in"]


def test_rows_that_do_not_fill_a_block_are_left_with_a_note(command):
    write_model("in", {"a.weight": np.ones((2, 32), "f4"), "b.weight": np.ones((2, 40), "f4")})
    assert "such as 'b.weight', were not quantised" in command("convert in out --quantize int4").err
    assert "no linear layer" in command("convert in x --quantize int4 --keep 'a.*'").refusal()
    write_model("in", {"mlp.experts.0.w1.weight": np.ones((2, 32), "f4")})
    assert "choose int4" in command("convert in x --quantize nvfp4").refusal()
    write_model("in", model_type="gpt2")
    assert "Conv1D" in command("convert in x --quantize int8").refusal()


def groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}


INT8 = {"l.weight": CODES, "l.weight_scale": SCALES}
PACKED = {"l.weight_packed": np.ones((4, 3), "i4"), "l.weight_scale": SCALES}


@pytest.mark.parametrize(
    ("arrays", "config", "cause"),
    [
        ({"l.qweight": CODES.view("i4"), "l.scales": SCALES}, None, "GPTQ or AWQ"),
        ({"l.qweight": CODES.view("i4"), "l.scales": SCALES}, {"quant_method": "awq"}, "'awq'"),
        ({"l.weight": CODES.view("u1"), "l.weight.absmax": SCALES}, None, "bitsandbytes"),
        ({"l.weight": CODES.view("u4"), "l.scales": SCALES, "l.biases": SCALES}, None, "MLX"),
        (INT8 | {"l.weight_scale_2": SCALES}, None, "ModelOpt"),
        (INT8 | {"l.weight_g_idx": CODES}, None, "reordered groups"),
        ({"l.weight": CODES, "l.my_scale": SCALES}, None, "unknown layout, with 'l.my_scale'"),
        (INT8, groups() | {"transform_config": {"a": 1}}, "rotations"),
        (PACKED | {"l.weight_shape": np.array([4, 32])}, None, "3 bits"),
        (PACKED | {"l.weight_shape": np.array([5, 24])}, None, "weight_shape is (5, 24)"),
        (PACKED, None, "'l.weight_shape' is missing"),
        ({"l.weight_scale_inv": SCALES}, None, "'l.weight' is missing"),
        (INT8 | {"l.weight_scale": SCALES[:3]}, None, "do not fit its shape"),
        (INT8, groups(num_bits=8, type="float"), "config.json has only fp8"),
        (INT8, groups(strategy="group", group_size=16), "blocks of (1, 16)"),
        (INT8, groups(strategy="channel", symmetric=False), "zero points"),
        (INT8, groups(strategy="block"), "makes no sense"),
        (block_float8()[0], FP8 | {"weight_block_size": [64, 64]}, "as config.json has it"),
        (
            block_float8()[0] | {"m.weight": block_float8()[0]["l.weight"]},
            FP8,
            "scales are missing",
        ),
        ({"l.weight": SCALES}, FP8, "none has scales"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_layouts_and_wrong_configs_are_refused_by_name(command, arrays, config, cause):
    write_model("in", arrays, quantization_config=config)
    assert cause in command("convert in out --dequantize --dtype bf16").refusal()
    assert os.listdir() == ["in"]
    assert set(rs.inspect("in").arrays) == set(rs.load("in")) == set(arrays)


@pytest.mark.parametrize("end", ["_scale", "_scales", ".scale", "_weight_scale"])
def test_codes_that_are_not_called_weight_are_never_taken_for_plain(command, end):
    name = "experts.gate_up_proj"
    codes = np.ones((2, 4, 32), ml_dtypes.float8_e4m3fn)
    write_model("in", {name: codes, name + end: np.full((2, 1, 32), 1e-4, "f4")})
    assert "pass --dequantize" in command("convert in out --dtype bf16").refusal()
    assert "unknown layout" in command("convert in out --dequantize").refusal()
    assert command("convert in/model.safetensors x.safetensors --dtype float8_e4m3fn").status == 0
    assert read_raw("x.safetensors")[name + end][0] == "F32"


@pytest.mark.parametrize(
    ("name", "codes"),
    [("m.weight", CODES), ("experts.down_proj", np.ones((2, 4, 32), ml_dtypes.float8_e4m3fn))],
)
def test_any_codes_that_have_lost_their_scales_are_refused(command, name, codes):
    write_model("in", block_float8()[0] | {name: codes}, quantization_config=FP8)
    assert "its scales are missing" in command("convert in out --dequantize").refusal()


def test_packed_codes_that_are_taken_without_their_scales_warn(command):
    write_model("in")
    assert command("convert in q --quantize int4").status == 0
    assert "--dequantize" in command("convert q out --only '*_packed'").refusal()
    with pytest.warns(UserWarning, match="dequantize=True"):
        rs.load("q", names="*_packed")


def test_a_shard_whose_scales_are_in_another_is_not_taken_for_plain(command):
    arrays, true = block_float8()
    name = "model-00001-of-00002.safetensors"
    write_model("in", {"l.weight": arrays["l.weight"]}, name=name, quantization_config=FP8)
    status, _, warning = command(f"convert in/{name} x.safetensors --dtype bf16")
    assert (status, "--dequantize" in warning) == (0, True)
    target = {"l.weight": np.zeros_like(true)}
    with pytest.raises(ValueError, match="its scales are missing"):
        rs.load_into(target, f"in/{name}")
    assert not target["l.weight"].any()
    rs.load_into({"l.weight": np.zeros_like(arrays["l.weight"])}, f"in/{name}")


@pytest.mark.parametrize(
    ("method", "name", "dtype", "scale"),
    [
        ("torchao", "l._weight_qdata", ml_dtypes.float8_e4m3fn, "l._weight_scale"),
        ("exl2", "l.q_weight", "i4", "l.q_scale_max"),
    ],
)
def test_a_layout_that_only_the_config_gives_away_is_not_cast(command, method, name, dtype, scale):
    arrays = {name: CODES.astype(dtype), scale: SCALES}
    write_model("in", arrays, quantization_config={"quant_method": method})
    assert "is quantised" in command("convert in out --dtype bf16").refusal()
    assert method in command("convert in out --dequantize").refusal()
    assert command("convert in out") == (0, "", "")
