"""Small vocabularies that split text as those of the real families do, in llama.cpp."""

import json

import gguf
import pytest
import tokenizer_kinds
from commands import refused, run
from test_gguf import CHAT, TEXTS, llama_cpp
from tiny import random_model
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from nanotrain.data import Tokenizer
from nanotrain.data.chat.fields import Conversation
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference.generator import prompt_ids

MARKED = "\u0939\u093f\u0902\u0926\u0940"
SAMPLES = [*TEXTS, "HTTPServer camelCase I'LL don't 1234567.\n/x  =\r\n\n    y", "a  b    c\n\n\nd"]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{{ '<start_of_turn>' + m.role + '\\n' + m.content + '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
PHI3 = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


def changed(tokenizer, template=None, **parts):
    return Tokenizer(json.dumps(tokenizer.definition | parts), tokenizer.named, "a test", template)


def saved(folder, tokenizer):
    sizes = {"vocab_size": tokenizer.size, "num_hidden_layers": 1}
    random_model("llama", eos_token_id=tokenizer.end, **sizes).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def exported(folder):
    run("export", "--model", folder, "--gguf", "--out", folder / "a.gguf")
    return folder / "a.gguf"


def assert_same_ids(ask, tokenizer, texts):
    for text in texts:
        found = ask("tokenize", content=text, add_special=True)["tokens"]
        assert found == tokenizer.begin + tokenizer.encode([text], [True])[0], text


def assert_same_prompt(ask, folder):
    start, prompt = Pretrained(str(folder)), ask("apply-template", messages=CHAT)["prompt"]
    expected = prompt_ids(start.tokenizer, start.template("auto"), Conversation(CHAT))
    assert ask("tokenize", content=prompt, add_special=True)["tokens"] == expected


def with_unmerged_word(tokenizer):
    model = tokenizer.definition["model"]
    return changed(tokenizer, model=model | {"vocab": model["vocab"] | {"zqzq": tokenizer.size}})


@pytest.mark.parametrize(
    "name,pattern,options",
    [
        ("qwen35", PRETOKENIZE_REGEX, {"nfc": True}),
        ("llama-bpe", LLAMA3, {"ignore_merges": True}),  # and SmolLM3
        ("dbrx", LLAMA3, {"removed": True}),  # OLMo, Granite 4 and Phi-4
        ("tekken", TEKKEN, {"ignore_merges": True}),
        ("gpt-4o", GPT_4O, {"removed": True}),
    ],
    ids=["qwen3.5", "llama3", "olmo", "tekken", "gpt-4o"],
)
def test_each_way_of_splitting_bytes(tmp_path, capsys, name, pattern, options):
    texts = SAMPLES if name in ("tekken", "gpt-4o") else [*SAMPLES, MARKED]
    tokenizer = with_unmerged_word(tokenizer_kinds.split_by(pattern, texts, trained_on_words=False, **options))
    path = exported(saved(tmp_path, tokenizer))
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    assert "ignore_merges" not in capsys.readouterr().err
    with llama_cpp(path) as ask:
        assert_same_ids(ask, tokenizer, [*texts, "zqzq"])


def test_a_word_that_llama_cpp_would_not_take_whole_is_refused(tmp_path, capsys):
    model = saved(tmp_path, with_unmerged_word(tokenizer_kinds.split_by(GPT_4O, SAMPLES, ignore_merges=True)))
    assert "'zqzq'" in refused(capsys, "export", "--model", model, "--gguf")


def test_gemmas_vocabulary(tmp_path):
    tokenizer = tokenizer_kinds.gemma_like(SAMPLES)
    saved(tmp_path, changed(tokenizer, GEMMA))
    with llama_cpp(exported(tmp_path)) as ask:
        assert_same_ids(ask, tokenizer, [*SAMPLES, MARKED, " The cat"])
        assert_same_prompt(ask, tmp_path)
        assert ask("detokenize", tokens=tokenizer.encode(["a  b"], [True])[0])["content"] == "a  b"
        turn_end = [[tokenizer.id_of("<end_of_turn>"), 1000]]
        assert ask("completion", prompt="The", n_predict=3, temperature=0, logit_bias=turn_end)["stop_type"] == "eos"


def phi3_like(strips, more):
    turns = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer = tokenizer_kinds.sentencepiece_like("prepend", [*turns, *more])
    added = [each | {"rstrip": strips and each["content"] in turns} for each in tokenizer.definition["added_tokens"]]
    return changed(tokenizer, PHI3, added_tokens=added)


@pytest.mark.parametrize("name,strips", [("mine", True), ("my-Phi-3", False)])
def test_spaces_after_special_tokens_follow_the_tokenizer_and_not_the_models_name(tmp_path, name, strips):
    folder = saved(tmp_path / name, phi3_like(strips, ["<unk>", "<|endoftext|>"] if strips else []))
    with llama_cpp(exported(folder)) as ask:
        assert_same_prompt(ask, folder)


def test_stripping_that_llama_cpp_cannot_do_is_refused(tmp_path, capsys):
    folder = saved(tmp_path, phi3_like(True, []))
    assert "--template" in refused(capsys, "export", "--model", folder, "--gguf")
