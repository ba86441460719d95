"""Against transformers, compressed-tensors and a model from Hugging Face."""

import copy
import json
from pathlib import Path

import pytest

import restride as rs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json")
TEXT = "The capital of France is Paris, and the capital of Germany is Berlin. Water boils at"
# The root mean square of the logits' error, over that of the logits around their mean.
LOGIT_ERRORS = {None: 0, "int8": 0.07, "fp8": 0.11, "int4": 0.45, "nvfp4": 0.35, "mxfp4": 0.6}


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # beside other tests, its threads would mostly wait for one another
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("compressed_tensors")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def smol(transformers, torch):
    """Its folder, a function that gives a folder's logits, and its own."""
    hub = pytest.importorskip("huggingface_hub")
    # By name, since not every mirror of the hub can list a model's files.
    (source,) = {Path(hub.hf_hub_download(MODEL, file)).parent for file in FILES}

    def logits_of(folder):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(info.values())
        assert model.dtype == torch.bfloat16
        with torch.no_grad():
            ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
            logits = model(**ids).logits[0].float()
        return logits - logits.mean(-1, keepdim=True)

    return source, logits_of, logits_of(source)


@pytest.mark.parametrize("scheme", LOGIT_ERRORS)
def test_from_pretrained_loads_a_real_model(smol, scheme):
    source, logits_of, expected = smol
    if scheme is None:
        rs.convert_file(source, "wide", "fp32", shard_size="200MB")
        rs.convert_file("wide", "out", "bf16")
    else:
        assert len(rs.convert_file(source, "out", quantize=scheme).errors) == 7 * 30
    error = float((logits_of("out") - expected).norm() / expected.norm())
    print(f"{scheme}: {error:.3f}")
    assert error <= LOGIT_ERRORS[scheme]


def tiny_llama(transformers, torch):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def assert_close(torch, folder, expected, steps):
    """To so many steps of bfloat16: the libraries round their scales or their products to it."""
    rs.convert_file(folder, "plain", "fp32", dequantize=True, force=True)
    assert "quantization_config" not in json.loads(Path("plain/config.json").read_text())
    found = pytest.importorskip("safetensors.torch").load_file("plain/model.safetensors")
    assert set(found) == set(expected) - {"lm_head.weight"}
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, expected[name].float(), rtol=steps * 2**-8, atol=0)


def as_their_library_reads(transformers, folder):
    wanted = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=wanted)
    return {k: t for k, t in model.state_dict().items() if k.endswith(".weight")}


FP4 = {"num_bits": 4, "type": "float"}
LAYOUTS = {
    "fp8 tensor": {"type": "float", "strategy": "tensor"},
    "fp8 channel": {"type": "float", "strategy": "channel"},
    "fp8 block": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
    "int8": {"strategy": "channel"},
    "int8 with zeros": {"strategy": "channel", "symmetric": False},
    "packed int8": {"strategy": "group", "group_size": 64, "symmetric": False},
    "packed int4": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "packed int4 with zeros": {
        "num_bits": 4,
        "strategy": "group",
        "group_size": 32,
        "symmetric": False,
    },
    "nvfp4": FP4
    | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_compressed_tensors_wrote(transformers, torch, layout):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, arguments = tiny_llama(transformers, torch), ct.QuantizationArgs(**LAYOUTS[layout])
    kind = {"int8": "int-quantized", "fp8": "float-quantized"}.get(layout.split()[0])
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments, format=kind)
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"g": scheme}, ignore=["lm_head"])
    )
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        cells = module.weight.data.reshape(rows, -1, columns, module.in_features // columns)
        low, high, overall = cells.amin((1, 3)), cells.amax((1, 3)), None
        if layout == "nvfp4":
            overall = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, arguments, overall)
        module.weight_scale.data = scales.reshape(module.weight_scale.shape).float()
        if not arguments.symmetric:
            module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("in")
    compressor.update_config("in")
    schemes = {array.scheme for array in rs.inspect("in").arrays.values()}
    assert schemes == {None, layout.removeprefix("packed ").split()[0]}
    assert_close(torch, "in", as_their_library_reads(transformers, "in"), 2 * (layout == "nvfp4"))


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4", "mxfp4", "nvfp4"])
def test_compressed_tensors_reads_the_same_weights_as_we_do(transformers, torch, scheme):
    tiny_llama(transformers, torch).bfloat16().float().save_pretrained("in")
    rs.convert_file("in", "out", quantize=scheme)
    assert_close(torch, "out", as_their_library_reads(transformers, "out"), 2 * (scheme == "nvfp4"))


@pytest.mark.parametrize(
    ("scheme", "most"), [("fp8", 0.05), ("int8", 0.02), ("int4", 0.2), ("mxfp4", 0.2)]
)
@pytest.mark.parametrize("family", ["BertForMaskedLM", "MixtralForCausalLM"])
def test_a_tied_head_experts_and_float32(transformers, torch, family, scheme, most):
    torch.manual_seed(0)
    make, ids = getattr(transformers, family), torch.arange(8)[None]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 99}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = make(make.config_class(**sizes)).eval()
    model.save_pretrained("in")
    assert len(rs.convert_file("in", "out", quantize=scheme).errors) >= 7
    expected, found = model(ids).logits, make.from_pretrained("out")(ids).logits
    assert (found - expected).norm() < most * expected.norm()


def test_block_float8_that_transformers_wrote(transformers, torch):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model, settings = tiny_llama(transformers, torch), transformers.FineGrainedFP8Config()
    quantizer, state = FineGrainedFP8HfQuantizer(settings), model.state_dict()
    expected = dict(state)
    for name in [name for name in state if "_proj" in name]:
        state |= Fp8Quantize(quantizer).convert({name: [state[name]]})
        parts = {"weight": state[name], "weight_scale_inv": state[f"{name}_scale_inv"]}
        expected[name] = Fp8Dequantize(quantizer).convert(parts)["weight"]
    model.config.quantization_config = settings
    model.save_pretrained("in", state_dict=state)
    assert_close(torch, "in", expected, 0)
    filled = tiny_llama(transformers, torch)
    rs.load_into(filled, "in")
    assert all(torch.equal(t, expected[k]) for k, t in filled.state_dict().items())


def test_gpt_oss(transformers, torch):
    """Its own quantiser needs a GPU, so the codes are random. transformers reads them."""
    config = transformers.GptOssConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_local_experts=3,
        num_experts_per_tok=2,
        head_dim=16,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    torch.manual_seed(0)
    model = transformers.GptOssForCausalLM(config).bfloat16()
    state = model.state_dict()
    for name in [name for name in state if name.endswith("_proj")]:
        experts, inputs, outputs = state.pop(name).shape
        grid = experts, outputs, inputs // 32
        state[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(110, 130, grid, dtype=torch.uint8)
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained("in")
    pytest.importorskip("safetensors.torch").save_file(state, "in/model.safetensors")
    read = transformers.AutoModelForCausalLM.from_pretrained
    expected = read(
        "in", quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).state_dict()
    rs.convert_file("in", "out", "bf16", dequantize=True)
    rs.load_into(model, "in")
    for found in (read("out").state_dict(), model.state_dict()):
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[name], expected[name]) for name in expected)
