"""AdamW that reads and writes each value once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.arguments import AdamWState, AdamWStep
from nanotrain.ops.cuda.checked import kernel_op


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


def _sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight, grad, mean, root = (normal(5003).bfloat16() for _ in range(4))
    scalars = [torch.tensor(value, device=weight.device) for value in (0.5, 0.7, 3, True)]
    return weight, grad, mean, root.square() + 0.1, scalars, [0.9, 0.95, 1e-8, 0.3], 0xDEADBEEF


@kernel_op("adamw", _sample, mutates=["weight", "mean", "square"])
def rounded_adamw_(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, scalars: list[Tensor], rates: list[float], key: int
) -> None:
    """`scalars` and `rates` are the fields of an AdamWStep, in its order."""
    step = AdamWStep._make([scalars[0], *rates, *scalars[1:]])
    reference.adamw_bf16(weight, AdamWState(grad, mean, square), step, key)


def adamw_bf16(weight: Tensor, state: AdamWState, step: AdamWStep, key: int) -> None:
    lr, beta1, beta2, eps, weight_decay, *scalars = step
    rounded_adamw_(weight, *state, [lr, *scalars], [beta1, beta2, eps, weight_decay], key)
