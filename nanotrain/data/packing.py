"""Lays examples end to end in forward passes. None is padded and none is split; only a whole pass is filled up."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nanotrain.data.example import Example, Group
from nanotrain.ops.batch import NO_TARGET, Batch, Segments


def _batch(examples: Sequence[Example]) -> Batch:
    def joined(parts: Iterable[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(list(parts), dtype=np.int64))

    scored = joined(example.scored[1:] for example in examples).nonzero()[:, 0]
    return Batch(
        tokens=joined(example.tokens[:-1] for example in examples),
        segments=Segments.of_lengths([example.length for example in examples]),
        scored=scored,
        targets=joined(example.tokens[1:] for example in examples)[scored],
    )


def passes(groups: Iterable[Group], capacity: int) -> Iterator[list[Group]]:
    """Keeps the order, so a token has the same number in its step, and so the same dropout, at any capacity."""
    taken: list[Group] = []
    size = 0
    for group in groups:
        if taken and size + group.length > capacity:
            yield taken
            taken, size = [], 0
        taken.append(group)
        size += group.length
    if taken:
        yield taken


def _filled(groups: Sequence[Group], size: int, max_length: int) -> Batch:
    """The groups' rows, and then unscored ones up to `size` tokens."""
    missing = size - sum(group.length for group in groups)
    lengths = [min(max_length, left) for left in range(missing, 0, -max_length)]
    filler = [Example(np.zeros(n + 1, np.int64), np.zeros(n + 1, bool)) for n in lengths]
    return _batch([row for group in groups for row in group.rows] + filler)


def collate(groups: Sequence[Group], multiple: int = 1) -> Batch:
    """A batch of a multiple of tokens. An empty pass is all filler."""
    size = max(1, sum(group.length for group in groups))
    return _filled(groups, math.ceil(size / multiple) * multiple, multiple)


@dataclass(frozen=True, kw_only=True)
class FixedShapes:
    """Makes batches that all have the same shapes, for torch.compile and CUDA graphs."""

    size: int
    max_length: int
    uniform: bool
    max_rows: int

    def __call__(self, groups: Sequence[Group]) -> Batch:
        batch = _filled(groups, self.size, self.max_length)
        boundaries = torch.full((self.max_rows + self.size // self.max_length + 2,), self.size, dtype=torch.int32)
        boundaries[: len(batch.segments.boundaries)] = batch.segments.boundaries
        segments = Segments(batch.segments.positions, boundaries, self.max_length, self.uniform)
        targets = torch.full((self.size,), NO_TARGET).index_copy_(0, batch.scored, batch.targets)
        return Batch(batch.tokens, segments, torch.arange(self.size), targets)
