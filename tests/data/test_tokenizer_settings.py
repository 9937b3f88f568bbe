"""The files beside tokenizer.json, against what transformers makes of them."""

import json

import pytest
import transformers
from shared_data import real_model
from tokenizer_kinds import byte_level

from nanotrain.common import UserError
from nanotrain.data.tokenizer.tokenizer import tokenizer_in
from nanotrain.model.families import FAMILIES

PLAIN = byte_level()
NEXT = PLAIN.size
TEXTS = ["The cat sat.", " The cat", "In 2024 or 1234567", "Steps:\n\n1. a\n    2. b", "cafe\u0301", "x.y(z)...\n\n"]
HINDI = "\u0939\u093f\u0902\u0926\u0940"  # whose vowels are marks, which only Qwen3.5 keeps in their word


def write(folder, definition=PLAIN.definition, **contents):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    contents["tokenizer_config"] = settings | contents.get("tokenizer_config", {})
    for name, content in (contents | {"tokenizer": definition}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def ids(tokenizer, text):
    return [id_ for run in tokenizer.encode_parts([tokenizer.split_special(text)], [True])[0] for id_ in run]


def entry(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


@pytest.mark.parametrize(
    "contents",
    [
        {"tokenizer_config": {"added_tokens_decoder": {NEXT + 1: entry("<b>", special=False), NEXT: entry("<a>")}}},
        {"tokenizer_config": {"added_tokens_decoder": {NEXT: entry("<a>", lstrip=True, rstrip=True)}}},
        {"tokenizer_config": {"added_tokens_decoder": {2: entry("<|im_end|>", rstrip=True), NEXT: entry("<a>")}}},
        {"tokenizer_config": {"additional_special_tokens": ["<b>", "<a>"]}},
        {"tokenizer_config": {"extra_special_tokens": ["<a>"], "pad_token": "<b>"}},
        {"tokenizer_config": {"extra_special_tokens": {"turn_token": "<a>"}, "chat_template": "{{ turn_token }}"}},
        {"tokenizer_config": {"eos_token": "<a>"}},
        {"special_tokens_map": {"additional_special_tokens": ["<a>", "<b>"]}},
        {"added_tokens": {"<a>": NEXT + 1, "<b>": NEXT}},
        {"added_tokens": {"<b>": NEXT}, "tokenizer_config": {"added_tokens_decoder": {NEXT: entry("<a>")}}},
    ],
)
def test_tokens_that_only_the_settings_declare(tmp_path, contents):
    text = "The <a> cat <b> sat<|im_end|> on"
    ours = tokenizer_in(write(tmp_path, **contents), "it")
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ids(ours, text) == expected and ours.id_of("<a>") in expected
    (saved := tmp_path / "saved").mkdir()
    ours.save(saved)
    assert transformers.AutoTokenizer.from_pretrained(saved).encode(text) == expected
    again = tokenizer_in(saved, "it")
    assert (again.fingerprint, again.named.items() >= ours.named.items()) == (ours.fingerprint, True)


def test_settings_that_add_nothing_keep_the_fingerprint(tmp_path):
    listed = {token["id"]: token for token in PLAIN.definition["added_tokens"]}
    settings = {"added_tokens_decoder": listed, "additional_special_tokens": ["<|im_end|>"], "pad_token": "[PAD]"}
    ours = tokenizer_in(write(tmp_path, tokenizer_config=settings | {"add_bos_token": False}), "it")
    assert (ours.fingerprint, ours.definition) == (PLAIN.fingerprint, PLAIN.definition)


@pytest.mark.parametrize(
    "declared,message",
    [
        ({NEXT + 5: entry("<a>")}, f"<a>.* {NEXT + 5}.* {NEXT}"),
        ({7: entry("<a>")}, f"<a>.* 7.* {NEXT}"),
        ({"first": entry("<a>")}, "added_tokens_decoder"),
        (["<a>"], "added_tokens_decoder"),
    ],
)
def test_a_token_that_cannot_have_its_declared_id_is_an_error(tmp_path, declared, message):
    with pytest.raises(UserError, match=message):
        tokenizer_in(write(tmp_path, tokenizer_config={"added_tokens_decoder": declared}), "it")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_tokenizer_trained_here_keeps_its_ids_beside_every_family(tmp_path, model_type):
    PLAIN.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    loaded = json.loads(theirs.backend_tokenizer.to_str())
    assert loaded["normalizer"] == PLAIN.definition["normalizer"] and len(theirs) == PLAIN.size
    assert loaded["pre_tokenizer"]["pretokenizers"][0] == PLAIN.definition["pre_tokenizer"]["pretokenizers"][0]
    assert all(theirs.encode(text) == ids(PLAIN, text) for text in [*TEXTS, HINDI, "<|im_start|>The cat"])


def test_a_result_gives_transformers_the_ids_that_its_base_would_not(tmp_path, capsys):
    folder, text = real_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False), "Steps:\n\n1. One\n    2. Two  3"
    (ours := tokenizer_in(folder, "it")).save(tmp_path)
    assert not capsys.readouterr().err
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) == ids(ours, text)
