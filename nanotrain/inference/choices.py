"""Finds which of some given answers is the likeliest.

Their tokens form a trie under the prompt. No answer is likelier than its start, so a branch is left unscored once it
can change neither the winner nor the digits of its probability.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nanotrain.inference.engine import Branch
from nanotrain.inference.sampling import check_finite

DIGITS = 4
_NEGLIGIBLE = 0.5 * 10**-DIGITS  # of the winner's probability, for all unscored branches together

Tokens = tuple[int, ...]


class Choices:
    def __init__(self, texts: Sequence[str], tokens: Sequence[Sequence[int]]) -> None:
        """Each one's tokens include its end token."""
        self.texts = dict(zip(map(tuple, reversed(tokens)), reversed(texts), strict=True))
        self.longest = max(map(len, tokens))
        children: dict[Tokens, set[int]] = defaultdict(set)
        for whole in self.texts:
            for length, token in enumerate(whole):
                children[whole[:length]].add(token)
        self.children = {start: sorted(following) for start, following in children.items()}


class _Unscored(NamedTuple):
    log_prob: float
    branch: Branch
    token: int


class Choice:
    """A request for the engine."""

    branches = True

    def __init__(self, prompt: list[int], choices: Choices) -> None:
        self.prompt, self.most_tokens, self._choices = prompt, len(choices.children), choices
        self._asked: dict[Tokens, float] = {(): 0.0}  # log-probabilities, here and below
        self._whole: dict[Tokens, float] = {}
        self._unscored: list[_Unscored] = []

    @property
    def winner(self) -> tuple[str, float]:
        """Its text, and its share of all choices' probability."""
        tokens = max(self._whole, key=self._whole.__getitem__)
        total = sum(math.exp(log_prob - self._whole[tokens]) for log_prob in self._whole.values())
        return self._choices.texts[tokens], round(1 / total, DIGITS)

    def _worth_scoring(self) -> int:
        """How many of the unscored, which are in rising order, at their end."""
        if not self._whole:
            return 1
        relative = np.array([branch.log_prob for branch in self._unscored]) - max(self._whole.values())
        return int((np.exp(relative.clip(max=0)).cumsum() > _NEGLIGIBLE).sum())

    def advance(self, branch: Branch, logits: Tensor) -> list[tuple[Branch, int]]:
        total, children = float(logits.logsumexp(0)), self._choices.children[branch.tokens]
        check_finite(total)
        so_far = self._asked.pop(branch.tokens)
        for token, logit in zip(children, logits.numpy()[children].tolist(), strict=True):
            tokens, log_prob = (*branch.tokens, token), so_far + logit - total
            if tokens in self._choices.texts:
                self._whole[tokens] = log_prob
            if tokens in self._choices.children:
                self._unscored.append(_Unscored(log_prob, branch, token))
        if self._asked:
            return []
        self._unscored.sort(key=lambda unscored: unscored.log_prob)
        chosen = [self._unscored.pop() for _ in range(self._worth_scoring())]
        self._asked = {(*start.tokens, token): log_prob for log_prob, start, token in chosen}
        if not chosen:
            self._unscored.clear()  # it holds paths, and the request outlives its work
        return [(start, token) for _, start, token in chosen]
