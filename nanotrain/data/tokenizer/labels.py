"""A classifier's tokenizer, in which each label is one token."""

import json
from collections.abc import Sequence

from tokenizers.pre_tokenizers import ByteLevel

from nanotrain.common import UserError
from nanotrain.data.tokenizer.tokenizer import Tokenizer

ASK = "<|label|>"  # the special token that a label follows
_BYTES = ByteLevel(add_prefix_space=False, use_regex=False)


def _spelling(tokenizer: Tokenizer, label: str) -> str:
    """As the vocabulary would have it."""
    if "ByteLevel" in json.dumps(tokenizer.definition["decoder"]):
        return "".join(piece for piece, _ in _BYTES.pre_tokenize_str(label))
    return label.replace(" ", "▁")


def label_id(tokenizer: Tokenizer, label: str) -> int | None:
    id_ = None if label in tokenizer.special else tokenizer.id_of(_spelling(tokenizer, label))
    return id_ if id_ is not None and tokenizer.decode([id_]) == label else None


def with_labels(tokenizer: Tokenizer, labels: Sequence[str], template: str) -> Tokenizer:
    """No merge leads to a new token, so text keeps its ids. An added token would be found inside of words."""
    model, added = tokenizer.definition["model"], tokenizer.definition["added_tokens"]
    if model["type"] != "BPE":
        raise UserError(f"--classify needs a BPE tokenizer, and {tokenizer.origin} has none. Choose another --model.")
    vocab = model["vocab"] | {token["content"]: token["id"] for token in added}
    new = dict.fromkeys(
        token for token in (ASK, *(_spelling(tokenizer, text) for text in labels)) if token not in vocab
    )
    vocab |= {token: id_ for id_, token in enumerate(new, max(vocab.values()) + 1)}
    if ASK in new:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [*added, {"id": vocab[ASK], "content": ASK, "special": True, **flags}]
    definition = json.dumps(tokenizer.definition | {"model": model | {"vocab": vocab}, "added_tokens": added})
    result = Tokenizer(definition, dict(tokenizer.named), tokenizer.origin, template)
    if unfit := next((label for label in labels if label_id(result, label) is None), None):
        raise UserError(f"{tokenizer.origin} cannot have the label {unfit!r} as a token. Rename it.")
    return result
