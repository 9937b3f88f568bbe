"""Defaults that depend on other settings or on the model. They may change: a stored run keeps its own."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanotrain.config.settings import LENGTHS, Finetune, Pretrain, Settings

RECIPE_WITHOUT_DATA: dict[type[Settings], str] = {Pretrain: "python-stdlib", Finetune: "smollm2-examples"}
WITH_LORA: dict[str | None, dict[str, Any]] = {"smollm2-examples": {"lr": 1e-3}}  # by recipe
FP8 = {"fp8_backend": "torch", "fp8_scaling": "current"}
SEQ_LEN, LORA_RANK, BATCH_SIZE = 1024, 16, 8

# docs/performance.md says how LoRA's were found. "Exact" responses are labels or JSON.
_MANY_ROWS = 4000
_LORA_LR = {"exact": 2e-3, "prose": 1e-3}  # halved for many rows
_TUNED_WIDTH, _TUNED_GAIN, _LEAST_LORA_LR = 576, 8, 2e-4  # a gain is an adapter's scale times the root of its rank
_ENOUGH_ROWS, _ENOUGH_RESPONSE_TOKENS, _MOST_EPOCHS = 16_000, 120_000, 5  # for exact responses
_DROPOUT_WHEN_REPEATING = 0.05

# docs/performance.md says how Muon's were found.
MUON_FROM_SCRATCH: dict[str, Any] = {"schedule": "wsd", "warmup": 0.02, "betas": (0.7, 0.99), "weight_decay": 0.02}
_MUON_LR_AT_WIDTH_128, _MUON_EMBEDDING_LR_SCALE = 8e-3, 1.75

# docs/preferences.md says how these were chosen.
_OF_OBJECTIVE: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"dpo_beta": 0.1},
    "grpo": {"group_size": 8, "max_new_tokens": 200, "temperature": 1.0, "kl_weight": 0.0},
}
DPO_BETA = _OF_OBJECTIVE["dpo"]["dpo_beta"]
_OBJECTIVE_LR = {"dpo": (1e-4, 2e-6), "grpo": (5e-4, 5e-6)}  # with LoRA, and with all weights


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The settings that may be left open until the model and the data are known."""

    seq_len: int
    lr: float
    batch_size: int = BATCH_SIZE
    epochs: float | None = None
    embedding_lr: float | None = None
    lora: dict[str, Any] = field(default_factory=dict)  # by their flags' names
    objective: dict[str, Any] = field(default_factory=dict)  # likewise

    def as_settings(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("lora", "objective")}
        return plain | self.lora | self.objective


def for_pretraining(settings: Pretrain, seq_len: int, width: int, from_scratch: bool) -> Choices:
    embedding_lr = settings.embedding_lr
    if not from_scratch:
        lr = settings.lr or 1e-4
    elif settings.optimizer == "muon":
        lr = settings.lr or round(_MUON_LR_AT_WIDTH_128 * math.sqrt(128 / max(128, width)), 5)
        embedding_lr = embedding_lr or round(_MUON_EMBEDDING_LR_SCALE * lr, 9)
    else:
        lr = settings.lr or round(min(3e-3, 0.4 / width), 5)
    return Choices(
        seq_len=seq_len, batch_size=settings.batch_size, epochs=settings.epochs, lr=lr, embedding_lr=embedding_lr
    )


class DataSize(NamedTuple):
    """Of the rows that are trained on."""

    rows: int
    response_tokens: int
    is_exact: bool


def _scaled(lr: float, width: int, lora: dict[str, Any]) -> float:
    """A wider model, or an adapter with more gain, moves further at the same rate."""
    gain = lora["lora_alpha"] / (1 if lora["rslora"] else math.sqrt(lora["lora_rank"]))
    lr *= min(1, _TUNED_WIDTH / width) * min(1, _TUNED_GAIN / gain)
    return float(f"{lr:.2g}")


def _lora_lr(data: DataSize, width: int, lora: dict[str, Any]) -> float:
    lr = _LORA_LR["exact" if data.is_exact else "prose"] / (2 if data.rows >= _MANY_ROWS else 1)
    return max(_LEAST_LORA_LR, _scaled(lr, width, lora))


def _lora_epochs(data: DataSize) -> int | None:
    """Prose gains little from a second pass, for twice the time. None stands for one."""
    wanted = min(_ENOUGH_ROWS / data.rows, _ENOUGH_RESPONSE_TOKENS / max(1, data.response_tokens), _MOST_EPOCHS)
    return math.ceil(wanted) if data.is_exact and wanted > 1 else None


def for_objective(settings: Finetune, objective: str, seq_len: int) -> dict[str, Any]:
    """Its flags' values."""
    usual = dict(_OF_OBJECTIVE[objective])
    if objective == "grpo":
        usual["max_new_tokens"] = min(usual["max_new_tokens"], seq_len // 2)
    return {"objective": objective} | {name: getattr(settings, name) or value for name, value in usual.items()}


def for_finetuning(
    settings: Finetune,
    seq_len: int,
    width: int,
    lora: dict[str, Any],
    data: DataSize,
    is_new: bool,
    objective: str = "sft",
) -> Choices:
    """A dropout of None in `lora` is left open. A run that is not new has its own length, even if that is None."""
    epochs, batch_size, lr = settings.epochs, BATCH_SIZE, 2e-5
    if objective != "sft":
        lr_with_lora, lr = _OBJECTIVE_LR[objective]
        if lora:
            lora = lora | {"lora_dropout": 0.0}
            lr = _scaled(lr_with_lora, width, lora)
    elif lora:
        if is_new and not any(getattr(settings, name) for name in LENGTHS):
            epochs = _lora_epochs(data)
        if lora["lora_dropout"] is None:
            lora = lora | {"lora_dropout": _DROPOUT_WHEN_REPEATING if (epochs or 1) > 1 else 0.0}
        batch_size, lr = BATCH_SIZE * (2 if data.rows >= _MANY_ROWS else 1), _lora_lr(data, width, lora)
    return Choices(
        seq_len=seq_len,
        batch_size=settings.batch_size or batch_size,
        epochs=epochs,
        lr=settings.lr or lr,
        embedding_lr=settings.embedding_lr,
        lora=lora,
        objective=for_objective(settings, objective, seq_len),
    )
