"""A multimodal checkpoint is trained for its text decoder, and its results load where it did."""

import json

import peft
import pytest
import torch
import transformers
from commands import assert_same_run, run, status_of, weights, write_examples
from safetensors.torch import save_file
from tiny import CPU, config_of, load_theirs, packed, random_documents, shaken, their_logits

from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained

AUTO = transformers.AutoModelForImageTextToText
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3", {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4",
        {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "use_clipped_linears": True}},
    ),
    "mistral3": ("ministral3", {"vision_config": _VISION | {"head_dim": 8}, "tie_word_embeddings": False}),
    "qwen3_5": (
        "qwen3_5",
        {"vision_config": {"hidden_size": 16, "depth": 1, "num_heads": 2}, "tie_word_embeddings": True},
    ),
}
every_wrapper = pytest.mark.parametrize("model_type", WRAPPERS)


def saved(folder, model_type, base_model):
    variant, settings = WRAPPERS[model_type]
    tied = settings.get("tie_word_embeddings", True)
    text = config_of(variant, tie_word_embeddings=tied, pad_token_id=0).to_dict()
    shaken(
        AUTO.from_config(transformers.AutoConfig.for_model(model_type, text_config=text, **settings))
    ).save_pretrained(folder)
    for path in base_model.glob("tokenizer*"):
        (folder / path.name).write_bytes(path.read_bytes())
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def assert_same_logits(folder, theirs):
    documents = random_documents()
    ours = Pretrained(str(folder)).load(CPU, Storage()).logits(packed(documents))
    torch.testing.assert_close(ours, their_logits(theirs.eval(), documents), atol=1e-4, rtol=0)


def assert_keeps_the_rest(folder, original):
    new, old = weights(folder), weights(original)
    others = [name for name in old if "language_model" not in name and "lm_head" not in name]
    assert new.keys() == old.keys() and others and all(torch.equal(new[name], old[name]) for name in others)
    assert (folder / "preprocessor_config.json").is_file() and AUTO.__name__ in (folder / "README.md").read_text()


@every_wrapper
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_an_adapter_and_its_merge_load_where_the_original_did(tmp_path, base_model, model_type):
    base, out = saved(tmp_path / "base", model_type, base_model), tmp_path / "run"
    assert_same_logits(base, load_theirs(base, AUTO))
    data = write_examples(tmp_path / "examples.jsonl")
    run(
        "finetune",
        "--lora",
        "--model",
        base,
        "--data",
        data,
        "--steps",
        2,
        "--lr",
        0.01,
        "--eval-fraction",
        0,
        "--out",
        out,
    )
    adapted = peft.PeftModel.from_pretrained(load_theirs(base, AUTO), out / "final")
    assert_same_logits(out, adapted)
    assert AUTO.__name__ in (out / "final/README.md").read_text()
    run("export", "--model", out, "--merge")
    assert_same_logits(out, load_theirs(out / "merged", AUTO))
    assert_keeps_the_rest(out / "merged", base)
    if model_type != "mistral3":  # which AutoModelForCausalLM does not load
        assert_same_logits(out, peft.PeftModel.from_pretrained(load_theirs(base), out / "final"))


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_full_training_keeps_the_other_tensors_and_resumes_exactly(tmp_path, base_model, model_type):
    base = saved(tmp_path / "base", model_type, base_model)
    unused = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(3)} if model_type == "gemma4" else {}
    save_file(weights(base) | unused | {"model.visual.count": torch.tensor(3)}, base / "model.safetensors")
    arguments = ["--model", base, "--data", write_examples(tmp_path / "examples.jsonl"), "--steps", 3]
    run("finetune", *arguments, "--out", tmp_path / "whole")
    run("finetune", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run("finetune", *arguments, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert_keeps_the_rest(tmp_path / "out/final", base)


@pytest.mark.parametrize(
    "model_type,auto", [("gemma3", AUTO), ("qwen3_5", AUTO), ("qwen3_5", transformers.AutoModelForCausalLM)]
)
def test_pefts_adapters_load_under_either_name_of_the_decoder(tmp_path, base_model, capsys, model_type, auto):
    base = auto.from_pretrained(saved(tmp_path / "base", model_type, base_model))
    theirs = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tmp_path / "adapter", theirs)
    status = status_of("export", "--model", tmp_path / "adapter", "--merge", "--out", tmp_path / "merged")
    assert (status == 2) == ("images" in capsys.readouterr().err) == (model_type == "gemma3")


def test_end_tokens_come_from_the_outer_config_too(tmp_path, base_model):
    path = saved(tmp_path, "gemma3", base_model) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": [1, 106]}))
    assert 106 in Pretrained(str(tmp_path)).end_tokens
