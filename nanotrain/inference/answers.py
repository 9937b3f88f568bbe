"""Answers any number of prompts, in order and in bounded memory."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from nanotrain.common import UserError
from nanotrain.data.chat.fields import Conversation
from nanotrain.inference.choices import Choice, Choices
from nanotrain.inference.engine import Engine
from nanotrain.inference.generator import Generator, shown
from nanotrain.inference.sampling import Completion, Sampler

T = TypeVar("T")

# Rounding depends on what shares a pass. So prompts go to the engine in fixed blocks, and a job that goes on at the
# start of a block gives the bits that it would have given anyway.
BLOCK_ROWS = 256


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
            return Answer(
                "".join(shown(self._generator.start.tokenizer, request.prompt, request.tokens)), request.is_cut
            )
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
