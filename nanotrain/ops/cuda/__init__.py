"""What GPUs run instead of the reference ops, where those would wait for the device or launch too much."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.arguments import AdamWState, AdamWStep
from nanotrain.ops.cuda import attention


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


OPS: dict[str, Callable[..., Any]] = {"attention": attention.attention, "adamw": adamw}
