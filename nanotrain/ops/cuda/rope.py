"""RoPE as one formula for all channels, which Inductor makes one kernel of. Nothing is written in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.arguments import Heads


def _turned(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """(tokens, heads, size) in fp32."""
    x, pairs = qkv.float().unflatten(1, (-1, heads.size)), cos.shape[1]
    turning = x[:, :, : 2 * pairs].unflatten(2, (2, pairs))
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
    turned = (turning * cos[:, None, None] + turning.flip(2) * (sign * sin[:, None, None])).flatten(2)
    head, channel = torch.arange(x.shape[1], device=x.device), torch.arange(heads.size, device=x.device)
    turns = (head < heads.query + heads.kv)[:, None] & (channel < 2 * pairs)
    return torch.where(turns, F.pad(turned, (0, heads.size - 2 * pairs)), x)


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, roots: Any, heads: Heads, dtype: Any) -> Tensor:
        turned = _turned(qkv, cos, sin, heads).flatten(1)
        if roots is not None:  # a root is at position 0, where nothing turns
            column, (queries, keys, _) = torch.arange(qkv.shape[1], device=qkv.device), heads.widths
            turned = torch.where((queries <= column) & (column < queries + keys), turned - qkv[roots], turned)
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads
        return turned.to(dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(d_out, cos, -sin, ctx.heads).flatten(1), None, None, None, None, None


def rope(qkv: Tensor, cos: Tensor, sin: Tensor, roots: Tensor | None, heads: Heads, dtype: torch.dtype) -> Tensor:
    return (Rope.apply if torch.compiler.is_compiling() else reference.rope)(qkv, cos, sin, roots, heads, dtype)
