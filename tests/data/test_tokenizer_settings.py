"""The files beside tokenizer.json, against what transformers makes of them."""

import json

import pytest
import tokenizers
import transformers
from commands import sentences
from shared_data import real_model
from tokenizer_kinds import byte_level, gemma_like, sentencepiece_like, split_by
from tokenizers import decoders, models, pre_tokenizers, trainers

from nanotrain.common import UserError
from nanotrain.data.tokenizer import tokenizer_in
from nanotrain.data.tokenizer_classes import QWEN3_5_SPLIT, rebuilding_class
from nanotrain.model.families import FAMILIES
from nanotrain.model.families.wrappers import WRAPPERS

PLAIN = byte_level()
NEXT = PLAIN.size
TEXTS = ["The cat sat.", " The cat", "In 2024 or 1234567", "Steps:\n\n1. a\n    2. b", "cafe\u0301", "x.y(z)...\n\n"]
HINDI = "\u0939\u093f\u0902\u0926\u0940"  # whose vowels are marks, which only Qwen3.5 keeps in their word


def gpt2_like():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*sentences(20), *TEXTS], trainer)
    return json.loads(tokenizer.to_str())


GPT2 = gpt2_like()
DEFINITIONS = {
    "gpt2": GPT2,
    "qwen": GPT2 | {key: PLAIN.definition[key] for key in ("normalizer", "pre_tokenizer")},
    "qwen3_5": split_by(QWEN3_5_SPLIT, [HINDI], nfc=True).definition,
    "gemma": gemma_like(TEXTS).definition,
    "prepend": sentencepiece_like("prepend").definition,
    "metaspace": sentencepiece_like("metaspace").definition,
}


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
        ({NEXT + 5: entry("<a>")}, f"the id {NEXT + 5}, but .* gets {NEXT}"),
        ({7: entry("<a>")}, f"the id 7, but .* gets {NEXT}"),
        ({"first": entry("<a>")}, "should pair ids with tokens"),
        (["<a>"], "should pair ids with tokens"),
    ],
)
def test_a_token_that_cannot_have_its_declared_id_is_an_error(tmp_path, declared, message):
    with pytest.raises(UserError, match=message):
        tokenizer_in(write(tmp_path, tokenizer_config={"added_tokens_decoder": declared}), "it")


def is_rebuilt_differently(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*TEXTS, HINDI] + [f"{token.content}The cat" for token in file.get_added_tokens_decoder().values()]
    plain = {"add_special_tokens": False}
    return any(theirs.encode(text, **plain) != file.encode(text, **plain).ids for text in texts)


@pytest.mark.parametrize(
    "kind,model_type,settings,differs",
    [
        ("gpt2", "qwen2", {}, True),
        ("qwen", "qwen2", {}, False),
        ("gpt2", "qwen3", {}, False),
        ("gpt2", "qwen3", {"tokenizer_class": None}, True),
        ("gpt2", "gpt_neox", {"tokenizer_class": None}, True),
        ("gpt2", "phi", {"tokenizer_class": "CodeGenTokenizer"}, False),
        ("qwen", "phi", {"tokenizer_class": None}, True),
        ("qwen", "llama", {"tokenizer_class": None}, False),
        ("qwen", "llama", {"tokenizer_class": "GPT2TokenizerFast"}, True),
        ("qwen", "mistral", {"tokenizer_class": "GPT2Tokenizer"}, False),
        ("qwen", "llama", {"tokenizer_class": "LlamaTokenizerFast"}, False),
        ("gpt2", "llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, True),
        ("qwen", "llama", {"tokenizer_class": "Qwen2Tokenizer"}, False),
        ("prepend", "llama", {"tokenizer_class": "LlamaTokenizer"}, True),
        ("prepend", "mistral", {"tokenizer_class": "LlamaTokenizer"}, False),
        ("metaspace", "llama", {"tokenizer_class": "LlamaTokenizer"}, False),
        ("metaspace", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}, True),
        ("metaspace", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, True),
        ("qwen3_5", "qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}, False),
        ("qwen3_5", "qwen3_5_text", {"tokenizer_class": "Qwen2Tokenizer"}, True),
        ("qwen3_5", "qwen3_5_text", {"tokenizer_class": None}, False),
        ("gpt2", "qwen3_5", {}, True),
        ("gemma", "gemma3", {"tokenizer_class": "GemmaTokenizer"}, False),
        ("gemma", "gemma4", {"tokenizer_class": "GemmaTokenizer"}, False),
        ("metaspace", "gemma2", {"tokenizer_class": None}, True),
        ("metaspace", "gemma4_text", {"tokenizer_class": None}, False),
        ("prepend", "phi3", {"tokenizer_class": "LlamaTokenizer"}, False),
        ("qwen", "olmo2", {"tokenizer_class": "GPT2Tokenizer"}, False),
        ("qwen", "smollm3", {"tokenizer_class": "GPT2Tokenizer"}, True),
    ],
)
def test_a_class_that_gives_other_ids_is_named(tmp_path, capsys, kind, model_type, settings, differs):
    end = (
        {"eos_token": "</s>"} if kind in ("prepend", "metaspace") else {"eos_token": "<eos>"} if kind == "gemma" else {}
    )
    write(tmp_path, DEFINITIONS[kind], tokenizer_config=settings | end, config={"model_type": model_type})
    tokenizer_in(tmp_path, "it")
    assert ("other ids than its tokenizer.json" in capsys.readouterr().err) == differs
    assert is_rebuilt_differently(tmp_path) == differs


@pytest.mark.parametrize("model_type", [*FAMILIES, *WRAPPERS])
def test_the_class_is_the_one_that_autotokenizer_chooses(tmp_path, model_type):
    for declared in (None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "GemmaTokenizerFast", "LlamaTokenizer"):
        settings, config = {"tokenizer_class": declared}, {"model_type": model_type}
        theirs = transformers.AutoTokenizer.from_pretrained(write(tmp_path, tokenizer_config=settings, config=config))
        assert (rebuilding_class(PLAIN.definition, settings, config) or "TokenizersBackend") == type(theirs).__name__


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_tokenizer_trained_here_keeps_its_ids_beside_every_family(tmp_path, model_type):
    PLAIN.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    loaded = json.loads(theirs.backend_tokenizer.to_str())
    assert loaded["normalizer"] == PLAIN.definition["normalizer"] and len(theirs) == PLAIN.size
    assert loaded["pre_tokenizer"]["pretokenizers"][0] == PLAIN.definition["pre_tokenizer"]["pretokenizers"][0]
    assert all(theirs.encode(text) == ids(PLAIN, text) for text in [*TEXTS, HINDI, "<|im_start|>The cat"])


def test_a_class_loses_the_added_tokens_that_the_settings_leave_out(tmp_path, capsys):
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {0: entry("<|endoftext|>")}}
    tokenizer_in(write(tmp_path, tokenizer_config=settings), "it")
    assert "gives '<|im_start|>' other ids" in capsys.readouterr().err and is_rebuilt_differently(tmp_path)


@pytest.mark.parametrize(
    "name,differs",
    [
        ("EleutherAI/pythia-70m", False),
        ("openai-community/gpt2", False),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),  # GPT2Tokenizer does not split before digits
    ],
)
def test_the_verdict_on_real_tokenizers(capsys, name, differs):
    folder = real_model(name, weights=False)
    tokenizer_in(folder, name)
    assert ("other ids" in capsys.readouterr().err) == differs == is_rebuilt_differently(folder)
