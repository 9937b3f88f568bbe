"""A mixer is the part of a block through which tokens see earlier ones."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nanotrain.ops import DropoutSeed, Heads, Segments


class Cache(Protocol):
    """What generation keeps of earlier tokens. Each has a slot."""

    previous: Tensor  # for each token of the pass, the slot of the one before it; its own, if it is a first one

    def keep(self, layer: str, rows: Tensor) -> Tensor:
        """Stores a row for each token of the pass, and returns the layer's rows by slot."""

    def attend(self, layer: str, qkv: Tensor, heads: Heads) -> Tensor: ...


class Context(NamedTuple):
    """What a block needs to know of a forward pass."""

    segments: Segments
    shared: Any  # from `Mixer.shared_inputs`
    dtype: torch.dtype
    seed: DropoutSeed | None  # None switches dropout off
    cache: Cache | None

    def at(self, wanted: Tensor) -> "Context":
        """For layers that take each token by itself, and get only these."""
        return self._replace(seed=self.seed and self.seed._replace(token_keys=self.seed.token_keys[wanted]))


class Mixer(nn.Module):
    def shared_inputs(self, segments: Segments) -> Any:
        """Computed once in a pass, for all mixers that have the same config."""
        return None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(tokens, hidden) to the same shape and dtype. A segment continues its parent, and sees no other."""
        raise NotImplementedError

    def forward_at(self, x: Tensor, context: Context, wanted: Tensor) -> Tensor:
        """Some rows of `forward`. A mixer that can skip the others does so here."""
        return self(x, context).index_select(0, wanted)

    def saved_bytes(self, itemsize: int) -> int:
        """What `forward` keeps of each token for the backward pass, beside its input."""
        raise NotImplementedError


class MixerConfig(Protocol):
    """A frozen dataclass beside its mixer."""

    def build(self, hidden_size: int, name: str) -> Mixer: ...
