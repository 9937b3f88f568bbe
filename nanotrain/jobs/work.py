"""What one of the two trainers has made ready, for training.py to run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nanotrain.data.loader import Loader
from nanotrain.data.readers.row import Tally
from nanotrain.data.tokenizer import Tokenizer
from nanotrain.model.decoder import Decoder
from nanotrain.train.checkpoints import Saver


@dataclass
class Work:
    shape: Decoder  # on the meta device, with only what is trained requiring gradients
    build: Callable[[torch.device], tuple[Decoder, Saver]]
    loader: Loader
    tokenizer: Tokenizer
    tally: Tally
    description: dict[str, str]  # for the opening lines
    counts: dict[str, Any]  # for summary.json
    sample: Callable[[Decoder], str] | None
    base: str | None  # names the weights that it starts from
    fine_tunes: bool = False  # then the model is measured before training too, and the best checkpoint is the result
    lengths: list[np.ndarray] = field(default_factory=list)

    def parameters(self, only_trained: bool = False) -> int:
        return sum(tensor.numel() for tensor in self.shape.parameters() if tensor.requires_grad or not only_trained)
