"""The angles of rotary position embedding."""

import math

import torch
from torch import Tensor

from nanotrain.model.config import DecoderConfig


def frequencies(config: DecoderConfig, device: torch.device) -> Tensor:
    channels = torch.arange(0, config.rotary_size, 2, dtype=torch.float32, device=device)
    frequencies = 1.0 / config.rope_theta ** (channels / config.rotary_size)
    if scaling := config.rope_scaling:
        kept: Tensor | float = 0.0  # how much of the unscaled frequency stays
        if scaling.original_length:
            turns = scaling.original_length * frequencies / (2 * math.pi)
            low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / scaling.factor
    return frequencies


def cos_and_sin(config: DecoderConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each (tokens, rotary_size / 2), in fp32."""
    angles = positions[:, None].float() * frequencies(config, positions.device)
    return angles.cos(), angles.sin()
