"""One window or row, and collections of them."""

from collections.abc import Callable, Iterator, Sequence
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


class Group(NamedTuple):
    """Rows that an objective compares or sums together, so that no pass may split them."""

    rows: Sequence[Example]
    weight: int  # its part in the denominator of the step's loss

    @property
    def length(self) -> int:
        return sum(row.length for row in self.rows)


@dataclass(frozen=True)
class Examples:
    name: str
    count: int
    tokens: int  # the sum of their lengths
    at: Callable[[int], Example]

    def __iter__(self) -> Iterator[Example]:
        return map(self.at, range(self.count))
