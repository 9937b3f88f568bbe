"""One window or row, and collections of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Pair(NamedTuple):
    """Two answers to one prompt."""

    chosen: Example
    rejected: Example


class Prompt(NamedTuple):
    """A row for the model to answer, with what a reward may want to know of it."""

    tokens: np.ndarray
    given: str | list[dict[str, Any]]  # text or turns, as the row has it
    columns: dict[str, Any]
    reference: str | None  # the row's own answer
    where: str


class Group(NamedTuple):
    """Rows that an objective compares or sums together, so that no pass may split them."""

    rows: Sequence[Example]
    weight: int  # its part in the denominator of the step's loss
    row_values: Sequence[float] = ()  # for each row, a number that the objective wants on the device
    token_values: Sequence[np.ndarray] = ()  # the same for each of each row's scored tokens
    has_gradient: bool = True  # else it is counted, but no pass takes it

    @property
    def length(self) -> int:
        return sum(row.length for row in self.rows)


@dataclass(frozen=True)
class Examples:
    name: str
    count: int
    tokens: int  # the sum of their lengths
    at: Callable[[int], Any]  # an Example, a Pair or a Prompt, as the objective takes it

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(self.count))
