"""Finds the starts that rows share, and lays rows out as a forest in which each start stands once.

Sorted rows are the leaves of a trie from left to right, so each need only be compared with the one before it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nanotrain.data.example import Example, Group

# Attention on a tree wastes a few percent on other branches' keys, so a row joins one only to save more than that.
_LEAST_SHARE = 1 / 16


class Leaf(NamedTuple):
    row: Example
    number: int  # its place among the rows of the groups
    shared: int  # the tokens at its start that it takes from the leaf before it

    @property
    def own(self) -> int:
        return self.row.length - self.shared


def _sort_key(row: Example) -> bytes:
    return row.tokens[:-1].astype(np.uint32).tobytes()


def in_trie_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: min(map(_sort_key, group.rows)))


def _common_start(row: Example, other: Example) -> int:
    length = min(row.length, other.length)
    differing = np.flatnonzero(row.tokens[:length] != other.tokens[:length])
    return int(differing[0]) if len(differing) else length


def leaves_by_group(groups: Iterable[Group], shares: bool) -> Iterator[list[Leaf]]:
    """The groups keep their order. Unless `shares` is set, so do their rows, and each is a tree of its own."""
    first, previous = 0, None
    for group in groups:
        numbered, leaves = list(enumerate(group.rows, first)), []
        for number, row in sorted(numbered, key=lambda pair: _sort_key(pair[1])) if shares else numbered:
            common = _common_start(row, previous) if shares and previous else 0
            leaves.append(Leaf(row, number, common if common >= _LEAST_SHARE * row.length else 0))
            previous = row
        first += len(leaves)
        yield leaves


class Forest(NamedTuple):
    lengths: list[int]  # of the segments
    parents: list[int]
    nodes: np.ndarray  # for each token of each leaf's row, its place in the forest
    is_own: np.ndarray  # for the same, whether it is the first to stand there


def grow(leaves: Sequence[Leaf]) -> Forest:
    starts = np.cumsum([0, *(leaf.row.length for leaf in leaves)]).tolist()
    nodes, is_own = np.empty(starts[-1], np.int64), np.ones(starts[-1], bool)
    follows: dict[int, int] = {}  # a leaf's first own node, and the node before it in its row
    size = 0
    for index, leaf in enumerate(leaves):
        start, fork = starts[index], starts[index] + leaf.shared
        nodes[start:fork], is_own[start:fork] = nodes[starts[index - 1] :][: leaf.shared], False
        nodes[fork : fork + leaf.own] = np.arange(size, size + leaf.own)
        if leaf.own:
            follows[size] = int(nodes[fork - 1]) if leaf.shared else -1
        size += leaf.own
    firsts = sorted({*follows, *(node + 1 for node in follows.values())})
    parents = np.searchsorted(firsts, [follows.get(first, first - 1) for first in firsts], "right") - 1
    return Forest(np.diff([*firsts, size]).tolist(), parents.tolist(), nodes, is_own)


def start_hashes(row: Example) -> np.ndarray:
    """32 bits for each token, which depend on it and on all before it, and on nothing else."""
    x = np.arange(1, row.length + 1, dtype=np.uint64) << np.uint64(32) | row.tokens[:-1].astype(np.uint64)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15):
        x = (x ^ x >> np.uint64(31)) * np.uint64(factor)
    return (np.cumsum(x) >> np.uint64(32)).astype(np.int64)
