"""Continues prompts token by token, greedily or at random: one completion of each, or a group."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import UserError, files
from nanotrain.inference import kv_cache
from nanotrain.inference.engine import Branch, Continuation, Engine, usual_cache_bytes
from nanotrain.model import Decoder

_BLOCK = 256  # tokens; a running sum over the whole vocabulary would take longer than all the rest
_NO_TOP = np.empty(0), np.empty(0, int)


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    seed: int = 0

    def probabilities(self, logits: Tensor) -> Tensor:
        logits = (logits.double() - logits.max()) / self.temperature
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        probabilities = logits.softmax(0)
        if self.top_p < 1:
            # The others sum to less than 1 - top_p, so they are dropped anyway, and need no sorting.
            candidates = (probabilities >= (1 - self.top_p) / len(logits)).nonzero()[:, 0]
            ranked, order = probabilities[candidates].sort(descending=True)
            is_kept = ranked.cumsum(0) - ranked < self.top_p
            probabilities = torch.zeros_like(probabilities).index_copy_(0, candidates[order[is_kept]], ranked[is_kept])
        return probabilities / probabilities.sum()


def check_finite(logit: float) -> None:
    if not abs(logit) < torch.inf:
        raise UserError("the model's output is not finite. Check its weights, or try --precision fp32.")


def _likeliest(logits: Tensor) -> int:
    values = logits.numpy()
    token = int(values.argmax())  # many times as fast as torch's, and it finds a NaN
    check_finite(values[token])
    return token


class Guide(Protocol):
    """Keeps one completion to a form."""

    top: int  # of the likeliest tokens that it needs kept at each decision
    only: Tensor | None  # all that it may ever allow, if those are few
    rewrites: bool  # whether `finished` may change a text, which then cannot be shown as it comes

    def finished(self, text: str) -> str:
        """From the text of a whole completion to the answer."""

    def allowed(self) -> np.ndarray:
        """The ids that may come next."""

    def take(self, token: int) -> tuple[list[int], bool]:
        """Returns the tokens that must follow it, and whether the answer is then whole."""


class Decision(NamedTuple):
    """A token that was taken and the likeliest ones, with their log-probabilities among those that were allowed."""

    log_prob: float
    top_tokens: np.ndarray
    top_log_probs: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, taken: int, top: int, ids: np.ndarray | None = None) -> "Decision":
        """`logits` are those of `ids`, or of all tokens."""
        log_probs = torch.from_numpy(logits).log_softmax(0)
        values, best = (x.numpy() for x in log_probs.topk(min(top, len(logits)))) if top else _NO_TOP
        return cls(log_probs.numpy()[taken].item(), best if ids is None else ids[best], values)


class Completion:
    """A request for the engine. `tokens` go up to, but not to, one of `stop`, which has a decision all the same.

    Its random numbers follow from the sampler's seed, the prompt and `repeat`, which tells equal prompts apart.
    """

    branches = False

    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        stop: Collection[int],
        sampler: Sampler,
        repeat: int = 0,
        guide: Guide | None = None,
        top: int = 0,  # of the likeliest tokens that each decision keeps
    ) -> None:
        self.prompt, self.most_tokens, self._stop, self._sampler = prompt, max_new_tokens, stop, sampler
        self.guide, self._top, self._random = guide, max(top, guide.top if guide else 0), None
        self.tokens, self.decisions, self.is_cut = list[int](), list[Decision](), not max_new_tokens
        self.only = guide.only if guide else None
        self.end: list[int] = []  # the stop token, if the model chose one
        if sampler.temperature:
            seed = int(files.fingerprint([sampler.seed, prompt, repeat])[:15], 16)
            self._random = torch.Generator().manual_seed(seed)

    def advance(self, branch: Branch, logits: Tensor) -> list[Continuation]:
        ids = self.guide.allowed() if self.guide else None
        logits = logits if ids is None else torch.from_numpy(logits.numpy()[ids])
        taken = _likeliest(logits)
        if self._random:
            taken = int(self._sampler.probabilities(logits).multinomial(1, generator=self._random))
        self.decisions.append(Decision.of(logits.numpy(), taken, self._top, ids))
        token = taken if ids is None else int(ids[taken])
        forced, is_whole = self.guide.take(token) if self.guide else ([], False)
        if token in self._stop:
            self.end = [token]
            return []
        new = list(itertools.takewhile(lambda id_: id_ not in self._stop, [token, *forced]))
        room = self.most_tokens - len(self.tokens)
        self.tokens += new[:room]
        self.decisions += [Decision(0.0, np.array([id_]), np.zeros(1)) for id_ in new[1:room]]
        self.is_cut = len(new) >= room + is_whole
        return [] if self.is_cut or is_whole else [(branch, new)]

    def stream(self, model: Decoder, known_tokens: int) -> Iterator[int]:
        """Its tokens as they come, from an engine of its own."""
        given = 0
        for _ in Engine(model, known_tokens).passes([self] if self.most_tokens > 0 else []):
            yield from self.tokens[given:]
            given = len(self.tokens)


def drawn(logits: np.ndarray, temperature: float, uniforms: Sequence[float]) -> list[int]:
    """For each number in [0, 1), the token at which the cumulative probability passes it."""
    weights = np.exp((logits - logits.max()) / np.float32(temperature))
    ends = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=float)
    tokens = []
    for point in np.multiply(uniforms, ends[-1]):
        block = int(ends.searchsorted(point, "right"))
        inside = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=float)
        rest = min(point - (ends[block - 1] if block else 0), np.nextafter(inside[-1], 0))  # the two sums round apart
        tokens.append(block * _BLOCK + int(inside.searchsorted(rest, "right")))
    return tokens


class _Samples:
    """A request for several completions. For as long as some of them agree, they are one sequence.

    `draws` has a row of uniform numbers for each; None is a single greedy one.
    """

    only: Tensor | None = None

    def __init__(
        self, prompt: list[int], length: int, stop: Collection[int], temperature: float, draws: np.ndarray | None
    ) -> None:
        count = 1 if draws is None else len(draws)
        self.prompt, self.most_tokens, self.branches = prompt, count * length, count > 1
        self._length, self._stop, self._temperature, self._draws = length, stop, temperature, draws
        self._members: dict[tuple[int, ...], list[int]] = {(): list(range(count))}  # by the tokens that they have
        self.completions: list[list[int]] = [[] for _ in range(count)]

    def advance(self, branch: Branch, logits: Tensor) -> list[Continuation]:
        members, place, tokens = self._members.pop(branch.tokens), len(branch.tokens), [_likeliest(logits)]
        if self._draws is not None:
            tokens = drawn(logits.numpy(), self._temperature, self._draws[members, place].tolist())
        going_on = defaultdict(list)
        for member, token in zip(members, tokens, strict=True):
            self.completions[member].append(token)
            if token not in self._stop and place + 1 < self._length:
                going_on[token].append(member)
        self._members.update({(*branch.tokens, token): some for token, some in going_on.items()})
        return [(branch, [token]) for token in going_on]


def sample(
    model: Decoder,
    known_tokens: int,
    prompts: Sequence[list[int]],
    length: int,
    stop: Collection[int],
    temperature: float,
    draws: Sequence[np.ndarray] | None,
) -> list[list[list[int]]]:
    """For each prompt, its completions, each with its stop token if it reached one."""
    engine = Engine(model, known_tokens)
    by_prompt = []
    for index, prompt in enumerate(prompts):
        parts: Sequence[np.ndarray | None] = [None] if draws is None else [draws[index]]
        if draws is not None and engine.cache.has_states:  # a tree would keep a recurrent state at every token
            parts = np.split(draws[index], len(draws[index]))
        by_prompt.append([_Samples(prompt, length, stop, temperature, part) for part in parts])
    engine.run([request for requests in by_prompt for request in requests])
    return [[tokens for request in requests for tokens in request.completions] for requests in by_prompt]


def cache_bytes(model: Decoder, prompts: int, group_size: int, prompt_length: float, length: int) -> int:
    """The most that `sample` keeps."""
    slot, state = kv_cache.bytes_per_slot(model), kv_cache.bytes_per_state(model)
    for_a_prompt = int(slot * (prompt_length + group_size * length)) + group_size * state
    return min(prompts * for_a_prompt, max(for_a_prompt, usual_cache_bytes(model)))
