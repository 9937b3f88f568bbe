"""The model to pretrain and its tokenizer, from --model, --tokenizer and --vocab-size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, did_you_mean, files
from nanotrain.config import recipes, settings
from nanotrain.data import Source, Tokenizer
from nanotrain.data.corpus.corpus import Corpus, tokenizer_of_token_files
from nanotrain.data.tokenizer import bpe
from nanotrain.formats.hf import config_keys, hub, pretrained
from nanotrain.formats.hf.spec import Spec, parse_spec
from nanotrain.model.families import WRAPPERS

_OTHER_KEYS = (
    *("model_type", "rope_scaling", "rope_parameters", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("architectures", "attention_dropout", "bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "use_cache"),
    "layer_types",
)


@dataclass(frozen=True)
class Shape:
    spec: Spec
    start: pretrained.Pretrained | None  # whose weights training goes on from
    given_tokenizer: Tokenizer | None

    def tokenizer(self, corpus: Corpus, sources: Sequence[Source]) -> Tokenizer:
        if not self.given_tokenizer:
            return corpus.trained_tokenizer(sources, self.spec.config.vocab_size)
        corpus.keep(self.given_tokenizer)
        return self.given_tokenizer


def _new_spec(raw: dict[str, Any], origin: str) -> Spec:
    """Where a Qwen shape names no key heads, transformers would assume 32, whatever the number of query heads."""
    if str(raw.get("model_type")) in WRAPPERS:
        console.note(f"{origin} is multimodal, and only its text decoder is built")
        raw = parse_spec(raw, origin).json
    heads = {"num_key_value_heads": raw.get("num_attention_heads")} if "qwen" in str(raw.get("model_type")) else {}
    return parse_spec(heads | raw, origin)


def recipe_shape(name: str) -> Spec:
    table = recipes.read(name).get("model")
    if not isinstance(table, dict):
        raise UserError(f"the recipe {name} has no [model] table, so it gives no shape to pretrain.")
    spec = _new_spec(table, f"the [model] of {name}")
    known = list(dict.fromkeys([*spec.family.keys, *sorted(config_keys.read_by(spec.family)), *_OTHER_KEYS]))
    for key in table.keys() - set(known):
        cure = did_you_mean(key, known) or f"Its keys are: {', '.join(known)}."
        if key.replace("-", "_") in settings.Pretrain.flags():
            cure = "It is a flag: move it above the line [model]."
        raise UserError(f"the [model] of {name} has the unknown key '{key:.60}'. {cure}")
    return spec


def config_shape(name: str) -> Spec:
    raw = files.read_json(Path(name))
    spec = _new_spec(raw, name)
    for key in raw.keys() - {*config_keys.known(spec.family), *_OTHER_KEYS, "text_config"}:
        if hint := did_you_mean(key, spec.family.keys.keys() - raw.keys(), cutoff=0.85):
            raise UserError(f"{name} has the key '{key:.60}', which would not be used. {hint} Rename or remove it.")
    return spec


def _fit_for_qwen2(tokenizer: Tokenizer, sources: Sequence[Source]) -> Tokenizer:
    adapted = bpe.for_qwen2(tokenizer)
    if adapted is not tokenizer:
        problem = f"beside a Qwen2 model, transformers splits text Qwen's way, which {tokenizer.origin} does not"
        if any(source.holds_tokens for source in sources):
            raise UserError(f"{problem}. Prepare the text with --model qwen2-19m, or pretrain a Llama shape.")
        console.note(f"{problem}; its vocabulary is kept and its split becomes Qwen's")
    return adapted


def _with_vocabulary(spec: Spec, size: int) -> Spec:
    tables = [name for name, key in spec.family.keys.items() if key.options in ("vocab_size", "layer_vocab_size")]
    return spec.changed(**dict.fromkeys(tables, size))


def from_scratch(
    spec: Spec, sources: Sequence[Source], tokenizer_name: str | None, vocab_size: int | None, may_grow: bool
) -> Shape:
    if tokenizer_name:
        tokenizer: Tokenizer | None = bpe.find_tokenizer(tokenizer_name, lambda name: hub.fetch(name, weights=False))
    else:
        tokenizer = tokenizer_of_token_files(sources)
    if not tokenizer:
        return Shape(_with_vocabulary(spec, vocab_size or spec.config.vocab_size), None, None)
    if spec.model_type == "qwen2":
        tokenizer = _fit_for_qwen2(tokenizer, sources)
    size = vocab_size or tokenizer.size
    if size < tokenizer.size and not may_grow:
        raise UserError(f"--vocab-size {size:,} cannot hold the {tokenizer.size:,} tokens of {tokenizer.origin}.")
    if size > tokenizer.size:
        console.note(f"{tokenizer.origin} has {tokenizer.size:,} tokens, so the rest of the {size:,} are never seen")
    return Shape(_with_vocabulary(spec, max(size, tokenizer.size)), None, tokenizer)


def from_weights(start: pretrained.Pretrained, changes_tokenizer: bool) -> Shape:
    if start.adapter:
        raise UserError(f"{start.name} is an adapter. Merge it first, with `nanotrain export --merge`.")
    if changes_tokenizer:
        raise UserError(f"{start.name} was trained with its own tokenizer. Leave out --tokenizer and --vocab-size.")
    return Shape(start.spec, start, start.tokenizer)
