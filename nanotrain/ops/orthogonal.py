"""The specification of Muon's update, as reference.py is of other ops."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from nanotrain.ops.arguments import MuonStep

_NEWTON_SCHULZ_STEPS = 5
_A, _B, _C = 3.4445, -4.775, 2.0315  # a step is x -> (A + B g + C g g) x, where g = x x'
_CPU_BATCH, _GPU_BATCH = 1 << 18, 1 << 26  # values that are orthogonalised at once


def _newton_schulz(x: Tensor) -> Tensor:
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _newton_schulz_on_gram(x: Tensor) -> Tensor:
    """The same in half the work for a wide x. It squares the condition number, which bf16 and TF32 cannot afford."""
    gram, factors = x @ x.mT, list[Tensor]()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C))
        factors[-1].diagonal(dim1=1, dim2=2).add_(_A)
    return functools.reduce(torch.matmul, [*reversed(factors), x])


def orthogonalize(matrices: Tensor) -> Tensor:
    """(count, rows, columns), with every singular value brought near 1 by Keller Jordan's Newton-Schulz quintic."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT.contiguous() if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    has_digits = x.is_cpu and x.element_size() > 2
    x = _newton_schulz_on_gram(x) if has_digits and x.shape[2] >= 2 * x.shape[1] else _newton_schulz(x)
    return x.mT if is_tall else x


def muon(weights: Sequence[Tensor], grads: Sequence[Tensor], means: Sequence[Tensor], step: MuonStep) -> None:
    """Nesterov momentum, orthogonalised, and sized as an AdamW step at this rate is. It may overwrite the gradients."""
    by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for weight, grad, mean in zip(weights, grads, means, strict=True):
        torch.where(step.applies, grad.mul_(step.grad_scale), mean, out=grad)  # a skipped step leaves the mean as it is
        mean.lerp_(grad, 1 - step.momentum)
        by_shape[weight.shape].append((weight, grad.lerp_(mean, step.momentum)))
    rate = step.lr * step.applies
    for shape, pairs in by_shape.items():
        at_once = max(1, (_CPU_BATCH if step.applies.is_cpu else _GPU_BATCH) // shape.numel())
        for first in range(0, len(pairs), at_once):
            some, directions = zip(*pairs[first : first + at_once], strict=True)
            changes = orthogonalize(torch.stack(directions).to(step.dtype)).float() * (rate * 0.2 * max(shape) ** 0.5)
            torch._foreach_mul_(some, 1 - rate * step.weight_decay)
            torch._foreach_sub_(some, changes.contiguous().unbind())
