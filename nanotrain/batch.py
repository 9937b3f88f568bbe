"""The one shape in which tokens reach the model."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One forward pass: documents laid end to end, without padding."""

    tokens: Tensor  # (tokens,) int64
    positions: Tensor  # (tokens,) int64, from 0 in each document
    boundaries: Tensor  # (documents + 1,) int32, always on the CPU
    scored: Tensor  # (scored,) int64: the indices whose next token counts in the loss
    targets: Tensor  # (scored,) int64: those next tokens

    @classmethod
    def unscored(cls, tokens: list[int], first_position: int = 0) -> "Batch":
        nothing = torch.empty(0, dtype=torch.int64)
        positions = torch.arange(first_position, first_position + len(tokens))
        return cls(torch.tensor(tokens), positions, torch.tensor([0, len(tokens)], dtype=torch.int32), nothing, nothing)

    def to(self, device: torch.device) -> "Batch":
        moved = {name: getattr(self, name).to(device) for name in ("tokens", "positions", "scored", "targets")}
        return dataclasses.replace(self, **moved)
