import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from shared_data import real_model, shared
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
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.tensor_files import model_layout
from nanotrain.ops.arguments import DropoutSeed


def assert_same_logits_and_gradients(ours, spec, theirs, documents):
    batch, expected = packed(documents), their_logits(theirs, documents)
    torch.testing.assert_close(ours.logits(batch), expected, atol=1e-4, rtol=0)
    summed_loss(ours, batch).backward()
    F.cross_entropy(expected, batch.targets.tokens, reduction="sum").backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    wanted = dict(theirs.named_parameters(remove_duplicate=False))
    for name, place in model_layout(ours, spec.family).items():
        if place.parameter not in ours.constants():
            assert_same_gradient(place.get(gradients), wanted[name.replace("embed_out", "lm_head")].grad, name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_matches_transformers_in_both_directions(tmp_path, either_backend, variant):
    theirs, documents = random_model(variant), random_documents()
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="200KB")
    ours, spec = load_ours(tmp_path / "theirs")
    assert_same_logits_and_gradients(ours, spec, theirs, documents)

    save_ours(model_folder.writer(ours, spec, {}), ours, tmp_path)
    reloaded = load_theirs(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(their_logits(reloaded, documents), their_logits(theirs, documents))
    written = json.loads((tmp_path / "config.json").read_text())
    if not spec.family.rope_by_kind and variant != "qwen3_5":  # which transformers 4 lacks
        assert "rope_parameters" not in written  # it would ignore that silently
    assert load_ours(tmp_path)[1].config == spec.config


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
@pytest.mark.one_in(2)
def test_real_checkpoints_are_as_close_to_fp64_as_transformers_is(name):
    path = real_model(name)
    text = "The capital of France is Paris. It lies on the Seine, and has 2,102,650 inhabitants."
    documents = [torch.tensor(transformers.AutoTokenizer.from_pretrained(path)(text).input_ids)]
    batch, results = packed(documents), []
    for dtype in (torch.float32, torch.float64):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
        logits = their_logits(theirs, documents)
        F.cross_entropy(logits, batch.targets.tokens, reduction="sum").backward()
        gradients = {key.replace("lm_head", "embed_out"): p.grad for key, p in theirs.named_parameters()}
        results.append({"logits": logits.detach(), **gradients})
    ours, spec = load_ours(path)
    summed_loss(ours, batch).backward()
    gradients = {key: parameter.grad for key, parameter in ours.named_parameters()}
    got = {key: place.get(gradients) for key, place in model_layout(ours, spec.family).items()}
    for key, value in {"logits": ours.logits(batch), **got}.items():
        plain, exact = (result[key] for result in results)
        assert (value - exact).norm() <= max(3 * (plain - exact).norm(), 1e-5 * exact.norm()), key


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_real_weights_give_transformers_loss_on_dolly_rows(name):
    path, lines = real_model(name), shared("finetune/databricks-dolly-15k.jsonl").read_text().splitlines()
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(path), map(json.loads, lines[:4])
    documents = [torch.tensor(tokenizer(f"{row['instruction']}\n{row['response']}").input_ids) for row in rows]
    theirs, batch = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), packed(documents)
    expected = F.cross_entropy(their_logits(theirs, documents), batch.targets.tokens).item()
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.01)):
        loss = summed_loss(load_ours(path, dtype)[0], batch).item() / len(batch.tokens)
        assert loss == pytest.approx(expected, abs=tolerance)


@pytest.fixture
def saved(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "change,message",
    [
        ({"model_type": "gemma"}, "model_type.*'gemma'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_attention_heads": 5, "head_dim": None}, "num_attention_heads.*hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads.*num_attention_heads"),
        ({"head_dim": 7}, "RoPE.*7"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"vocab_size": 4_000_000}, r"\(301, 96\)"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(saved, change, message):
    config = json.loads((saved / "config.json").read_text())
    (saved / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=message):
        load_ours(saved)


def test_bad_weight_files_are_refused(saved):
    weights = saved / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, weights)
    with pytest.raises(UserError, match="lm_head"):
        load_ours(saved)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors"):
        load_ours(saved)
    weights.rename(saved / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin"):
        load_ours(saved)
    (saved / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other/model.safetensors"}}')
    with pytest.raises(UserError, match=r"other/model\.safetensors"):
        load_ours(saved)


@pytest.mark.parametrize("variant", ["llama", "gemma4", "lfm2", "qwen3_5"])
def test_editing_a_packed_row_leaves_its_neighbours_unchanged(tmp_path, either_backend, variant):
    random_model(variant).save_pretrained(tmp_path)
    model, documents = load_ours(tmp_path)[0], random_documents([21, 31, 41])
    before = model.logits(packed(documents))
    documents[1] = (documents[1] + 1) % 301
    changed = (model.logits(packed(documents)) != before).any(dim=1)
    assert changed.tolist() == [False] * 20 + [True] * 30 + [False] * 40


def test_recomputation_gives_the_same_gradients_under_dropout(tmp_path, either_backend):
    random_model("phi", resid_pdrop=0.2, embd_pdrop=0.1).save_pretrained(tmp_path)
    model, batch = load_ours(tmp_path)[0], packed(random_documents())
    seed, other = (DropoutSeed(key, batch.token_keys) for key in (1, 2))
    assert summed_loss(model, batch, seed) != summed_loss(model, batch, other) != summed_loss(model, batch)
    kept = torch.autograd.grad(summed_loss(model, batch, seed), list(model.parameters()))
    model.recompute = True
    recomputed = torch.autograd.grad(summed_loss(model, batch, seed), list(model.parameters()))
    assert all(map(torch.equal, kept, recomputed))
