"""Pretrain and fine-tune small language models.

The public surface is the commands (`nanotrain pretrain` and its siblings) and the names in `__all__`. Every
submodule is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nanotrain.api import Answer, Model, Run, Step, evaluate, export, finetune, generate, load, pretrain
from nanotrain.common import UserError, __version__

if TYPE_CHECKING:
    from nanotrain.trainer import Trainer

__all__ = [
    "Answer",
    "Model",
    "Run",
    "Step",
    "Trainer",
    "UserError",
    "__version__",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "load",
    "pretrain",
]


def __getattr__(name: str) -> Any:
    """Trainer needs torch, which `nanotrain --help` should not wait for."""
    if name != "Trainer":
        raise AttributeError(f"module 'nanotrain' has no attribute {name!r}")
    return importlib.import_module("nanotrain.trainer").Trainer
