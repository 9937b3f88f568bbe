"""Divides groups into micro-batches. No row is padded or split; only a micro-batch is filled up.

With `shares`, a prefix that rows of a micro-batch have in common stands in it once.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.data.datasets.example import Example, Group
from nanotrain.ops.batch import Batch, Segments, Targets, Values

# Attention on a tree wastes a few percent on other branches' keys, so a row joins one only to save more than that.
_LEAST_SHARE = 1 / 16


class Leaf(NamedTuple):
    row: Example
    number: int  # its place among the rows of the groups
    shared: int  # the length of the prefix that it takes from the leaf before it

    @property
    def own(self) -> int:
        return self.row.length - self.shared


def _sort_key(row: Example) -> bytes:
    return row.tokens[:-1].astype(np.uint32).tobytes()


def in_trie_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: min(map(_sort_key, group.rows)))


def _common_prefix(row: Example, other: Example) -> int:
    length = min(row.length, other.length)
    differing = np.flatnonzero(row.tokens[:length] != other.tokens[:length])
    return int(differing[0]) if len(differing) else length


def leaves_by_group(groups: Iterable[Group], shares: bool) -> Iterator[list[Leaf]]:
    """The groups keep their order. Unless `shares` is set, so do their rows, and each is a tree of its own."""
    first, previous = 0, None
    for group in groups:
        numbered, leaves = list(enumerate(group.rows, first)), []
        for number, row in sorted(numbered, key=lambda pair: _sort_key(pair[1])) if shares else numbered:
            common = _common_prefix(row, previous) if shares and previous else 0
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


_COST_OF_SLACK = 1 / 8  # of room left in a micro-batch, against that of a token which is computed twice
_NO_ROW = 1 << 40


def passes(groups: Sequence[Group], capacity: int, shares: bool) -> Iterator[list[Group]]:
    """With `shares`, groups with one prefix come together, and a micro-batch ends early rather than inside a tree."""
    ordered = in_trie_order(groups) if shares else list(groups)
    by_group = list(leaves_by_group(ordered, shares))
    before = [0, *itertools.accumulate(sum(leaf.own for leaf in leaves) for leaves in by_group)]
    repeated = [leaves[0].shared for leaves in by_group]  # by a micro-batch that begins with this group
    first = 0
    while first < len(ordered):
        end = max(first + 1, bisect.bisect_right(before, before[first] + capacity - repeated[first]) - 1)
        if end < len(ordered):
            end = min(range(end, first, -1), key=lambda cut: repeated[cut] - before[cut] * _COST_OF_SLACK)
        yield ordered[first:end]
        first = end


def _leaves(groups: Sequence[Group], shares: bool) -> list[Leaf]:
    return list(itertools.chain.from_iterable(leaves_by_group(groups, shares)))


def computed_tokens(groups: Sequence[Group], shares: bool) -> int:
    """In one micro-batch, without filler."""
    return sum(leaf.own for leaf in _leaves(groups, shares))


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate(list(parts), dtype=np.int64)


def _targets(leaves: Sequence[Leaf], nodes: np.ndarray) -> Targets:
    scored = np.flatnonzero(np.concatenate([leaf.row.scored[1:] for leaf in leaves]))
    sources, tokens = nodes[scored], _joined(leaf.row.tokens[1:] for leaf in leaves)[scored]
    rows = np.repeat([leaf.number for leaf in leaves], [leaf.row.length for leaf in leaves])[scored]
    used, counts = np.arange(len(scored)), np.ones(len(scored), np.int64)
    if any(leaf.shared for leaf in leaves):
        pairs, used, counts = np.unique(sources << 32 | tokens, return_inverse=True, return_counts=True)
        sources, tokens = pairs >> 32, pairs & 0xFFFFFFFF
    return Targets(*map(torch.from_numpy, (sources, tokens, counts.astype(np.float32), np.stack([rows, used]))))


def _filled(groups: Sequence[Group], shares: bool, first_token: int, size: int, max_length: int) -> Batch:
    """The groups' rows, and then unscored ones up to `size` tokens."""
    leaves = _leaves(groups, shares)
    for missing in range(size - sum(leaf.own for leaf in leaves), 0, -max_length):
        length = min(max_length, missing)
        leaves.append(Leaf(Example(np.zeros(length + 1, np.int64), np.zeros(length + 1, bool)), _NO_ROW, 0))
    lengths, parents, nodes, is_own = grow(leaves)
    # Either way, a token keeps its dropout mask however a step falls into micro-batches and ranks.
    if shares:
        token_keys = _joined(start_hashes(leaf.row) for leaf in leaves)[is_own]
    else:
        token_keys = np.arange(first_token, first_token + len(nodes))
    return Batch(
        tokens=torch.from_numpy(_joined(leaf.row.tokens[:-1] for leaf in leaves)[is_own]),
        segments=Segments.of_lengths(lengths, parents),
        targets=_targets(leaves, nodes),
        token_keys=torch.from_numpy(token_keys),
    )


def _padded(tensor: Tensor, length: int, value: int = 0) -> Tensor:
    return F.pad(tensor, (0, length - tensor.shape[-1]), value=value)


def _with_targets(batch: Batch, count: int) -> Batch:
    """Adds targets that count 0 times, at the last token."""
    sources, tokens, counts, uses = batch.targets
    assert sources is not None
    sources = _padded(sources, count, len(batch.tokens) - 1)
    is_each_token = torch.equal(sources, torch.arange(len(batch.tokens)))
    targets = Targets(None if is_each_token else sources, _padded(tokens, count), _padded(counts, count), uses)
    return batch._replace(targets=targets)


def _with_values(batch: Batch, groups: Sequence[Group], rows: int) -> Batch:
    of_rows, row_of_use = np.zeros(rows + 1, np.float32), batch.targets.uses[0].numpy()
    given = [value for group in groups for value in group.row_values]
    of_rows[: len(given)] = given
    of_uses = np.zeros(len(row_of_use), np.float32)
    by_token = np.concatenate([values for group in groups for values in group.token_values] or [np.empty(0)])
    uses = np.argsort(row_of_use, kind="stable")[: len(by_token)]
    soft = np.zeros((len(batch.targets.tokens), by_token.shape[1] if by_token.ndim == 2 else 0), np.float32)
    if by_token.ndim == 2:
        soft[batch.targets.uses[1].numpy()[uses]] = by_token
    else:
        of_uses[uses] = by_token
    return batch._replace(values=Values(*map(torch.from_numpy, (of_rows, of_uses, soft))))


def collate(
    groups: Sequence[Group], shares: bool, first_token: int = 0, multiple: int = 1, has_values: bool = False
) -> Batch:
    """A batch of a multiple of tokens, and of targets. `first_token` is its number in the step."""

    def rounded(count: int) -> int:
        return math.ceil(max(1, count) / multiple) * multiple

    batch = _filled(groups, shares, first_token, rounded(computed_tokens(groups, shares)), multiple)
    batch = _with_targets(batch, rounded(len(batch.targets.tokens)))
    return _with_values(batch, groups, sum(len(group.rows) for group in groups)) if has_values else batch


@dataclass(frozen=True, kw_only=True)
class FixedShapes:
    """Makes batches that all have the same shapes, for torch.compile and CUDA graphs."""

    size: int
    max_length: int
    uniform: bool
    max_rows: int
    has_values: bool = False

    def __call__(self, groups: Sequence[Group], shares: bool, first_token: int = 0) -> Batch:
        batch = _filled(groups, shares, first_token, self.size, self.max_length)
        batch = batch._replace(
            segments=self._segments(batch.segments, shares), targets=self._targets(batch.targets, shares)
        )
        return _with_values(batch, groups, self.max_rows) if self.has_values else batch

    def _segments(self, segments: Segments, shares: bool) -> Segments:
        count = (2 if shares else 1) * self.max_rows + self.size // self.max_length + 1  # a row may split a segment
        parents = torch.tensor([-1]) if segments.parents is None else segments.parents
        return segments._replace(
            boundaries=_padded(segments.boundaries, count + 1, self.size),
            parents=_padded(parents, count, -1) if shares else None,
            max_length=self.max_length,
            uniform=self.uniform and not shares,
        )

    def _targets(self, targets: Targets, shares: bool) -> Targets:
        sources, tokens, counts, (rows, used) = targets
        assert sources is not None
        if shares:  # where a row branches off, a token may have one more target
            count, most_uses = self.size + self.max_rows, self.max_rows * self.max_length
            uses = torch.stack([_padded(rows, most_uses, _NO_ROW), _padded(used, most_uses)])
            return Targets(_padded(sources, count, self.size - 1), _padded(tokens, count), _padded(counts, count), uses)
        tokens, counts = (x.new_zeros(self.size).index_copy_(0, sources, x) for x in (tokens, counts))
        uses = torch.stack([_padded(rows, self.size, _NO_ROW), _padded(sources, self.size)])
        return Targets(None, tokens, counts, uses)
