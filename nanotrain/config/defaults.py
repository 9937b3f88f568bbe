"""Defaults that depend on other settings or on the model. They may change: a stored run keeps its own."""

import math
from dataclasses import dataclass, field
from typing import Any

from nanotrain.config.settings import Finetune, Pretrain, Settings

RECIPE_WITHOUT_DATA: dict[type[Settings], str] = {Pretrain: "python-stdlib", Finetune: "smollm2-examples"}
WITH_LORA: dict[str | None, dict[str, Any]] = {"smollm2-examples": {"lr": 1e-3}}  # by recipe
FP8 = {"fp8_backend": "torch", "fp8_scaling": "current"}
SEQ_LEN, LORA_RANK, LORA_DROPOUT = 1024, 16, 0.05

# docs/performance.md says how Muon's were found.
MUON_FROM_SCRATCH: dict[str, Any] = {"schedule": "wsd", "warmup": 0.02, "betas": (0.7, 0.99), "weight_decay": 0.02}
_MUON_LR_AT_WIDTH_128, _MUON_EMBEDDING_LR_SCALE = 8e-3, 1.75


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The settings that may be left open until the model is known."""

    seq_len: int
    lr: float
    embedding_lr: float | None = None
    lora: dict[str, Any] = field(default_factory=dict)  # by their flags' names

    def as_settings(self) -> dict[str, Any]:
        return {"seq_len": self.seq_len, "lr": self.lr, "embedding_lr": self.embedding_lr, **self.lora}


def for_pretraining(settings: Pretrain, seq_len: int, width: int, from_scratch: bool) -> Choices:
    embedding_lr = settings.embedding_lr
    if not from_scratch:
        lr = settings.lr or 1e-4
    elif settings.optimizer == "muon":
        lr = settings.lr or round(_MUON_LR_AT_WIDTH_128 * math.sqrt(128 / max(128, width)), 5)
        embedding_lr = embedding_lr or round(_MUON_EMBEDDING_LR_SCALE * lr, 9)
    else:
        lr = settings.lr or round(min(3e-3, 0.4 / width), 5)
    return Choices(seq_len=seq_len, lr=lr, embedding_lr=embedding_lr)


def for_finetuning(settings: Finetune, seq_len: int, lora: dict[str, Any]) -> Choices:
    lr = settings.lr or (2e-4 if settings.lora else 2e-5)
    return Choices(seq_len=seq_len, lr=lr, embedding_lr=settings.embedding_lr, lora=lora)
