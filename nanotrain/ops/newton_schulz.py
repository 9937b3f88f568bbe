"""Muon's orthogonalisation, by five steps of Keller Jordan's Newton-Schulz quintic."""

import functools

import torch
from torch import Tensor

_STEPS = 5
_A, _B, _C = 3.4445, -4.775, 2.0315  # a step is x -> (A + B g + C g g) x, where g = x x'


def _directly(x: Tensor) -> Tensor:
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _on_the_gram_matrix(x: Tensor) -> Tensor:
    """The same in half the work for a wide x. It squares the condition number, which bf16 and TF32 cannot afford."""
    gram, factors = x @ x.mT, list[Tensor]()
    for _ in range(_STEPS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C))
        factors[-1].diagonal(dim1=1, dim2=2).add_(_A)
    return functools.reduce(torch.matmul, [*reversed(factors), x])


def orthogonalize(matrices: Tensor) -> Tensor:
    """(count, rows, columns), with every singular value brought near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT.contiguous() if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    has_digits = x.is_cpu and x.element_size() > 2
    x = _on_the_gram_matrix(x) if has_digits and x.shape[2] >= 2 * x.shape[1] else _directly(x)
    return x.mT if is_tall else x
