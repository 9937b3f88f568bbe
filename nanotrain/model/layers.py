"""The modules that hold weights. LoRA and FP8 replace some of them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.ops import DropoutSeed, TrainedRows

Branches = tuple[Tensor, ...]  # outputs that are still to be added to the residual stream


class Linear(nn.Module):
    """One matmul for one or more projections of the same input, whose outputs lie side by side."""

    def __init__(self, inputs: int, widths: list[int], bias: bool) -> None:
        super().__init__()
        self.widths = widths
        self.weight = nn.Parameter(torch.empty(sum(widths), inputs))
        self.bias = nn.Parameter(torch.empty(sum(widths))) if bias else None

    def forward(self, x: Tensor, seed: DropoutSeed | None, dtype: torch.dtype) -> Tensor:
        return ops.linear(x, self.weight, self.bias, (), dtype)  # `seed` is for the layers that replace this one


def linears_in(model: nn.Module) -> dict[str, Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear)}


class TokenTable(nn.Module):
    """A row for each token: the embedding, the head, or both."""

    def __init__(self, vocab_size: int, width: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.bias = nn.Parameter(torch.empty(vocab_size)) if bias else None

    def trained_rows(self) -> TrainedRows | None:
        return None

    def embed(self, tokens: Tensor) -> Tensor:
        return ops.embed(self.weight, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.weight, self.bias, (), torch.float32)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each target's. All logits never exist at once."""
        return ops.head_log_probs(hidden, self.weight, self.bias, self.trained_rows(), targets)

    def loss(self, hidden: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
        """-(log_probs(...) * counts).sum(), in one pass over the head."""
        return ops.head_loss(hidden, self.weight, self.bias, self.trained_rows(), targets, counts)


@dataclass(frozen=True)
class NormConfig:
    eps: float
    layer_norm: bool = False  # else RMSNorm


class Norm(nn.Module):
    """Adds the last branches to the residual stream, and returns the stream and its norm."""

    def __init__(self, width: int, config: NormConfig) -> None:
        super().__init__()
        self.eps, self.layer_norm = config.eps, config.layer_norm
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.layer_norm else None

    def forward(self, stream: Tensor, branches: Branches, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        bias = None if self.bias is None else self.bias.float()
        return ops.add_norm(stream, branches, self.weight.float(), bias, self.eps, self.layer_norm, dtype)
