"""Generates for many prompts at once. Each pass is one flat batch: a token of every running sequence, and the prompts
that take the place of those which have finished."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nanotrain.inference import kv_cache
from nanotrain.inference.kv_cache import KVCache, Line
from nanotrain.model import Decoder

_MOST_SEQUENCES = 128  # in a pass, which holds the logits of each
_PROMPT_TOKENS = 1024  # a pass takes no further prompt once it has as many
_LEAST_CACHE_BYTES = 1 << 30


class Branch(NamedTuple):
    """A prompt and some tokens after it, all in the cache."""

    path: np.ndarray
    tokens: tuple[int, ...]  # those after the prompt


class Request(Protocol):
    """What is wanted for one prompt. It has finished when it waits for no more logits."""

    prompt: list[int]
    most_tokens: int  # that `advance` ever asks for, in all

    def advance(self, branch: Branch, logits: Tensor) -> Iterable[tuple[Branch, int]]:
        """Gets the logits that follow a branch. Returns branches to go on with, each by a token."""


@dataclass
class _Running:
    request: Request
    own_slots: list[int] = field(default_factory=list)
    waits_for: int = 1


class _Work(NamedTuple):
    running: _Running
    line: Line
    tokens: tuple[int, ...]


class Engine:
    """It computes with the model's own weights, and keeps what they gave: make a new one after they change.

    The cache stays within `cache_bytes`, unless one request needs more. By default that is 1 GiB, or half of the
    weights' size if that is more.
    """

    def __init__(
        self, model: Decoder, known_tokens: int, most_sequences: int = _MOST_SEQUENCES, cache_bytes: int | None = None
    ) -> None:
        """Ids from `known_tokens` up only pad the head."""
        self.model, self.known_tokens, self.most_sequences = model, known_tokens, most_sequences
        weights = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
        capacity = (cache_bytes or max(_LEAST_CACHE_BYTES, weights // 2)) // max(1, kv_cache.bytes_per_slot(model))
        self.cache = KVCache(capacity, model.device)
        self.computed_tokens = 0
        self._start: list[int] = []  # what the latest prompts all began with
        self._running = self._reserved = 0

    @torch.inference_mode()
    def _logits(self, singles: Sequence[Line], prompts: Sequence[Line]) -> Tensor:
        """After each line."""
        batch, lasts = self.cache.begin_pass(singles, prompts)
        self.computed_tokens += len(batch.tokens)
        return self.model.logits(batch, self.cache, lasts if prompts else None)[:, : self.known_tokens].cpu()

    def _hold_common_start(self, requests: Sequence[Request]) -> None:
        """Computed by itself and from its first token, it has the same bits whatever was asked before."""
        starts = [request.prompt[:-1] for request in requests] if len(requests) > 1 else [[]]
        start = list(os.path.commonprefix(starts))  # noqa: RUF071 (these are no paths)
        if start != self._start:
            self.cache.release(self._start)
            self._start, line = start, self.cache.share(start)
            if start:
                self._logits([], [line])

    def _has_room_for(self, request: Request) -> bool:
        needed = len(request.prompt) - len(self.cache.known(request.prompt[:-1])) + request.most_tokens
        return self.cache.shared_slots + self._reserved + needed <= self.cache.capacity

    def _extended(self, running: _Running, path: np.ndarray) -> np.ndarray:
        running.own_slots.append(self.cache.take())
        return np.append(path, running.own_slots[-1])

    def _admit(self, waiting: deque[Request], places: int) -> list[_Work]:
        """A prompt's last token has a slot of its own, because its logits are not kept."""
        admitted, tokens = list[_Work](), 0
        while waiting and len(admitted) < places and tokens < _PROMPT_TOKENS:
            if self._running and not self._has_room_for(waiting[0]):
                break
            running = _Running(request := waiting.popleft())
            path, new = self.cache.share(request.prompt[:-1])
            admitted.append(_Work(running, Line(self._extended(running, path), [*new, request.prompt[-1]]), ()))
            tokens += len(new) + 1
            self._running += 1
            self._reserved += 1 + request.most_tokens
        self.cache.plan_for(self.cache.shared_slots + self._reserved)
        return admitted

    def _finish(self, running: _Running) -> None:
        self.cache.release(running.request.prompt[:-1])
        self.cache.give_back(running.own_slots)
        self._running -= 1
        self._reserved -= 1 + running.request.most_tokens

    def passes(self, requests: Sequence[Request]) -> Iterator[int]:
        """Works until all have finished. After each pass it yields how many did in that one."""
        self._hold_common_start(requests)
        waiting, queue = deque(requests), deque[_Work]()
        while waiting or queue:
            singles = [queue.popleft() for _ in range(min(len(queue), self.most_sequences))]
            prompts = self._admit(waiting, self.most_sequences - len(singles))
            all_logits, finished = self._logits([work.line for work in singles], [work.line for work in prompts]), 0
            for (running, line, tokens), logits in zip(singles + prompts, all_logits, strict=True):
                running.waits_for -= 1
                for branch, token in running.request.advance(Branch(line.path, tokens), logits):
                    longer = Line(self._extended(running, branch.path), [token])
                    queue.append(_Work(running, longer, (*branch.tokens, token)))
                    running.waits_for += 1
                if not running.waits_for:
                    self._finish(running)
                    finished += 1
            yield finished

    def run(self, requests: Sequence[Request]) -> None:
        for _ in self.passes(requests):
            pass
