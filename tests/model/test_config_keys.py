"""A key of config.json gives transformers' result, or is refused by name."""

import dataclasses
import inspect
import json
import re

import pytest
import torch
import transformers
from commands import run
from tiny import (
    FULL,
    SLIDING,
    VARIANTS,
    config_of,
    load_ours,
    load_theirs,
    packed,
    random_documents,
    random_model,
    save_ours,
    their_logits,
)

from nanotrain.common import UserError
from nanotrain.formats.hf import config_keys, model_folder
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.model.families import FAMILIES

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
    with torch.device("meta"):
        variant = next(name for name, (kind, _) in VARIANTS.items() if kind == model_type)
        classes = {type(module) for module in model(config_of(variant)).modules()}
    source = "".join(inspect.getsource(each) for each in classes if each.__module__ == model.__module__)
    read = set(re.findall(r'\bconfig(?:\.|, ")(\w+)', source))
    read |= {field.name for field in dataclasses.fields(model.config_class)}
    assert "vocab_size" in read
    never_used = {"gemma3_text": {"attn_logit_softcapping"}, "phi3": {"embd_pdrop"}}  # so a note names them
    assert read - config_keys.known(family) == never_used.get(model_type, set())


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SPELLED_FOR_4 = {"rope_parameters": None, "layer_types": None}


@pytest.mark.parametrize(
    "variant,change",
    [
        ("qwen2", QWEN_WINDOW | {"layer_types": [SLIDING, FULL]}),
        ("qwen3", QWEN_WINDOW | {"layer_types": [FULL, FULL], "max_window_layers": 0}),
        ("qwen2", QWEN_WINDOW | {"layer_types": None, "max_window_layers": 1}),
        ("mistral", {"sliding_window": 16, "layer_types": [FULL, SLIDING]}),
        ("mistral", {"sliding_window": 16, "layer_types": [FULL, FULL]}),
        ("mistral", {"sliding_window": 1}),
        ("llama", {"sliding_window": 16, "partial_rotary_factor": 0.5, "logit_scale": 3, "pretraining_tp": 2}),
        ("llama3", {"original_max_position_embeddings": 128}),
        ("llama", {"rope_scaling": YARN | {"factor": None}}),
        ("gpt_neox", {"rope_theta": 5.0, "partial_rotary_factor": 1.0, "head_dim": 24, "is_causal": True}),
        ("gemma2", {"layer_types": None, "attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma3", SPELLED_FOR_4 | {"rope_theta": 70, "rope_local_base_freq": 30, "sliding_window_pattern": 2}),
        ("gemma3", {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma4", {"rope_parameters": None, "use_bidirectional_attention": "vision"}),
        ("olmo3", {"rope_parameters": None, "rope_theta": 70, "rope_scaling": YARN}),
        ("ministral3", {"rope_parameters": None, "sliding_window": None}),
        ("smollm3", {"no_rope_layers": None, "layer_types": None, "no_rope_layer_interval": 2}),
        ("phi3", {"rope_parameters": None, "original_max_position_embeddings": 128, "embd_pdrop": 0.5}),
        ("lfm2", {"layer_types": None, "block_ff_dim": 136, "intermediate_size": 7, "tie_embedding": False}),
        ("qwen3_5", {"layer_types": None, "full_attention_interval": 2, "rope_parameters": None}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu_new", "hidden_size": 96}),
    ],
)
def test_a_key_gives_transformers_logits_and_survives_saving(tmp_path, variant, change):
    folder = saved_with(tmp_path / "theirs", variant, change)
    (ours, spec), theirs, documents = load_ours(folder), load_theirs(folder), random_documents([70])
    torch.testing.assert_close(ours.logits(packed(documents)), their_logits(theirs, documents), atol=1e-4, rtol=0)
    save_ours(model_folder.writer(ours, spec, {}), ours, tmp_path)
    torch.testing.assert_close(their_logits(load_theirs(tmp_path), documents), their_logits(theirs, documents))
    assert spec.changed(initializer_range=0.5).config == dataclasses.replace(spec.config, init_std=0.5)


def test_gpt_neox_is_saved_with_one_theta_under_both_names():
    spec = parse_spec(random_model("gpt_neox").config.to_dict() | {"rope_theta": 5.0}, "model")
    assert (spec.json["rope_theta"], spec.json["rotary_emb_base"], spec.unknown_keys) == (400, 400, ("rope_theta",))


@pytest.mark.parametrize(
    "variant,change,message",
    [
        ("qwen2", {"layer_types": [FULL, "linear_attention"]}, "linear_attention.*layer_types"),
        ("qwen2", {"layer_types": [FULL, SLIDING]}, "use_sliding_window"),
        ("qwen3", {"layer_types": [FULL]}, "layer_types"),
        ("mistral", {"layer_types": FULL}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen2", {"rope_parameters": {FULL: {"rope_theta": 5.0}}}, "RoPE"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gpt_neox", {"head_dim": 12}, "head_dim"),
        ("phi", {"head_dim": 40}, "head_dim"),
        ("phi3", {"partial_rotary_factor": 1.0, "rope_scaling": {"type": "su"}}, "short_factor"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4", {"vocab_size": 400}, "vocab_size_per_layer_input"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "mamba.*layer_types"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("lfm2", {"conv_L_cache": 40}, "conv_L_cache.*16"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(variant, change, message):
    with pytest.raises(UserError, match=message):
        parse_spec(config_of(variant).to_dict() | change, "model")


def test_an_unknown_key_is_named_and_kept(tmp_path, base_model, capsys):
    run("export", "--model", base_model, "--out", tmp_path / "model")
    assert "config.json" not in capsys.readouterr().err
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"logit_scale": 3, "unsloth_fixed": True}))
    run("export", "--model", tmp_path / "model", "--out", tmp_path / "copy")
    assert "logit_scale" in capsys.readouterr().err
    assert json.loads((tmp_path / "copy/config.json").read_text())["logit_scale"] == 3
