"""One row or window of tokens, and collections of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nanotrain.common.files import short_hash


class Example(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray  # bool, for each token: whether predicting it counts. The first is never predicted.

    @property
    def length(self) -> int:
        """The tokens that the model reads. The last is only a target."""
        return len(self.tokens) - 1

    @property
    def key(self) -> int:
        return short_hash(self.tokens.tobytes() + self.scored.tobytes())

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.scored[1:]))


class Group(NamedTuple):
    """Rows that belong together, such as DPO's two answers. No micro-batch splits them."""

    rows: Sequence[Example]
    weight: int  # its part in the denominator of the step's loss
    row_values: Sequence[float] = ()  # for each row, a number that the objective wants on the device
    token_values: Sequence[np.ndarray] = ()  # the same for each of each row's scored tokens; or, in 2-D, soft targets
    has_gradient: bool = True  # else it is counted, but not computed
    details: Any = None  # what else the objective has read of it, such as a label

    @classmethod
    def of(cls, *rows: Example, details: Any = None) -> "Group":
        """In which each scored token counts once."""
        return cls(rows, sum(row.targets for row in rows), details=details)

    @property
    def length(self) -> int:
        return sum(row.length for row in self.rows)


@dataclass(frozen=True)
class Examples:
    name: str
    count: int
    tokens: int  # the sum of their lengths
    at: Callable[[int], Group]

    def __iter__(self) -> Iterator[Group]:
        return map(self.at, range(self.count))
