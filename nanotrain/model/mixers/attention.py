"""Causal attention with rotary positions and grouped queries."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.model.layers import Linear, Norm, NormConfig
from nanotrain.model.mixers import Cache, Context, Mixer
from nanotrain.model.rotary import LongScaling, QueryGrowth, Rotary
from nanotrain.ops import Heads, Scoring, Segments
from nanotrain.ops.arguments import PLAIN_SCORING


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    heads: Heads
    rotary: Rotary
    scoring: Scoring = PLAIN_SCORING
    query_growth: QueryGrowth | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormConfig | None = None
    norm_spans_heads: bool = False  # else each head is normalised apart
    norms_values: bool = False  # beside qk_norm, and without a weight
    values_from_keys: bool = False  # as those are before their norm
    gated: bool = False  # each query head is followed by a gate, whose sigmoid multiplies its output
    shares_kv: bool = False  # later layers attend to its keys and values
    reuses_kv: bool = False  # it has none of its own, and attends to an earlier layer's

    def build(self, hidden_size: int, name: str) -> "Attention":
        return Attention(self, hidden_size, name)


class Positions(NamedTuple):
    cos: Tensor
    sin: Tensor
    query_factors: Tensor | None


class Attention(Mixer):
    is_replayable = True

    def __init__(self, config: AttentionConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        self.name, self.config, self.heads = name, config, config.heads
        self.own_heads = self.heads._replace(kv=0) if config.reuses_kv else self.heads
        queries, keys, values = self.heads.widths
        projections = [2 * queries if config.gated else queries]
        if not config.reuses_kv:
            projections += [keys] if config.values_from_keys else [keys, values]
        self.qkv = Linear(hidden_size, projections, config.qkv_bias)
        self.out = Linear(queries, [hidden_size], config.out_bias)
        q_size, k_size = (queries, keys) if config.norm_spans_heads else (self.heads.size, self.heads.size)
        self.q_norm = Norm(q_size, config.qk_norm) if config.qk_norm else None
        # Where scores are hardly scaled, the keys' norm begins with the usual scale: else training starts in chaos.
        usual = PLAIN_SCORING.scale_for(self.heads) / config.scoring.scale_for(self.heads)
        self.k_norm = Norm(k_size, config.qk_norm, usual) if config.qk_norm and not config.reuses_kv else None
        self.slot_floats = 0 if config.reuses_kv else keys + values
        self._divisors: dict[torch.device, Tensor] = {}  # a recorded CUDA graph cannot copy them from the host
        if isinstance(config.rotary.scaling, LongScaling):
            self.restart_length = config.rotary.scaling.original_length

    def prepare(self, segments: Segments, cache: Cache | None) -> Positions:
        positions, growth, scaling = segments.positions, self.config.query_growth, self.config.rotary.scaling
        divisors = None
        if isinstance(scaling, LongScaling):
            if positions.device not in self._divisors:
                self._divisors[positions.device] = torch.tensor([scaling.short, scaling.long], device=positions.device)
            lengths = cache.lengths if cache else segments.tree_lengths()
            divisors = self._divisors[positions.device][(lengths > scaling.original_length).long()]
        query_factors = None
        if growth and (cache or segments.max_length > growth.length):
            query_factors = growth.factors(positions)[:, None]
        return Positions(*self.config.rotary.cos_and_sin(positions, divisors), query_factors)

    def _project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """The layer's own queries, keys and values as RoPE takes them, and the gates."""
        config, width, gates = self.config, self.heads.widths[0], None
        qkv = self.qkv(x, context.seed, torch.float32)  # rounded only after RoPE and the key shift
        if config.gated:
            pairs, kv = qkv.split([2 * width, qkv.shape[1] - 2 * width], dim=1)
            queries, gates = pairs.unflatten(1, (-1, 2, self.heads.size)).unbind(2)
            qkv = torch.cat([queries, kv.unflatten(1, (-1, self.heads.size))], dim=1).flatten(1)
            gates = gates.sigmoid().to(x.dtype).flatten(1)
        if config.values_from_keys and not config.reuses_kv:
            qkv = torch.cat([qkv, qkv[:, width:]], dim=1)
        if self.q_norm:
            qkv = self._normed(qkv, self.q_norm)
        if (factors := context.prepared.query_factors) is not None:
            qkv = torch.cat([qkv[:, :width] * factors, qkv[:, width:]], dim=1)
        return qkv, gates

    def _normed(self, qkv: Tensor, q_norm: Norm) -> Tensor:
        heads = self.heads
        if self.k_norm and self.config.norm_spans_heads:
            q, k, v = qkv.split(heads.widths, dim=1)
            return torch.cat([q_norm.of_groups(q.contiguous()), self.k_norm.of_groups(k.contiguous()), v], dim=1)
        factors = [q_norm.factors().expand(heads.query, -1)]
        if self.k_norm:
            factors.append(self.k_norm.factors().expand(heads.kv, -1))
            if self.config.norms_values:
                factors.append(qkv.new_ones(heads.kv, heads.size))
        return ops.group_norm(qkv, torch.cat(factors).flatten(), heads.size, q_norm.eps, None, qkv.dtype)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        heads, width, scoring = self.heads, self.heads.widths[0], self.config.scoring
        qkv, gates = self._project(x, context)
        cos, sin, _ = context.prepared
        kv = context.shared_kv
        if context.cache:
            qkv = ops.rope(qkv, cos, sin, None, self.own_heads, torch.float32)
            kv = context.cache.keep(self.name, qkv[:, width:]) if kv is None else kv
            mixed = context.select(context.cache.attend(qkv[:, :width], kv, heads, scoring).to(x.dtype))
        else:
            roots = None if scoring.cap else context.segments.roots  # a cap would see the keys' shift
            qkv = ops.rope(qkv, cos, sin, roots, self.own_heads, x.dtype)
            qkv = qkv if kv is None else torch.cat([qkv, kv.to(x.dtype)], dim=1)
            mixed = ops.attention(qkv, context.segments, heads, context.wanted, scoring)
            kv = qkv[:, width:].float() if self.config.shares_kv else None  # so its gradients add up in fp32
        if gates is not None:
            mixed = mixed * context.select(gates)
        return self.out(mixed.contiguous(), context.output_seed, x.dtype), kv if self.config.shares_kv else None

    def saved_bytes(self, itemsize: int) -> int:
        queries, keys, values = self.heads.widths
        norm_inputs = 4 * sum(self.own_heads.widths) if self.q_norm else 0
        gates = (4 + 2 * itemsize) * queries if self.config.gated else 0
        return (2 * queries + keys + values) * itemsize + norm_inputs + gates  # the output is as wide as the queries
