"""torch.compile for the parts of a forward pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanotrain.common import console
from nanotrain.model import Decoder
from nanotrain.model.layers import Branches
from nanotrain.model.mixers import Context

# A norm's backward pass then reads its input once, for its own gradient and its weight's.
_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction_non_strict_mode": True}
_MOST_TRACES = 16  # of a block: one for each kind of layer


@functools.cache
def warn_uncompiled(reason: str) -> None:
    console.say(f"warning: compiling failed ({reason}), so the run goes on uncompiled, and slower.")


@dataclass
class Switch:
    """For all compiled parts of one model."""

    on_failure: Callable[[], None]
    is_on: bool = False


def compiled(function: Callable[..., Any], switch: Switch, **options: Any) -> Callable[..., Any]:
    """torch.compile, which gives way to the plain function with a warning where it cannot do its work."""
    from torch._dynamo import config as dynamo_config
    from torch._dynamo.eval_frame import remove_from_cache
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True  # a failure must show here, not halfway through a backward pass
    dynamo_config.recompile_limit = max(dynamo_config.recompile_limit, _MOST_TRACES)
    dynamo_config.optimize_ddp = False  # it cuts graphs at DDP's buckets, and these are one block each already
    remove_from_cache(function)  # earlier runs in this process would count towards the limit of traces
    chosen = torch.compile(function, dynamic=False, options=_INDUCTOR_OPTIONS, **options)

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        if not (switch.is_on and torch.is_grad_enabled()):  # held-out data and samples come in other shapes
            return function(*arguments)
        try:
            return chosen(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            warn_uncompiled(console.summary_of(error))
            switch.on_failure()
            chosen = function
        return function(*arguments)

    return call


def _like_the_others(forward: Callable[..., Any], branch_count: int) -> Callable[..., Any]:
    """Gives the first block the inputs that later ones have, which halves the time that compiling takes."""

    def padded(stream: Tensor, branches: Branches, context: Context) -> Any:
        if torch.is_grad_enabled():
            stream = stream if stream.requires_grad else stream.detach().requires_grad_()
            zeros = functools.partial(torch.zeros_like, stream, dtype=context.dtype, requires_grad=True)
            branches = tuple(zeros() for _ in range(branch_count))
        return forward(stream, branches, context)

    return padded


def compile_blocks(model: Decoder, switch: Switch, fullgraph: bool) -> None:
    warn_uncompiled.cache_clear()
    parts: list[Any] = [*model.blocks, model.norm]
    for part in parts:
        part.forward = compiled(part.forward, switch, fullgraph=fullgraph)
    if any(parameter.requires_grad for parameter in parts[0].parameters()):
        parts[0].forward = _like_the_others(parts[0].forward, parts[0].branch_count)
