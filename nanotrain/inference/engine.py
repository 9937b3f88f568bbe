"""Generates for many prompts at once. Each pass is one flat batch: a token of every running sequence, and the prompts
that take the place of those which have finished."""

import itertools
import math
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
from nanotrain.model import Decoder, replay

_MOST_SEQUENCES = 128  # in a pass, which holds the logits of each
_PROMPT_TOKENS = 1024  # a pass takes no further prompt once it has as many
_LEAST_CACHE_BYTES = 1 << 30


class Branch(NamedTuple):
    """A prompt and some tokens after it, all in the cache."""

    path: np.ndarray
    tokens: tuple[int, ...]  # those after the prompt


Continuation = tuple[Branch, Sequence[int]]  # with its next tokens, of which only the last needs logits


class Request(Protocol):
    """What is wanted for one prompt. It has finished when it waits for no more logits."""

    prompt: list[int]
    most_tokens: int  # that `advance` ever asks for, in all
    branches: bool  # whether it may go on from one branch more than once
    only: Tensor | None  # the tokens whose logits it reads, if those are few

    def advance(self, branch: Branch, logits: Tensor) -> Iterable[Continuation]:
        """Gets the logits that follow a branch. Returns branches to go on with."""


@dataclass(eq=False)
class _Running:
    request: Request
    shared: list[int]  # the prefix of its prompt that is in the trie
    own_slots: list[int] = field(default_factory=list)
    waits_for: int = 1


class _Work(NamedTuple):
    running: _Running
    line: Line
    tokens: tuple[int, ...]


def usual_cache_bytes(model: Decoder) -> int:
    """1 GiB, or half of the weights' size if that is more."""
    weights = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
    return max(_LEAST_CACHE_BYTES, weights // 2)


class Engine:
    """It computes with the model's own weights, and keeps what they gave: make a new one after they change.

    The cache stays within `cache_bytes`, unless one request needs more.
    """

    def __init__(
        self, model: Decoder, known_tokens: int, most_sequences: int = _MOST_SEQUENCES, cache_bytes: int | None = None
    ) -> None:
        """Ids from `known_tokens` up only pad the head."""
        self.model, self.known_tokens, self.most_sequences = model, known_tokens, most_sequences
        state_bytes = kv_cache.bytes_per_state(model)
        slot_bytes = kv_cache.bytes_per_slot(model) or 1
        capacity = (cache_bytes or usual_cache_bytes(model)) // slot_bytes
        self.cache = KVCache(capacity, model.device, has_states=state_bytes > 0)
        self._state_size = math.ceil(state_bytes / slot_bytes)  # in slots
        self._restart_length = min(block.mixer.restart_length or math.inf for block in model.blocks)
        self._replay, self.computed_tokens = replay.kept_for(model), 0
        self._prefix: list[int] = []  # what the latest prompts all began with
        self._waiting, self._queue = deque[Request](), deque[_Work]()
        self._running = self._reserved = 0
        self._reserved_states = 2  # that of no tokens, and that of the prefix

    @torch.inference_mode()
    def _logits(self, going_on: Sequence[Line], prompts: Sequence[Line], only: Tensor | None = None) -> Tensor:
        """After each line."""
        batch, lasts = self.cache.begin_pass(going_on, prompts)
        self.computed_tokens += len(batch.tokens)
        only = None if only is None else only.to(self.model.device)
        return self.model.logits(batch, self.cache, lasts, self._replay, only)[:, : self.known_tokens].cpu()

    def hold_common_prefix(self, prompts: Sequence[list[int]]) -> None:
        """While nothing runs. Computed by itself, the prefix has the same bits whatever was asked before."""
        prefixes = [prompt[:-1] for prompt in prompts] if len(prompts) > 1 else [[]]
        prefix = list(os.path.commonprefix(prefixes))  # noqa: RUF071 (these are no paths)
        prefix = prefix if len(prefix) < self._restart_length else []
        if prefix != self._prefix:
            self.cache.release(self._prefix)
            self._prefix, line = prefix, self.cache.share(prefix)
            if prefix:
                self._logits([], [line])

    def _shared_prefix(self, prompt: list[int]) -> list[int]:
        """The last token has a slot of its own, because its logits are not kept. Within a prompt there is no state to
        go on from, so a recurrent model shares only the prefix that is held."""
        if len(prompt) > self._restart_length:
            return []
        if not self.cache.has_states:
            return prompt[:-1]
        return self._prefix if prompt[:-1][: len(self._prefix)] == self._prefix else []

    def _own_needs(self, request: Request, shared: list[int]) -> tuple[int, int]:
        """The most slots that it takes outside the trie, and the most states."""
        longest = len(request.prompt) + request.most_tokens
        restarts = len(request.prompt) <= self._restart_length < longest
        slots = longest - len(shared) + (longest if restarts else 0)
        states = 1 + (request.most_tokens if request.branches else 0)
        return slots, states

    def _has_room_for(self, request: Request, shared: list[int]) -> bool:
        slots, states = self._own_needs(request, shared)
        slots += len(shared) - len(self.cache.known(shared)) + (self._reserved_states + states) * self._state_size
        return self.cache.shared_slots + self._reserved + slots <= self.cache.capacity

    def _reserve(self, running: _Running, sign: int) -> None:
        slots, states = self._own_needs(running.request, running.shared)
        self._running += sign
        self._reserved += sign * slots
        self._reserved_states += sign * states

    def _extended(self, running: _Running, path: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
        slots = [self.cache.take() for _ in range(count)]
        running.own_slots += slots
        return np.concatenate([np.asarray(path, np.int64), slots])

    def _admit(self, places: int) -> list[_Work]:
        waiting, admitted, tokens = self._waiting, list[_Work](), 0
        while waiting and len(admitted) < places and tokens < _PROMPT_TOKENS:
            request = waiting[0]
            shared = self._shared_prefix(request.prompt)
            if self._running and not self._has_room_for(request, shared):
                break
            running = _Running(waiting.popleft(), shared)
            path, new = self.cache.share(shared)
            own = request.prompt[len(shared) :]
            admitted.append(_Work(running, Line(self._extended(running, path, len(own)), [*new, *own]), ()))
            tokens += len(new) + len(own)
            self._reserve(running, 1)
        self.cache.plan_for(self.cache.shared_slots + self._reserved, self._reserved_states)
        return admitted

    def _continued(self, running: _Running, branch: Branch, new: Sequence[int]) -> _Work:
        tokens = (*branch.tokens, *new)
        if len(branch.path) <= self._restart_length < len(branch.path) + len(new):
            whole = [*running.request.prompt, *tokens]
            return _Work(running, Line(self._extended(running, (), len(whole)), whole), tokens)
        path = self._extended(running, branch.path, len(new))
        if not running.request.branches:
            self.cache.move_state(int(branch.path[-1]), int(path[-1]))
        return _Work(running, Line(path, new), tokens)

    def _finish(self, running: _Running) -> None:
        self.cache.release(running.shared)
        self.cache.give_back(running.own_slots)
        self._reserve(running, -1)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._queue)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Between steps. It frees the request's slots, unless that has finished."""
        self._waiting = deque(other for other in self._waiting if other is not request)
        for running in {work.running for work in self._queue if work.running.request is request}:
            self._queue = deque(work for work in self._queue if work.running is not running)
            self._finish(running)

    def step(self) -> list[Request]:
        """One pass. Returns the requests that finished in it."""
        going_on, prompts, finished = list[_Work](), list[_Work](), []
        while self._queue and len(going_on) < self.most_sequences and not prompts:  # one restart is enough work
            work = self._queue.popleft()
            (going_on if len(work.line.new) < len(work.line.path) else prompts).append(work)
        prompts += self._admit(self.most_sequences - len(going_on + prompts))
        first, *others = (work.running.request.only for work in going_on + prompts)
        only = first if all(other is first for other in others) else None
        all_logits = self._logits([work.line for work in going_on], [work.line for work in prompts], only)
        for (running, line, tokens), logits in zip(going_on + prompts, all_logits, strict=True):
            running.waits_for -= 1
            for branch, new in running.request.advance(Branch(line.path, tokens), logits):
                self._queue.append(self._continued(running, branch, new))
                running.waits_for += 1
            if not running.waits_for:
                self._finish(running)
                finished.append(running.request)
        return finished

    def passes(self, requests: Sequence[Request]) -> Iterator[int]:
        """Works until all have finished. After each pass it yields how many did in that one."""
        self.hold_common_prefix([request.prompt for request in requests])
        self._waiting += requests
        while self.is_busy:
            yield len(self.step())

    def run(self, requests: Sequence[Request]) -> None:
        for _ in self.passes(requests):
            pass
