"""Small tokenizers built the way those of real families are."""

import tokenizers
from commands import sentences
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from nanotrain.data import bpe
from nanotrain.data.tokenizer import Tokenizer


def _with_begin(tokenizer, begin):
    special = [(begin, tokenizer.token_to_id(begin))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{begin} $A", special_tokens=special)


def byte_level(special=(), begin=None, end="<|endoftext|>"):
    tokenizer = tokenizers.Tokenizer.from_str(bpe.train_bpe(sentences(100), 320)._opening.to_str())
    tokenizer.add_special_tokens(list(special))
    if begin:
        _with_begin(tokenizer, begin)
    return Tokenizer(tokenizer.to_str(), {"bos_token": begin, "eos_token": end}, "a test")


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
