"""Causal attention with rotary positions and grouped queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.model.layers import Linear, Norm, NormConfig
from nanotrain.model.mixers import Context, Mixer
from nanotrain.model.rotary import Rotary
from nanotrain.ops import Heads, Segments


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    heads: Heads
    rotary: Rotary
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormConfig | None = None

    def build(self, hidden_size: int, name: str) -> "Attention":
        return Attention(self, hidden_size, name)


class Attention(Mixer):
    def __init__(self, config: AttentionConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        self.name, self.heads, self.rotary = name, config.heads, config.rotary
        self.qkv = Linear(hidden_size, self.heads.widths, config.qkv_bias)
        self.out = Linear(self.heads.widths[0], [hidden_size], config.out_bias)
        self.q_norm = Norm(self.heads.size, config.qk_norm) if config.qk_norm else None
        self.k_norm = Norm(self.heads.size, config.qk_norm) if config.qk_norm else None

    def shared_inputs(self, segments: Segments) -> tuple[Tensor, Tensor]:
        return self.rotary.cos_and_sin(segments.positions)

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        qkv = self.qkv(x, context.seed, torch.float32)  # rounded only after RoPE and the key shift
        if self.q_norm and self.k_norm:
            q, k, v = qkv.split(self.heads.widths, dim=1)
            qkv = torch.cat([self._norm_heads(self.q_norm, q), self._norm_heads(self.k_norm, k), v], dim=1)
        cos, sin = context.shared
        if context.cache:
            qkv = ops.rope(qkv, cos, sin, None, self.heads, torch.float32)
            mixed = context.cache.attend(self.name, qkv, self.heads).to(x.dtype)
            mixed = mixed if wanted is None else mixed.index_select(0, wanted)
        else:
            qkv = ops.rope(qkv, cos, sin, context.segments.roots, self.heads, x.dtype)
            mixed = ops.attention(qkv, context.segments, self.heads, wanted)
        return self.out(mixed.contiguous(), (context if wanted is None else context.at(wanted)).seed, x.dtype)

    def forward_at(self, x: Tensor, context: Context, wanted: Tensor) -> Tensor:
        return self(x, context, wanted)

    def _norm_heads(self, norm: Norm, x: Tensor) -> Tensor:
        _, normed = norm(x.contiguous().view(-1, self.heads.size), (), x.dtype)
        return normed.view(x.shape)

    def saved_bytes(self, itemsize: int) -> int:
        queries, keys, values = self.heads.widths
        norm_inputs = 4 * (queries + keys) if self.q_norm else 0
        return (2 * queries + keys + values) * itemsize + norm_inputs  # the output is as wide as the queries
