"""Next-token prediction, for pretraining and supervised fine-tuning."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nanotrain.config.defaults import BATCH_SIZE, DataSize, scaled_lr
from nanotrain.config.settings import LENGTHS
from nanotrain.data import Tokenizer
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.ops.arguments import head_chunk_rows
from nanotrain.train.objectives.objective import Objective

# internals/defaults.md says how LoRA's defaults were found. "Exact" responses are labels or JSON.
MANY_ROWS = 4000
_LORA_LR = {"exact": 2e-3, "prose": 1e-3}  # halved for many rows
_LEAST_LORA_LR, _FULL_LR = 2e-4, 2e-5
_ENOUGH_ROWS, _ENOUGH_RESPONSE_TOKENS, _MOST_EPOCHS = 16_000, 120_000, 5  # for exact responses
_DROPOUT_WHEN_REPEATING = 0.05
_FASTER_WITH_MUON, _SLOWER_WITH_OLD_ROWS = {"exact": 4, "prose": 2}, 4


def lora_epochs(data: DataSize) -> int | None:
    """Prose gains little from a second pass, for twice the time. None stands for one."""
    wanted = min(_ENOUGH_ROWS / data.rows, _ENOUGH_RESPONSE_TOKENS / max(1, data.response_tokens), _MOST_EPOCHS)
    return math.ceil(wanted) if data.is_exact and wanted > 1 else None


class SFT(Objective):
    """The mean cross-entropy over a step's scored tokens."""

    name = "sft"
    meaning = "Losses are nats for each scored token."
    teaches_responses = uses_dropout = suits_int8 = True
    old_rows_for_each = 4
    measures_accuracy = False  # on held-out rows

    def defaults(self, data: DataSize, width: int, lora: Mapping[str, Any], is_new: bool) -> dict[str, Any]:
        """A run that is not new has its own length, even if that is None."""
        if not lora:
            return {"lr": _FULL_LR}
        epochs, factor = self.settings.epochs, 2 if data.rows >= MANY_ROWS else 1
        if is_new and not any(getattr(self.settings, name) for name in LENGTHS):
            epochs = lora_epochs(data)
        kind = "exact" if data.is_exact else "prose"
        lr = scaled_lr(_LORA_LR[kind] / factor, width, lora)
        lr = max(_LEAST_LORA_LR, lr) / (_SLOWER_WITH_OLD_ROWS if data.has_old_rows else 1)
        is_free = is_new and not self.settings.lr and not self.settings.shard  # a given rate is meant for AdamW
        optimizer = self.settings.optimizer or ("muon" if is_free else "adamw")
        return {
            "optimizer": optimizer,
            "lr": lr * (_FASTER_WITH_MUON[kind] if optimizer == "muon" else 1),
            "batch_size": BATCH_SIZE * factor,
            "epochs": epochs,
            "lora_dropout": _DROPOUT_WHEN_REPEATING if (epochs or 1) > 1 else 0.0,
        }

    def fit(self, datasets: Sequence[Dataset], size: DataSize, tokenizer: Tokenizer, stop: list[int]) -> None:
        self.measures_accuracy = size.is_exact or size.is_short

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        targets = batch.targets
        given = hidden, targets.tokens, targets.counts
        loss, log_probs = head.soft_loss(*given, batch.values.soft_targets) if batch.values else head.loss(*given)
        found = {"loss": loss, "log_probs": log_probs}
        if self.measures_accuracy and not torch.is_grad_enabled():
            found["accuracy"] = _rows_right(head, hidden, batch)
        return found


def _rows_right(head: TokenTable, hidden: Tensor, batch: Batch) -> Tensor:
    """Greedy decoding writes a response exactly if each of its tokens is the likeliest after those before it."""
    chunks = hidden.split(head_chunk_rows(len(hidden), len(head.weight), hidden.is_cpu))
    likeliest = torch.cat([head.logits(chunk.float()).argmax(1) for chunk in chunks])
    rows = len(batch.targets.uses[0].unique())
    return (batch.targets.sum_by_row((likeliest != batch.targets.tokens).float(), rows) == 0).sum().float()
