"""Defaults that depend on other settings or on the model. They may change: a stored run keeps its own."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nanotrain.config.settings import Finetune, Pretrain, Settings

RECIPE_WITHOUT_DATA: dict[type[Settings], str] = {Pretrain: "python-stdlib", Finetune: "smollm2-examples"}
WITH_LORA: dict[str | None, dict[str, Any]] = {"smollm2-examples": {"lr": 1e-3}}  # by recipe
FP8 = {"fp8_backend": "torch", "fp8_scaling": "current"}
CLASSIFY = {"objective": "classify", "classify": True, "lora": True, "compile": False}  # too short to repay that
SEQ_LEN, LORA_RANK, CLASSIFIER_RANK, BATCH_SIZE = 1024, 16, 32, 8

# docs/performance.md says how these were found.
MUON_FROM_SCRATCH: dict[str, Any] = {"schedule": "wsd", "warmup": 0.02, "betas": (0.7, 0.99)}
LEFT_TO_AUTO_SIZE = {"batch_size": None, "seq_len": None}
AUTO_TIED_STEPS = 50  # a tied head learns to copy rare tokens, and one of its own learns the rest faster
MOST_EPOCHS = 64  # from scratch. Past them, a model gets no better, and a larger one gets worse
_MUON_LR_AT_WIDTH_128, _MUON_EMBEDDING_LR_SCALE = 0.01, 2
_WEIGHT_DECAY, _MUON_WEIGHT_DECAY = 0.1, 0.02
_TUNED_WIDTH, _TUNED_GAIN = 576, 8  # of LoRA's rates; a gain is an adapter's scale times the root of its rank


def for_pretraining(settings: Pretrain, seq_len: int, width: int, from_scratch: bool) -> Pretrain:
    embedding_lr = settings.embedding_lr
    if not from_scratch:
        lr = settings.lr or 1e-4
    elif settings.optimizer == "muon":
        lr = settings.lr or round(_MUON_LR_AT_WIDTH_128 * (128 / max(64, width)) ** 0.75, 5)
        embedding_lr = embedding_lr or round(_MUON_EMBEDDING_LR_SCALE * lr, 9)
    else:
        lr = settings.lr or round(min(3e-3, 0.4 / width), 5)
    return replace(settings, seq_len=seq_len, lr=lr, embedding_lr=embedding_lr, batch_size=settings.batch_size or 16)


def regularization(settings: Pretrain, steps: int, epochs: float, blocks: float, weights: float) -> dict[str, float]:
    """Weight decay and dropout, which keep a model from learning its text by heart.

    `blocks` and `weights` count the blocks' weights and all, for each token of the text; in a trained model, as 0.
    The tables of tokens memorize from the second epoch on, and decay alone stops them. Weights last 1 / (lr * decay)
    steps, and the rule sets that time in epochs.
    """
    is_muon = settings.optimizer == "muon"  # AdamW learns more slowly, and the tables' term is untried at its rates
    repeats = max(0, epochs - 1) * min(1, steps / (300 if is_muon else 1000)) ** 2  # a few steps memorize nothing
    strength = min(7.5, math.log2(1 + repeats * min(3, blocks) / 3))
    for_tables = min(3, math.log2(1 + repeats * min(3, weights))) if is_muon else 0
    least = _MUON_WEIGHT_DECAY if is_muon and weights else _WEIGHT_DECAY
    per_epoch = max(1, steps / epochs)
    per_epoch = max(per_epoch, 10 * math.sqrt(per_epoch))  # a very short one is too few steps to learn anything in
    decay = max(least, 0.4 * max(strength, for_tables) / per_epoch / (settings.lr or 1))
    found = {"weight_decay": float(f"{decay:.2g}"), "dropout": round(0.03 * strength, 2) if strength > 1.5 else 0.0}
    return found | {name: given for name in found if (given := getattr(settings, name)) is not None}


class DataSize(NamedTuple):
    """Of the rows that are trained on. An objective's defaults follow from it."""

    rows: int = 1
    response_tokens: int = 1
    is_exact: bool = False  # whether a prompt has one right answer, as with labels and JSON
    is_short: bool = False  # whether a response may well be hit exactly
    has_old_rows: bool = False  # of the run that it goes on from


def classifier_layers(size: int, minutes: float | None) -> int:
    """For prompts of this many bytes. Deep layers help most where rows are few, and cost least there."""
    return min(12, max(2, round(4 * math.sqrt(600_000 / max(1, size)) * min(1, (minutes or 3) / 3))))


def scaled_lr(lr: float, width: int, lora: Mapping[str, Any]) -> float:
    """A wider model, or an adapter with more gain, moves further at the same rate."""
    gain = lora["lora_alpha"] / (1 if lora["rslora"] else math.sqrt(lora["lora_rank"]))
    lr *= min(1, _TUNED_WIDTH / width) * min(1, _TUNED_GAIN / gain)
    return float(f"{lr:.2g}")
