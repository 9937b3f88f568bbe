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


def _flat(step: AdamWStep) -> tuple[list[Tensor], list[float]]:
    """An op takes only tensors and numbers."""
    scalars = [step.lr, step.grad_scale, step.number, step.applies]
    return scalars, [step.beta1, step.beta2, step.eps, step.weight_decay]


def _step(scalars: list[Tensor], rates: list[float]) -> AdamWStep:
    return AdamWStep._make([scalars[0], *rates, *scalars[1:]])


def _sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight, grad, mean, root = (normal(80, 144).bfloat16() for _ in range(4))
    scalars = [torch.tensor(value, device=weight.device) for value in (0.5, 0.7, 3, True)]
    return weight, [grad, mean, root.square() + 0.1], scalars, [0.9, 0.95, 1e-8, 0.3], 0xDEADBEEF


@kernel_op("adamw", _sample, mutates=["weight", "state"])
def rounded_adamw_(weight: Tensor, state: list[Tensor], scalars: list[Tensor], rates: list[float], key: int) -> None:
    reference.adamw_bf16(weight, AdamWState(*state), _step(scalars, rates), key)


def adamw_bf16(weight: Tensor, state: AdamWState, step: AdamWStep, key: int) -> None:
    rounded_adamw_(weight, list(state), *_flat(step), key)


def _sample_with_cast(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight, state, *rest = _sample(normal)
    return weight, state, list(reference.weight_to_fp8(weight)), *rest


@kernel_op("fp8", _sample_with_cast, mutates=["weight", "state", "cast"])
def adamw_and_cast_(
    weight: Tensor, state: list[Tensor], cast: list[Tensor], scalars: list[Tensor], rates: list[float], key: int
) -> None:
    reference.adamw_bf16_and_cast(weight, AdamWState(*state), _step(scalars, rates), key, cast)


def adamw_bf16_and_cast(weight: Tensor, state: AdamWState, step: AdamWStep, key: int, cast: Sequence[Tensor]) -> None:
    adamw_and_cast_(weight, list(state), list(cast), *_flat(step), key)
