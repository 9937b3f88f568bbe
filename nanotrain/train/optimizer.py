"""AdamW on fp32 weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.ops.shapes import AdamWStep

_EPS = 1e-8


class AdamW:
    def __init__(self, parameters: Mapping[str, Tensor], betas: tuple[float, float], weight_decay: float) -> None:
        self.parameters, self.betas, self.weight_decay = parameters, betas, weight_decay
        self.moments = {
            kind: {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
            for kind in ("mean", "square")
        }

    @torch.no_grad()
    def update(self, lr: float, grad_scale: float, number: int) -> None:
        """`number` counts updates from 1. Norms and biases, the one-dimensional parameters, do not decay."""
        for name, parameter in self.parameters.items():
            assert parameter.grad is not None, name
            step = AdamWStep(lr, *self.betas, _EPS, self.weight_decay * (parameter.dim() > 1), grad_scale, number)
            ops.adamw(parameter, parameter.grad, self.moments["mean"][name], self.moments["square"][name], step)
