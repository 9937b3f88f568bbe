"""GGUF files, run by llama.cpp itself. Those tests skip unless its llama-server is on the PATH."""

import json
import shutil

import gguf
import pytest
import tokenizer_kinds
import torch
import transformers
from commands import SAMPLES, refused, run
from shared_data import real_model
from tiny import generate, load_theirs, random_model

from bench.gguf_accuracy import llama_server
from nanotrain.data import Tokenizer
from nanotrain.data.chat.fields import Conversation
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.inference.generator import prompt_ids
from nanotrain.inference.sampling import Sampler
from nanotrain.ops import Batch

TEXTS = ["The cat sat on the hill.", "It's 12345 o'clock,  café!\n\n\t x_y(中文) ار \U0001f600  "]


def llama_cpp(path, *more_flags):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server")
    flags = ["-c", "256", "-np", "1", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    return llama_server(path, *flags, *more_flags)


def assert_same_in_llama_cpp(model, path, dtype, count=16):
    run("export", "--model", model, "--gguf", "--dtype", dtype, "--out", path)
    start = Pretrained(str(model))
    ours, tokenizer = start.load(torch.device("cpu"), Storage()), start.tokenizer
    with llama_cpp(path) as ask:
        for text in reversed(TEXTS):
            ids = tokenizer.begin + tokenizer.encode([text], [True])[0]
            assert ask("tokenize", content=text, add_special=True)["tokens"] == ids
        found = ask("completion", prompt=ids, n_predict=count, temperature=0, return_tokens=True)["tokens"]
        expected = list(generate(ours, ids, len(found), [], Sampler(), ours.config.vocab_size))
        assert found == expected and (len(found) == count or found[-1] in start.end_tokens)
        return ask("props").get("chat_template")


@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
def test_a_model_pretrained_here_with_its_own_tokenizer(tmp_path, base_model, dtype):
    assert_same_in_llama_cpp(base_model, tmp_path / "a.gguf", dtype, count=16 if dtype == "f16" else 4)


@pytest.mark.parametrize("variant", ["llama3", "llama-biased", "mistral", "qwen2", "qwen3"])
def test_every_family_and_kind_of_tokenizer(tmp_path, variant):
    unbiased = {"attention_bias": False} if variant == "qwen3" else {}
    model, kind = random_model(variant, vocab_size=384, **unbiased), {"mistral": "metaspace", "llama-biased": "prepend"}
    tokenizer = tokenizer_kinds.sentencepiece_like(kind[variant]) if variant in kind else tokenizer_kinds.byte_level()
    halves = [id_ for id_ in range(384) if not tokenizer.decode([id_]).isascii()]
    model.lm_head.weight.data[halves] = 0  # the server refuses to answer with half of a character
    model.save_pretrained(tmp_path / "model")
    tokenizer.save(tmp_path / "model")
    assert_same_in_llama_cpp(tmp_path / "model", tmp_path / "a.gguf", "fp32")


@pytest.mark.slow
def test_a_merged_smollm2_fine_tune(tmp_path):
    model, data = real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), SAMPLES / "messages.jsonl"
    flags = ["--lora", "--steps", 1, "--batch-size", 1, "--lr", 3e-3]
    run("finetune", *flags, "--model", model, "--data", data, "--out", tmp_path)
    assert "<|im_start|>" in assert_same_in_llama_cpp(tmp_path, tmp_path / "a.gguf", "f16")


@pytest.mark.parametrize("dtype,most", [("f16", 1e-3), ("q8_0", 1e-2)])
def test_the_gguf_package_reads_the_weights_back(tmp_path, base_model, dtype, most):
    run("export", "--model", base_model, "--gguf", "--dtype", dtype, "--out", tmp_path / "a.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}["blk.1.ffn_up.weight"]
    expected = load_theirs(base_model).model.layers[1].mlp.up_proj.weight
    found = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    assert stored.tensor_type.name == dtype.upper() and (found - expected).norm() < most * expected.norm()


def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, base_model, capsys):
    random_model("qwen3").save_pretrained(tmp_path / "biased")
    assert "bias" in refused(capsys, "export", "--model", tmp_path / "biased", "--gguf")
    assert "--gguf" in refused(capsys, "export", "--model", base_model, "--dtype", "q8_0")
    path = shutil.copytree(base_model, tmp_path / "odd") / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    assert "tokenizer" in refused(capsys, "export", "--model", tmp_path / "odd", "--gguf")
    assert not list(tmp_path.glob("*.gguf*"))


CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)
ZEPHYR = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
CHAT = [{"role": role, "content": "The cat sat."} for role in ("user", "assistant", "user")]


def chat_model(folder, scheme, template, more=()):
    """Returns the tokenizer."""
    special = ["<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", *more]
    tokenizer = tokenizer_kinds.sentencepiece_like("prepend" if scheme == "prepend" else "metaspace", special)
    definition = json.dumps(tokenizer.definition).replace('"prepend_scheme": "first"', f'"prepend_scheme": "{scheme}"')
    tokenizer = Tokenizer(definition, tokenizer.named, "a test", template)
    random_model("llama", vocab_size=384, eos_token_id=tokenizer.end).save_pretrained(folder)
    tokenizer.save(folder)
    return tokenizer


@pytest.mark.parametrize(
    "scheme,template",
    [
        ("first", CHATML),
        ("first", MISTRAL),
        ("first", ZEPHYR),
        ("first", None),
        ("always", MISTRAL),
        ("prepend", ZEPHYR),
    ],
    ids=["first-chatml", "first-mistral", "first-zephyr", "first-instruction", "always-mistral", "prepend-zephyr"],
)
def test_a_conversation_gets_the_ids_that_it_was_trained_with(tmp_path, scheme, template):
    model = tmp_path / "model"
    tokenizer = chat_model(model, scheme, template)
    if not template:  # as a fine-tune leaves it
        tokenizer.save(model, None, Pretrained(str(model)).template("instruction").for_transformers)
        TrainingInfo("instruction").save(model)
    run("export", "--model", model, "--gguf", "--out", tmp_path / "a.gguf")
    ours, theirs = Pretrained(str(model)).template("auto"), transformers.AutoTokenizer.from_pretrained(model)
    with llama_cpp(tmp_path / "a.gguf") as ask:
        for messages in (CHAT[:1], CHAT):
            prompt = ask("apply-template", messages=messages)["prompt"]
            found = ask("tokenize", content=prompt, add_special=True)["tokens"]
            assert found == prompt_ids(tokenizer, ours, Conversation(messages))
            if template:
                assert found == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_llama_cpp_gets_a_runs_system_message_and_runs_four_bits(tmp_path, finetuning):
    system, asked = 'Say "it" \\ {{ so }}\ncaf\u00e9', [{"role": "user", "content": "The cat"}]
    run("finetune", *finetuning, "--template", "chatml", "--system", system, "--out", tmp_path / "run")
    run("export", "--model", tmp_path / "run", "--gguf", "--dtype", "q4_1")
    path, start = tmp_path / "run/run-q4_1.gguf", Pretrained(str(tmp_path / "run"))
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert list(kinds.values()).count("Q4_1") == 13 and kinds["token_embd.weight"] == "Q8_0"  # and 1 of 14 matrices
    ids = prompt_ids(start.tokenizer, start.template("auto"), Conversation(asked).with_system(system))
    with llama_cpp(path) as ask:
        prompt = ask("apply-template", messages=asked)["prompt"]
        assert ask("tokenize", content=prompt, add_special=True)["tokens"] == ids
        (token,) = ask("completion", prompt=ids, n_predict=1, temperature=0, return_tokens=True)["tokens"]
    logits = start.load(torch.device("cpu"), Storage()).logits(Batch.unscored(ids))[-1]
    assert token in logits.topk(3).indices


def test_spaces_that_llama_cpp_cannot_place_are_refused(tmp_path, capsys):
    chat_model(tmp_path / "model", "always", MISTRAL.replace("[INST] ", "[INST]"))
    assert "--template" in refused(capsys, "export", "--model", tmp_path / "model", "--gguf")


def test_llama_cpp_stops_at_every_end_token(tmp_path, capsys):
    model, names = tmp_path / "model", ["<a>", "<b>", "<|eot_id|>", "<c>", "<d>", "<e>"]
    tokenizer = chat_model(model, "first", CHATML.replace("<|im_end|>", "<turn>"), [*names, "<turn>"])
    *ends, other = map(tokenizer.id_of, names)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    run("export", "--model", model, "--gguf", "--out", tmp_path / "a.gguf")
    with llama_cpp(tmp_path / "a.gguf") as ask:
        for id_ in [tokenizer.end, tokenizer.id_of("<turn>"), *ends, other]:
            answer = ask("completion", prompt="The", n_predict=3, temperature=0, logit_bias=[[id_, 1000]])
            assert answer["stop_type"] == ("limit" if id_ == other else "eos"), tokenizer.decode([id_])
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*ends, other]}))
    assert f"[{other}]" in refused(capsys, "export", "--model", model, "--gguf")
