"""What Muon brings to a model trained from scratch. docs/performance.md says how these were found."""

import math

import torch

from nanotrain.model.config import DecoderConfig
from nanotrain.model.decoder import Decoder, Linear
from nanotrain.settings import Pretrain

_SETTINGS = {"schedule": "wsd", "warmup": 0.02, "betas": (0.7, 0.99), "weight_decay": 0.02}
_LR_AT_WIDTH_128, _EMBEDDING_PACE = 8e-3, 1.75


def settle(settings: Pretrain, config: DecoderConfig) -> None:
    """Fills in what neither a flag nor the recipe has set."""
    for name, value in _SETTINGS.items():
        if not settings.is_set(name):
            setattr(settings, name, value)
    settings.lr = settings.lr or round(_LR_AT_WIDTH_128 * math.sqrt(128 / max(128, config.hidden_size)), 5)
    settings.embedding_lr = settings.embedding_lr or round(_EMBEDDING_PACE * settings.lr, 9)


@torch.no_grad()
def rescale(model: Decoder) -> None:
    """Each block starts by adding nothing to the stream, and its other matrices halve the size of their input."""
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            std = 0 if name.endswith((".out", ".down")) else 0.5 / math.sqrt(module.weight.shape[1])
            module.weight.mul_(std / model.config.init_std)
