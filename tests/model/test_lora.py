"""Adapters go both ways with peft."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
from tiny import (
    VARIANTS,
    assert_same_gradient,
    load_ours,
    load_theirs,
    packed,
    random_documents,
    random_model,
    save_ours,
    summed_loss,
    their_logits,
)

from nanotrain.common import UserError
from nanotrain.formats.hf import adapter, model_folder
from nanotrain.formats.hf.adapter import AdapterConfig, adapter_layout, load_adapter, target_names
from nanotrain.model import lora


def shake(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.05)


def saved_by_peft(tmp_path, variant, **settings):
    random_model(variant).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(load_theirs(tmp_path / "base"), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    shake(model)
    model.save_pretrained(tmp_path / "adapter")
    return model.eval()


def loaded(tmp_path):
    model, spec = load_ours(tmp_path / "base", torch.float32)
    load_adapter(model, spec.family, tmp_path / "adapter", AdapterConfig.read(tmp_path / "adapter", "adapter"))
    return model, spec


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.one_in(3)
def test_ours_gives_the_same_logits_and_gradients_in_peft_and_when_merged(tmp_path, either_backend, variant):
    random_model(variant).save_pretrained(tmp_path / "base")
    (ours, spec), documents = load_ours(tmp_path / "base", torch.float32), random_documents()
    config = AdapterConfig.new("base", None, target_names(ours, spec.family, []), r=5, lora_alpha=7, use_rslora=True)
    config = config.with_rows(ours, spec.family, sorted(set(documents[0][3:6].tolist())))
    config.apply(ours, spec.family, seed=0)
    shake(ours)
    save_ours(adapter.writer(ours, spec.family, config, {}), ours, tmp_path)
    theirs = peft.PeftModel.from_pretrained(load_theirs(tmp_path / "base"), tmp_path, is_trainable=True).eval()
    batch, expected = packed(documents), their_logits(theirs, documents)
    torch.testing.assert_close(ours.logits(batch), expected, atol=1e-4, rtol=0)

    summed_loss(ours, batch).backward()
    F.cross_entropy(expected, batch.targets.tokens, reduction="sum").backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    wanted = {name.replace(".default", ""): p.grad for name, p in theirs.named_parameters() if p.requires_grad}
    layout = adapter_layout(ours, spec.family)
    assert layout.keys() == wanted.keys()
    for name, place in layout.items():
        assert_same_gradient(place.get(gradients), wanted[name], name)

    lora.merge(ours, torch.float32)
    (tmp_path / "merged").mkdir()
    save_ours(model_folder.writer(ours, spec, {}), ours, tmp_path / "merged")
    torch.testing.assert_close(their_logits(load_theirs(tmp_path / "merged"), documents), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "variant,settings",
    [
        ("gpt_neox", {"target_modules": ["query_key_value", "dense"], "r": 3}),
        ("phi", {"target_modules": "all-linear", "lora_alpha": 20, "use_rslora": True}),
        ("qwen2", {"target_modules": ["v_proj", "up_proj"], "trainable_token_indices": [7, 3]}),
        ("llama", {"target_modules": r".*\.1\.self_attn\.[qk]_proj", "rank_pattern": {"q_proj": 2}}),
        ("llama", {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1], "alpha_pattern": {"o_proj": 3}}),
        ("qwen3", {"target_modules": ["q_proj", "k_proj"], "exclude_modules": ["0.self_attn.k_proj"]}),
    ],
)
def test_pefts_gives_the_same_logits_here(tmp_path, variant, settings):
    theirs, documents = saved_by_peft(tmp_path, variant, **settings), random_documents()
    documents[0][:2] = torch.tensor([3, 7])
    torch.testing.assert_close(
        loaded(tmp_path)[0].logits(packed(documents)), their_logits(theirs, documents), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "change,message",
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"bias": "all"}, "bias 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"target_modules": ["q_proj", "lm_head"]}, "head"),
        ({"target_modules": ["q_proj", "v_proj"]}, "v_proj"),
        ({"target_modules": "("}, "adapter config"),
        ({"r": 4}, "shape"),
        ({"r": 10**12}, "rank"),
        ({"trainable_token_indices": [301]}, "token index"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, change, message):
    saved_by_peft(tmp_path, "llama", target_modules=["q_proj"])
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        loaded(tmp_path)
