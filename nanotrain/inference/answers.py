"""Answers any number of prompts, in order and in bounded memory: freely, or with the likeliest of some choices."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from nanotrain.common import UserError
from nanotrain.data.chat.fields import Conversation
from nanotrain.inference.engine import Branch, Engine
from nanotrain.inference.generator import Generator, shown
from nanotrain.inference.sampling import Completion, Sampler, check_finite

T = TypeVar("T")

# Rounding depends on what shares a pass. So prompts go to the engine in fixed blocks, and a job that goes on at the
# start of a block gives the bits that it would have given anyway.
BLOCK_ROWS = 256
DIGITS = 4  # of a choice's probability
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
        self.children = {prefix: sorted(following) for prefix, following in children.items()}


class _Unscored(NamedTuple):
    log_prob: float
    branch: Branch
    token: int


class Choice:
    """A request for the engine, which finds the likeliest of the choices.

    Their tokens form a trie under the prompt. No answer is likelier than its prefix, so a branch is left unscored once
    it can change neither the winner nor the digits of its probability.
    """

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
        self._asked = {(*parent.tokens, token): log_prob for log_prob, parent, token in chosen}
        if not chosen:
            self._unscored.clear()  # it holds paths, and the request outlives its work
        return [(parent, token) for _, parent, token in chosen]


class Answer(NamedTuple):
    text: str | None  # None where there is a problem
    is_cut: bool = False
    probability: float | None = None  # among the choices
    problem: str | None = None  # it begins with the row's place


def blocks(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, BLOCK_ROWS)), [])


class Answerer:
    """A prompt is a conversation, or the error that reading it gave."""

    def __init__(
        self, generator: Generator, max_new_tokens: int, sampler: Sampler, choices: Sequence[str] = ()
    ) -> None:
        self._generator, self._max_new_tokens, self._sampler = generator, max_new_tokens, sampler
        self._choices = Choices(choices, list(map(generator.response_ids, choices))) if choices else None
        self._stop = generator.start.stop_tokens(generator.template)
        self._seen: Counter[int] = Counter()  # prompts that were sampled for, by hash
        self._engine: Engine | None = None

    def _ids(self, prompt: Conversation | UserError) -> list[int]:
        if isinstance(prompt, UserError):
            raise prompt
        if prompt.is_empty:
            raise UserError(f"{prompt.where}: the prompt is empty.")
        ids = self._generator.ids(prompt)
        try:
            self._generator.room_after(ids, self._choices.longest if self._choices else 1)
        except UserError as error:
            raise UserError(f"{prompt.where}: {error}") from None
        return ids

    def problem(self, prompt: Conversation | UserError) -> str | None:
        """Why it will get no answer."""
        try:
            self._ids(prompt)
        except UserError as error:
            return str(error)
        return None

    def _request(self, prompt: Conversation | UserError) -> Choice | Completion | Answer:
        try:
            ids = self._ids(prompt)
        except UserError as error:
            return Answer(None, problem=str(error))
        if self._choices:
            return Choice(ids, self._choices)
        repeat = 0
        if self._sampler.temperature:
            key = hash(tuple(ids))
            repeat = self._seen[key]
            self._seen[key] += 1
        most = min(self._max_new_tokens, self._generator.room_after(ids))
        return Completion(ids, most, self._stop, self._sampler, repeat)

    def _answer(self, request: Choice | Completion | Answer) -> Answer:
        if isinstance(request, Choice):
            text, probability = request.winner
            return Answer(text, probability=probability)
        if isinstance(request, Completion):
            pieces = shown(self._generator.start.tokenizer, request.prompt, request.tokens)
            return Answer("".join(pieces), request.is_cut)
        return request

    def skip(self, block: Sequence[Conversation | UserError]) -> None:
        """Leaves later answers as they would be after answering these."""
        if self._sampler.temperature:
            for prompt in block:
                self._request(prompt)

    def answer(
        self, block: Sequence[Conversation | UserError], progress: Callable[[int], object] = lambda rows: None
    ) -> list[Answer]:
        requests = [self._request(prompt) for prompt in block]
        usable = [request for request in requests if not isinstance(request, Answer)]
        progress(len(block) - len(usable))
        self._engine = self._engine or Engine(self._generator.load(), self._generator.start.tokenizer.size)
        for finished in self._engine.passes(sorted(usable, key=lambda request: request.prompt)):  # alike ones meet
            progress(finished)
        return [self._answer(request) for request in requests]
