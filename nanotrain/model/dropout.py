"""Dropout whose masks follow from the step's seed and the site where they fall."""

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.ops import DropoutSeed
from nanotrain.ops.arguments import derived_key


class Dropout(nn.Module):
    """`site` decides the masks, so it cannot change without changing stored runs."""

    def __init__(self, rate: float, site: str) -> None:
        super().__init__()
        self.rate, self.site = rate, site
        self.index: Tensor | None = None  # its place in a SeedTable

    def own_seed(self, seed: DropoutSeed | None) -> DropoutSeed | None:
        if not self.rate or seed is None:
            return None
        return seed.for_site(self.site) if self.index is None else seed._replace(key=seed.key[self.index])

    def forward(self, x: Tensor, seed: DropoutSeed | None) -> Tensor:
        own = self.own_seed(seed)
        return x if own is None else ops.dropout(x, self.rate, own)


class SeedTable:
    """Turns a seed's key into a tensor of every site's key, so that one compiled block serves all blocks and steps."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.dropouts = [module for module in model.modules() if isinstance(module, Dropout) and module.rate]
        for index, dropout in enumerate(self.dropouts):
            dropout.index = torch.tensor([index], device=device)

    def __call__(self, key: int) -> Tensor | None:
        """On the host."""
        return torch.tensor([derived_key(key, dropout.site) for dropout in self.dropouts]) if self.dropouts else None
