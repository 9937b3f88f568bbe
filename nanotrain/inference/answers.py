"""Answers any number of prompts, in order and in bounded memory: freely, with a guide, or with the likeliest choice."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from nanotrain.common import UserError, console
from nanotrain.data.chat.fields import Conversation
from nanotrain.inference.confidence import DIGITS
from nanotrain.inference.engine import Branch, Continuation, Engine
from nanotrain.inference.generator import Generator, continuation, shown
from nanotrain.inference.guides import Choices, LabelGuide, Tokens
from nanotrain.inference.sampling import Completion, Decision, Guide, Sampler, check_finite

T = TypeVar("T")

# Rounding depends on what shares a pass. So prompts go to the engine in fixed blocks, and a job that goes on at the
# start of a block gives the bits that it would have given anyway.
BLOCK_ROWS = 256
_NEGLIGIBLE = 0.5 * 10**-DIGITS  # of the winner's probability, for all unscored branches together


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
    only: Tensor | None = None

    def __init__(self, prompt: list[int], choices: Choices) -> None:
        self.prompt, self.most_tokens, self._choices = prompt, len(choices.children), choices
        self._asked: dict[Tokens, float] = {(): 0.0}  # log-probabilities, here and below
        self._whole: dict[Tokens, float] = {}
        self._unscored: list[_Unscored] = []

    @property
    def winner(self) -> tuple[str, Decision]:
        """Its text, and the decision between all choices."""
        log_probs = np.array(list(self._whole.values()))
        best = int(log_probs.argmax())
        return self._choices.texts[list(self._whole)[best]], Decision.of(log_probs, best, len(log_probs))

    def _worth_scoring(self) -> int:
        """How many of the unscored, which are in rising order, at their end."""
        if not self._whole:
            return 1
        relative = np.array([branch.log_prob for branch in self._unscored]) - max(self._whole.values())
        return int((np.exp(relative.clip(max=0)).cumsum() > _NEGLIGIBLE).sum())

    def advance(self, branch: Branch, logits: Tensor) -> list[Continuation]:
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
        return [(parent, [token]) for _, parent, token in chosen]


class Answer(NamedTuple):
    text: str | None  # None where there is a problem
    is_cut: bool = False
    confidence: float | None = None
    probability: float | None = None  # among the choices
    problem: str | None = None  # it begins with the row's place


def blocks(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, BLOCK_ROWS)), [])


def confidence_of(generator: Generator, prompt: list[int], label: str | None, decisions: Sequence[Decision]) -> float:
    """The answer's probability, calibrated if it is one of the run's labels. DIGITS are significant: a long text's
    probability is tiny."""
    if label and (fit := generator.confidence) and label in fit.profiles:
        return round(fit.of(prompt, label, decisions), DIGITS)
    return float(f"{math.exp(sum(decision.log_prob for decision in decisions)):.{DIGITS}g}")


def answer_of(generator: Generator, request: Choice | Completion) -> Answer:
    if isinstance(request, Choice):
        text, decision = request.winner
        confidence = confidence_of(generator, request.prompt, text, [decision])
        return Answer(text, False, confidence, round(math.exp(decision.log_prob), DIGITS))
    guide, prompt = request.guide, request.prompt
    text = "".join(shown(generator.start.tokenizer, prompt, request.tokens, bool(guide)))
    if request.is_cut or not text:
        return Answer(text, request.is_cut, 0.0)
    confidence = confidence_of(
        generator, prompt, guide.text if isinstance(guide, LabelGuide) else None, request.decisions
    )
    return Answer(guide.finished(text) if guide else text, False, confidence)


def labelled(generator: Generator, prompts: Sequence[list[int]], title: str) -> Iterator[tuple[Completion, str]]:
    """The likeliest of the model's labels for each."""
    start, labels = generator.start, generator.labels
    stop = start.stop_tokens(generator.template)
    with console.progress(title, len(prompts), unit=" rows", delay=1) as bar:
        for block in blocks(prompts):
            guides = [LabelGuide(labels) for _ in block]
            requests = [
                Completion(ids, labels.longest, stop, Sampler(), 0, x) for ids, x in zip(block, guides, strict=True)
            ]
            for finished in Engine(generator.load(), start.tokenizer.size).passes(requests):
                bar.update(finished)
            yield from zip(requests, (guide.text or "" for guide in guides), strict=True)


class Answerer:
    """A prompt is a conversation, or the error that reading it gave."""

    def __init__(
        self,
        generator: Generator,
        max_new_tokens: int,
        sampler: Sampler,
        choices: Sequence[str] = (),
        guide: Callable[[], Guide] | None = None,
    ) -> None:
        self._generator, self._max_new_tokens, self._sampler = generator, max_new_tokens, sampler
        self._choices, self._guide = generator.choices(choices) if choices else None, guide
        self._stop = generator.start.stop_tokens(generator.template)
        self._seen: Counter[int] = Counter()  # prompts that were sampled for, by hash
        self._engine: Engine | None = None

    @property
    def is_free(self) -> bool:
        return not (self._choices or self._guide)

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
        return Completion(ids, most, self._stop, self._sampler, repeat, self._guide() if self._guide else None)

    def stream(self, prompt: Conversation) -> Iterator[str]:
        generator, ids = self._generator, self._generator.ids(prompt)
        if (most := min(self._max_new_tokens, generator.room_after(ids))) < self._max_new_tokens:
            console.note(
                f"the model's length of {generator.start.spec.max_length:,} leaves room for {most:,} new tokens"
            )
        return continuation(
            generator.load(), generator.start.tokenizer, Completion(ids, most, self._stop, self._sampler)
        )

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
        return [each if isinstance(each, Answer) else answer_of(self._generator, each) for each in requests]
