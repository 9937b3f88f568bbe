"""Lays examples end to end in forward passes. None is padded and none is split; only a whole pass is filled up."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nanotrain.batch import NO_TARGET, Batch, Extent
from nanotrain.data.example import Example


def _batch(examples: Sequence[Example]) -> Batch:
    def joined(parts: Iterable[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(list(parts), dtype=np.int64))

    lengths = [example.length for example in examples]
    scored = joined(example.scored[1:] for example in examples).nonzero()[:, 0]
    return Batch(
        tokens=joined(example.tokens[:-1] for example in examples),
        positions=joined(map(np.arange, lengths)),
        boundaries=torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        scored=scored,
        targets=joined(example.tokens[1:] for example in examples)[scored],
    )


def passes(examples: Iterable[Example], capacity: int) -> Iterator[list[Example]]:
    """Keeps the order, so a token has the same number in its step, and so the same dropout, at any capacity."""
    taken: list[Example] = []
    size = 0
    for example in examples:
        if taken and size + example.length > capacity:
            yield taken
            taken, size = [], 0
        taken.append(example)
        size += example.length
    if taken:
        yield taken


def _filled(examples: Sequence[Example], size: int, longest: int) -> Batch:
    missing = size - sum(example.length for example in examples)
    lengths = [min(longest, left) for left in range(missing, 0, -longest)]
    return _batch([*examples, *(Example(np.zeros(n + 1, np.int64), np.zeros(n + 1, bool)) for n in lengths)])


@dataclass(frozen=True)
class Filling:
    """Makes a batch of a pass, with unscored filler up to a multiple of tokens. An empty pass is all filler."""

    multiple: int = 1

    def __call__(self, examples: Sequence[Example]) -> Batch:
        size = max(1, sum(example.length for example in examples))
        return _filled(examples, size + -size % self.multiple, self.multiple)


@dataclass(frozen=True)
class FixedShapes:
    """Makes batches that all have the same shapes, for torch.compile and CUDA graphs."""

    size: int
    extent: Extent
    most_examples: int

    def __call__(self, examples: Sequence[Example]) -> Batch:
        batch = _filled(examples, self.size, self.extent.longest)
        boundaries = torch.full((self.most_examples + self.size // self.extent.longest + 2,), self.size).int()
        boundaries[: len(batch.boundaries)] = batch.boundaries
        targets = torch.full((self.size,), NO_TARGET).index_copy_(0, batch.scored, batch.targets)
        return Batch(batch.tokens, batch.positions, boundaries, torch.arange(self.size), targets, self.extent)


def pack(examples: Iterable[Example], capacity: int) -> Iterator[Batch]:
    return map(_batch, passes(examples, capacity))
