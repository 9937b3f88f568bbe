"""--base-precision auto: LoRA trains on an int8 base where that is quicker, and is judged on the stored one."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import console
from nanotrain.config.settings import Finetune, Training
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.model import Decoder, replay
from nanotrain.model.layers import Linear, linears_in
from nanotrain.ops import Batch
from nanotrain.ops.cpu import library
from nanotrain.train.machine import Machine
from nanotrain.train.trainer import Trainer

_LEAST_WIDTH, _LEAST_TOKENS = 256, 10_000  # below which the gain does not repay rounding and checking
_CHECKED_TOKENS, _MOST_DIVERGENCE = 128, 0.05  # nats; internals/defaults.md has what models give


def is_quicker(settings: Training, machine: Machine, model: Decoder) -> bool:
    """Nothing has been timed on Arm, and AMX has no gain."""
    if not isinstance(settings, Finetune) or not settings.lora or settings.base_precision != "auto":
        return False
    chosen = library.selected() if machine.device.type == "cpu" and not machine.shards else None
    is_fit = chosen and chosen.own_matmul and not chosen.has_matrix_unit and machine.precision != "fp8"
    return bool(is_fit and model.config.hidden_size >= _LEAST_WIDTH)


def repays(tokens: float) -> bool:
    return tokens >= _LEAST_TOKENS


class Int8Base:
    """Swaps a model's frozen matrices for their int8 form, and back."""

    def __init__(self, model: Decoder, build: Callable[[], Decoder], spared_blocks: int = 0) -> None:
        """`build` makes the model anew. Its last `spared_blocks` stay as they are."""
        self._model, self._build, self._rounded = model, build, dict[str, Linear]()
        self._blocks = len(model.blocks) - spared_blocks

    @property
    def is_on(self) -> bool:
        return bool(self._rounded)

    def round(self) -> None:
        storage = Storage(base_precision="int8")
        for name, linear in linears_in(self._model.blocks[: self._blocks]).items():  # type: ignore[arg-type]
            if not linear.weight.requires_grad:
                self._rounded[f"blocks.{name}"] = linear
                storage.put(self._model, f"blocks.{name}.weight", linear.weight.detach(), self._model.device)
        storage.equip_head(self._model)

    def round_if_harmless(self, rows: Iterable[np.ndarray]) -> None:
        """It compares the predictions on the second half of the rows' first tokens."""
        count = min(_CHECKED_TOKENS, self._model.config.max_positions)
        batch = Batch.unscored(list(map(int, itertools.islice(itertools.chain.from_iterable(rows), count))))
        count = len(batch.tokens)
        batch = batch._replace(targets=batch.targets._replace(sources=torch.arange(count // 2, count)))

        @torch.no_grad()
        def log_probs() -> Tensor:
            return self._model.lm_head.logits(self._model(batch), may_round=True).log_softmax(1)

        exact = log_probs()
        self.round()
        if not (divergence := float((exact.exp() * (exact - log_probs())).sum(1).mean())) <= _MOST_DIVERGENCE:
            console.note(f"an int8 base would move this model by {divergence:.2f} nats, so it trains in floating point")
            self.restore()

    def restore(self, trainer: Trainer | None = None) -> None:
        if not self._rounded:
            return
        if trainer:
            trainer.forget_recordings()
        replay.forget(self._model)
        for linear in self._rounded.values():  # first, so that both are never in memory
            del linear.weight
        self._model.lm_head.int8_uses, stored = (), linears_in(self._build())
        for name, linear in self._rounded.items():
            linear.weight = stored[name].weight
        self._rounded = {}
