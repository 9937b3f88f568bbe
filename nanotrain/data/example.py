"""One window or row, and collections of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # bool, for each token: whether predicting it counts. The first is never predicted.

    @property
    def length(self) -> int:
        """The tokens that the model reads. The last is only a target."""
        return len(self.tokens) - 1

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.scored[1:]))


@dataclass(frozen=True)
class Examples:
    name: str
    count: int
    tokens: int  # the sum of their lengths
    at: Callable[[int], Example]

    def __iter__(self) -> Iterator[Example]:
        return map(self.at, range(self.count))
