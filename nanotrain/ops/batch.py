"""The one shape in which tokens reach the model."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _moved(fields: Sequence[Any], device: torch.device) -> list[Any]:
    return [to_device(field, device) if isinstance(field, Tensor) else field for field in fields]


class Segments(NamedTuple):
    """A forest of runs of tokens. Each continues its parent, and attends to its ancestors and causally to itself.

    They lie in depth-first order, so token i sees token j exactly if j <= i < ends[j].
    """

    boundaries: Tensor  # (segments + 1,) int32; a batch of fixed shapes repeats the last one
    parents: Tensor | None  # (segments,) int64, -1 for a root; None if all are roots
    positions: Tensor  # (tokens,) int64, from 0 in each root
    roots: Tensor  # (tokens,) int64: the first token of each one's tree
    ends: Tensor  # (tokens,) int32: where each one's descendants end
    # What the host knows without reading the device:
    max_length: int  # of a path from a root
    uniform: bool  # whether each segment is a root of exactly that length
    path_tokens: int  # the sum of each segment's length with its ancestors'

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], parents: Sequence[int] = ()) -> "Segments":
        boundaries = np.cumsum([0, *lengths])
        roots, ends, depths = boundaries[:-1].copy(), boundaries[1:].copy(), np.zeros(len(lengths), np.int64)
        children = [(child, parent) for child, parent in enumerate(parents) if parent >= 0]
        for child, parent in children:
            roots[child], depths[child] = roots[parent], depths[parent] + lengths[parent]
        for child, parent in reversed(children):
            ends[parent] = max(ends[parent], ends[child])
        positions = np.arange(boundaries[-1]) + np.repeat(depths - boundaries[:-1], lengths)
        paths = depths + lengths
        return cls(
            boundaries=torch.from_numpy(boundaries.astype(np.int32)),
            parents=torch.tensor(parents) if children else None,
            positions=torch.from_numpy(positions),
            roots=torch.from_numpy(np.repeat(roots, lengths)),
            ends=torch.from_numpy(np.repeat(ends.astype(np.int32), lengths)),
            max_length=int(paths.max()),
            uniform=not children and min(lengths) == max(lengths),
            path_tokens=int(paths.sum()),
        )

    def previous(self) -> Tensor:
        """(tokens,): the token before each in its row, or -1."""
        previous = torch.arange(-1, len(self.positions), device=self.positions.device)  # one more, for empty segments
        if self.parents is not None:
            edges = self.boundaries.long()
            previous = previous.index_put((edges[:-1],), edges[self.parents + 1] - 1)
        return torch.where(self.positions > 0, previous[:-1], -1)

    def tree_lengths(self) -> Tensor:
        """(tokens,): the longest path in each one's tree."""
        return torch.zeros_like(self.roots).scatter_reduce(0, self.roots, self.positions + 1, "amax")[self.roots]

    def to(self, device: torch.device) -> "Segments":
        return Segments(*_moved(self, device))


class Paths(NamedTuple):
    """For each of some tokens, the rows of a cache that it attends to. None is without a row."""

    slots: Tensor  # int64: one token's after another's
    boundaries: Tensor  # (tokens + 1,) int64
    # What the host knows without reading the device:
    max_length: int
    max_slot: int

    @classmethod
    def of(cls, paths: Sequence[np.ndarray]) -> "Paths":
        slots, lengths = np.concatenate(paths, dtype=np.int64), list(map(len, paths))
        if min(lengths) < 1 or slots.min() < 0:
            raise ValueError("a path is empty, or has a negative slot")
        boundaries = np.array([0, *itertools.accumulate(lengths)], np.int64)
        return cls(torch.from_numpy(slots), torch.from_numpy(boundaries), max(lengths), int(slots.max()))

    def to(self, device: torch.device) -> "Paths":
        return self if self.slots.device == device else Paths(*_moved(self, device))


class Lines(NamedTuple):
    """A pass's tokens as runs, each of which goes on from a stored state and leaves one. No run writes a row that
    another reads."""

    boundaries: Tensor  # (lines + 1,) int32
    reads: Tensor  # (lines,) int64: rows of a table of states
    writes: Tensor
    max_row: int  # which the host knows without reading the device

    @classmethod
    def of(cls, lengths: Sequence[int], reads: Sequence[int], writes: Sequence[int]) -> "Lines":
        boundaries = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
        return cls(boundaries, torch.tensor(reads), torch.tensor(writes), max(*reads, *writes))

    def to(self, device: torch.device) -> "Lines":
        return Lines(*_moved(self, device))


class Targets(NamedTuple):
    """The predictions that count. One that several rows share is here once; a token may make several."""

    sources: Tensor | None  # (targets,) int64, never falling: the tokens that predict; None if each does, once
    tokens: Tensor  # (targets,) int64: what they should predict
    counts: Tensor  # (targets,) fp32: in how many rows; 0 for filler
    uses: Tensor  # (2, uses) int64: for each scored token of each row, the row's number and the target's

    def sum_by_row(self, values: Tensor, rows: int) -> Tensor:
        """(targets,) to (rows,), for the first rows of the batch."""
        row, target = self.uses
        return values.new_zeros(rows + 1).index_add(0, row.clamp(max=rows), values.index_select(0, target))[:rows]


class Values(NamedTuple):
    """An objective's own numbers, such as advantages. Filler has 0."""

    of_rows: Tensor  # (rows + 1,) fp32; the last is for filler
    of_uses: Tensor  # (uses,) fp32, beside Targets.uses
    soft_targets: Tensor  # (targets, 2 * k) fp32: the ids of a teacher's k likeliest tokens, then their probabilities


_NOTHING = torch.empty(0, dtype=torch.int64, device="cpu")
_NO_TARGETS = Targets(_NOTHING, _NOTHING, _NOTHING.float(), _NOTHING.view(2, 0))


@functools.lru_cache(maxsize=8)
def _single_tokens(count: int) -> Segments:
    return Segments.of_lengths([1] * count)


class Batch(NamedTuple):
    """A micro-batch, or one pass of generation: segments laid end to end, without padding."""

    tokens: Tensor  # (tokens,) int64
    segments: Segments
    targets: Targets
    token_keys: Tensor  # (tokens,) int64 below 2^32: what dropout knows each token by
    values: Values | None = None

    @classmethod
    def unscored(cls, tokens: Sequence[int], positions: Sequence[int] = ()) -> "Batch":
        """One sequence or, given their positions, single tokens whose past is in a cache."""
        if positions:
            segments = _single_tokens(len(tokens))._replace(positions=torch.from_numpy(np.array(positions)))
        else:
            segments = Segments.of_lengths([len(tokens)])
        return cls(torch.from_numpy(np.array(tokens, np.int64)), segments, _NO_TARGETS, segments.positions)

    def to(self, device: torch.device) -> "Batch":
        if self.tokens.device == device:
            return self
        tokens, token_keys = _moved([self.tokens, self.token_keys], device)
        values = self.values and Values(*_moved(self.values, device))
        return Batch(tokens, self.segments.to(device), Targets(*_moved(self.targets, device)), token_keys, values)
