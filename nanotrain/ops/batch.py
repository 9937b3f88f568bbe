"""The one shape in which tokens reach the model."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NO_TARGET = -100  # torch's cross-entropy passes over it


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Does not wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Segments(NamedTuple):
    """The runs of tokens that attend among themselves: a batch's rows or windows."""

    positions: Tensor  # (tokens,) int64, from 0 in each segment
    boundaries: Tensor  # (segments + 1,) int32; a batch of fixed shapes repeats the last one
    max_length: int  # with `uniform`, what the host knows without reading the device
    uniform: bool  # whether each has exactly that many tokens

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], first_position: int = 0) -> "Segments":
        positions = torch.cat([torch.arange(first_position, first_position + length) for length in lengths])
        boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(positions, boundaries, max(lengths), min(lengths) == max(lengths))


class Batch(NamedTuple):
    """One forward pass: segments laid end to end, without padding."""

    tokens: Tensor  # (tokens,) int64
    segments: Segments
    scored: Tensor  # (scored,) int64: the indices whose next token counts in the loss
    targets: Tensor  # (scored,) int64: those next tokens, or NO_TARGET in a batch of fixed shapes

    @classmethod
    def unscored(cls, tokens: list[int], first_position: int = 0) -> "Batch":
        nothing = torch.empty(0, dtype=torch.int64)
        return cls(torch.tensor(tokens), Segments.of_lengths([len(tokens)], first_position), nothing, nothing)

    def to(self, device: torch.device) -> "Batch":
        tensors = self.tokens, self.segments.positions, self.segments.boundaries, self.scored, self.targets
        tokens, positions, boundaries, scored, targets = (to_device(tensor, device) for tensor in tensors)
        return Batch(tokens, self.segments._replace(positions=positions, boundaries=boundaries), scored, targets)
