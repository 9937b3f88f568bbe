"""What GPUs run instead of the reference ops, where those would wait for the device or launch too much."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.arguments import AdamWState, AdamWStep, Heads
from nanotrain.ops.batch import Segments


def has_varlen(qkv: Tensor, heads: Heads) -> bool:
    fits = qkv.element_size() == 2 and heads.size % 8 == 0 and heads.size <= 256
    return fits and qkv.is_cuda and torch.cuda.get_device_capability(qkv.device)[0] >= 8


def attention(qkv: Tensor, segments: Segments, heads: Heads) -> Tensor:
    """The host never reads the boundaries."""
    positions, boundaries, max_length, uniform = segments
    q, k, v = qkv.unflatten(1, (-1, heads.size)).split(heads.counts, dim=1)  # (tokens, heads, size)
    if heads.kv < heads.query:  # only some of torch's kernels take grouped queries
        k, v = (x.repeat_interleave(heads.query // heads.kv, dim=1) for x in (k, v))
    if not uniform and has_varlen(qkv, heads):
        from torch.nn.attention.varlen import varlen_attn  # brings torch's compiler along: a second, and 80 MB

        out = varlen_attn(q, k, v, boundaries, boundaries, max_length, max_length, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out.flatten(1)
    visible, length = None, max_length
    if not uniform:
        index, length = torch.arange(len(qkv), device=qkv.device), len(qkv)
        visible = (index <= index[:, None]) & (index >= (index - positions)[:, None])
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=uniform)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def adamw(weights: Sequence[Tensor], states: Sequence[AdamWState], step: AdamWStep) -> None:
    """One launch for many tensors. It scales the gradients in place."""
    if weights[0].is_mps:  # the fused kernel is used on CUDA only
        return reference.adamw(weights, states, step)
    grads, means, squares = map(list, zip(*states, strict=True))
    return torch._fused_adamw_(
        *(list(weights), grads, means, squares, [], [step.number.float()] * len(weights)),
        lr=step.lr,
        beta1=step.beta1,
        beta2=step.beta2,
        weight_decay=step.weight_decay,
        eps=step.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=1 / step.grad_scale,
        found_inf=(~step.applies).float(),
    )


OPS: dict[str, Callable[..., Any]] = {"attention": attention, "adamw": adamw}
