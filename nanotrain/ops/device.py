"""What GPUs run instead of the reference ops, where those would wait for the device or launch too much."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain import console
from nanotrain.ops.shapes import AdamWStep, Extent, Heads


def has_varlen(qkv: Tensor, heads: Heads) -> bool:
    fits = qkv.element_size() == 2 and heads.size % 8 == 0 and heads.size <= 256
    return fits and qkv.is_cuda and torch.cuda.get_device_capability(qkv.device)[0] >= 8


def attention(qkv: Tensor, positions: Tensor, boundaries: Tensor, extent: Extent, heads: Heads) -> Tensor:
    """As reference.attention, but the host never reads `boundaries`, which may end in repeats."""
    q, k, v = qkv.unflatten(1, (-1, heads.size)).split(heads.counts, dim=1)  # (tokens, heads, size)
    if heads.kv < heads.query:  # only some of torch's kernels take grouped queries
        k, v = (x.repeat_interleave(heads.query // heads.kv, dim=1) for x in (k, v))
    if not extent.uniform and has_varlen(qkv, heads):
        from torch.nn.attention.varlen import varlen_attn  # brings torch's compiler along: a second, and 80 MB

        out = varlen_attn(q, k, v, boundaries, boundaries, extent.longest, extent.longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out.flatten(1)
    visible = None
    if not extent.uniform:
        index = torch.arange(len(qkv), device=qkv.device)
        visible = (index <= index[:, None]) & (index >= (index - positions)[:, None])
    q, k, v = (x.unflatten(0, (-1, extent.longest if extent.uniform else len(qkv))).transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=extent.uniform)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def fused_adamw(
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    step: AdamWStep,
) -> None:
    """reference.adamw for fp32 tensors, in one launch for many. It scales `grads` in place."""
    numbers = [step.number.float()] * len(weights)
    torch._fused_adamw_(
        *(list(weights), list(grads), list(means), list(squares), [], numbers),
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


@functools.cache
def warn_uncompiled(reason: str) -> None:
    console.say(f"warning: compiling failed ({reason}), so the run goes on uncompiled, and slower.")


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """torch.compile, which gives way to the plain function with a warning where it cannot do its work."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True  # a failure must show here, not halfway through a backward pass
    chosen = torch.compile(function, **options)

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            warn_uncompiled(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}")
            chosen = function
        return function(*arguments)

    return call
