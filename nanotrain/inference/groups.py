"""Samples several completions of each prompt. For as long as some of them agree, they are one sequence."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor

from nanotrain.inference import kv_cache
from nanotrain.inference.engine import Branch, Engine, usual_cache_bytes
from nanotrain.inference.sampling import check_finite
from nanotrain.model import Decoder

_BLOCK = 256  # tokens; a running sum over the whole vocabulary would take longer than all the rest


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
    """A request for the engine. `draws` has a row of uniform numbers for each completion; None is a greedy one."""

    def __init__(
        self, prompt: list[int], length: int, stop: Collection[int], temperature: float, draws: np.ndarray | None
    ) -> None:
        count = 1 if draws is None else len(draws)
        self.prompt, self.most_tokens, self.branches = prompt, count * length, count > 1
        self._length, self._stop, self._temperature, self._draws = length, stop, temperature, draws
        self._members: dict[tuple[int, ...], list[int]] = {(): list(range(count))}  # by the tokens that they have
        self.completions: list[list[int]] = [[] for _ in range(count)]

    def advance(self, branch: Branch, logits: Tensor) -> list[tuple[Branch, int]]:
        values, members, place = logits.numpy(), self._members.pop(branch.tokens), len(branch.tokens)
        tokens = [int(values.argmax())]
        check_finite(values[tokens[0]])
        if self._draws is not None:
            tokens = drawn(values, self._temperature, self._draws[members, place].tolist())
        going_on = defaultdict(list)
        for member, token in zip(members, tokens, strict=True):
            self.completions[member].append(token)
            if token not in self._stop and place + 1 < self._length:
                going_on[token].append(member)
        self._members.update({(*branch.tokens, token): some for token, some in going_on.items()})
        return [(branch, token) for token in going_on]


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
