"""Per-layer embeddings: each token has a small vector for each block, which adds it through a third branch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.layers import BranchNorm, Linear, Norm, NormConfig, TokenTable
from nanotrain.model.mixers import Context
from nanotrain.ops import DropoutSeed


@dataclass(frozen=True)
class LayerEmbeddingsConfig:
    vocab_size: int
    size: int  # for each layer
    norm: NormConfig


class LayerEmbeddings(nn.Module):
    """Half comes from a table, and half from the token's main embedding."""

    def __init__(self, config: LayerEmbeddingsConfig, hidden_size: int, layers: int) -> None:
        super().__init__()
        self.size = config.size
        self.table = TokenTable(config.vocab_size, layers * config.size, bias=False)
        self.projection = Linear(hidden_size, [layers * config.size], bias=False)
        self.norm = Norm(config.size, config.norm)

    def forward(self, tokens: Tensor, embedded: Tensor, seed: DropoutSeed | None) -> list[Tensor]:
        """For each layer, (tokens, size)."""
        projected = self.projection(embedded, seed, torch.float32) * embedded.shape[1] ** -0.5
        both = (self.norm.of_groups(projected) + self.table.embed(tokens) * self.size**0.5) * 0.5**0.5
        return [part.contiguous() for part in both.to(embedded.dtype).split(self.size, dim=1)]


class EmbeddingBranch(nn.Module):
    def __init__(self, config: LayerEmbeddingsConfig, hidden_size: int) -> None:
        super().__init__()
        self.gate = Linear(hidden_size, [config.size], bias=False)
        self.down = Linear(config.size, [hidden_size], bias=False)
        self.norm = BranchNorm(hidden_size, config.norm)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.embedding is not None
        gated = ops.activate(torch.cat([self.gate(x, context.seed, x.dtype), context.embedding], dim=1), "geglu")
        return self.norm(self.down(gated, context.seed, x.dtype))

    def saved_bytes(self, itemsize: int) -> int:
        """With its share of what `LayerEmbeddings` keeps."""
        size, hidden_size = self.gate.weight.shape
        return itemsize * (2 * hidden_size + 4 * size) + 4 * size
