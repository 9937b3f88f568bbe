"""The chat templates of real models, as TRL ships them."""

import importlib.util
import json
import re
from pathlib import Path

import tokenizers
from commands import sentences

from nanotrain.data.tokenizer import bpe
from nanotrain.data.tokenizer.tokenizer import Tokenizer

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(STOCK.glob("*.jinja"))}

_SPECIAL = re.compile(r"<[|\uff5c][^<>\s']+>|<\w+\|>|<\w+_of_\w+>|</?(?:assistant|s)>|\[/?[A-Z_]{4,}\]")


def tokenizer_for_all():
    """It has every template's special tokens. As in real models, <think> is a token but no special one."""
    trained = bpe.train_bpe([*sentences(100), *["a\n\nb"] * 100], 320)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(trained.definition))
    special = {token for source in SOURCES.values() for token in _SPECIAL.findall(source)}
    tokenizer.add_special_tokens(["<bos>", *sorted(special)])
    tokenizer.add_tokens(["<think>", "</think>"])
    return Tokenizer(tokenizer.to_str(), {"bos_token": "<bos>", "eos_token": "<|endoftext|>"}, "a test")
