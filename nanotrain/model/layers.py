"""The decoder's parts, other than its mixers. LoRA and FP8 replace some of them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.ops import DropoutSeed, Head, LoraFactors, TrainedRows, reference
from nanotrain.ops.arguments import derived_key
from nanotrain.ops.cpu import library
from nanotrain.ops.quantized import Int8

Branches = tuple[Tensor, ...]  # outputs that are still to be added to the residual stream


_GATHERED_AT_ONCE = 1 << 24  # values of a head's rows


class Linear(nn.Module):
    """One matmul for one or more projections of the same input, whose outputs lie side by side."""

    def __init__(self, inputs: int, widths: list[int], bias: bool) -> None:
        super().__init__()
        self.widths = widths
        self.weight = nn.Parameter(torch.empty(sum(widths), inputs))
        self.bias = nn.Parameter(torch.empty(sum(widths))) if bias else None

    def lora_factors(self, seed: DropoutSeed | None) -> Sequence[LoraFactors]:
        return ()

    def forward(self, x: Tensor, seed: DropoutSeed | None, dtype: torch.dtype | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, self.lora_factors(seed), dtype or x.dtype)


def linears_in(model: nn.Module) -> dict[str, Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear)}


class TokenTable(nn.Module):
    """A row for each token: the embedding, the head, or both."""

    int8_uses: tuple[str, ...] = ()  # "decoding" and "loss": where a frozen head on a CPU takes a quicker copy
    _int8: tuple[Tensor, Int8] | None = None  # after the weight that it was made from

    def __init__(self, vocab_size: int, width: int, bias: bool, cap: float | None = None) -> None:
        super().__init__()
        self.cap = cap  # logits become cap * tanh(logits / cap)
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.bias = nn.Parameter(torch.empty(vocab_size)) if bias else None

    def trained_rows(self) -> TrainedRows | None:
        return None

    def embed(self, tokens: Tensor) -> Tensor:
        return ops.embed(self.weight, tokens)

    def int8(self, use: str) -> Int8 | None:
        if use not in self.int8_uses or self.weight.requires_grad or torch.compiler.is_compiling():
            return None
        if not (library.selected() and library.selected().has_integer_products):
            return None
        if not self._int8 or self._int8[0] is not self.weight:
            with torch.inference_mode(False):
                self._int8 = self.weight, Int8(self.weight)
        return self._int8[1]

    def logits(self, hidden: Tensor, may_round: bool = False, only: Tensor | None = None) -> Tensor:
        """Given `only`, the columns of other tokens are left unset."""
        if only is not None:
            some = ops.linear(
                hidden, self.weight[only], None if self.bias is None else self.bias[only], (), torch.float32
            )
            return some.new_empty(len(some), len(self.weight)).index_copy_(1, only, reference.soft_cap(some, self.cap))
        weight = (self.int8("decoding") if may_round else None) or self.weight
        return reference.soft_cap(ops.linear(hidden, weight, self.bias, (), torch.float32), self.cap)

    def _head(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Head]:
        """The hidden states and the head that give the logits divided by the temperature."""
        head = Head(self.weight, self.bias, self.trained_rows(), self.cap, self.int8("loss"))
        if temperature == 1:
            return hidden, head
        bias = None if self.bias is None else self.bias.float() / temperature
        return hidden / temperature, head._replace(bias=bias, cap=self.cap and self.cap / temperature)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Each target's. All logits never exist at once."""
        return ops.head_log_probs(*self._head(hidden, temperature), targets)

    def loss(self, hidden: Tensor, targets: Tensor, counts: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """-(log_probs(...) * counts).sum(), in one pass over the head, and those log_probs without gradients."""
        return ops.head_loss(*self._head(hidden, temperature), targets, counts)

    def _log_odds(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """From (targets, 1 + k) ids to (targets, k): how far each one's logit is below the first's."""
        logits = (self.embed(ids.flatten()).unflatten(0, ids.shape) @ reference.widened(hidden)[..., None])[..., 0]
        logits = reference.soft_cap(logits if self.bias is None else logits + self.bias[ids], self.cap)
        return logits[:, :1] - logits[:, 1:]

    def soft_loss(self, hidden: Tensor, targets: Tensor, counts: Tensor, soft: Tensor) -> tuple[Tensor, Tensor]:
        """As `loss`, for the KL divergence from a teacher, of which `soft` has the likeliest tokens.

        Each one's cross-entropy is the target's plus a difference of two logits, so `loss` does all the heavy work. A
        target that is not among them counts whole, which on average stands in for the teacher's other tokens.
        """
        ids, probabilities = soft.tensor_split(2, dim=1)
        ids = torch.cat([targets[:, None], ids.long()], dim=1)
        weights = probabilities.sum(1) + (ids[:, 1:] != ids[:, :1]).all(1)
        loss, log_probs = self.loss(hidden, targets, counts * weights)
        size = max(1, _GATHERED_AT_ONCE // (ids.shape[1] * hidden.shape[1]))
        chunks = zip(hidden.split(size), ids.split(size), strict=True)
        log_odds = torch.cat([reference.checkpoint(self._log_odds, *chunk) for chunk in chunks])
        return loss + ((probabilities * log_odds + probabilities.xlogy(probabilities)).sum(1) * counts).sum(), log_probs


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


class Dropout(nn.Module):
    """Its masks follow from the step's seed and from `site`, which stored runs depend on."""

    def __init__(self, rate: float, site: str) -> None:
        super().__init__()
        self.rate, self.site = rate, site
        self.index: Tensor | None = None  # its place in a SeedTable

    def own_seed(self, seed: DropoutSeed | None) -> DropoutSeed | None:
        if not self.rate or seed is None:
            return None
        return seed.for_site(self.site) if self.index is None else seed._replace(key=seed.key[self.index])

    def forward(self, x: Tensor, seed: DropoutSeed | None) -> Tensor:
        own = self.own_seed(seed)
        return x if own is None else ops.dropout(x, self.rate, own)


class SeedTable:
    """Turns a seed's key into a tensor of every site's key, so that one compiled block serves all blocks and steps."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.dropouts = [module for module in model.modules() if isinstance(module, Dropout) and module.rate]
        for index, dropout in enumerate(self.dropouts):
            dropout.index = torch.tensor([index], device=device)

    def __call__(self, key: int) -> Tensor | None:
        """On the host."""
        return torch.tensor([derived_key(key, dropout.site) for dropout in self.dropouts]) if self.dropouts else None


@dataclass(frozen=True)
class LayerEmbeddingsConfig:
    vocab_size: int
    size: int  # for each layer
    norm: NormConfig


class LayerEmbeddings(nn.Module):
    """A small vector for each token and block. Half comes from a table, and half from the token's main embedding."""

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
    """The third branch of a block, through which it adds its per-layer embedding."""

    def __init__(self, config: LayerEmbeddingsConfig, hidden_size: int) -> None:
        super().__init__()
        self.gate = Linear(hidden_size, [config.size], bias=False)
        self.down = Linear(config.size, [hidden_size], bias=False)
        self.norm = BranchNorm(hidden_size, config.norm)

    def forward(self, x: Tensor, embedding: Tensor, seed: DropoutSeed | None) -> Tensor:
        gated = ops.activate(torch.cat([self.gate(x, seed), embedding], dim=1), "geglu")
        return self.norm(self.down(gated, seed))

    def saved_bytes(self, itemsize: int) -> int:
        """With its share of what `LayerEmbeddings` keeps."""
        size, hidden_size = self.gate.weight.shape
        return itemsize * (2 * hidden_size + 4 * size) + 4 * size
