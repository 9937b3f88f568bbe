"""The one shape in which tokens reach the model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanotrain.ops.shapes import Extent

NO_TARGET = -100  # torch's cross-entropy passes over it


@dataclass(frozen=True)
class Batch:
    """One forward pass: documents laid end to end, without padding."""

    tokens: Tensor  # (tokens,) int64
    positions: Tensor  # (tokens,) int64, from 0 in each document
    boundaries: Tensor  # (documents + 1,) int32
    scored: Tensor  # (scored,) int64: the indices whose next token counts in the loss
    targets: Tensor  # (scored,) int64: those next tokens
    extent: Extent | None = None  # set where the host must not read `boundaries`

    @classmethod
    def unscored(cls, tokens: list[int], first_position: int = 0) -> "Batch":
        nothing = torch.empty(0, dtype=torch.int64)
        positions = torch.arange(first_position, first_position + len(tokens))
        return cls(torch.tensor(tokens), positions, torch.tensor([0, len(tokens)], dtype=torch.int32), nothing, nothing)

    def to(self, device: torch.device) -> "Batch":
        """Does not wait for the device."""
        if device.type == "cpu":
            return self
        lengths = self.boundaries.diff().tolist()
        names = ("tokens", "positions", "boundaries", "scored", "targets")
        moved = {name: sent(getattr(self, name), device) for name in names}
        return Batch(**moved, extent=self.extent or Extent(max(lengths), min(lengths) == max(lengths)))


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
