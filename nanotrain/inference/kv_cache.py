"""The keys and values of many sequences. Each token has a slot: the same row in every layer's table.

A sequence is a path of slots. Prompts form a trie, so a prefix that they share has its slots once. Recurrent
layers have a state instead, which is too large to keep for every token: only the slots that end a line get one.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.data import Example, Group, packing
from nanotrain.model import Decoder
from nanotrain.ops import Batch, Heads, Lines, Paths, Scoring, Segments

_ROOT = -1
_FEW_READS = 1 << 13  # of keys by a pass's prompts: so few go the way of single tokens, which can be replayed
_NO_STATE = 0  # a row of zeros


class Line(NamedTuple):
    """A sequence, of which the last `new` tokens are still to be computed."""

    path: np.ndarray  # a slot for each token
    new: Sequence[int]


class _Prefill(NamedTuple):
    """A pass's prompts as a forest, with the cached tokens that they go on from."""

    segments: Segments
    slots: Tensor  # of each of its tokens
    wanted: Tensor  # the places of the new ones


def bytes_per_slot(model: Decoder) -> int:
    return sum(4 * block.mixer.slot_floats for block in model.blocks)


def bytes_per_state(model: Decoder) -> int:
    return sum(4 * block.mixer.state_floats for block in model.blocks)


def _forest_of(lines: Sequence[Line]) -> tuple[Segments, np.ndarray]:
    rows = [Example(np.append(line.path, 0), np.empty(0)) for line in lines]  # a row's last token is only a target
    (leaves,) = packing.leaves_by_group([Group(rows, 0)], shares=True)
    lengths, parents, _, is_own = packing.grow(leaves)
    return Segments.of_lengths(lengths, parents), np.concatenate([leaf.row.tokens[:-1] for leaf in leaves])[is_own]


class KVCache:
    """Holds fp32, so keys keep their offset and need none of the shift that 16-bit attention does.

    The tables grow with use, and pass `capacity` slots only when more are planned for.
    """

    def __init__(self, capacity: int, device: torch.device, has_states: bool = False) -> None:
        """With states, a line's new tokens must be its own, and follow a slot that ended a line."""
        self.capacity, self.device, self.has_states = capacity, device, has_states
        self._tables: dict[str, Tensor] = {}
        self._windows: dict[int | None, None] = {}  # of the layers, in their order
        self._size = 0  # slots that were ever taken
        self._planned = self._planned_states = 0
        self._free: list[int] = []
        self._children: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._users: Counter[int] = Counter()  # prompts, by slot
        self._states: dict[int, int] = {}  # rows of the states' tables, by slot
        self._state_count, self._free_states = _NO_STATE + 1, list[int]()

    @property
    def shared_slots(self) -> int:
        return len(self._children)

    def plan_for(self, slots: int, states: int) -> None:
        """Tables that must grow take room for this many, so that they seldom do."""
        if slots > self._planned:
            self._planned = slots if self.has_states else max(slots, min(2 * self._planned, self.capacity))
        self._planned_states = states

    def take(self) -> int:
        if not self._free:
            self._free.append(self._size)
            self._size += 1
        return self._free.pop()

    def give_back(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._free.append(slot)
            if slot in self._states:
                self._free_states.append(self._states.pop(slot))

    def move_state(self, slot: int, following: int) -> None:
        """For a slot that nothing else will follow, so that its state is updated in place."""
        if slot in self._states:
            self._states[following] = self._states.pop(slot)

    def known(self, tokens: Sequence[int]) -> list[int]:
        """The slots of the longest prefix that is there already."""
        path, slot = [], _ROOT
        for token in tokens:
            if (slot := self._children.get((slot, token), _ROOT)) == _ROOT:
                break
            path.append(slot)
        return path

    def share(self, tokens: Sequence[int]) -> Line:
        """Adds a prompt to the trie. Its new tokens must be in the next pass."""
        path = self.known(tokens)
        new = tokens[len(path) :]
        for token in new:
            self._children[path[-1] if path else _ROOT, token] = slot = self.take()
            path.append(slot)
        self._users.update(path)
        return Line(np.array(path, np.int64), new)

    def release(self, tokens: Sequence[int]) -> None:
        """Undoes `share`."""
        path = self.known(tokens)
        self._users.subtract(path)
        for parent, token, slot in zip([_ROOT, *path], tokens, path, strict=False):
            if not self._users[slot]:
                del self._children[parent, token], self._users[slot]
                self.give_back([slot])

    def _lines(self, lines: Sequence[Line]) -> Lines:
        reads, writes = [], []
        for path, new in lines:
            last, before = int(path[-1]), int(path[-len(new) - 1]) if len(new) < len(path) else None
            if last in self._states:
                reads.append(self._states[last])
            else:
                reads.append(_NO_STATE if before is None else self._states[before])
                if not self._free_states:
                    self._free_states.append(self._state_count)
                    self._state_count += 1
                self._states[last] = self._free_states.pop()
            writes.append(self._states[last])
        return Lines.of([len(line.new) for line in lines], reads, writes).to(self.device)

    def begin_pass(self, going_on: Sequence[Line], prompts: Sequence[Line]) -> tuple[Batch, Tensor | None]:
        """The batch of all new tokens, and the place in it of each line's last, if not all are."""
        lines = *going_on, *prompts
        if self.device.type == "cpu" and sum(len(path) * len(new) for path, new in prompts) <= _FEW_READS:
            going_on, prompts = lines, ()
        found: dict[int, tuple[int, int, int]] = {}  # by slot: the token, its position, and its line's length
        for path, new in lines:
            for position, token in enumerate(new, len(path) - len(new)):
                found[int(path[position])] = token, position, len(path)
        # Each new token of a line that goes on reads the cache by a path of its own.
        singles = [path[: end + 1] for path, new in going_on for end in range(len(path) - len(new), len(path))]
        order = [int(path[-1]) for path in singles]
        self._singles, self._prefill = singles, None
        self._single_count, self._paths = len(singles), dict[int | None, Paths]()  # by window
        if prompts:
            segments, slots = _forest_of(prompts)
            distinct, places = np.unique(slots, return_index=True)  # a forest repeats a very short prefix
            wanted = np.sort(places[np.isin(distinct, list(found))])
            order += slots[wanted].tolist()
            tensors = (torch.from_numpy(x).to(self.device) for x in (slots, wanted))
            self._prefill = _Prefill(segments.to(self.device), *tensors)
        tokens, positions, lengths = zip(*map(found.__getitem__, order), strict=True)
        self._slots, self.lengths = (torch.from_numpy(np.array(x)).to(self.device) for x in (order, lengths))
        place_of = {slot: place for place, slot in enumerate(order)}
        if self.has_states:
            self.lines = self._lines(sorted(lines, key=lambda line: place_of[line.path[-1]]))
        batch = Batch.unscored(tokens, positions).to(self.device)
        if not prompts and len(singles) == len(lines):
            return batch, None
        return batch, torch.tensor([place_of[line.path[-1]] for line in lines], device=self.device)

    def _table(self, layer: str, shape: tuple[int, ...], needed: int, planned: int) -> Tensor:
        """With at least the needed rows. The first begins as zeros."""
        table = self._tables.get(layer)
        if table is None or len(table) < needed:
            old = torch.zeros(1, *shape, device=self.device) if table is None else table
            self._tables[layer] = table = old.new_empty(max(needed, planned), *shape)
            table[: len(old)] = old
        return table

    def keep(self, layer: str, rows: Tensor) -> Tensor:
        table = self._table(layer, rows.shape[1:], self._size, self._planned)
        ops.put_rows(table, self._slots, rows, self._size - 1)
        return table

    def states(self, layer: str, shape: tuple[int, ...]) -> Tensor:
        return self._table(layer, shape, self._state_count, self._planned_states)

    def _paths_in(self, window: int | None) -> Paths:
        if window not in self._paths:
            self._paths[window] = Paths.of([path[-(window or 0) :] for path in self._singles]).to(self.device)
        return self._paths[window]

    def tensors(self) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
        tables = list(self._tables.values())
        if self._prefill or not tables or tables[0].shape[0] < self._size:  # they all grow together
            return None
        paths = list(map(self._paths_in, self._windows))
        return (self._slots, *(each.boundaries for each in paths)), (*tables, *(each.slots for each in paths))

    def with_tensors(self, of_tokens: Sequence[Tensor]) -> "KVCache":
        twin, (slots, *boundaries) = copy.copy(self), of_tokens
        twin._slots, twin._single_count = slots, len(slots)
        twin._paths = {w: self._paths[w]._replace(boundaries=b) for w, b in zip(self._windows, boundaries, strict=True)}
        return twin

    def attend(self, queries: Tensor, table: Tensor, heads: Heads, scoring: Scoring) -> Tensor:
        singles, parts = self._single_count, []
        self._windows[scoring.window] = None
        if singles:
            parts.append(ops.cached_attention(queries[:singles], table, self._paths_in(scoring.window), heads, scoring))
        if self._prefill:
            segments, slots, wanted = self._prefill
            placed = queries.new_zeros(len(slots), queries.shape[1]).index_copy_(0, wanted, queries[singles:])
            parts.append(ops.attention(torch.cat([placed, table[slots]], dim=1), segments, heads, wanted, scoring))
        return parts[0] if len(parts) == 1 else torch.cat(parts)
