"""Lays examples end to end in forward passes. None is padded and none is split."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from nanotrain.batch import Batch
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


def pack(examples: Iterable[Example], capacity: int) -> Iterator[Batch]:
    """Keeps the order, so a token has the same number in its step, and so the same dropout, at any capacity."""
    taken: list[Example] = []
    size = 0
    for example in examples:
        if taken and size + example.length > capacity:
            yield _batch(taken)
            taken, size = [], 0
        taken.append(example)
        size += example.length
    if taken:
        yield _batch(taken)
