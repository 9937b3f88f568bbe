"""Adapters that replace parts of their base: modules_to_save, a resized vocabulary, and rows of a tied table."""

import copy
import json

import gguf
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import refused, run, summary, weights, write_rows
from safetensors.torch import load_file, save_file
from tiny import CPU, assert_same_gradient, load_theirs, packed, random_model, save_ours, summed_loss, their_logits

from nanotrain.common import UserError
from nanotrain.formats.hf import adapter, model_folder
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.model import lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied and resized tables

BOTH = ["embed_tokens", "lm_head"]


def resized(base, size):
    model = load_theirs(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


def saved_by_peft(base, folder, size=None, save_embedding_layers="auto", **settings):
    settings = {"target_modules": "all-linear"} | copy.deepcopy(settings)  # peft edits the lists
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(resized(base, size), config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model


def telling_tokens(size):
    """Every token that a test gives a row, the last ones, and some others."""
    return [torch.cat([torch.arange(9), torch.arange(size - 6, size), torch.randint(size, (20,))])]


def assert_same_logits(ours, theirs):
    documents = telling_tokens(ours.config.vocab_size)
    torch.testing.assert_close(ours.logits(packed(documents)), their_logits(theirs, documents), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "variant,size,settings",
    [
        ("llama", 305, {}),
        ("qwen2", 290, {}),
        ("phi-tied", 305, {}),
        ("llama", 305, {"modules_to_save": BOTH, "target_modules": ["q_proj", "lm_head"]}),
        ("qwen2", 305, {"modules_to_save": BOTH}),
        ("qwen2", None, {"modules_to_save": ["embed_tokens"]}),
        ("phi-tied", 305, {"modules_to_save": ["lm_head"]}),
        ("qwen2", 305, {"modules_to_save": BOTH, "ensure_weight_tying": True}),
        ("gpt_neox", 305, {"modules_to_save": ["embed_in", "embed_out", "query_key_value"]}),
        ("qwen3", None, {"modules_to_save": ["norm", "q_norm", "input_layernorm", "1.mlp"]}),
        ("llama", 305, {"trainable_token_indices": [302, 303]}),
        ("phi-tied", 305, {"trainable_token_indices": [303, 2]}),
        ("qwen2", None, {"trainable_token_indices": {"embed_tokens": [3, 7], "lm_head": [3, 7]}}),
        ("qwen2", None, {"trainable_token_indices": {"embed_tokens": [3, 5, 7], "lm_head": [7, 3]}}),
        ("qwen2", 305, {"trainable_token_indices": {"lm_head": [3, 7]}}),
    ],
)
def test_logits_and_gradients_are_pefts_and_return_to_it_with_more_rows_and_merged(tmp_path, variant, size, settings):
    base, again, merged = tmp_path / "base", tmp_path / "again", tmp_path / "merged"
    random_model(variant).save_pretrained(base)
    theirs = saved_by_peft(base, tmp_path / "adapter", size, **settings)
    start = Pretrained(str(tmp_path / "adapter"))
    ours, family = start.load(CPU, Storage()), start.spec.family
    assert ours.config == start.spec.config
    assert_same_logits(ours, theirs)

    documents = telling_tokens(ours.config.vocab_size)
    summed_loss(ours, packed(documents)).backward()
    F.cross_entropy(their_logits(theirs, documents), packed(documents).targets.tokens, reduction="sum").backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    wanted = {
        name.replace(".modules_to_save", "").replace(".default", ""): parameter.grad
        for name, parameter in theirs.named_parameters(remove_duplicate=False)
    }
    for name, place in adapter.adapter_layout(ours, family).items():
        assert_same_gradient(place.get(gradients), wanted[name], name)
    assert ours.count_parameters()[0] == theirs.get_nb_trainable_parameters()[0]

    config = start.adapter.with_rows(model_folder.on_meta(start.base_spec), family, [5])
    lora.train_rows(ours, config.rows(ours, family))
    for parameter in ours.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    again.mkdir()
    save_ours(adapter.writer(ours, family, config, {}, start.replaces_tables), ours, again)
    theirs = peft.PeftModel.from_pretrained(resized(base, size), again)
    assert_same_logits(ours, theirs)
    assert_same_logits(Pretrained(str(again)).load(CPU, Storage()), theirs)

    lora.merge(ours, torch.float32)
    merged.mkdir()
    save_ours(model_folder.writer(ours, start.spec, {}), ours, merged)
    assert_same_logits(ours, load_theirs(merged))
    assert_same_logits(ours, theirs)


def test_gpt_neoxs_head_loads_under_the_name_that_transformers_4_gave_it(tmp_path):
    random_model("gpt_neox").save_pretrained(tmp_path / "base")
    theirs = saved_by_peft(tmp_path / "base", tmp_path, modules_to_save=["lm_head"])
    tensors, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file({name.replace("lm_head", "embed_out"): t.clone() for name, t in load_file(tensors).items()}, tensors)
    config.write_text(config.read_text().replace("lm_head", "embed_out"))
    start = Pretrained(str(tmp_path))
    assert_same_logits(start.load(CPU, Storage()), theirs)
    assert start.adapter.json["modules_to_save"] == ["lm_head"]


def test_a_part_of_a_fused_layer_loads_but_is_not_trained(tmp_path, base_model, finetuning, capsys):
    folder = tmp_path / "adapter"
    theirs = saved_by_peft(base_model, folder, modules_to_save=["k_proj"])
    assert_same_logits(Pretrained(str(folder)).load(CPU, Storage()), theirs)
    stored = weights(folder)["base_model.model.model.layers.0.self_attn.k_proj.weight"]
    on_int8 = Pretrained(str(folder)).load(CPU, Storage(base_precision="int8"))
    assert torch.equal(on_int8.blocks[0].mixer.qkv.weight[64:128], stored)
    assert "export --merge" in refused(capsys, "finetune", *finetuning, "--model", folder, "--out", tmp_path / "out")


@pytest.mark.parametrize(
    "variant,settings,change,message",
    [
        ("phi-tied", {"modules_to_save": BOTH, "ensure_weight_tying": True}, {}, "ensure_weight_tying"),
        ("qwen2", {"modules_to_save": BOTH}, {"modules_to_save": None}, "modules_to_save"),
        (
            "llama",
            {"modules_to_save": BOTH},
            {"trainable_token_indices": [3]},
            "modules_to_save.*trainable_token_indices",
        ),
        ("llama", {}, {"trainable_token_indices": {"q_proj": [3]}}, "trainable_token_indices.*q_proj"),
        ("llama", {}, {"modules_to_save": "lm_head"}, "modules_to_save"),
        ("llama", {}, {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}, "SEQ_CLS"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, variant, settings, change, message):
    random_model(variant).save_pretrained(tmp_path / "base")
    saved_by_peft(tmp_path / "base", tmp_path, **settings)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Pretrained(str(tmp_path)).load(CPU, Storage())


def with_new_end_token(base, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<yes>"])
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_new_rows_that_the_file_lacks_are_the_mean_only_where_it_trains_some(tmp_path, base_model, capsys):
    size = len(with_new_end_token(base_model, tmp_path))
    saved_by_peft(base_model, tmp_path, size, save_embedding_layers=False, trainable_token_indices=[size - 2])
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    for table in (theirs.get_input_embeddings().token_adapter.base_layer, theirs.get_output_embeddings()):
        table.weight.data[-2:] = table.weight[:-2].mean(0)  # without the trace of noise that transformers adds
    assert_same_logits(Pretrained(str(tmp_path)).load(CPU, Storage()), theirs)
    saved_by_peft(base_model, tmp_path, size, save_embedding_layers=False)
    assert "save_embedding_layers=True" in refused(capsys, "generate", "--model", tmp_path, "--prompt", "The")


@pytest.mark.parametrize("saved", [None, BOTH])
def test_every_command_takes_a_resized_adapter(tmp_path, base_model, capsys, saved):
    first, out = tmp_path / "first", tmp_path / "out"
    tokenizer = with_new_end_token(base_model, first)
    size, text = len(tokenizer) + 3, "The cat sat<yes>"
    theirs = saved_by_peft(base_model, first, size, modules_to_save=saved)
    data = ["--data", write_rows(tmp_path / "a.jsonl", [{"text": text}]), "--precision", "fp32"]
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])

    def assert_same_loss(folder, model):
        capsys.readouterr()
        run("evaluate", "--model", folder, *data, "--json")
        loss = json.loads(capsys.readouterr().out)["loss"]
        assert loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
        return loss

    before = assert_same_loss(first, theirs)
    run("export", "--model", first, "--merge", "--out", tmp_path / "merged")
    merged = load_theirs(tmp_path / "merged")
    assert_same_loss(first, merged)
    assert tokenizer.eos_token_id in merged.generation_config.eos_token_id
    run("export", "--model", first, "--gguf", "--dtype", "fp32", "--out", tmp_path / "a.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert (tensors["output.weight"] == merged.lm_head.weight.detach().numpy()).all()

    flags = ["--model", first, *data, "--lora", "--steps", 30, "--lr", 0.01, "--out", out]
    run("finetune", *flags, "--stop-after-minutes", 1e-9)
    run("finetune", *flags)
    theirs = peft.PeftModel.from_pretrained(resized(base_model, size), out / "final", is_trainable=True).eval()
    assert assert_same_loss(out, theirs) < before / 2
    assert summary(out)["trained_parameters"] == theirs.get_nb_trainable_parameters()[0]
    run("generate", "--model", out, "--prompt", "The cat sat", "--precision", "fp32")
    assert capsys.readouterr().out == "<yes>\n"
