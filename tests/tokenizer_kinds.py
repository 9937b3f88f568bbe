"""Small tokenizers built the way those of real families are."""

import json

import tokenizers
from commands import sentences
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from nanotrain.data.tokenizer import bpe
from nanotrain.data.tokenizer.tokenizer import Tokenizer


def _with_begin(tokenizer, begin):
    special = [(begin, tokenizer.token_to_id(begin))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{begin} $A", special_tokens=special)


def byte_level(special=(), begin=None, end="<|endoftext|>"):
    tokenizer = tokenizers.Tokenizer.from_str(bpe.train_bpe(sentences(100), 320)._opening.to_str())
    tokenizer.add_special_tokens(list(special))
    if begin:
        _with_begin(tokenizer, begin)
    return Tokenizer(tokenizer.to_str(), {"bos_token": begin, "eos_token": end}, "a test")


def split_by(pattern, texts, removed=False, nfc=False, ignore_merges=False, trained_on_words=True):
    """A byte-level BPE. Unless `trained_on_words`, its merges cross every boundary, so that any other split shows."""
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "removed" if removed else "isolated", invert=removed)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splitting = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting if trained_on_words else as_bytes, decoders.ByteLevel()
    tokenizer.normalizer = normalizers.NFC() if nfc else None
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = splitting
    return Tokenizer(tokenizer.to_str(), {"eos_token": "<|endoftext|>"}, "a test")


def gemma_like(texts):
    """No space in front of the text, and runs of spaces and of newlines among the added tokens."""
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("▁▁+|▁?[^▁\n]+"), "isolated")
    as_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(special_tokens=as_bytes, show_progress=False)
    tokenizer.train_from_iterator([*sentences(20), *texts, "a  b"], trainer)
    definition = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in ("▁▁", "\n\n")])
    tokenizer.add_special_tokens(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"])
    _with_begin(tokenizer, "<bos>")
    return Tokenizer(tokenizer.to_str(), {"bos_token": "<bos>", "eos_token": "<eos>"}, "a test")


def sentencepiece_like(kind, special=()):
    """Llama 2's and Mistral's: a begin token, and a space put in front of the text by one of two means."""
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    as_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer.train_from_iterator(sentences(100), trainers.BpeTrainer(special_tokens=as_bytes, show_progress=False))
    tokenizer = tokenizers.Tokenizer(tokenizer.model)
    if kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    _with_begin(tokenizer, "<s>")
    return Tokenizer(tokenizer.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}, "a test")
