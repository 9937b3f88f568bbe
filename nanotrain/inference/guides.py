"""Forms that a completion can be kept to: one of some labels, or JSON that fits a schema."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import llguidance
import numpy as np
import torch

from nanotrain.common import UserError
from nanotrain.data import Tokenizer, schemas

Tokens = tuple[int, ...]

_ANY_SPACING = {"whitespace_pattern": r"[ \t]?|\n[ \t]{0,24}"}  # bounded, or a model may write spaces for ever


class Choices:
    """A trie of answers."""

    def __init__(self, texts: Sequence[str], tokens: Sequence[Sequence[int]]) -> None:
        """Each one's tokens include its end token."""
        self.texts = dict(zip(map(tuple, reversed(tokens)), reversed(texts), strict=True))
        self.longest = max(map(len, tokens))
        children: dict[Tokens, set[int]] = defaultdict(set)
        for whole in self.texts:
            for length, token in enumerate(whole):
                children[whole[:length]].add(token)
        self.children = {prefix: sorted(following) for prefix, following in children.items()}
        self.tokens = torch.tensor(sorted(set().union(*children.values())))


class LabelGuide:
    """Walks down the trie. The model is asked only where that forks."""

    def __init__(self, choices: Choices, key: str | None = None) -> None:
        """A server puts the label into a JSON object under `key`."""
        self.key = key
        self._choices, self._path, self.top = choices, list[int](), len(choices.texts)
        self.only: torch.Tensor | None = choices.tokens

    @property
    def _following(self) -> list[int]:
        return self._choices.children.get(tuple(self._path), [])

    @property
    def text(self) -> str | None:
        return self._choices.texts.get(tuple(self._path))

    def allowed(self) -> np.ndarray:
        return np.array(self._following)

    def take(self, token: int) -> tuple[list[int], bool]:
        self._path.append(token)
        taken = len(self._path)
        while len(self._following) == 1:
            self._path += self._following
        return self._path[taken:], not self._following


class SchemaGuide:
    top = 0
    only: torch.Tensor | None = None

    def __init__(self, matcher: llguidance.LLMatcher, known_tokens: int) -> None:
        self._matcher, self._known_tokens = matcher, known_tokens

    def _check(self) -> None:
        if problem := self._matcher.get_error():
            raise UserError(f"the schema cannot be enforced: {problem.splitlines()[0]:.300}. Change that part of it.")

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return np.flatnonzero(mask[: self._known_tokens] > 0)

    def take(self, token: int) -> tuple[list[int], bool]:
        self._matcher.consume_token(token)
        self._matcher.consume_tokens(forced := self._matcher.compute_ff_tokens())
        self._check()
        return forced, self._matcher.is_stopped()


class Grammars:
    """`trained` is the schema of the model's training responses, whose spacing and order of keys others then get."""

    def __init__(self, tokenizer: Tokenizer, stop: list[int], trained: schemas.Schema | None) -> None:
        self._size, self._trained = tokenizer.size, trained or {}
        try:
            self._tokenizer = llguidance.LLTokenizer(json.dumps(tokenizer.definition), eos_token=stop)
        except ValueError as error:
            raise UserError(
                f"a schema cannot be used with the tokenizer of {tokenizer.origin}: {error!s:.200}."
            ) from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def guides(self, schema: dict[str, Any]) -> Callable[[], SchemaGuide]:
        options: dict[str, Any] = dict(_ANY_SPACING)
        if separators := self._trained.get(schemas.SEPARATORS):  # fixed ones can be forced
            options = dict(
                zip(("item_separator", "key_separator"), separators, strict=False), whitespace_flexible=False
            )
        options["json_allow_general_unicode_escapes"] = True
        schema = schemas.in_trained_order(schemas.with_real_dates(schema), self._trained) | {"x-guidance": options}
        grammar = f'start: " "? answer\nanswer: %json {json.dumps(schema)}'  # some tokenizers begin a text with a space
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        SchemaGuide(matcher, self._size).allowed()
        return lambda: SchemaGuide(matcher.deep_copy(), self._size)
