"""Generates tokens, one sequence at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nanotrain.inference.kv_cache import KVCache
from nanotrain.model import Decoder
from nanotrain.ops import Batch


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
            ranked, order = probabilities.sort(descending=True)
            probabilities[order[ranked.cumsum(0) - ranked >= self.top_p]] = 0
        return probabilities / probabilities.sum()


@torch.inference_mode()
def generate(
    model: Decoder, prompt: list[int], max_new_tokens: int, stop: Collection[int], sampler: Sampler, known_tokens: int
) -> Iterator[int]:
    """Yields tokens up to, but without, one of `stop`. Ids from `known_tokens` up only pad the head."""
    cache = KVCache(len(prompt) + max_new_tokens)
    generator = torch.Generator().manual_seed(sampler.seed)
    tokens = prompt
    for _ in range(max_new_tokens):
        batch = Batch.unscored(tokens, cache.length).to(model.device)
        logits = model.logits(batch, cache, last_only=True)[0, :known_tokens].cpu()
        cache.length += len(tokens)
        if sampler.temperature:
            tokens = sampler.probabilities(logits).multinomial(1, generator=generator).tolist()
        else:
            tokens = [int(logits.argmax())]
        if tokens[0] in stop:
            return
        yield tokens[0]
