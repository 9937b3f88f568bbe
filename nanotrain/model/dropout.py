"""Dropout whose masks follow from the step's noise and the place where they fall."""

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.batch import sent
from nanotrain.ops.shapes import Noise


class Dropout(nn.Module):
    def __init__(self, rate: float, site: str) -> None:
        super().__init__()
        self.rate, self.site = rate, site
        self.number: Tensor | None = None  # its place in a NoiseTable

    def own(self, noise: Noise | None) -> Noise | None:
        if not self.rate or noise is None:
            return None
        return Noise(noise.seed[self.number], noise.first_token) if self.number is not None else noise.at(self.site)

    def forward(self, x: Tensor, noise: Noise | None) -> Tensor:
        own = self.own(noise)
        return x if own is None else ops.dropout(x, self.rate, own)


class NoiseTable:
    """Turns noise into tensors that hold every site's seed, so that one compiled block serves all blocks and steps."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device = device
        self.sites = [module for module in model.modules() if isinstance(module, Dropout) and module.rate]
        for number, site in enumerate(self.sites):
            site.number = torch.tensor([number], device=device)

    def __call__(self, noise: Noise) -> Noise | None:
        values = [noise.at(site.site).seed for site in self.sites], [noise.first_token]
        return Noise(*(sent(torch.tensor(value), self.device) for value in values)) if self.sites else None
