"""The model to pretrain and its tokenizer, from --model, --tokenizer and --vocab-size."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanotrain import console, recipes
from nanotrain.data import bpe
from nanotrain.data.corpus import Corpus, tokenizer_of_token_files
from nanotrain.data.sources import Source, check_has_columns
from nanotrain.data.tokenizer import Tokenizer
from nanotrain.errors import UserError
from nanotrain.files import read_json
from nanotrain.jobs.pretrained import Pretrained
from nanotrain.model.spec import Spec, parse_spec
from nanotrain.settings import Prepare, Pretrain

_USUAL_SHAPE = "python-stdlib"
_OTHER_KEYS = (
    *("model_type", "rope_scaling", "rope_parameters", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("architectures", "attention_dropout", "bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "use_cache"),
)


def _from_scratch(raw: dict[str, Any], origin: str) -> Spec:
    """Where a Qwen shape names no key heads, transformers would assume 32, whatever the number of query heads."""
    heads = {"num_key_value_heads": raw.get("num_attention_heads")} if "qwen" in str(raw.get("model_type")) else {}
    return parse_spec(heads | raw, origin)


def recipe_shape(name: str) -> Spec:
    table = recipes.read(name).get("model")
    if not isinstance(table, dict):
        raise UserError(f"the recipe {name} has no [model] table, so it gives no shape to pretrain.")
    spec = _from_scratch(table, f"the [model] of {name}")
    known = [*spec.family.keys, *_OTHER_KEYS]
    for key in table.keys() - set(known):
        close = difflib.get_close_matches(key, known, 1)
        cure = f"Did you mean {close[0]}?" if close else f"Its keys are: {', '.join(known)}."
        if key.replace("-", "_") in Pretrain.__dataclass_fields__:
            cure = "It is a flag: move it above the line [model]."
        raise UserError(f"the [model] of {name} has the unknown key '{key:.60}'. {cure}")
    return spec


@dataclass
class Shape:
    spec: Spec
    start: Pretrained | None  # whose weights training goes on from
    given_tokenizer: Tokenizer | None

    def tokenizer(self, corpus: Corpus, sources: Sequence[Source]) -> Tokenizer:
        if not self.given_tokenizer:
            return corpus.trained_tokenizer(sources, self.spec.config.vocab_size)
        corpus.keep(self.given_tokenizer)
        return self.given_tokenizer


def _fit_for_qwen2(tokenizer: Tokenizer, sources: Sequence[Source]) -> Tokenizer:
    adapted = bpe.for_qwen2(tokenizer)
    if adapted is not tokenizer:
        problem = f"beside a Qwen2 model, transformers splits text Qwen's way, which {tokenizer.origin} does not"
        if any(source.holds_tokens for source in sources):
            raise UserError(f"{problem}. Prepare the text with --model qwen2-19m, or pretrain a Llama shape.")
        console.note(f"{problem}; its vocabulary is kept and its split becomes Qwen's")
    return adapted


def _config_shape(name: str) -> Spec:
    raw = read_json(Path(name))
    spec = _from_scratch(raw, name)
    for key in raw.keys() - {*spec.family.keys, *_OTHER_KEYS}:
        if close := difflib.get_close_matches(key, spec.family.keys.keys() - raw.keys(), 1, 0.85):
            console.say(f"warning: {name} has the key '{key:.60}', which is not used. Did you mean {close[0]}?")
    return spec


def _is_recipe(settings: Prepare) -> bool:
    name = settings.model or _USUAL_SHAPE
    return name == settings.recipe or name in recipes.built_in() or name.endswith(".toml")


def is_shape(settings: Prepare) -> bool:
    """Whether --model names a shape to train from scratch, rather than weights."""
    return _is_recipe(settings) or os.path.isfile(str(settings.model)) or str(settings.model).endswith(".json")


def find_shape(settings: Prepare, sources: Sequence[Source]) -> Shape:
    check_has_columns(sources, settings.text_column)
    name = settings.model or _USUAL_SHAPE
    if is_shape(settings):
        spec = recipe_shape(name) if _is_recipe(settings) else _config_shape(name)
    else:
        start = Pretrained(name, getattr(settings, "revision", None))
        if start.adapter:
            raise UserError(f"{name} is an adapter. Merge it first, with `nanotrain export --merge`.")
        if settings.tokenizer or settings.vocab_size:
            raise UserError(f"{name} was trained with its own tokenizer. Leave out --tokenizer and --vocab-size.")
        return Shape(start.spec, start, start.tokenizer)

    tokenizer = bpe.find_tokenizer(settings.tokenizer) if settings.tokenizer else tokenizer_of_token_files(sources)
    if tokenizer and spec.model_type == "qwen2":
        tokenizer = _fit_for_qwen2(tokenizer, sources)
    size = settings.vocab_size or spec.config.vocab_size
    if tokenizer and (tokenizer.size > size or not settings.vocab_size):
        if settings.vocab_size and "vocab_size" not in settings.from_recipe:
            raise UserError(f"--vocab-size {size:,} cannot hold the {tokenizer.size:,} tokens of {tokenizer.origin}.")
        size = tokenizer.size
    if tokenizer and tokenizer.size < size:
        console.note(f"{tokenizer.origin} has {tokenizer.size:,} tokens, so the rest of the {size:,} are never seen")
    return Shape(spec.changed(vocab_size=size), None, tokenizer)
