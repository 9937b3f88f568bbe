"""A mixer is the part of a block through which tokens see earlier ones."""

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


class Context(NamedTuple):
    """What a block needs to know of a forward pass."""

    segments: Segments
    shared: Any  # from `Mixer.shared_inputs`
    dtype: torch.dtype
    seed: DropoutSeed | None  # None switches dropout off
    cache: Cache | None
    borrowed: Tensor | None = None  # what an earlier layer's mixer lent
    embedding: Tensor | None = None  # (tokens, size): the layer's own, in a model that has such

    def at(self, wanted: Tensor) -> "Context":
        """For layers that take each token by itself, and get only these."""
        seed = self.seed and self.seed._replace(token_keys=self.seed.token_keys[wanted])
        return self._replace(seed=seed, embedding=None if self.embedding is None else self.embedding[wanted])


class Mixer(nn.Module):
    slot_floats = 0  # what it keeps in the cache for each token
    state_floats = 0  # and for each sequence
    restart_length: int | None = None  # a sequence that grows past this has all its tokens computed differently
    branches_on_gpu = True  # whether its ops take a forest there

    def shared_inputs(self, segments: Segments, cache: Cache | None) -> Any:
        """Computed once in a pass, for all mixers that have the same config."""
        return None

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From (tokens, hidden) to the same for the `wanted` tokens or all, and anything that it lends to later layers.

        A segment continues its parent, and sees no other.
        """
        raise NotImplementedError

    def saved_bytes(self, itemsize: int) -> int:
        """What `forward` keeps of each token for the backward pass, beside its input."""
        raise NotImplementedError


def project_out(out: nn.Module, mixed: Tensor, context: Context, wanted: Tensor | None) -> Tensor:
    """A mixer's last linear layer, for the wanted tokens alone."""
    if wanted is not None:
        mixed, context = mixed.index_select(0, wanted), context.at(wanted)
    return out(mixed, context.seed, mixed.dtype)


class MixerConfig(Protocol):
    """A frozen dataclass beside its mixer."""

    def build(self, hidden_size: int, name: str) -> Mixer: ...
