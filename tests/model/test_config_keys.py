"""A key of config.json gives transformers' result, or is refused by name."""

import dataclasses
import inspect
import json
import re

import pytest
import torch
import transformers
from commands import run
from shared_data import shared
from tiny import load_ours, load_theirs, packed, random_documents, random_model, save_ours, their_logits

from nanotrain.common import UserError
from nanotrain.formats import config_keys, model_folder
from nanotrain.formats.spec import parse_spec
from nanotrain.model.families import FAMILIES

FULL, SLIDING = "full_attention", "sliding_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 16}


def saved_with(folder, variant, change):
    random_model(variant).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return folder


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_key_that_transformers_reads_is_on_a_list(model_type):
    family = FAMILIES[model_type]
    model = getattr(transformers, family.architecture)
    source = inspect.getsource(inspect.getmodule(model))
    read = set(re.findall(r'\bconfig(?:\.|, ")(\w+)', source))
    read |= {field.name for field in dataclasses.fields(model.config_class)}
    assert {"hidden_size", "rope_parameters"} <= read
    assert read - config_keys.known(family) == set()


@pytest.mark.parametrize(
    "variant,change,length",
    [
        ("qwen2", QWEN_WINDOW | {"layer_types": [SLIDING, FULL]}, 16),
        ("qwen3", QWEN_WINDOW | {"layer_types": [FULL, FULL], "max_window_layers": 0}, 256),
        ("qwen2", QWEN_WINDOW | {"layer_types": None, "max_window_layers": 1}, 16),
        ("mistral", {"sliding_window": 16, "layer_types": [FULL, SLIDING]}, 16),
        ("mistral", {"sliding_window": 16, "layer_types": [FULL, FULL]}, 256),
        ("llama", {"sliding_window": 16, "partial_rotary_factor": 0.5, "logit_scale": 3, "pretraining_tp": 2}, 256),
        ("llama3", {"original_max_position_embeddings": 128}, 256),
        ("gpt_neox", {"rope_theta": 5.0, "partial_rotary_factor": 1.0, "head_dim": 24, "is_causal": True}, 256),
    ],
)
def test_a_key_gives_transformers_logits_and_survives_saving(tmp_path, variant, change, length):
    folder = saved_with(tmp_path / "theirs", variant, change)
    (ours, spec), theirs = load_ours(folder), load_theirs(folder)
    assert spec.max_length == length
    within, long = random_documents([min(length, 70) + 1]), random_documents([70])
    torch.testing.assert_close(ours.logits(packed(within)), their_logits(theirs, within), atol=1e-4, rtol=0)
    save_ours(model_folder.writer(ours, spec, {}), ours, tmp_path)
    torch.testing.assert_close(their_logits(load_theirs(tmp_path), long), their_logits(theirs, long))
    assert spec.changed(vocab_size=400).max_length == length
    assert spec.json.get("layer_types") == change.get("layer_types")


def test_gpt_neox_is_saved_with_one_theta_under_both_names():
    spec = parse_spec(random_model("gpt_neox").config.to_dict() | {"rope_theta": 5.0}, "model")
    assert (spec.json["rope_theta"], spec.json["rotary_emb_base"], spec.unknown_keys) == (400, 400, ("rope_theta",))


@pytest.mark.parametrize(
    "variant,change,message",
    [
        ("qwen2", {"layer_types": [FULL, "linear_attention"]}, "'linear_attention' in its layer_types"),
        ("qwen2", {"layer_types": [FULL, SLIDING]}, "Set sliding_window and use_sliding_window"),
        ("qwen3", {"layer_types": [FULL]}, "1 entries for 2 layers"),
        ("mistral", {"layer_types": FULL}, "layer_types is"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("qwen2", {"rope_parameters": {FULL: {"rope_theta": 5.0}}}, "for each type of layer"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gpt_neox", {"head_dim": 12}, "head_dim"),
        ("phi", {"head_dim": 40}, "head_dim"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(variant, change, message):
    with pytest.raises(UserError, match=message):
        parse_spec(random_model(variant).config.to_dict() | change, "model")


@pytest.mark.parametrize("name", ["Llama-2-7b-hf", "Mistral-7B-v0.1", "Qwen2.5-0.5B", "Qwen3-0.6B", "phi-2"])
def test_real_configs_have_no_unknown_key(name):
    assert model_folder.read_spec(shared(f"configs/{name}"), name).unknown_keys == ()


def test_an_unknown_key_is_named_and_kept(tmp_path, base_model, capsys):
    run("export", "--model", base_model, "--out", tmp_path / "model")
    assert "ignored" not in capsys.readouterr().err
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"logit_scale": 3, "unsloth_fixed": True}))
    run("export", "--model", tmp_path / "model", "--out", tmp_path / "copy")
    assert "has logit_scale, which is ignored here as in transformers' LlamaForCausalLM" in capsys.readouterr().err
    assert json.loads((tmp_path / "copy/config.json").read_text())["logit_scale"] == 3
