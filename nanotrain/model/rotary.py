"""The angles of rotary position embedding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotation by `factor`: everywhere, or only for wavelengths that are long against `original_length`."""

    factor: float
    original_length: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0


@dataclass(frozen=True)
class Rotary:
    size: int  # the channels of a head that are turned
    theta: float
    scaling: RopeScaling | None = None

    def frequencies(self, device: torch.device) -> Tensor:
        channels = torch.arange(0, self.size, 2, dtype=torch.float32, device=device)
        frequencies = 1.0 / self.theta ** (channels / self.size)
        if scaling := self.scaling:
            kept: Tensor | float = 0.0  # how much of the unscaled frequency stays
            if scaling.original_length:
                turns = scaling.original_length * frequencies / (2 * math.pi)
                low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
                kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
        return frequencies

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each (tokens, size / 2), in fp32."""
        angles = positions[:, None].float() * self.frequencies(positions.device)
        return angles.cos(), angles.sin()
