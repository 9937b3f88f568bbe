"""torch.compile, which gives way to the plain function with a warning where it cannot do its work."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nanotrain.common import console


@functools.cache
def warn_uncompiled(reason: str) -> None:
    console.say(f"warning: compiling failed ({reason}), so the run goes on uncompiled, and slower.")


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True  # a failure must show here, not halfway through a backward pass
    chosen = torch.compile(function, **options)

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            warn_uncompiled(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}")
            chosen = function
        return function(*arguments)

    return call
