import importlib
import json
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers as hf

from fxpipe import Plan

SMALL = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
HALVES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in dict(layers=1, attention_heads=2, ffn_dim=16).items()
}
SEEING = dict(image_size=16, patch_size=8, **SMALL)
LLAMA = dict(model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=64, **SMALL)
CONFIGS = {
    "LlamaForCausalLM": (LLAMA, "input_ids [8, 12], labels [8, 12]."),
    "BertForMaskedLM": (dict(model_type="bert", vocab_size=64, **SMALL), "labels [8, 12]."),
    "T5ForConditionalGeneration": (
        dict(model_type="t5", num_layers=1, vocab_size=64),
        "labels [8, 12]",
    ),
    "ViTForImageClassification": (dict(model_type="vit", **SEEING), "[8, 3, 16, 16], labels [8]."),
    "CLIPModel": (
        dict(model_type="clip", text_config=SMALL, vision_config=SEEING),
        "input_ids [8, 12], pixel_values [8, 3, 16, 16].",
    ),
    "WhisperForConditionalGeneration": (
        dict(model_type="whisper", max_source_positions=10, max_target_positions=6, **HALVES),
        "input_features [8, 80, 20], labels [8, 6].",
    ),
}


def save(settings, encoding="utf-8"):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(settings, indent=1), encoding, newline="\r\n")


def shapes(model):
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.sweep
def test_a_config_is_enough_to_plan(fxpipe, name):
    settings, batch = CONFIGS[name]
    save({**settings, "architectures": [name]})
    text = fxpipe("plan model --devices 2xH100 --seq 12 --schedule 1f1b -o plan.json").text
    assert batch in text and "Fits on 2xH100" in text
    with torch.device("meta"):
        model = getattr(hf, name)(hf.AutoConfig.from_pretrained("model"))
    assert Plan.load("plan.json").shapes == shapes(model)


def test_tensor_parallelism_follows_the_models_own_plan(fxpipe):
    save(LLAMA)
    fxpipe("plan model --devices 4xH100 --tp 2 --seq 8 --schedule 1f1b -o plan.json -o plan.html")
    plan = Plan.load("plan.json")
    assert (plan.tensor_parallel, plan.pipeline_parallel) == (2, 2)
    assert "2 ranks, each 1 data x 2 tensor" in Path("plan.html").read_text()


def test_weights_beyond_any_machine_take_no_memory(fxpipe):
    save({**LLAMA, "hidden_size": 2**20, "torch_dtype": "bfloat16"}, "utf-16")
    line = "plan model/config.json --devices 2xH100 --batch 2 --seq 8"
    assert fxpipe(line, status=1).err.startswith("Does not fit on 2xH100.")
    text = fxpipe(f"{line} --set hidden_size=32 --set max_position_embeddings=4").text
    assert "parameters in bfloat16" in text and "allows 4 positions" in text
    assert "Did you mean hidden_size?" in fxpipe(f"{line} --set hiden_size=32", status=2).err


@pytest.mark.parametrize(("kind", "status"), [("llama", 0), ("its_own", 2)])
def test_a_models_own_code_never_runs(fxpipe, kind, status):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    kernel = {"attn_implementation": "./model", "_attn_implementation_internal": "./model"}
    save({**LLAMA, **kernel, "model_type": kind, "architectures": ["Model"], "auto_map": code})
    Path("model/own.py").write_text("open('ran', 'w').close()")
    result = fxpipe("plan model --devices 2xH100 --seq 8", status=status)
    assert "does not run" in result.err if status else "this is LlamaForCausalLM" in result.text
    assert not Path("ran").exists()


def test_a_name_on_the_hub_fetches_its_config_alone(fxpipe, monkeypatch):
    def download(name, file):
        asked.append((name, file))
        return "model/config.json"

    asked = []
    save(LLAMA)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "Fits" in fxpipe("plan somebody/model --devices 2xH100 --seq 8").out
    assert asked == [("somebody/model", "config.json")]


def test_a_missing_library_is_named(fxpipe, monkeypatch):
    save(LLAMA)
    for name in ("transformers", "huggingface_hub", "timm"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("model", "somebody/model"):
        assert "pip install transformers" in fxpipe(f"plan {name}", status=2).err
    assert "pip install timm" in fxpipe("plan timm:resnet18", status=2).err


def test_a_saved_model_is_verified_and_exported_with_its_weights(fxpipe):
    save(LLAMA)
    assert "--random-weights" in fxpipe("verify model", status=2).err
    model = hf.LlamaForCausalLM(hf.AutoConfig.from_pretrained("model")).eval()
    model.save_pretrained("model")
    assert (
        "matches the unsplit model"
        in fxpipe("verify model --devices cpu,cpu --microbatches 2").text
    )
    fxpipe("export model --devices cpu,cpu --schedule 1f1b")
    batch = dict(input_ids=torch.randint(64, (3, 5)), attention_mask=torch.ones(3, 5).long())
    exported = importlib.import_module("stages").load()
    torch.testing.assert_close(exported(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("alexnet.DEFAULT", lambda: torchvision.models.alexnet(num_classes=3)),
        ("test_vit.r160_in1k", lambda: timm.create_model("test_vit", num_classes=3, img_size=64)),
    ],
)
def test_vision_models_are_planned_by_name_without_their_weights(fxpipe, monkeypatch, name, build):
    monkeypatch.setattr("socket.socket", None)
    line = f"plan {name} --devices 2xH100 --image-size 64 --set num_classes=3 -o plan.json"
    assert "[8, 3, 64, 64]" in fxpipe(line).text
    with torch.device("meta"):
        assert Plan.load("plan.json").shapes == shapes(build())
