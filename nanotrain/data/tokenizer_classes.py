"""Finds where transformers 5 gives other ids than tokenizer.json.

A tokenizer class such as GPT2Tokenizer keeps the file's vocabulary and merges, and puts its own normalizer and
pre-tokenizer around them. The classes of the families that nanotrain trains are restated here.
"""

import json
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_SPLIT = QWEN_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_QWEN_SPLITS = {"Qwen2Tokenizer": QWEN_SPLIT, "Qwen3_5Tokenizer": QWEN3_5_SPLIT}
_WITH_BYTE_FALLBACK = ("LlamaTokenizer", "GemmaTokenizer")
_CLASSES = ("GPT2Tokenizer", "CodeGenTokenizer", "GPTNeoXTokenizer", *_QWEN_SPLITS, *_WITH_BYTE_FALLBACK)
_IMPOSED_BY_MODEL_TYPE = {  # whatever the settings say
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "granite", "granitemoehybrid", "olmo2", "olmo3", "phi3")),
}
_CLASS_BY_MODEL_TYPE = {  # where the settings name none
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "phi": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
_PROBES = (
    "The cat sat on the mat.",
    " The cat",
    "In 2024, 1234567 of 10.5%",
    "Steps:\n\n1. One\n    2. Two  3",
    "It's so, I'LL say, don't",
    'def f(x):\n\treturn {"a_b": x.y}  # (ok)...\r\n\n',
    "caf\u00e9 cafe\u0301 \ufb01 \u00bd",
    "\u4e2d\u6587\u3002 \u0627\u0631\u062f\u0648 \u0939\u093f\u0902\u0926\u0940 \U0001f600",
)


def rebuilding_class(definition: dict[str, Any], config: dict[str, Any], model_config: dict[str, Any]) -> str | None:
    """The class that AutoTokenizer chooses, or None where it takes tokenizer.json as it is."""
    model_type = str(model_config.get("model_type"))
    if model_type in _IMPOSED_BY_MODEL_TYPE:
        return _IMPOSED_BY_MODEL_TYPE[model_type]
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared).removesuffix("Fast") if declared else _CLASS_BY_MODEL_TYPE.get(model_type)
    if name == "LlamaTokenizer" and '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]]):
        return None
    return name if name in _CLASSES else None


def _rebuilt(name: str, definition: dict[str, Any], config: dict[str, Any]) -> tokenizers.Tokenizer:
    is_llama, falls_back = name == "LlamaTokenizer", name in _WITH_BYTE_FALLBACK
    model = {"type": "BPE", "vocab": definition["model"]["vocab"], "merges": definition["model"]["merges"]}
    model |= {"byte_fallback": falls_back, "fuse_unk": falls_back}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": model, "normalizer": None}))
    prefix_space = bool(config.get("add_prefix_space", is_llama))
    if is_llama:
        scheme = "never" if not prefix_space else "always" if config.get("legacy") else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif name == "GemmaTokenizer":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif name in _QWEN_SPLITS:
        split = pre_tokenizers.Split(Regex(_QWEN_SPLITS[name]), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    if name in (*_QWEN_SPLITS, "GPTNeoXTokenizer"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _pieces(tokenizer: tokenizers.Tokenizer, text: str) -> list[str]:
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    if not tokenizer.pre_tokenizer:
        return [text]
    return [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def differing_text(
    name: str, ours: tokenizers.Tokenizer, definition: dict[str, Any], config: dict[str, Any], kept: Collection[str]
) -> str | None:
    """A text to which the class `name` gives other ids than `ours` does. It keeps the added tokens in `kept`."""
    model, is_llama = definition["model"], name == "LlamaTokenizer"
    if model["type"] != "BPE":
        return _PROBES[0]
    added = [token["content"] for token in definition["added_tokens"]]
    if lost := [token for token in added if token not in kept]:
        return str(lost[0])

    # Loading a large vocabulary again takes a second, which is not needed where both split text alike.
    steps = _rebuilt(name, definition | {"model": {"vocab": {}, "merges": []}, "added_tokens": []}, config)
    same_model = not model["ignore_merges"] and not model["end_of_word_suffix"]
    same_model = same_model and model["byte_fallback"] == (name in _WITH_BYTE_FALLBACK)
    if same_model and not is_llama and all(_pieces(steps, text) == _pieces(ours, text) for text in _PROBES):
        return None

    theirs = _rebuilt(name, definition, config)
    for text in [*_PROBES, *(f"{token}The cat" for token in added[-3:])]:
        if theirs.encode(text, add_special_tokens=False).ids != ours.encode(text, add_special_tokens=False).ids:
            return text
    return None
