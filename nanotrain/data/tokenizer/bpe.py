"""Tokenizers for pretraining: a new byte-level BPE, or an existing one made fit for the model."""

import json
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from nanotrain.common import UserError, console
from nanotrain.data.tokenizer import bpe_worker
from nanotrain.data.tokenizer.tokenizer import Tokenizer, read_text, tokenizer_in

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the last two are for fine-tuning it to chat
SMALLEST_VOCABULARY = 256 + len(SPECIAL_TOKENS)


def _use_qwen_split(tokenizer: Any) -> None:
    """transformers 5 imposes NFC and this split on the tokenizer of any Qwen2 model, whatever tokenizer.json says."""
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Splits as Qwen does, so that one prepared folder serves every family."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(f"a vocabulary of {vocab_size} cannot hold every byte. Use {SMALLEST_VOCABULARY} or more.")
    tokenizer = tokenizers.Tokenizer(models.BPE())
    _use_qwen_split(tokenizer)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=console.is_live(),
    )
    try:
        return Tokenizer(bpe_worker.train(tokenizer, trainer, texts), {}, "the trained tokenizer")
    except subprocess.CalledProcessError as error:
        raise UserError(
            f"the process that trains the tokenizer ended with status {error.returncode}, as it may when memory "
            "runs out. Free some, or name an existing --tokenizer."
        ) from None


def _from_pair(vocab: Path, merges: Path) -> Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:  # tokenizers raises the bare class
        raise UserError(f"{vocab} and {merges} are not a BPE's vocabulary and merges ({error}).") from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if not {"<|endoftext|>", "</s>"} & tokenizer.get_vocab().keys():
        tokenizer.add_special_tokens(SPECIAL_TOKENS[:1])
        console.note(f"{vocab} has no end token, so {SPECIAL_TOKENS[0]} is added")
    return _completed(tokenizer_in(vocab.parent, str(vocab), tokenizer.to_str()))


def _is_byte_level_bpe(definition: dict[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps(definition["pre_tokenizer"]) and definition["model"]["type"] == "BPE"


def _completed(tokenizer: Tokenizer) -> Tokenizer:
    """A BPE drops the bytes that it has no token for, without a word; and without a decoder it prints nonsense."""
    definition = tokenizer.definition
    if not _is_byte_level_bpe(definition):
        return tokenizer
    vocab = definition["model"]["vocab"]
    never_in_utf8 = set("\u00c0\u00c1" + "".join(map(chr, range(0xF5, 0x100))))
    missing = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - never_in_utf8 - vocab.keys())
    if missing:
        console.note(f"{tokenizer.origin} has no token for {len(missing)} byte values, so they are added")
        vocab = vocab | {token["content"]: token["id"] for token in definition["added_tokens"]}
        vocab |= {byte: tokenizer.size + index for index, byte in enumerate(missing)}
    elif definition["decoder"]:
        return tokenizer
    completed = tokenizers.Tokenizer.from_str(
        json.dumps(definition | {"model": definition["model"] | {"vocab": vocab}})
    )
    completed.decoder = decoders.ByteLevel()
    return Tokenizer(completed.to_str(), tokenizer.named, tokenizer.origin, *tokenizer.templates)


def find_tokenizer(name: str, fetch: Callable[[str], Path]) -> Tokenizer:
    """A tokenizer.json, NAME or NAME-vocab.json of a pair with NAME-merges.txt, or a folder or Hub id to `fetch`."""
    stem = name.removesuffix("vocab.json").removesuffix("merges.txt")
    for prefix in () if Path(name).is_dir() else (stem, f"{stem}-"):
        if Path(prefix + "vocab.json").is_file():
            return _from_pair(Path(prefix + "vocab.json"), Path(prefix + "merges.txt"))
    if Path(name).is_file():
        return _completed(tokenizer_in(Path(name).parent, name, read_text(Path(name))))
    if name.endswith((".json", ".txt")):
        raise UserError(f"there is no tokenizer file {name}. Check the path.")
    folder = fetch(name)
    if not (folder / "tokenizer.json").is_file() and (folder / "vocab.json").is_file():
        return _from_pair(folder / "vocab.json", folder / "merges.txt")
    return _completed(tokenizer_in(folder, name))


def for_qwen2(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer as transformers will load it beside a Qwen2 model."""
    if not _is_byte_level_bpe(tokenizer.definition):
        raise UserError(
            f"{tokenizer.origin} is no byte-level BPE, and transformers loads nothing else beside a Qwen2 model. "
            "Use another tokenizer, or a Llama shape."
        )
    changed = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.definition))
    _use_qwen_split(changed)
    definition = json.loads(changed.to_str())
    definition["model"]["ignore_merges"] = False
    if QWEN_SPLIT in str(tokenizer.definition["pre_tokenizer"]).replace("\\\\", "\\") and (
        definition["normalizer"] == tokenizer.definition["normalizer"]
    ):
        return tokenizer
    return Tokenizer(json.dumps(definition), tokenizer.named, tokenizer.origin, *tokenizer.templates)
