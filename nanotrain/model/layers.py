"""The modules that hold weights. LoRA and FP8 replace some of them."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.ops import DropoutSeed, TrainedRows, reference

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

    def __init__(self, vocab_size: int, width: int, bias: bool, cap: float | None = None) -> None:
        super().__init__()
        self.cap = cap  # logits become cap * tanh(logits / cap)
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.bias = nn.Parameter(torch.empty(vocab_size)) if bias else None

    def trained_rows(self) -> TrainedRows | None:
        return None

    def embed(self, tokens: Tensor) -> Tensor:
        return ops.embed(self.weight, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return reference.soft_cap(ops.linear(hidden, self.weight, self.bias, (), torch.float32), self.cap)

    def _tempered(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor | None, float | None]:
        """The hidden states, bias and cap that give the logits divided by the temperature."""
        if temperature == 1:
            return hidden, self.bias, self.cap
        bias = None if self.bias is None else self.bias.float() / temperature
        return hidden / temperature, bias, self.cap and self.cap / temperature

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Each target's. All logits never exist at once."""
        hidden, bias, cap = self._tempered(hidden, temperature)
        return ops.head_log_probs(hidden, self.weight, bias, self.trained_rows(), targets, cap)

    def loss(self, hidden: Tensor, targets: Tensor, counts: Tensor, temperature: float = 1.0) -> Tensor:
        """-(log_probs(...) * counts).sum(), in one pass over the head."""
        hidden, bias, cap = self._tempered(hidden, temperature)
        return ops.head_loss(hidden, self.weight, bias, self.trained_rows(), targets, counts, cap)


@dataclass(frozen=True)
class NormConfig:
    eps: float
    layer_norm: bool = False  # else RMSNorm
    adds_one: bool = False  # to the stored weight
    scale: float = 1.0  # of an RMSNorm's result


class Norm(nn.Module):
    """Adds the last branches to the residual stream, and returns the stream and its norm."""

    def __init__(self, width: int, config: NormConfig, first_factor: float = 1.0) -> None:
        super().__init__()
        self.first_factor = first_factor  # of a new model
        self.eps, self.layer_norm, self.adds_one, self.scale = astuple(config)
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.layer_norm else None

    def draw(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        tensor.fill_(0.0 if name == "bias" else self.first_factor - self.adds_one)

    def factors(self) -> Tensor:
        """What the normalised values are multiplied by, in fp32."""
        factors = self.weight.float() + 1 if self.adds_one else self.weight.float()
        return factors if self.scale == 1 else factors * self.scale

    def forward(self, stream: Tensor, branches: Branches, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        bias = None if self.bias is None else self.bias.float()
        return ops.add_norm(stream, branches, self.factors(), bias, self.eps, self.layer_norm, dtype)

    def of_groups(self, x: Tensor, gate: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """The RMSNorm of each run of columns that is as wide as the weight, times silu(gate)."""
        size, factors = len(self.weight), self.factors()
        factors = factors if size == x.shape[1] else factors.repeat(x.shape[1] // size)
        return ops.group_norm(x, factors, size, self.eps, gate, dtype or x.dtype)


class NoNorm(nn.Module):
    """In place of a Norm, where branches read the stream as it is."""

    def forward(self, stream: Tensor, branches: Branches, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        stream = sum(branches, stream)
        return stream, stream.to(dtype)


class BranchNorm(Norm):
    """Of a branch's output. Its weights can be so large that the result is past the range of fp16."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.of_groups(x, dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)
