import errno
import json
import os
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import INDEX, read_raw, write, write_shards
from support.models import CONFIG, LINEAR, config_of, plain_weights, tree, write_model

import restride as rs
from restride import _platform


def test_a_folder_in_and_a_folder_out(command):
    arrays = write_model("in", text_config={"dtype": "float32"}, other={"dtype": "float32"})
    for name in ("1_Pooling/config.json", ".gitattributes", ".git/HEAD", "training_args.bin"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text(name)
    before = tree("in")
    assert command("convert in out --dtype bf16 --keep '*norm*'") == (0, "", "")
    for name, (code, _, data) in read_raw("out/model.safetensors").items():
        expected = arrays[name] if "norm" in name else arrays[name].astype(ml_dtypes.bfloat16)
        assert (code, data) == ("F32" if "norm" in name else "BF16", expected.tobytes())
    assert config_of("out") == CONFIG | {
        "torch_dtype": "bfloat16",
        "text_config": {"dtype": "bfloat16"},
        "other": {"dtype": "float32"},
    }
    changed = {name for name, data in before.items() if tree("out").get(name) != data}
    assert changed == {"model.safetensors", "config.json", ".git", ".git/HEAD"}
    assert (tree("in"), sorted(os.listdir())) == (before, ["in", "out"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved(command, encoding):
    write_model("in")
    text = json.dumps(CONFIG | {"name": "naïve"}, indent=2, ensure_ascii=False)
    Path("in/config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert command("convert in out --dtype bf16") == (0, "", "")
    assert config_of("out") == CONFIG | {"name": "naïve", "torch_dtype": "bfloat16"}


def test_only_rename_and_shard_size(command):
    arrays = write_model("in")
    flags = "--only '*proj*' --only '*norm*' --rename ^model.= --rename _proj=P --shard-size 20KB"
    assert command(f"convert in/ out/ {flags}") == (0, "", "")
    found = rs.load("out", kind="numpy")
    names = {
        "layers.0.self_attn.qP.weight": LINEAR[0],
        "layers.0.mlp.upP.weight": LINEAR[1],
        "norm.weight": "model.norm.weight",
    }
    assert {k: a.tobytes() for k, a in found.items()} == {
        k: arrays[v].tobytes() for k, v in names.items()
    }
    assert len(set(json.loads(Path("out", INDEX).read_text())["weight_map"].values())) == 2
    assert Path("out/config.json").read_bytes() == Path("in/config.json").read_bytes()


def test_force_replaces_the_old_weights_and_spares_other_files(command):
    write_model("in")
    assert command("convert in out --shard-size 20KB").status == 0
    Path("out/notes").write_text("mine")
    before = tree("out")
    assert "out exists; pass --force" in command("convert in out").refusal()
    assert tree("out") == before
    assert command("convert in out --force").status == 0
    assert set(tree("out")) == {*tree("in"), "notes"}
    assert command("convert out out --dtype fp16 --shard-size 20KB --force").status == 0
    assert "model.safetensors" not in tree("out")
    assert (config_of("out")["torch_dtype"], rs.load("out")[LINEAR[0]].dtype) == ("float16", "f2")


@pytest.mark.posix
@pytest.mark.parametrize("output", ["empty", "in/inside", "link"])
def test_other_places_for_the_output(command, output):
    write_model("in")
    names = set(tree("in"))
    os.mkdir("empty")
    os.symlink("empty", "link")
    assert command(f"convert in {output}") == (0, "", "")
    assert set(os.listdir(output)) == names


def test_a_pipeline_has_its_components_converted(command):
    write_model("in/unet", name="diffusion_pytorch_model.fp16.safetensors")
    write_model("in/vae", name="diffusion_pytorch_model.safetensors")
    write_model("in/text_encoder")
    Path("in/scheduler").mkdir()
    for name in ("model_index.json", "scheduler/scheduler_config.json"):
        Path("in", name).write_text("{}")
    assert command("convert in out --dtype bf16 --keep 'vae.*'") == (0, "", "")
    assert set(tree("out")) == {name.replace(".fp16", "") for name in tree("in")}
    found = {name.split(".")[0]: array.dtype.name for name, array in rs.load("out").items()}
    assert found == {"text_encoder": "bfloat16", "unet": "bfloat16", "vae": "float32"}
    assert {part: config_of(f"out/{part}")["torch_dtype"] for part in found} == found
    assert "pipeline" in command("convert in other --quantize fp8").refusal()
    assert "name a folder" in command("convert in x.safetensors").refusal()


def test_of_two_sets_the_one_that_is_named_is_taken(command):
    write_model("in")
    write("in/model.fp16.safetensors", {"other": np.ones(1)})
    assert (
        "2 sets of weights (model.fp16.safetensors, model.safetensors)"
        in command("convert in out").refusal()
    )
    status, _, note = command("convert in/model.safetensors out/ --dtype bf16")
    assert (status, "model.fp16.safetensors is another set" in note) == (0, True)
    assert set(tree("out")) == {"model.safetensors", "config.json", "tokenizer.json"}


@pytest.mark.posix
def test_a_link_that_leaves_the_model_is_not_followed(command):
    write_model("in")
    Path("private").write_text("private")
    os.symlink("../private", "in/README.md")
    assert "in/README.md was left out" in command("convert in out").err
    assert "README.md" not in tree("out")


def test_config_json_beside_a_converted_file_follows_it(command):
    write_model(".")
    assert command("convert model.safetensors other.safetensors --dtype bf16") == (0, "", "")
    assert config_of(".") == CONFIG
    outcome = command("convert model.safetensors model.safetensors --dtype bf16 --force")
    assert "config.json was brought up to date" in outcome.err
    assert config_of(".") == CONFIG | {"torch_dtype": "bfloat16"}


def without_index():
    write_shards("bad")
    os.unlink(f"bad/{INDEX}")
    for number, name in enumerate(["one", "two"], 1):
        os.rename(f"bad/{name}.safetensors", f"bad/model-0000{number}-of-00002.safetensors")


@pytest.mark.parametrize(
    ("prepare", "line", "cause"),
    [
        (lambda: os.mkdir("bad"), "bad out", "no model's weights"),
        (lambda: write_shards("in"), "in out", "2 sets of weights"),
        (without_index, "bad out", "shards but no index"),
        (lambda: Path("in/config.json").write_text("{"), "in out", "config.json is damaged"),
        (lambda: write_model("in", hidden_size=32), "in out", "disagrees with the tensors"),
        (
            lambda: write_model("in", num_hidden_layers=2),
            "in out",
            "2 layers, but the weights have 1",
        ),
        (lambda: os.truncate("in/model.safetensors", 900), "in out", "cut short"),
        (lambda: Path("out").touch(), "in out --force", "it is a file"),
        (None, "in absent/out", "create its folder"),
        (None, "in out --only norm", "matches no tensor"),
        (None, "in out --rename x=y=z --rename absent=b", "in no name"),
        (None, "in out --rename self_attn.q=mlp.up", "gives both"),
        (None, "in out --rename norm", "OLD=NEW"),
        (None, "in out --shard-size big", "such as 5GB"),
        (None, "in out.safetensors --shard-size 1GB", "one file"),
    ],
)
def test_bad_input_leaves_no_output(command, prepare, line, cause):
    write_model("in")
    if prepare:
        prepare()
    before = tree(".")
    assert cause in command(f"convert {line}").refusal()
    assert tree(".") == before


@pytest.mark.parametrize("call", ["write_at", "mkdir", "replace"])
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_failure_or_ctrl_c_leaves_no_folder(command, monkeypatch, call, has_unnamed_files):
    def fail(*args):
        if call == "write_at":
            signal.raise_signal(signal.SIGINT)
        raise OSError(errno.ENOSPC, "full")

    write_model("in")
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(_platform if call == "write_at" else os, call, fail)
    assert command("convert in out --dtype bf16").status == (130 if call == "write_at" else 1)
    assert os.listdir() == ["in"]


def test_values_that_underflow_are_reported(command):
    write(
        "in.safetensors",
        {
            "a": np.float32([1e-9, 0, -0.0, -1e-30, 1]),
            "b": np.float32([1e-9]),
            "c": np.zeros(2, "f4"),
        },
    )
    status, _, err = command("convert in.safetensors out.safetensors --dtype fp16")
    assert (status, err.splitlines()[1:]) == (0, ["  2 in 'a'", "  1 in 'b'"])
    assert "3 of the values were too small for float16, and are now 0" in err


@pytest.mark.parametrize(
    ("values", "dtype", "overflows", "underflows"),
    [
        ([[300, 255], [-1, 0]], "uint8", 2, 0),
        ([[255.9, 256], [np.nan, -0.9]], "uint8", 2, 0),
        ([[70000, 1], [-70000, 0]], "float16", 2, 0),
        (np.array([[1e-9, 1e9], [0, 1]], ">f8"), ">f2", 1, 1),
        ([[1e-9, -1e-9], [1e9, 0]], "float8_e5m2fnuz", 1, 2),
    ],
)
def test_an_array_reports_its_losses_too(command, values, dtype, overflows, underflows):
    np.save("in.npy", values)
    report = rs.convert_file("in.npy", "out.npy", dtype, axes=(1, 0))
    assert (report.overflows.get("", 0), report.underflows.get("", 0)) == (overflows, underflows)
    assert (
        f"warning: {overflows} of the values"
        in command(f"convert in.npy x.npy --dtype '{dtype}'").err
    )


def test_inspect(command):
    write_model("in", {"a\x1b": np.ones((2, 3), "f2"), "step": np.array(1)})
    status, out, _ = command("inspect in")
    rows = [line.split() for line in out.splitlines()]
    assert (status, ["a\\x1b", "2", "x", "3", "float16"] in rows, ["format:", "pt"] in rows) == (
        0,
        True,
        True,
    )
    assert json.loads(command("inspect in --json").out) == {
        "format": "safetensors",
        "metadata": {"format": "pt"},
        "arrays": {
            "a\x1b": {"shape": [2, 3], "dtype": "float16", "scheme": None, "chunks": None},
            "step": {"shape": [], "dtype": "int64", "scheme": None, "chunks": None},
        },
    }
    np.save("x.npy", plain_weights()[LINEAR[1]].T)
    assert rs.inspect("x.npy").arrays == {"": ((64, 96), "f4", None, None)}
    assert "cannot read absent: No such file" in command("inspect absent").refusal()


@pytest.mark.posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_force_on_a_folder_of_links_to_the_input_spares_the_input(command, link):
    write_model("in")
    os.mkdir("out")
    for name in os.listdir("in"):
        link(os.path.abspath(f"in/{name}"), f"out/{name}")
    before = tree("in")
    assert command("convert in out --dtype bf16 --force") == (0, "", "")
    assert tree("in") == before
    assert rs.load("out")[LINEAR[0]].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("flags", ["--shard-size 1GB", "--shard-size 20KB"])
@pytest.mark.parametrize(
    "homes", [("model.safetensors-1-of-2.safetensors", "b.safetensors"), ("model.safetensors",)]
)
def test_force_leaves_no_old_shard_whatever_it_is_called(command, homes, flags):
    arrays = write_model("in")
    os.remove("in/model.safetensors")
    places = {name: homes[i % len(homes)] for i, name in enumerate(arrays)}
    for home in homes:
        write(f"in/{home}", {name: arrays[name] for name in arrays if places[name] == home})
    Path("in", INDEX).write_text(json.dumps({"weight_map": places}))
    assert command(f"convert in fresh --dtype bf16 {flags}") == (0, "", "")
    assert command(f"convert in in --dtype bf16 {flags} --force") == (0, "", "")
    assert tree("in") == tree("fresh")


def test_an_old_index_cannot_have_other_files_deleted(command):
    write_model("in")
    write_model("out", name="mine.safetensors")
    homes = {"a": "../in/model.safetensors", "b": "notes"}
    Path("out", INDEX).write_text(json.dumps({"weight_map": homes}))
    Path("out/notes").write_text("mine")
    before = tree("in")
    status, _, note = command("convert in out --force")
    assert (status, "mine.safetensors is another set of weights, and stays" in note) == (0, True)
    assert (tree("in"), set(tree("out"))) == (before, {*before, "notes", "mine.safetensors"})


def test_a_pipeline_with_a_single_file_copy_beside_its_components(command):
    write_model("in/unet", name="diffusion_pytorch_model.safetensors")
    write("in/all-in-one.safetensors", {"w": np.ones(2, "f4")})
    Path("in/model_index.json").write_text("{}")
    status, _, note = command("convert in out --dtype bf16")
    assert rs.load("out/unet")[LINEAR[0]].dtype == ml_dtypes.bfloat16
    assert (status, "all-in-one.safetensors was copied, and not converted" in note) == (0, True)


@pytest.mark.parametrize("output", ["out", "out/model.safetensors"])
def test_plain_weights_in_place_of_quantised_ones_update_the_config(command, output):
    write("lone.safetensors", write_model("in"))
    assert command("convert in out --quantize fp8").status == 0
    assert command(f"convert lone.safetensors {output} --dtype bf16 --force").status == 0
    assert config_of("out") == CONFIG | {"torch_dtype": "bfloat16"}


def test_a_config_that_cannot_follow_the_tensors_gets_a_note(command):
    write("lone.safetensors", write_model("in"))
    assert "needs a config.json" in command("convert lone.safetensors a/ --quantize fp8")[2]
    assert command("convert in c --quantize fp8").status == 0
    assert "the old names" in command("convert c d --rename ^model.=")[2]
