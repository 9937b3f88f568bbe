"""A mixer is the part of a block through which tokens see earlier ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nanotrain.ops import DropoutSeed, Heads, Lines, Scoring, Segments


class Cache(Protocol):
    """What generation keeps of earlier tokens: a slot for each token, and a state for each sequence."""

    lengths: Tensor  # for each token of the pass, how long its sequence is after the pass
    lines: Lines  # the sequences, in a model that has states

    def keep(self, layer: str, rows: Tensor) -> Tensor:
        """Stores a row for each token of the pass, and returns the layer's rows by slot."""

    def attend(self, queries: Tensor, table: Tensor, heads: Heads, scoring: Scoring) -> Tensor:
        """`table` is from `keep`, and holds keys and values."""

    def states(self, layer: str, shape: tuple[int, ...]) -> Tensor:
        """The layer's table, whose rows `lines` names. A new sequence reads zeros."""

    def tensors(self) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
        """If the pass can be replayed, all that it reads: those with a row for each token, and the others."""

    def with_tensors(self, of_tokens: Sequence[Tensor]) -> "Cache":
        """A copy that has these in place of the first of `tensors`."""


class Context(NamedTuple):
    """What a block needs to know of a forward pass."""

    segments: Segments
    prepared: Any  # from `Mixer.prepare`
    dtype: torch.dtype
    seed: DropoutSeed | None  # None switches dropout off
    cache: Cache | None
    shared_kv: Tensor | None  # an earlier layer's keys and values, for a layer that has none of its own
    embedding: Tensor | None  # (tokens, size): the layer's own, in a model that has such
    wanted: Tensor | None  # the tokens for which the block gives an output; None is all

    def select(self, x: Tensor) -> Tensor:
        """The rows of the wanted tokens."""
        return x if self.wanted is None else x.index_select(0, self.wanted)

    @property
    def output_seed(self) -> DropoutSeed | None:
        """For layers that get only the wanted tokens."""
        if self.wanted is None or self.seed is None:
            return self.seed
        return self.seed._replace(token_keys=self.seed.token_keys[self.wanted])


class Mixer(nn.Module):
    slot_floats = 0  # what it keeps in the cache for each token
    state_floats = 0  # and for each sequence
    restart_length: int | None = None  # a sequence that grows past this has all its tokens computed differently
    is_replayable = False  # whether it reads only per-token tensors of its context, `prepared` being a tuple of such
    branches_on_gpu = True  # whether its ops take a forest there

    def prepare(self, segments: Segments, cache: Cache | None) -> Any:
        """Computed once in a pass, for all mixers that have the same config."""
        return None

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """From (tokens, hidden) to the same for the wanted tokens, and any keys and values that later layers share.

        A segment continues its parent, and sees no other.
        """
        raise NotImplementedError

    def saved_bytes(self, itemsize: int) -> int:
        """What `forward` keeps of each token for the backward pass, beside its input."""
        raise NotImplementedError


class MixerConfig(Protocol):
    """A frozen dataclass beside its mixer."""

    def build(self, hidden_size: int, name: str) -> Mixer: ...
