"""The one decoder. Activations are (tokens, width): a batch is documents laid end to end.

The residual stream is fp32. Matmul operands are `Decoder.compute_dtype`, whatever the weights are stored as.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.batch import Batch
from nanotrain.model.config import DecoderConfig
from nanotrain.model.dropout import Dropout
from nanotrain.model.kv_cache import KVCache
from nanotrain.model.rotary import cos_and_sin
from nanotrain.ops import device, reference
from nanotrain.ops.shapes import Noise, Rows


@dataclass(frozen=True)
class Context:
    """What all layers of one forward pass share."""

    batch: Batch
    cos: Tensor
    sin: Tensor
    dtype: torch.dtype
    noise: Noise | None  # None switches dropout off
    cache: KVCache | None


class Linear(nn.Module):
    """One matmul for one or more projections of the same input, whose outputs lie side by side."""

    def __init__(self, inputs: int, widths: list[int], bias: bool) -> None:
        super().__init__()
        self.widths = widths
        self.weight = nn.Parameter(torch.empty(sum(widths), inputs))
        self.bias = nn.Parameter(torch.empty(sum(widths))) if bias else None

    def forward(self, x: Tensor, noise: Noise | None, dtype: torch.dtype) -> Tensor:
        return ops.linear(x, self.weight, self.bias, (), dtype)  # `noise` is for the layers that replace this one


class TokenTable(nn.Module):
    """A row for each token: the embedding, the head, or both."""

    def __init__(self, config: DecoderConfig, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.bias = nn.Parameter(torch.empty(config.vocab_size)) if bias else None

    def trained_rows(self) -> Rows | None:
        return None

    def embed(self, tokens: Tensor) -> Tensor:
        return ops.embed(self.weight, tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.weight, self.bias, (), torch.float32)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return ops.head_loss(hidden, self.weight, self.bias, self.trained_rows(), targets)


class Norm(nn.Module):
    """Adds the last branch to the residual stream, and returns the stream and its norm."""

    def __init__(self, width: int, eps: float, layer_norm: bool) -> None:
        super().__init__()
        self.eps, self.layer_norm = eps, layer_norm
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if layer_norm else None

    def forward(self, stream: Tensor, branch: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        bias = None if self.bias is None else self.bias.float()
        return ops.add_norm(stream, branch, self.weight.float(), bias, self.eps, self.layer_norm, dtype)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, name: str) -> None:
        super().__init__()
        self.name, self.heads = name, config.heads
        self.qkv = Linear(config.hidden_size, self.heads.widths, config.qkv_bias)
        self.out = Linear(self.heads.widths[0], [config.hidden_size], config.attention_out_bias)
        self.q_norm = Norm(config.head_size, config.norm_eps, False) if config.qk_norm else None
        self.k_norm = Norm(config.head_size, config.norm_eps, False) if config.qk_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv = self.qkv(x, context.noise, torch.float32)  # rounded only after RoPE and the key shift
        if self.q_norm and self.k_norm:
            q, k, v = qkv.split(self.heads.widths, dim=1)
            qkv = torch.cat([self._norm_heads(self.q_norm, q), self._norm_heads(self.k_norm, k), v], dim=1)
        if context.cache:
            qkv = ops.rope(qkv, context.cos, context.sin, None, self.heads, torch.float32)
            mixed = context.cache.attend(self.name, qkv).to(x.dtype)
        else:
            batch = context.batch
            qkv = ops.rope(qkv, context.cos, context.sin, batch.positions, self.heads, x.dtype)
            if batch.extent:
                mixed = device.attention(qkv, batch.positions, batch.boundaries, batch.extent, self.heads)
            else:
                mixed = ops.attention(qkv, batch.boundaries, self.heads)
        return self.out(mixed.contiguous(), context.noise, x.dtype)

    def _norm_heads(self, norm: Norm, x: Tensor) -> Tensor:
        return norm(x.contiguous().view(-1, self.heads.size), None, x.dtype)[1].view(x.shape)


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = Linear(config.hidden_size, config.mlp_widths, config.mlp_bias)
        self.down = Linear(config.mlp_size, [config.hidden_size], config.mlp_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down(ops.activate(self.up(x, context.noise, x.dtype), self.activation), context.noise, x.dtype)


class Block(nn.Module):
    """Takes and returns the stream beside a branch that is still to be added: the next norm does both at once."""

    def __init__(self, config: DecoderConfig, name: str) -> None:
        super().__init__()
        self.parallel = config.parallel_residual
        self.attention_norm = Norm(config.hidden_size, config.norm_eps, config.layer_norm)
        self.attention = Attention(config, name)
        self.mlp_norm = None if config.shared_norm else Norm(config.hidden_size, config.norm_eps, config.layer_norm)
        self.mlp = MLP(config)
        self.attention_dropout = Dropout(config.residual_dropout, f"{name}.attention")
        self.mlp_dropout = Dropout(config.residual_dropout, f"{name}.mlp")

    def forward(self, stream: Tensor, branch: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        stream, x = self.attention_norm(stream, branch, context.dtype)
        attended = self.attention_dropout(self.attention(x, context), context.noise)
        if self.mlp_norm:
            stream, x = self.mlp_norm(stream, None if self.parallel else attended, context.dtype)
        if self.parallel:
            stream = ops.add(stream, attended)
        return stream, self.mlp_dropout(self.mlp(x, context), context.noise)


class Decoder(nn.Module):
    """Built with empty weights: call `initialize`, or load a checkpoint."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = torch.float32
        self.recompute = False  # keep only each block's input, and run the block again in the backward pass
        self.again = reference.again  # how that is done
        self.embedding = TokenTable(config, config.head_bias and config.tied)
        self.embedding_dropout = Dropout(config.embedding_dropout, "embedding")
        self.blocks = nn.ModuleList(Block(config, f"blocks.{index}") for index in range(config.layers))
        self.norm = Norm(config.hidden_size, config.norm_eps, config.layer_norm)
        self.head = None if config.tied else TokenTable(config, config.head_bias)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                parameter.normal_(std=self.config.init_std, generator=generator)
            else:
                parameter.fill_(0.0 if name.endswith("bias") else 1.0)

    def forward(self, batch: Batch, noise: Noise | None = None) -> Tensor:
        """The loss in nats, summed over the scored tokens. The head sees no others."""
        stream, branch = self._run_blocks(batch, noise, None)
        if len(batch.scored) < len(batch.tokens):
            stream, branch = stream[batch.scored], branch[batch.scored]
        return self.loss(stream, branch, batch.targets)

    def loss(self, stream: Tensor, branch: Tensor, targets: Tensor) -> Tensor:
        _, hidden = self.norm(stream, branch, self.compute_dtype)
        return (self.head or self.embedding).loss(hidden, targets)

    def logits(self, batch: Batch, cache: KVCache | None = None, last_only: bool = False) -> Tensor:
        """(tokens, vocab_size), or (1, vocab_size). The head runs in fp32, so its weight needs no shift."""
        stream, branch = (x[-1:] if last_only else x for x in self._run_blocks(batch, None, cache))
        _, hidden = self.norm(stream + branch, None, torch.float32)
        return (self.head or self.embedding).logits(hidden)

    def _run_blocks(self, batch: Batch, noise: Noise | None, cache: KVCache | None) -> tuple[Tensor, Tensor]:
        context = Context(batch, *cos_and_sin(self.config, batch.positions), self.compute_dtype, noise, cache)
        stream = self.embedding_dropout(self.embedding.embed(batch.tokens), noise)
        branch = None
        for block in self.blocks:
            if self.recompute and torch.is_grad_enabled():
                stream, branch = self.again(block, stream, branch, context)
            else:
                stream, branch = block(stream, branch, context)
        assert branch is not None
        return stream, branch
