"""Pretrain and fine-tune small language models.

The public surface is the commands (`nanotrain pretrain` and its siblings) and the names in `__all__`. Every
submodule is internal and may change.
"""

from nanotrain.api import Model, Run, Step, evaluate, export, finetune, generate, load, pretrain
from nanotrain.common import UserError, __version__

__all__ = [
    "Model",
    "Run",
    "Step",
    "UserError",
    "__version__",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "load",
    "pretrain",
]
