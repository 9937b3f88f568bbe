"""Continues a prompt token by token, greedily or at random."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nanotrain.common import UserError, files
from nanotrain.inference.engine import Branch, Engine
from nanotrain.model import Decoder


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


class Completion:
    """A request for the engine. `tokens` go up to, but not to, one of `stop`.

    Its random numbers follow from the sampler's seed, the prompt and `repeat`, which tells equal prompts apart.
    """

    branches = False

    def __init__(
        self, prompt: list[int], max_new_tokens: int, stop: Collection[int], sampler: Sampler, repeat: int = 0
    ) -> None:
        self.prompt, self.most_tokens, self._stop, self._sampler = prompt, max_new_tokens, stop, sampler
        self.tokens: list[int] = []
        self._random = None
        if sampler.temperature:
            seed = int(files.fingerprint([sampler.seed, prompt, repeat])[:15], 16)
            self._random = torch.Generator().manual_seed(seed)

    @property
    def is_cut(self) -> bool:
        return len(self.tokens) == self.most_tokens

    def advance(self, branch: Branch, logits: Tensor) -> list[tuple[Branch, int]]:
        values = logits.numpy()
        token = int(values.argmax())  # many times as fast as torch's, and it finds a NaN
        check_finite(values[token])
        if self._random:
            token = int(self._sampler.probabilities(logits).multinomial(1, generator=self._random))
        if token in self._stop:
            return []
        self.tokens.append(token)
        return [] if self.is_cut else [(branch, token)]


def generate(
    model: Decoder, prompt: list[int], max_new_tokens: int, stop: Collection[int], sampler: Sampler, known_tokens: int
) -> Iterator[int]:
    """One completion's tokens, as they come."""
    completion = Completion(prompt, max_new_tokens, stop, sampler)
    for given, _ in enumerate(Engine(model, known_tokens).passes([completion] if max_new_tokens > 0 else [])):
        yield from completion.tokens[given:]
