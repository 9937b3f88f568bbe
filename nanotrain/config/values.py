"""One setting, as people type it on a command line, in a recipe or in Python."""

import os
import re
import typing
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from nanotrain.common import UserError, did_you_mean
from nanotrain.common.validation import checked
from nanotrain.config.settings import Settings, flag

_COUNTS = ("tokens", "data_tokens")  # may be written 334M or 1e9
_COUNT = re.compile(r"(\d[\d_]{0,24}(?:\.\d{1,12})?(?:e\+?\d\d?)?)([kmbt]?)", re.IGNORECASE)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_PATHS = ("data", "eval_data", "model", "tokenizer", "template", "recipe", "out")
_IN_OTHER_LIBRARIES = {  # what transformers, peft and TRL call them
    "learning_rate": "lr",
    "output_dir": "out",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_checkpointing": "recompute",
    "max_length": "seq_len",
    "model_name_or_path": "model",
    "dataset_name": "data",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
    "logging_steps": "log_every",
    "warmup_ratio": "warmup",
    "push_to_hub": "push",
    "bf16": "precision",
    "fp16": "precision",
    "r": "lora_rank",
}


def _normalized(name: str, value: Any, label: str) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(value, "shape", None) == ():  # numpy's numbers
        value = value.item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e19:
        return int(value)  # 1e3 is a number of steps too
    if not isinstance(value, str):
        return value
    if "\0" in value:
        raise UserError(f"{label} holds a zero byte. Remove it.")
    if name in _COUNTS and (count := _COUNT.fullmatch(value)):
        return int(Decimal(count[1].replace("_", "")) * _MULTIPLES[count[2].lower()])
    return os.path.expanduser(value) if name in _PATHS else value  # no shell has expanded a ~ in a recipe


def setting(kind: type[Settings], name: str, value: Any, label: str) -> Any:
    """The value, checked, and as its field of `kind` holds it. `label` names it in a message."""
    field_type = kind.flags()[name].type
    if typing.get_origin(field_type) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return checked([_normalized(name, item, label) for item in items], field_type, label)
    return checked(_normalized(name, value, label), field_type, label)


def unknown(kind: type[Settings], name: str, spell: Callable[[str], str] = flag) -> UserError:
    cure = did_you_mean(_IN_OTHER_LIBRARIES.get(name, name), kind.flags(), spell, cutoff=0.7)
    cure = cure or f"`nanotrain {kind.command()} --help` lists them all."
    return UserError(f"{kind.command()} has no {spell(name):.60}. {cure}")
