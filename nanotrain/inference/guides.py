"""Forms that a completion can be kept to: one of some labels, or JSON that fits a schema."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import llguidance
import numpy as np
import torch

from nanotrain.common import UserError
from nanotrain.data import Tokenizer, schemas
from nanotrain.inference.grammar import Grammar

Tokens = tuple[int, ...]

_OBSCURE = {"NoExtension": "no value fits it", "oneOf": "the parts of a oneOf may overlap, so write anyOf"}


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
        """With a `key`, the answer is a JSON object that has the label under it."""
        self._key, self.rewrites = key, key is not None
        self._choices, self._path, self.top = choices, list[int](), len(choices.texts)
        self.only: torch.Tensor | None = choices.tokens

    @property
    def _following(self) -> list[int]:
        return self._choices.children.get(tuple(self._path), [])

    @property
    def text(self) -> str | None:
        return self._choices.texts.get(tuple(self._path))

    def finished(self, text: str) -> str:
        return (self.text or text) if self._key is None else json.dumps({self._key: self.text}, ensure_ascii=False)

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

    def __init__(self, matcher: llguidance.LLMatcher, grammar: Grammar, known_tokens: int) -> None:
        self._matcher, self._grammar, self._known_tokens, self.rewrites = (
            matcher,
            grammar,
            known_tokens,
            grammar.fills_in,
        )

    def finished(self, text: str) -> str:
        return self._grammar.finished(text)

    def _check(self) -> None:
        if problem := self._matcher.get_error():
            said = re.sub(r"^at \d+\(\d+\): |\n *\d+ \|.*|\n<state>.*", "", problem, flags=re.DOTALL)
            said = next(
                (plain for word, plain in _OBSCURE.items() if word in said),
                " ".join(said.split()).replace("error: ", ""),
            )
            raise UserError(f"the schema cannot be enforced: {said:.300}. Change that part of it.")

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
    """`trained` is the schema of the model's training responses."""

    def __init__(self, tokenizer: Tokenizer, stop: list[int], trained: schemas.Schema | None) -> None:
        self._size, self._trained = tokenizer.size, trained
        try:
            self._tokenizer = llguidance.LLTokenizer(json.dumps(tokenizer.definition), eos_token=stop)
        except ValueError as error:
            raise UserError(
                f"a schema cannot be used with the tokenizer of {tokenizer.origin}: {error!s:.200}."
            ) from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def guides(self, schema: dict[str, Any]) -> Callable[[], SchemaGuide]:
        try:
            grammar = Grammar(schema, self._trained)
        except (RecursionError, TypeError, ValueError):
            raise UserError("the schema is malformed, or refers to itself without end. Check it.") from None
        matcher = llguidance.LLMatcher(self._tokenizer, grammar.text, log_level=0)
        SchemaGuide(matcher, grammar, self._size).allowed()
        return lambda: SchemaGuide(matcher.deep_copy(), grammar, self._size)
